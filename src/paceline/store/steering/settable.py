"""What `set` can change: the optimizers' rates and weight decay, and the loop's own knobs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

from paceline.store.secrets import masked

FIELDS = ("lr", "lr_scale", "weight_decay")  # what can be set on an optimizer


@dataclass(frozen=True)
class Settable:
    """Keys are "optimizer.lr", "optimizer.0.lr" and so on, or the name of a knob.

    It is plain data, so that a folder can check a `set` while its run is not live.
    """

    optimizers: dict[str, list[list[str]]]  # for each group, which of lr and weight_decay it has
    knobs: dict[str, Any]  # their defaults

    def checked(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values under their full keys. If any makes no sense, a ValueError says why."""
        if not values:
            raise ValueError("nothing was given to set")
        refuse_secrets(values)
        return dict(
            (key, self._knob_value(key, value)) if key in self.knobs else self._override(key, value)
            for key, value in values.items()
        )

    def _knob_value(self, key: str, value: Any) -> Any:
        kind, given = kind_of(self.knobs[key]), kind_of(value)
        if value is None:
            return None
        if given is float and math.isnan(value):
            raise ValueError(f"{key} is nan; it must be a value that can be compared")
        if kind is given or (kind, given) == (float, int):
            return kind(value)
        if (kind, given) == (int, float) and float(value).is_integer():
            return int(value)
        default = masked(self.knobs)[key]
        words = {bool: "true or false", int: "an integer", float: "a number", str: "text"}
        raise ValueError(
            f"{key} is {value!r}; like its default, {default!r}, it must be {words[kind]}"
        )

    def _override(self, key: str, value: Any) -> tuple[str, float | None]:
        target, _, field = key.rpartition(".")
        if field not in FIELDS:
            known = [*FIELDS, *self.knobs]
            close = get_close_matches(field.lower(), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(known)}"
            raise ValueError(f"{key!r} is not a setting or a knob of this run; {hint}")
        if not self.optimizers:
            raise ValueError(f"{key} needs an optimizer, and the state has none")
        if not target and len(self.optimizers) > 1:
            choices = " or ".join(f"{name}.{field}" for name in self.optimizers)
            raise ValueError(f"{key} is ambiguous, as there are several optimizers; use {choices}")
        target = target or next(iter(self.optimizers))
        groups = self.optimizers | {
            f"{name}.{number}": [group]
            for name, own in self.optimizers.items()
            for number, group in enumerate(own)
        }
        if target not in groups:
            raise ValueError(f"{key} names no optimizer or group; there are {', '.join(groups)}")
        if any(field.removesuffix("_scale") not in group for group in groups[target]):
            raise ValueError(f"{target} has no {field.removesuffix('_scale')} to override")
        if value is not None and not (kind_of(value) in (int, float) and 0 <= value < 1e308):
            raise ValueError(f"{key} is {value!r}; it must be a finite number, not negative")
        return f"{target}.{field}", None if value is None else float(value)


def refuse_secrets(values: Mapping[str, Any]) -> None:
    """What is set must come back from the journal as it was, so it cannot be masked there."""
    for key, value in values.items():
        if isinstance(value, str) and masked({key: value}) != {key: value}:
            raise ValueError(
                f"{masked(key)} would put a password or token into the journal; have the script "
                "read it from an environment variable or a file"
            )


def kind_of(value: Any) -> Any:
    """Which of the types that a knob can have this value is, if any."""
    kinds = ((bool, bool), (Integral, int), (Real, float), (str, str))
    return next((plain for kind, plain in kinds if isinstance(value, kind)), None)


def covers(key: str, other: str) -> bool:
    """Whether setting `key` replaces `other`, as "optimizer.lr" does "optimizer.0.lr"."""
    target, _, field = key.rpartition(".")
    optimizer, _, group = other.removesuffix(f".{field}").rpartition(".")
    return key == other or (
        field in FIELDS and other.endswith(f".{field}") and optimizer == target and group.isdigit()
    )


def merged(settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with `values` last, in place of whatever those cover."""
    result = dict(settings)
    for key, value in values.items():
        result = without(result, [key]) | {key: value}
    return result


def without(settings: Mapping[str, Any], keys: Any) -> dict[str, Any]:
    """The settings that none of these keys covers."""
    return {old: v for old, v in settings.items() if not any(covers(key, old) for key in keys)}


def in_effect(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without what has been lifted. None stays only where it frees a group from a wider key."""
    wider = [key for key in settings if key.endswith(FIELDS) and settings[key] is not None]
    return {
        key: value
        for key, value in settings.items()
        if value is not None or any(covers(each, key) for each in wider)
    }
