"""Arguments as users give them, checked and turned into one form."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

ENDLESS = 2**61  # more steps, epochs or samples than any plan has


def integer(name: str, value: Any, least: int | None = 1) -> int:
    """`value` as a Python int of at least `least`."""
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} is {value!r}; it must be an integer") from None
    if least is not None and number < least:
        raise ValueError(f"{name} is {number}; it must be at least {least}")
    return number


def flag(name: str, value: Any) -> bool:
    """`value` as a bool. Text such as "false" would count as true, so it is refused."""
    if not (value is None or isinstance(value, int | np.bool_ | np.integer)):
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def real(name: str, value: Any, *, above: float = -math.inf) -> float:
    """`value` as a float above a bound. It may be infinite, but not NaN."""
    if isinstance(value, bool | str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} is {value!r}; it must be a number")
    if math.isnan(value) or (value <= above and above > -math.inf):
        bound = f" above {above:g}" * (above > -math.inf)
        raise ValueError(f"{name} is {value}; it must be a number{bound}")
    return float(value)


def any_seed(seed: Any) -> Any:
    """A seed counts by its text, so it must be one that prints alike in every process."""
    if not (
        isinstance(seed, int | str | np.integer | None)
        or (isinstance(seed, float) and math.isfinite(seed))
    ):
        raise TypeError(f"seed is {seed!r}; it must be an integer")
    return seed


def function(name: str, value: Any) -> Any:
    """`value`, if it is a function or None."""
    if value is not None and not callable(value):
        raise TypeError(f"{name} is {value!r}; it must be a function")
    return value


def within(unit: str, value: Any, count: int) -> int:
    """`value` as the number of one of a plan's `count` steps or epochs."""
    number = integer(unit, value, least=None)
    if not 0 <= number < count:
        raise IndexError(f"there is no {unit} {number}; the plan has {unit}s 0 to {count - 1}")
    return number


class ByEpoch:
    """A setting as a function of the epoch: one value, a list by epoch, or a function already."""

    def __init__(self, name: str, setting: Any) -> None:
        self.function: Callable[[int], Any] | None = setting if callable(setting) else None
        if self.function is None and hasattr(setting, "tolist"):
            setting = setting.tolist()
        self.entries = tuple(setting) if isinstance(setting, list | tuple | range) else (setting,)
        if not self.entries:
            raise ValueError(f"{name} is an empty list; give it an entry for epoch 0 at least")

    def __call__(self, epoch: int) -> Any:
        if self.function is not None:
            return self.function(epoch)
        return self.entries[min(epoch, len(self.entries) - 1)]  # the last entry stays in force

    def would_differ(self, epoch: int, value: Any) -> bool:
        """Whether the function now gives another value than this, and does so every time."""
        return self.function is not None and value != self(epoch) == self(epoch)

    def is_steady(self, epoch: int) -> bool:
        """Whether it is sure to be the same in this epoch and all later ones."""
        return self.function is None and epoch >= len(self.entries) - 1


def vector(name: str, values: Any) -> NDArray[Any]:
    """A list, array or tensor as a one-dimensional array of our own, with at least one entry."""
    array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values).copy()
    if array.ndim != 1:
        raise ValueError(f"{name} has shape {array.shape}; it must be a flat list")
    if not array.size:
        raise ValueError(f"{name} is empty; it needs at least one entry")
    return array


def naturals(name: str, values: Any) -> Indices:
    """A flat list of integers, none negative."""
    array = vector(name, values)
    if array.dtype.kind not in "iu":
        hint = "; np.flatnonzero turns a mask into indices" if array.dtype.kind == "b" else ""
        raise TypeError(f"{name} holds {array.dtype} values; it must hold integers{hint}")
    if array.min() < 0:
        place = int(array.argmin())
        raise ValueError(f"{name}[{place}] is {array[place]}; it must not be negative")
    return array.astype(np.int64, copy=False)
