"""Arguments as users give them, checked and turned into one form."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

ENDLESS = 2**61  # more steps, epochs or samples than any plan has


def integer(name: str, value: Any, least: int | None = 1) -> int:
    """`value` as a Python int of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} is {number}; it must be at least {least}")
    return number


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
        self._entries = tuple(setting) if isinstance(setting, list | tuple | range) else (setting,)
        if not self._entries:
            raise ValueError(f"{name} is an empty list; give it an entry for epoch 0 at least")

    def __call__(self, epoch: int) -> Any:
        if self.function is not None:
            return self.function(epoch)
        return self._entries[min(epoch, len(self._entries) - 1)]  # the last entry stays in force

    def is_steady(self, epoch: int) -> bool:
        """Whether it is sure to be the same in this epoch and all later ones."""
        return self.function is None and epoch >= len(self._entries) - 1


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
