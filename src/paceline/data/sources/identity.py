"""The arrays and files that data is made of, and what tells them from other arrays and files."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from paceline.data.collate import fields
from paceline.data.digest import checksum
from paceline.data.sources.arrays import Array, is_pandas
from paceline.data.sources.combined import Mix, Zip, leaves_of
from paceline.data.sources.subsets import without_subsets

_MOST_COLUMNS = 256  # a longer tuple or dict holds samples


def files_of(data: Any) -> dict[str, str]:
    """By path, the identity of each `Shards` that the data is or holds. It reads no sample."""
    return {path: identity for path, part in _members(data) if (identity := _identity(part))}


def checksums(data: Any) -> dict[str, str]:
    """By path, that identity, and the dtype, shape and checksum of each array."""
    found = {}
    for path, part in _members(data):
        if isinstance(part, list) and part and all(type(x) in (int, float) for x in part):
            part = np.array(part)  # labels, or a Subset's indices
        elif is_pandas(part) and part.ndim == 1:
            part = part.to_numpy()
        if text := checksum(part) if isinstance(part, Array) else _identity(part):
            found[path or "data"] = text
    return found


def warn_if_order_is_lost(data: Any) -> None:
    """Large files are quick to read only in their own order, which a wrapper hides."""
    is_combined = isinstance(data, Mix | Zip)
    for source in [leaf for *_, leaf in leaves_of(data)] if is_combined else [data]:
        wrapper = without_subsets(source)[0]
        for _, part in () if hasattr(type(wrapper), "_order") else _members(wrapper):
            if hasattr(type(part), "_is_slow_out_of_order") and part._is_slow_out_of_order():
                kind = type(part).__name__
                warnings.warn(
                    f"a {kind} inside a {type(wrapper).__name__} is not shuffled by blocks, so a "
                    f"whole block is fetched for every few samples; give the plan the {kind} "
                    "itself, and change its samples with Plan(transform=...)",
                    stacklevel=3,
                )
                return


def _identity(part: Any) -> str | None:
    return part._identity() if hasattr(type(part), "_identity") else None


def _members(data: Any, path: str = "", outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The data, and all that it wraps: sources, columns, and the attributes of a dataset."""
    if id(data) in outer:
        return
    yield path, data
    if isinstance(data, Subset):  # a split of the data leaves its path as it is
        yield f"{path}.indices".lstrip("."), data.indices
        yield from _members(data.dataset, path, (*outer, id(data)))
    else:
        for name, part in _parts(data).items():
            yield from _members(part, f"{path}.{name}".lstrip("."), (*outer, id(data)))


def _parts(data: Any) -> dict[Any, Any]:
    if isinstance(data, Mix | Zip):
        return data._sources
    if isinstance(data, ConcatDataset):
        return dict(enumerate(data.datasets))
    columns = data.tensors if isinstance(data, TensorDataset) else data
    if isinstance(columns, tuple | dict) and len(columns) <= _MOST_COLUMNS:
        named = (fields(columns) or {}).items()
        return {
            f"column {name}" if isinstance(name, int) else name: column
            for name, column in named
            if isinstance(column, Array) or is_pandas(column)
        }
    if is_pandas(data):
        return dict(data.items()) if data.ndim > 1 else {}
    if isinstance(data, Array) or _identity(data) or not hasattr(type(data), "__getitem__"):
        return {}
    return dict(getattr(data, "__dict__", {}))
