"""Data that can be read by index: telling arrays from datasets, and refusing what is neither."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, TensorDataset

from paceline.data.collate import fields
from paceline.data.sources.arrays import Array, Columns, is_pandas
from paceline.data.sources.datasets import Samples, is_combined
from paceline.data.sources.subsets import is_plain, without_subsets

_MOST_COLUMNS = 3  # a longer list is taken for samples, whatever it looks like
_LONG = 8

# pandas holds decimals as float64, which a model's float32 weights refuse.
_FROM_FRAME = 'as in (frame[inputs].to_numpy("float32"), frame["label"])'


def open_source(data: Any) -> Columns | Samples:
    """The fastest way to read this data that gives the same samples."""
    data, subsets = without_subsets(data)
    if is_combined(data):
        raise TypeError(
            f"a {type(data).__name__} must be the plan's data itself, or its order would be lost; "
            "take a Subset of each source instead, and change weights with by_step or replan"
        )
    if is_plain(data, TensorDataset) or isinstance(data, Array) or _is_table(data):
        return Columns(data, subsets)
    if is_pandas(data):  # its own __getitem__ goes by label
        if data.ndim > 1:
            raise TypeError(f"the data is a DataFrame; pass its inputs and labels, {_FROM_FRAME}")
        return Samples(data.array, subsets)
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, str):
        return Samples(data, subsets)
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


def _is_table(data: Any) -> bool:
    """Whether it is a tuple or dict of columns. One of other things is a dataset."""
    if not isinstance(data, tuple | dict) or (isinstance(data, dict) and 0 in data):
        return False
    columns = fields(data) or {}
    others = [name for name, column in columns.items() if not _is_column(column)]
    if others and (len(others) < len(columns) or isinstance(data, dict)):
        column = columns[others[0]]
        raise TypeError(
            f"column {others[0]!r} of the data is a {type(column).__name__}; make it a tensor or "
            "a NumPy array" + f", {_FROM_FRAME}" * is_pandas(column)
        )
    return bool(columns) and not others


def _is_column(value: Any) -> bool:
    return isinstance(value, Array) or (is_pandas(value) and value.ndim == 1)


def check_not_columns(data: Any) -> None:
    """Refuse a short list of samples that looks like inputs and labels, such as `[x, y]`."""
    if type(data) not in (list, tuple) or not 2 <= len(data) <= _MOST_COLUMNS or _is_table(data):
        return
    for part in data:
        is_sequence = isinstance(part, Array | list | tuple | range) or is_pandas(part)
        if not (is_sequence and getattr(part, "ndim", None) != 0):
            return
    unlike = len({getattr(part, "ndim", None) for part in data}) > 1
    if len(set(map(len, data))) == 1 and (unlike or len(data[0]) > _LONG):
        raise TypeError(
            f"the data is a {type(data).__name__} of {len(data)} items of length {len(data[0])}, "
            "which could be columns or samples. For columns, such as inputs and labels, pass a "
            "tuple of tensors or arrays, as in (x, y), or list(zip(x, y)). For samples, pass "
            "dict(enumerate(data))."
        )
