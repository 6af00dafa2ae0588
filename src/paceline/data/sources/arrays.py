"""Columns of tensors or arrays, which give a whole batch in one indexing operation each.

Nothing is kept of them between batches, so a batch has the values that they hold at its step.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from paceline.data.collate import Allocate, fields, native, rebuild
from paceline.data.sources.subsets import Subsets, under
from paceline.timeline.checks import Indices

Array = torch.Tensor | np.ndarray

_NUMBERS = "biufc"  # the kinds of NumPy dtype that torch has


class Columns:
    """A tensor or an array; a tuple or dict of those, or of pandas Series; or a TensorDataset."""

    def __init__(self, data: Any, subsets: Subsets) -> None:
        self._data, self.subsets = data, subsets
        self.is_bare = isinstance(data, Array)
        self._is_named = isinstance(data, dict) or hasattr(data, "_fields")
        for name, column in self.by_name().items():
            _check_column("the data" if self.is_bare else f"column {name!r} of the data", column)
        self.on_device = any(torch.is_tensor(c) and not c.is_cpu for c in self._columns())
        len(self)

    def __len__(self) -> int:
        lengths = {name: c.shape[0] if c.ndim else None for name, c in self.by_name().items()}
        if len(set(lengths.values())) > 1 or None in lengths.values():
            raise ValueError(f"the columns of the data must be equally long, but are {lengths}")
        return len(self.subsets[0] if self.subsets else next(iter(self._columns())))

    def by_name(self) -> dict[Any, Any]:
        """The columns by their keys or places. The name of a bare array is None."""
        if self._is_named:
            return self._data if type(self._data) is dict else fields(self._data) or {}
        return {None: self._data} if self.is_bare else dict(enumerate(self._columns()))

    def gather(self, indices: Indices, allocate: Allocate | None) -> Any:
        """The batch of these samples."""
        rows = under(self.subsets, indices)
        return self.assembled([gather(column, rows, allocate) for column in self._columns()])

    def rows(self, indices: Indices) -> list[Any]:
        """Samples, as copies that a transform may change in place."""
        rows = under(self.subsets, indices)
        columns = [
            gather(column, rows, None) if torch.is_tensor(column) else take(column, rows)
            for column in self._columns()
        ]
        samples = zip(*columns, strict=True)
        return list(map(self.assembled, samples) if self.is_bare or self._is_named else samples)

    def assembled(self, parts: Any) -> Any:
        """A part of each column, in the data's own structure."""
        if self._is_named:
            return rebuild(self._data, dict(zip(self.by_name(), parts, strict=True)))
        return parts[0] if self.is_bare else parts

    def _columns(self) -> Iterable[Any]:
        if self.is_bare:
            return (self._data,)
        if isinstance(self._data, TensorDataset):
            return self._data.tensors
        return self._data.values() if isinstance(self._data, dict) else self._data


def gather(column: Any, rows: Indices, allocate: Allocate | None) -> Any:
    """These rows as a tensor or, if they are not numbers, as a list."""
    taken = take(column, rows, allocate)
    if not isinstance(taken, np.ndarray):
        return taken
    return torch.from_numpy(taken) if taken.dtype.kind in _NUMBERS else taken.tolist()


def take(column: Any, rows: Indices, allocate: Allocate | None = None) -> Array:
    """A copy of these rows, made by NumPy where it can: its `take` beats any gather in torch."""
    if isinstance(column, torch.Tensor):
        try:
            array = column.numpy()
        except (TypeError, RuntimeError):  # on a device, sparse, bfloat16 or with a gradient
            return column.index_select(0, torch.from_numpy(rows).to(column.device))
    elif isinstance(column, np.ndarray):
        array = np.asarray(column)
    else:
        return native(np.asarray(column.array.take(rows)))  # a Series, by position
    flags = array.flags
    if not (flags.c_contiguous and flags.aligned and array.dtype.isnative):
        return native(array[rows])  # `take` would first copy all of it
    if allocate and array.dtype.kind in _NUMBERS and 0 <= rows.min() <= rows.max() < len(array):
        dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
        if (memory := allocate((len(rows), *array.shape[1:]), dtype)) is not None:
            array.take(rows, 0, memory.numpy(), "clip")  # to check the bounds, it would copy twice
            return memory
    return array.take(rows, 0)


def is_pandas(data: Any) -> bool:
    """Whether it is a Series or a DataFrame."""
    return hasattr(type(data), "iloc") and type(data).__getitem__.__module__.startswith("pandas")


def _check_column(name: str, column: Any) -> None:
    """Refuse what no batch can be made of, or what would lose its meaning in one."""
    if isinstance(column, torch.Tensor):
        if column.layout not in (torch.strided, torch.sparse_coo):
            raise TypeError(f"{name} has layout {column.layout}; use .to_sparse_coo() on it")
    elif not isinstance(column, np.ndarray):
        return
    elif column.dtype.char in "gG" and column.dtype not in (np.float64, np.complex128):
        raise TypeError(f"{name} has dtype {column.dtype}, which torch lacks; use .astype() on it")
    elif np.ma.is_masked(column):
        raise TypeError(f"{name} is a masked array, and a tensor has no mask; use .filled() on it")
