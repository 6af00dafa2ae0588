"""Data that can be read by index: columns of arrays, and datasets of samples."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from paceline.data.collate import Allocate, fields, rebuild
from paceline.timeline.checks import Indices

Array = torch.Tensor | np.ndarray
Gather = Callable[[Indices, Allocate | None], Any]


class Columns:
    """Tensors or arrays of one length. A batch is one gather from each."""

    def __init__(self, data: Any, subset: Indices | None) -> None:
        self._like = data
        self._subset = subset
        self._bare = isinstance(data, Array)
        self._columns = {0: data} if self._bare else fields(data) or {}
        lengths = {name: c.shape[0] if c.ndim else None for name, c in self._columns.items()}
        if len(set(lengths.values())) > 1 or None in lengths.values():
            raise ValueError(f"the columns of the data must be equally long, but are {lengths}")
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

        gather = gathers[0] if self._bare else listed if type(like) is tuple else named
        return gather if subset is None else lambda at, allocate: gather(subset[at], allocate)

    def rows(self, indices: Indices) -> list[Any]:
        """Samples, as copies that a transform may change in place."""
        indices = indices if self._subset is None else self._subset[indices]
        columns = [
            _select(column, indices) if torch.is_tensor(column) else np.asarray(column[indices])
            for column in self._columns.values()
        ]
        if self._bare:
            return list(columns[0])
        rows = zip(*columns, strict=True)
        if type(self._like) is tuple:
            return list(rows)
        return [rebuild(self._like, dict(zip(self._columns, row, strict=True))) for row in rows]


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
        native = array.dtype.newbyteorder("=")
        return lambda indices, _: from_numpy(np.ascontiguousarray(array[indices], dtype=native))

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


class Samples:
    """Anything with `__len__` and `__getitem__`."""

    on_device = False

    def __init__(self, dataset: Any, subset: Indices | None) -> None:
        self.dataset = dataset
        self.listens = bool(_listeners(dataset))
        self._subset = subset
        # An inherited __getitems__ knows nothing of a subclass's __getitem__.
        owner = next(c for c in type(dataset).__mro__ if _reads(c) or c is object)
        self.reads_batches = callable(vars(owner).get("__getitems__"))

    def __len__(self) -> int:
        return len(self.dataset if self._subset is None else self._subset)

    def keys(self, indices: Indices) -> list[int]:
        """The arguments for the dataset's `__getitem__`."""
        return (indices if self._subset is None else self._subset[indices]).tolist()  # type: ignore[no-any-return]


def _reads(kind: type) -> bool:
    return "__getitem__" in vars(kind) or "__getitems__" in vars(kind)


def open_source(data: Any) -> Columns | Samples:
    """The fastest way to read this data that gives the same samples."""
    subset = None
    while _is_plain(data, Subset):
        indices = np.asarray(data.indices, dtype=np.int64)
        subset = indices if subset is None else indices[subset]
        data = data.dataset
    if _is_plain(data, TensorDataset):
        return Columns(tuple(data.tensors), subset)
    if isinstance(data, Array) or _is_table(data):
        return Columns(data, subset)
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, str):
        return Samples(data, subset)
    if isinstance(data, Iterator):
        raise TypeError(
            f"the data is a {type(data).__name__}, which can be read only once; pass a function "
            "that makes a fresh one for each epoch: Plan(Stream(lambda epoch: read_rows()), ...)"
        )
    if isinstance(data, DataLoader):
        raise TypeError("the data is a DataLoader; a plan takes its place, so pass its .dataset")
    iterable = isinstance(data, Iterable) and not isinstance(data, str)
    hint = "; wrap it as Stream(lambda epoch: data)" if iterable else ""
    raise TypeError(
        f"the data is a {type(data).__name__}; it must be arrays, a dataset with __len__ and "
        f"__getitem__, a function of the epoch or a Stream{hint}"
    )


def _is_plain(data: Any, kind: type) -> bool:
    """Whether it is a `kind`, and no subclass has changed how it is read."""
    return isinstance(data, kind) and all(
        getattr(type(data), name, None) is getattr(kind, name, None)
        for name in ("__getitem__", "__getitems__", "__len__", "set_epoch")
    )


def _is_table(data: Any) -> bool:
    if not isinstance(data, tuple | dict) or (isinstance(data, dict) and 0 in data):
        return False  # a dict by index is a dataset
    columns = fields(data) or {}
    others = [name for name, column in columns.items() if not isinstance(column, Array)]
    if others and (len(others) < len(columns) or isinstance(data, dict)):
        raise TypeError(
            f"column {others[0]!r} of the data is a {type(columns[others[0]]).__name__}; "
            "make it a tensor or a NumPy array"
        )
    return bool(columns) and not others


def tell_epoch(data: Any, epoch: int) -> None:
    """Call `set_epoch` where it exists."""
    for listener in _listeners(data):
        listener.set_epoch(epoch)


def _listeners(data: Any) -> list[Any]:
    """What has a `set_epoch`, looking inside torch's own wrappers."""
    if hasattr(data, "set_epoch"):
        return [data]
    if isinstance(data, ConcatDataset):
        return [listener for dataset in data.datasets for listener in _listeners(dataset)]
    if isinstance(data, Subset):
        return _listeners(data.dataset)
    return _listeners(data.sampler) if isinstance(data, torch.utils.data.BatchSampler) else []
