"""Columns of tensors or arrays, which give a whole batch in one indexing operation each."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import from_numpy

from paceline.data.collate import Allocate, fields, native, rebuild
from paceline.data.sources.edits import address_of, watched_view
from paceline.timeline.checks import Indices

Array = torch.Tensor | np.ndarray
Gather = Callable[[Indices, Allocate | None], Any]


class Columns:
    """Tensors or arrays of one length. A batch is one gather from each."""

    def __init__(self, data: Any, subset: Indices | None) -> None:
        self._like = data
        self.subset = subset
        self.is_bare = isinstance(data, Array)
        self._given = {0: data} if self.is_bare else fields(data) or {}
        lengths = {name: c.shape[0] if c.ndim else None for name, c in self._given.items()}
        if len(set(lengths.values())) > 1 or None in lengths.values():
            raise ValueError(f"the columns of the data must be equally long, but are {lengths}")
        for name, column in self._given.items():
            _check_column("the data" if self.is_bare else f"column {name!r} of the data", column)
        self.on_device = any(torch.is_tensor(c) and not c.is_cpu for c in self._given.values())
        self.columns = [Column(column) for column in self._given.values()]
        # From a part of each column to the batch. A method would keep the data alive, in a cycle.
        named = partial(_named, data, list(self._given))
        self.assemble: Callable[[Any], Any] = (
            itemgetter(0) if self.is_bare else list if type(data) is tuple else named
        )

    def __len__(self) -> int:
        return len(next(iter(self._given.values())) if self.subset is None else self.subset)

    @property
    def layout(self) -> object:
        """It is equal for tables whose rows can share a batch as they are, and None for text."""
        layouts = [column.layout for column in self.columns]
        kind = None if self.is_bare else type(self._like)
        return None if None in layouts else (kind, list(self._given), layouts)

    def rows_of(self, indices: Indices) -> Indices:
        """Where in the columns these samples lie."""
        return indices if self.subset is None else self.subset[indices]

    def gather(self, indices: Indices, allocate: Allocate | None) -> Any:
        """The batch of these samples."""
        rows = indices if self.subset is None else self.subset[indices]
        batch = []  # a comprehension would be one more call, which a small batch feels
        for column in self.columns:
            batch.append(column.gather(rows, allocate))
        return self.assemble(batch)

    def rows(self, indices: Indices) -> list[Any]:
        """Samples, as copies that a transform may change in place."""
        indices = self.rows_of(indices)
        columns = [
            _select(column, indices) if torch.is_tensor(column) else native(column[indices])
            for column in self._given.values()
        ]
        if self.is_bare:
            return list(columns[0])
        rows = zip(*columns, strict=True)
        return list(rows if type(self._like) is tuple else map(self.assemble, rows))


class Column:
    """One tensor or array. It is read through NumPy, whose `take` beats any gather in torch."""

    def __init__(self, given: Array) -> None:
        self._given, self._length = given, len(given)
        self._array: Any = None
        self._address = 0  # of the tensor's memory, when its array was made
        # Whether it is certain not to have been edited. Of an array, that cannot be known.
        self.is_untouched: Callable[[], bool] = lambda: False
        if isinstance(given, np.ndarray):
            self._array = np.asarray(given)
        else:
            with suppress(TypeError, RuntimeError):  # on a device, sparse, bfloat16 or with a grad
                self._array, self.is_untouched = watched_view(given)
                self._address = address_of(given)
        array = self._array
        self.layout: Any = None  # the shape and dtype of a row, if NumPy can read it as numbers
        self.row_bytes, self._can_take = 0, False
        if array is not None and array.dtype.kind in "biufc":
            self.layout = array.shape[1:], array.dtype.newbyteorder("=")
            self.row_bytes = prod(array.shape[1:]) * array.itemsize
            # np.take would first copy the whole of any other array.
            flags = array.flags
            self._can_take = flags.c_contiguous and flags.aligned and array.dtype.isnative

    def gather(self, rows: Indices, allocate: Allocate | None) -> Any:
        """These rows as a tensor or, if they are not numbers, as a list."""
        array, address = self._array, self._address
        if self._can_take and not allocate and (not address or address == address_of(array.base)):
            return from_numpy(array.take(rows, 0))  # what follows comes to this, a call later
        if self.layout is None:
            return _select(self._given, rows) if array is None else array[rows].tolist()
        if allocate is None or not self.has(rows):
            return from_numpy(self.take(rows))
        memory = self.empty(len(rows), allocate)
        self.take(rows, np.asarray(memory))
        return torch.as_tensor(memory, device="cpu")

    def take(self, rows: Indices, memory: np.ndarray | None = None) -> np.ndarray:
        """Copy rows of numbers. Given `memory`, it must have them all. Any thread may call it."""
        array = self._array
        if self._address and self._address != address_of(array.base):
            # `share_memory_()` has moved the tensor, and freed what the array points to.
            array = self._array = array.base.numpy()
            self._address = address_of(array.base)
        if not self._can_take:
            if memory is None:
                return native(array[rows])
            memory[:] = array[rows]
            return memory
        # np.take copies twice into given memory, unless it is spared checking the bounds.
        taken: np.ndarray = array.take(rows, 0, memory, "raise" if memory is None else "clip")
        return taken

    def has(self, rows: Indices) -> bool:
        """Whether all of these rows exist."""
        return bool(rows.min() >= 0 and rows.max() < self._length)

    def empty(self, count: int, allocate: Allocate | None) -> Array:
        """Memory for so many rows: a tensor if `allocate` offers one, or else an array."""
        shape, dtype = (count, *self.layout[0]), self.layout[1]
        offered = allocate(shape, from_numpy(np.empty(0, dtype)).dtype) if allocate else None
        return np.empty(shape, dtype) if offered is None else offered


def _named(like: Any, names: list[Any], parts: Any) -> Any:
    return rebuild(like, dict(zip(names, parts, strict=True)))


def _check_column(name: str, column: Array) -> None:
    """Refuse what no batch can be made of, or what would lose its meaning in one."""
    if isinstance(column, torch.Tensor):
        if column.layout not in (torch.strided, torch.sparse_coo):
            raise TypeError(f"{name} has layout {column.layout}; use .to_sparse_coo() on it")
    elif column.dtype.char in "gG" and column.dtype not in (np.float64, np.complex128):
        raise TypeError(f"{name} has dtype {column.dtype}, which torch lacks; use .astype() on it")
    elif np.ma.is_masked(column):
        raise TypeError(f"{name} is a masked array, and a tensor has no mask; use .filled() on it")


def _select(column: Any, indices: Indices) -> Any:
    return column.index_select(0, from_numpy(indices).to(column.device, non_blocking=True))
