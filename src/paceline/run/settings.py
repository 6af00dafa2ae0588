"""Settings at work: overrides of the optimizers' rates and weight decay, and the loop's knobs."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from paceline.store.steering.settable import FIELDS, Settable, kind_of


class Settings:
    """An override is in place only during `optimizer.step()`, so no scheduler sees it."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self.values: Mapping[str, Any] = {}
        self.knobs: dict[str, Any] = {}  # their defaults
        self.used: dict[str, float] = {}  # the overridden rates of the current step
        self._hooks: list[Any] = []
        self._depth: dict[int, int] = {}
        self._undo: dict[int, list[tuple[dict[str, Any], str, Any]]] = {}

    def optimizers(self) -> dict[str, Optimizer]:
        return {name: value for name, value in self._state.items() if isinstance(value, Optimizer)}

    def knob(self, name: str, default: Any) -> Any:
        if name not in self.knobs or self.knobs[name] != default:
            if not isinstance(name, str) or not name or name.rpartition(".")[2] in FIELDS:
                raise ValueError(f"{name!r} cannot name a knob; {FIELDS} are the optimizers' own")
            if kind_of(default) is None:
                raise TypeError(f"knob {name!r} has the default {default!r}; use a number or text")
            self.knobs[name] = kind_of(default)(default)
        value = self.values.get(name)
        return default if value is None else value

    def settable(self) -> Settable:
        optimizers = {
            name: [[f for f in FIELDS if group.get(f) is not None] for group in each.param_groups]
            for name, each in self.optimizers().items()
        }
        return Settable(optimizers, dict(self.knobs))

    def follow(self, values: Mapping[str, Any]) -> None:
        self.values = values
        # These hooks see every optimizer, so also one that joins the state in mid-step.
        if not self._hooks and any(key.rpartition(".")[2] in FIELDS for key in self.values):
            self._hooks = [
                register_optimizer_step_pre_hook(self._before_step),
                register_optimizer_step_post_hook(self._after_step),
            ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        self.undo()

    def undo(self) -> None:
        """Remove overrides that an error inside `optimizer.step()` has left in place."""
        self._depth.clear()
        while self._undo:
            _put_back(self._undo.popitem()[1])

    def rates(self, values: Mapping[str, Any]) -> dict[str, float]:
        """The rate that each group would use under these settings."""
        return {
            label: float(_effective(values, name, number, group).get("lr", group["lr"]))
            for label, name, number, group in self._groups()
            if group.get("lr") is not None
        }

    def script_values(self) -> dict[str, dict[str, float]]:
        """Each group's own rate and decay, and the rate that its scheduler was made with."""
        found = {}
        for _, name, number, group in self._groups():
            own = {field: group.get(field) for field in ("lr", "weight_decay")}
            own["configured_lr"] = group.get("max_lr", group.get("initial_lr"))
            found[f"{name}.{number}"] = {
                k: float(v) for k, v in own.items() if isinstance(v, Real | torch.Tensor)
            }
        return found

    def _groups(self) -> Iterator[tuple[str, str, int, dict[str, Any]]]:
        """Each group, with the shortest key that names its rate."""
        optimizers = self.optimizers()
        for name, optimizer in optimizers.items():
            for number, group in enumerate(optimizer.param_groups):
                label = f"{name}.lr" if len(optimizers) > 1 else "lr"
                yield f"{name}.{number}.lr" if number else label, name, number, group

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        # A subclass that calls its parent's step fires the hooks twice, and must not scale twice.
        self._depth[id(optimizer)] = self._depth.get(id(optimizer), 0) + 1
        if self._depth[id(optimizer)] > 1:
            return
        undo = self._undo[id(optimizer)] = []
        # The state may hold a wrapper, such as Accelerate's, that shares this optimizer's groups.
        # If the wrapper has fired the hooks too, they are overridden already.
        due = set(map(id, optimizer.param_groups))
        due -= {id(group) for done in self._undo.values() for group, _, _ in done}
        for label, name, number, group in self._groups():
            if id(group) in due:
                for field, value in _effective(self.values, name, number, group).items():
                    undo.append((group, field, old := group[field]))
                    group[field] = torch.full_like(old, value) if torch.is_tensor(old) else value
                    if field == "lr":
                        self.used[label] = value

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if (depth := self._depth.pop(id(optimizer), 1) - 1) > 0:
            self._depth[id(optimizer)] = depth
        else:
            _put_back(self._undo.pop(id(optimizer), []))


def _effective(
    values: Mapping[str, Any], name: str, number: int, group: dict[str, Any]
) -> dict[str, float]:
    """The fields of one group that are overridden. A pin wins over a scale."""
    if not values:
        return {}
    lr, scale, decay = (
        values.get(f"{name}.{number}.{field}", values.get(f"{name}.{field}")) for field in FIELDS
    )
    if lr is None and scale is not None:
        lr = float(group["lr"]) * scale
    pairs = (("lr", lr), ("weight_decay", decay))
    return {field: value for field, value in pairs if value is not None and field in group}


def _put_back(undo: list[tuple[dict[str, Any], str, Any]]) -> None:
    for group, field, value in undo:
        group[field] = value
