"""Columns of tensors or arrays, which give a whole batch in one indexing operation each."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from paceline.data.collate import Allocate, fields, native, rebuild
from paceline.timeline.checks import Indices

Array = torch.Tensor | np.ndarray
Gather = Callable[[Indices, Allocate | None], Any]


class Columns:
    """Tensors or arrays of one length. A batch is one gather from each."""

    def __init__(self, data: Any, subset: Indices | None) -> None:
        self._like = data
        self._subset = subset
        self.is_bare = isinstance(data, Array)
        self._columns = {0: data} if self.is_bare else fields(data) or {}
        lengths = {name: c.shape[0] if c.ndim else None for name, c in self._columns.items()}
        if len(set(lengths.values())) > 1 or None in lengths.values():
            raise ValueError(f"the columns of the data must be equally long, but are {lengths}")
        for name, column in self._columns.items():
            _check_column("the data" if self.is_bare else f"column {name!r} of the data", column)
        self.on_device = any(torch.is_tensor(c) and not c.is_cpu for c in self._columns.values())
        self.gather = self._gatherer()

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())) if self._subset is None else self._subset)

    def _gatherer(self) -> Gather:
        """A function with no decision left in it, for it is all that a batch of arrays costs."""
        gathers = [_column_gatherer(column) for column in self._columns.values()]
        names, like, subset = list(self._columns), self._like, self._subset

        def listed(indices: Indices, allocate: Allocate | None) -> list[Any]:
            return [each(indices, allocate) for each in gathers]

        def named(indices: Indices, allocate: Allocate | None) -> Any:
            return rebuild(like, dict(zip(names, listed(indices, allocate), strict=True)))

        gather = gathers[0] if self.is_bare else listed if type(like) is tuple else named
        return gather if subset is None else lambda at, allocate: gather(subset[at], allocate)

    def rows(self, indices: Indices) -> list[Any]:
        """Samples, as copies that a transform may change in place."""
        indices = indices if self._subset is None else self._subset[indices]
        columns = [
            _select(column, indices) if torch.is_tensor(column) else native(column[indices])
            for column in self._columns.values()
        ]
        if self.is_bare:
            return list(columns[0])
        rows = zip(*columns, strict=True)
        if type(self._like) is tuple:
            return list(rows)
        return [rebuild(self._like, dict(zip(self._columns, row, strict=True))) for row in rows]


def _check_column(name: str, column: Array) -> None:
    """Refuse what no batch can be made of, or what would lose its meaning in one."""
    if isinstance(column, torch.Tensor):
        if column.layout not in (torch.strided, torch.sparse_coo):
            raise TypeError(f"{name} has layout {column.layout}; use .to_sparse_coo() on it")
    elif column.dtype.char in "gG" and column.dtype not in (np.float64, np.complex128):
        raise TypeError(f"{name} has dtype {column.dtype}, which torch lacks; use .astype() on it")
    elif np.ma.is_masked(column):
        raise TypeError(f"{name} is a masked array, and a tensor has no mask; use .filled() on it")


def _column_gatherer(column: Array) -> Gather:
    if isinstance(column, torch.Tensor):
        try:
            column = column.numpy()  # np.take is faster than any gather in torch
        except (TypeError, RuntimeError):  # on a device, sparse, bfloat16 or with a gradient
            return lambda indices, _: _select(column, indices)
    array, from_numpy = np.asarray(column), torch.from_numpy
    if array.dtype.kind not in "biufc":
        return lambda indices, _: array[indices].tolist()
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
        # np.take would first copy the whole of such an array.
        return lambda indices, _: from_numpy(native(array[indices]))

    def take(indices: Indices, allocate: Allocate | None) -> torch.Tensor:
        # np.take copies twice into given memory, unless it is spared checking the bounds.
        if allocate and indices.min() >= 0 and indices.max() < len(array):
            dtype = from_numpy(np.empty(0, array.dtype)).dtype
            if (memory := allocate((len(indices), *array.shape[1:]), dtype)) is not None:
                array.take(indices, 0, memory.numpy(), mode="clip")
                return memory
        return from_numpy(array.take(indices, 0))

    return take


def _select(column: Any, indices: Indices) -> Any:
    return column.index_select(0, torch.from_numpy(indices).to(column.device, non_blocking=True))
