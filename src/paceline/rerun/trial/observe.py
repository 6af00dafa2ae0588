"""What a trial notes of a run: digests to compare, and clues to the cause of a difference."""

import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from paceline.checkpoint.state import capture
from paceline.data.collate import fields
from paceline.data.digest import digest
from paceline.distributed.wrappers import is_dtensor
from paceline.run.step import Step

_MOST_PARTS = 10_000  # a longer container gets one digest
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[2]),
)
_MEASURES = re.compile(
    rb"^\s*(import|from) [\w, ]*\b(time|timeit|datetime|psutil|resource)\b"
    rb"|\.elapsed_time\(|memory_(allocated|reserved)\(",
    re.M,
)


def batch(step: Step) -> dict[str, Any]:
    """Digests of a step's data. `step.batch` would read microbatches a second time."""
    return {
        "batch": digest([part for part, _ in step.microbatches]),
        "indices": digest(getattr(step, "indices", None)),
    }


def entries(state: Mapping[str, Any]) -> dict[str, str]:
    """Every value in the state by its place, such as `state['model']['0.weight']`."""
    return dict(_leaves("state", capture(state)))


def _leaves(place: str, value: Any) -> Iterator[tuple[str, str]]:
    """A number or a short text stands for itself. Anything else is "#" and its digest."""
    parts = fields(list(value) if isinstance(value, deque) else value)
    if parts is not None and len(parts) <= _MOST_PARTS:
        for name, part in parts.items():
            yield from _leaves(f"{place}[{name!r}]", part)
    elif isinstance(value, np.generic | int | float | str | None) and len(str(value)) <= 80:
        yield place, repr(value.item() if isinstance(value, np.generic) else value)
    elif nn.parameter.is_lazy(value):
        yield place, "#lazy"
    else:
        yield place, f"#{digest(_local(value) if parts is None else parts)}"


def _local(value: Any) -> Any:
    """This rank's part of a sharded tensor."""
    return value.to_local() if is_dtensor(value) else value


def trained(state: Mapping[str, Any]) -> list[str]:
    """The places of the models and optimizers, in which no difference is harmless."""
    return [f"state[{name!r}]" for name, v in state.items() if isinstance(v, nn.Module | Optimizer)]


def variables(loop: FrameType, state: Mapping[str, Any]) -> dict[str, str]:
    """Those variables of the loop's function that could hold what the state leaves out."""
    found = {}
    for name, value in list(loop.f_locals.items()):
        if name.startswith("__") or any(value is own for own in (state, *state.values())):
            continue
        with suppress(Exception):  # they are only clues, and may be anything
            if isinstance(value, np.random.Generator):
                value = value.bit_generator.state
            for method in ("state_dict", "get_state", "getstate"):
                value = getattr(value, method)() if hasattr(value, method) else value
            if isinstance(value, int | float):
                found[name] = repr(value)
            elif isinstance(value, torch.Tensor | np.ndarray):
                found[name] = f"#{digest(value.reshape(-1)[:_MOST_PARTS])}"
            elif isinstance(value, dict | list | tuple | set | deque) and len(value) <= _MOST_PARTS:
                found[name] = f"#{digest(list(value) if isinstance(value, deque) else value)}"
    return found


@contextmanager
def carried_gradients(state: Mapping[str, Any]) -> Iterator[list[bool]]:
    """A list that gets True if `backward` adds to a gradient left by an earlier step.

    A gradient that is left proves nothing, since the loop may begin with `zero_grad`. So this
    looks at each when the step's first `backward` reaches it.
    """
    found: list[bool] = []
    seen: set[int] = set()

    def look(parameter: torch.Tensor, _: torch.Tensor) -> None:
        if id(parameter) not in seen and (left := parameter.grad) is not None:
            found.append(bool(_local(left).any()))
        seen.add(id(parameter))

    groups = [g for o in state.values() for g in getattr(o, "param_groups", ())]
    with ExitStack() as hooks:
        for parameter in (p for group in groups for p in group["params"]):
            if parameter.requires_grad and parameter.grad is not None:
                hooks.enter_context(parameter.register_hook(partial(look, parameter)))
        yield found


def script_frame(frame: FrameType | None) -> FrameType | None:
    """The frame of the user's own code that has led to this one, as through `fit` or `tqdm`."""
    while frame is not None and not _is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def script_reads_clock() -> bool:
    """Whether the user's own modules import a means to measure time or memory."""
    modules = list(sys.modules.values())
    files = [getattr(module, "__dict__", {}).get("__file__") or "" for module in modules]
    return any(_MEASURES.search(Path(file).read_bytes()) for file in files if _is_users(file))


def _is_users(file: str) -> bool:
    installed = file.startswith(_LIBRARIES) or "-packages" in file
    return file.endswith(".py") and not installed and Path(file).is_file()
