"""Gradients between steps. Those that are still being accumulated are saved.

Once an optimizer has used a gradient, the loop only zeroes it. Then it is enough to know that there
was one: an optimizer skips a parameter with no gradient, but moves one whose gradient is zero.
"""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook

from paceline.checkpoint.optimizers import can_take, parameters_of
from paceline.distributed.wrappers import named_parameters_in

ENTRY = "__gradients__"  # beside the user's entries in a checkpoint


class Gradients:
    """Notes which optimizers make an update in each step."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._updating: dict[int, Any] = {}
        self._updated: list[Any] = []  # in the last finished step
        self._restored: list[str] | None = None  # until another is finished
        hook = register_optimizer_step_post_hook(partial(_note, self._updating))
        weakref.finalize(self, hook.remove)

    def finish_step(self) -> None:
        self._updated, self._restored = list(self._updating.values()), None
        self._updating.clear()

    def present(self) -> list[str]:
        """The parameters that have a dense gradient, zero or not."""
        named = named_parameters_in(self._state).items()
        return [name for name, p in named if can_take(p.grad, p)]

    def accumulated(self) -> list[str]:
        """The parameters that have a gradient, and had no update in the last step."""
        used = {p for optimizer in self._updated for p in parameters_of(optimizer)}
        named = named_parameters_in(self._state).items()
        names = [name for name, p in named if p.grad is not None and p not in used]
        return names if self._restored is None else [n for n in names if n in self._restored]

    def restore(self, present: list[str], saved: dict[str, Any]) -> None:
        """Give parameters the `saved` gradient, or one of zero if it was `present`, or none."""
        self._restored, zeroed = list(saved), set(present)
        for name, parameter in named_parameters_in(self._state).items():
            if is_lazy(parameter):
                continue
            if name in saved:
                _set(parameter, saved[name].to(parameter.device, dtype=parameter.grad_dtype))
            elif name in zeroed:
                _set(parameter, torch.zeros_like(parameter))
            else:
                parameter.grad = None


def _set(parameter: Any, gradient: torch.Tensor) -> None:
    """Into the memory that it has, which a CUDA graph may have captured."""
    live = parameter.grad
    is_laid_out_alike = getattr(live, "placements", None) == getattr(gradient, "placements", None)
    if can_take(live, gradient) and is_laid_out_alike:
        live.detach().copy_(gradient)
    else:
        parameter.grad = gradient


def _note(updating: dict[int, Any], optimizer: Any, *_: Any) -> None:
    updating[id(optimizer)] = optimizer


def capture(state: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """The entry that holds the gradients of these parameters, if there are any."""
    parameters = named_parameters_in(state) if names else {}
    return {ENTRY: {name: parameters[name].grad for name in names}} if names else {}
