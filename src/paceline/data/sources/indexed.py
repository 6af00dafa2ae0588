"""Data that can be read by index: telling arrays from datasets, and refusing what is neither."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Subset, TensorDataset

from paceline.data.collate import fields
from paceline.data.sources.arrays import Array, Columns
from paceline.data.sources.datasets import Samples, is_combined
from paceline.data.sources.datasets import tell_epoch as tell_epoch
from paceline.timeline.checks import Indices
from paceline.timeline.not_exact import NotExact

_MOST_COLUMNS = 3  # a longer list is taken for samples, with no warning
_LONG = 8


def open_source(data: Any) -> Columns | Samples:
    """The fastest way to read this data that gives the same samples."""
    data, subset = without_subsets(data)
    if is_combined(data):
        raise TypeError(
            f"a {type(data).__name__} must be the plan's data itself, or its order would be lost; "
            "take a Subset of each source instead, and change weights with by_step or replan"
        )
    if _is_plain(data, TensorDataset):
        return Columns(tuple(data.tensors), subset)
    if isinstance(data, Array) or _is_table(data):
        return Columns(data, subset)
    if _is_pandas(data):  # its own __getitem__ goes by label
        if data.ndim > 1:
            raise TypeError(
                "the data is a DataFrame, whose [] gives columns; pass frame.to_numpy(), a dict "
                'of its columns as arrays, or frame.to_dict("records")'
            )
        return Samples(data.array, subset)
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


def without_subsets(data: Any) -> tuple[Any, Indices | None]:
    """What lies under any `Subset`, and which of its samples are chosen, if not all."""
    chosen = None
    while _is_plain(data, Subset):
        indices = np.asarray(data.indices, dtype=np.int64)
        chosen = indices if chosen is None else indices[chosen]
        data = data.dataset
    return data, chosen


def _is_plain(data: Any, kind: type) -> bool:
    """Whether it is a `kind`, and no subclass has changed how it is read."""
    return isinstance(data, kind) and all(
        getattr(type(data), name, None) is getattr(kind, name, None)
        for name in ("__getitem__", "__getitems__", "__len__", "set_epoch")
    )


def _is_table(data: Any) -> bool:
    if isinstance(data, dict) and 0 in data:
        return False  # a dict by index is a dataset
    if not isinstance(data, tuple | dict) and not (
        type(data) is list and _are_pandas_columns(data)
    ):
        return False
    columns = fields(data) or {}
    others = [name for name, column in columns.items() if not isinstance(column, Array)]
    if _are_pandas_columns(list(islice(columns.values(), _MOST_COLUMNS + 1))):
        raise TypeError(
            "the columns of the data are pandas objects; pass a tuple of arrays, as in "
            "(frame.to_numpy(), series.to_numpy())"
        )
    if others and (len(others) < len(columns) or isinstance(data, dict)):
        raise TypeError(
            f"column {others[0]!r} of the data is a {type(columns[others[0]]).__name__}; "
            "make it a tensor or a NumPy array"
        )
    return bool(columns) and not others


def _is_pandas(data: Any) -> bool:
    return hasattr(type(data), "iloc") and type(data).__getitem__.__module__.startswith("pandas")


def _are_pandas_columns(parts: list[Any]) -> bool:
    """Whether these are a frame and its labels. A few frames, or a few rows, could be samples."""
    if len(parts) > _MOST_COLUMNS or not all(map(_is_pandas, parts)):
        return False
    return len({part.ndim for part in parts}) > 1


def warn_if_columns(data: Any, stacklevel: int = 4) -> None:
    """Warn of a short list of samples that looks like inputs and labels, such as `[x, y]`."""
    if type(data) not in (list, tuple) or not 2 <= len(data) <= _MOST_COLUMNS or _is_table(data):
        return
    for part in data:
        is_sequence = isinstance(part, Array | list | tuple | range) or _is_pandas(part)
        if not (is_sequence and getattr(part, "ndim", None) != 0):
            return
    unlike = len({getattr(part, "ndim", None) for part in data}) > 1
    if len(set(map(len, data))) == 1 and (unlike or len(data[0]) > _LONG):
        warnings.warn(
            f"the data is a {type(data).__name__} of {len(data)} items of length {len(data[0])}, "
            f"and is read as {len(data)} samples. If they are columns, such as inputs and labels, "
            "pass a tuple of tensors or arrays, or list(zip(x, y)). If they are samples, pass "
            "dict(enumerate(data)).",
            NotExact,
            stacklevel=stacklevel,
        )
