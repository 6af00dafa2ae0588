"""Arguments as users give them, checked and turned into one form."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def integer(name: str, value: Any, least: int | None = 1) -> int:
    """`value` as a Python int of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} is {number}; it must be at least {least}")
    return number


def by_epoch(name: str, setting: Any) -> Callable[[int], Any]:
    """One value, a list whose last entry stays in force or a function, as a function."""
    if callable(setting):
        return setting  # type: ignore[no-any-return]
    if hasattr(setting, "tolist"):
        setting = setting.tolist()
    entries = tuple(setting) if isinstance(setting, list | tuple | range) else (setting,)
    if not entries:
        raise ValueError(f"{name} is an empty list; give it an entry for epoch 0 at least")
    return _Listed(entries).at


class _Listed:
    def __init__(self, entries: tuple[Any, ...]) -> None:
        self._entries = entries

    def at(self, epoch: int) -> Any:
        return self._entries[min(epoch, len(self._entries) - 1)]


def vector(name: str, values: Any) -> NDArray[Any]:
    """A list, array or tensor as a one-dimensional array of our own, with at least one entry."""
    array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values).copy()
    if array.ndim != 1:
        raise ValueError(f"{name} has shape {array.shape}; it must be a flat list")
    if not array.size:
        raise ValueError(f"{name} is empty; it needs at least one entry")
    return array


def naturals(name: str, values: Any) -> Indices:
    """A flat list of whole numbers, none negative."""
    array = vector(name, values)
    if array.dtype.kind not in "iu":
        hint = "; np.flatnonzero turns a mask into indices" if array.dtype.kind == "b" else ""
        raise TypeError(f"{name} holds {array.dtype} values; it must hold whole numbers{hint}")
    if array.min() < 0:
        place = int(array.argmin())
        raise ValueError(f"{name}[{place}] is {array[place]}; it must not be negative")
    return array.astype(np.int64, copy=False)
