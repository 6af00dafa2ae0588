"""What `set` changes: overrides of the optimizers' rates and weight decay, and knobs."""

import math
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from paceline.store.journal import FIELDS, covers, merge


class Settings:
    """Keys are "optimizer.lr", "optimizer.0.lr" and so on, or the name of a knob."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self.values: dict[str, Any] = {}  # None removes what a wider key has set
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
            if _kind(default) is None:
                raise TypeError(f"knob {name!r} has the default {default!r}; use a number or text")
            self.knobs[name] = _kind(default)(default)
        value = self.values.get(name)
        return default if value is None else value

    def checked(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values under their full keys. If any makes no sense, a ValueError says why."""
        if not values:
            raise ValueError("nothing was given to set")
        return dict(
            (key, self._knob_value(key, value)) if key in self.knobs else self._override(key, value)
            for key, value in values.items()
        )

    def apply(self, values: dict[str, Any]) -> None:
        merge(self.values, values)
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

    def rates(self, pending: dict[str, Any] | None = None) -> dict[str, float]:
        """The rate that each group would use now, or after `pending` is applied."""
        values = dict(self.values) if pending else self.values
        merge(values, pending or {})
        return {
            label: float(_effective(values, name, number, group).get("lr", group["lr"]))
            for label, name, number, group in self._groups()
            if group.get("lr") is not None
        }

    def in_force(self, pending: dict[str, Any]) -> dict[str, Any]:
        """What is set, after `pending`. None stays only where it frees a group from a wider key."""
        merge(values := dict(self.values), pending)
        wider = [key for key in values if key.endswith(FIELDS) and values[key] is not None]
        return {
            key: value
            for key, value in values.items()
            if value is not None or any(covers(each, key) for each in wider)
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

    def _knob_value(self, key: str, value: Any) -> Any:
        kind, given = _kind(self.knobs[key]), _kind(value)
        if value is None:
            return None
        if given is float and math.isnan(value):
            raise ValueError(f"{key} is nan; it must be a value that can be compared")
        if kind is given or (kind, given) == (float, int):
            return kind(value)
        if (kind, given) == (int, float) and float(value).is_integer():
            return int(value)
        words = {bool: "true or false", int: "an integer", float: "a number", str: "text"}
        raise ValueError(
            f"{key} is {value!r}; like its default, {self.knobs[key]!r}, it must be {words[kind]}"
        )

    def _override(self, key: str, value: Any) -> tuple[str, float | None]:
        target, _, field = key.rpartition(".")
        optimizers = self.optimizers()
        if field not in FIELDS:
            known = [*FIELDS, *self.knobs]
            close = get_close_matches(field.lower(), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(known)}"
            raise ValueError(f"{key!r} is not a setting or a knob of this run; {hint}")
        if not optimizers:
            raise ValueError(f"{key} needs an optimizer, and the state has none")
        if not target and len(optimizers) > 1:
            choices = " or ".join(f"{name}.{field}" for name in optimizers)
            raise ValueError(f"{key} is ambiguous, as there are several optimizers; use {choices}")
        target = target or next(iter(optimizers))
        groups = {name: optimizer.param_groups for name, optimizer in optimizers.items()}
        groups |= {f"{name}.{number}": [group] for _, name, number, group in self._groups()}
        if target not in groups:
            raise ValueError(f"{key} names no optimizer or group; there are {', '.join(groups)}")
        if any(group.get(field.removesuffix("_scale")) is None for group in groups[target]):
            raise ValueError(f"{target} has no {field.removesuffix('_scale')} to override")
        if value is not None and not (_kind(value) in (int, float) and 0 <= value < 1e308):
            raise ValueError(f"{key} is {value!r}; it must be a finite number, not negative")
        return f"{target}.{field}", None if value is None else float(value)


def _kind(value: Any) -> Any:
    kinds = ((bool, bool), (Integral, int), (Real, float), (str, str))
    return next((plain for kind, plain in kinds if isinstance(value, kind)), None)


def _effective(
    values: dict[str, Any], name: str, number: int, group: dict[str, Any]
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
