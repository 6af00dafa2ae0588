"""From samples to a batch, and from one batch to another of the same structure."""

import dataclasses
from array import array
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from copy import copy
from functools import partial
from operator import setitem
from typing import Any, Literal

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

# Offers memory to make a tensor of a batch in, to save a copy: a worker's slot, or pinned memory.
Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor | None]

IGNORED = -100  # the ignore_index of torch's cross_entropy


def fields(value: Any) -> dict[Any, Any] | None:
    """The parts of a list, tuple, mapping or dataclass by their names; None for anything else."""
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuild(like: Any, parts: dict[Any, Any]) -> Any:
    """A container of the same kind as `like`, with other parts. The inverse of `fields`."""
    if isinstance(like, list | tuple):
        return type(like)(**parts) if hasattr(like, "_fields") else type(like)(parts.values())
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return parts
    container = copy(like)
    put: Any = setitem if isinstance(like, Mapping) else object.__setattr__  # it may be frozen
    for name, part in parts.items():
        put(container, name, part)
    return container


def collate(samples: Sequence[Any], allocate: Allocate | None = None) -> Any:
    """What torch's default_collate gives, sooner, and for dataclasses too."""
    first = samples[0]
    kind = type(first)
    if (
        kind is torch.Tensor
        and first.layout in (torch.strided, torch.sparse_coo)
        and not first.is_nested
    ):
        # Samples that differ in type or layout get what torch makes of them, wherever they are.
        if allocate and all(s.dtype == first.dtype and _plain(s) for s in samples):
            return torch.stack(
                tuple(samples), out=allocate((len(samples), *first.shape), first.dtype)
            )
        return torch.stack(tuple(samples))
    if kind is int:
        try:
            return torch.frombuffer(array("q", samples), dtype=torch.int64)
        except TypeError:  # some are floats
            return torch.tensor(samples)
    if isinstance(first, np.ndarray | np.generic) and not isinstance(first, str | bytes):
        stacked = native(np.stack(samples) if first.ndim else np.array(samples))
        return torch.from_numpy(stacked) if stacked.dtype.kind in "biufc" else stacked.tolist()
    if kind is tuple or kind is list:
        return [collate(column, allocate) for column in _columns(samples)]
    return _by_field(samples, lambda _, column: collate(column, allocate))


def native(array: Any) -> np.ndarray:
    """The same values in the layout and byte order that torch can take."""
    return np.asarray(
        array, array.dtype.newbyteorder("=") if not array.dtype.isnative else None, "C"
    )


def lengths_differ(samples: Sequence[Any]) -> bool:
    """Whether the samples hold sequences that `pad_collate` would bring to one length."""
    if all(map(_is_sequence, samples)):
        return len(set(map(len, samples))) > 1
    parts = [fields(sample) or {} for sample in samples]
    common = [name for name in parts[0] if all(name in part for part in parts)] if parts else []
    return any(lengths_differ([part[name] for part in parts]) for name in common)


def copied(value: Any) -> Any:
    """A copy of the containers, tensors and arrays in a value. Other objects stay shared."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy("K")
    if type(value) in (list, tuple, dict) or dataclasses.is_dataclass(type(value)):
        return rebuild(value, {name: copied(part) for name, part in (fields(value) or {}).items()})
    return value


def _plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.is_cpu and not tensor.is_sparse
    return is_dense and tensor.is_contiguous() and not tensor.requires_grad


def _columns(samples: Sequence[Any]) -> Any:
    if len(lengths := set(map(len, samples))) > 1:
        raise ValueError(f"the samples hold lists of lengths {min(lengths)} to {max(lengths)}")
    return zip(*samples, strict=True)


def _by_field(samples: Sequence[Any], join: Callable[[Any, Sequence[Any]], Any]) -> Any:
    first = samples[0]
    if (names := fields(first)) is None:
        is_numpy = isinstance(first, np.ndarray | np.generic) and not isinstance(first, str | bytes)
        return collate(samples) if is_numpy else default_collate(samples)  # type: ignore[arg-type]
    parts: list[Any] = [sample if type(sample) is dict else fields(sample) for sample in samples]
    for place, part in enumerate(parts):
        if part is not None and part.keys() != names.keys():
            name = min(part.keys() ^ names.keys(), key=str)
            has, lacks = (0, place) if name in names else (place, 0)
            raise ValueError(
                f"sample {has} of the batch has the field {name!r}, and sample {lacks} lacks it; "
                "give all samples the same fields, or pass a collate of your own"
            )
    joined = {name: join(name, [part[name] for part in parts]) for name in names}
    return rebuild([] if type(first) is tuple else first, joined)


def pad_collate(
    pad_value: float | Mapping[Any, float] | None = None,
    *,
    side: Literal["right", "left"] = "right",
) -> Callable[[Sequence[Any]], Any]:
    """A `collate` that pads sequences to the longest in the batch.

    A sequence is a tensor, an array or a list of numbers, anywhere in the sample.

    Args:
        pad_value: A number, or a dict by field name or position. Where it gives none, class
            indices named `labels` or `*_labels` are padded with -100, and all else with 0. A plain
            number does not apply to an `attention_mask`.
        side: Where the padding goes. A language model that generates text needs it on the "left".

    >>> pad_collate(-1)([([5, 6, 7], 0), ([8], 1)])
    [tensor([[ 5,  6,  7],
            [ 8, -1, -1]]), tensor([0, 1])]
    >>> pad_collate({"ids": 9}, side="left")([{"ids": [5, 6]}, {"ids": [8]}])["ids"].tolist()
    [[5, 6], [9, 8]]
    """
    pad_value = {} if pad_value is None else pad_value
    for value in pad_value.values() if isinstance(pad_value, Mapping) else [pad_value]:
        if not (isinstance(value, Mapping) or hasattr(value, "__float__")):
            raise TypeError(f"pad_value holds {value!r}; it must be a number, or a dict of numbers")
    if not (isinstance(side, str) and side in ("right", "left")):
        raise ValueError(f'side is {side!r}; it must be "right" or "left"')
    return partial(_pad, pad_value, side, None)


def padding_of(name: Any) -> int:
    """What a field of class indices is padded with, where the user gives no value."""
    return IGNORED if str(name).rpartition("_")[2] == "labels" else 0


def _pad(pad_value: Any, side: str, name: Any, samples: Sequence[Any]) -> Any:
    """`name` is that of the field which `samples` are the values of."""
    by_name = isinstance(pad_value, Mapping)
    is_sequence = all(map(_is_sequence, samples))
    if by_name:
        names = {} if is_sequence else fields(samples[0]) or {}
        if unknown := [each for each in pad_value if each not in names]:
            has = f"the fields {list(names)}" if names else "no fields"
            whose = "a sample" if name is None else f"a sample's {name!r}"
            raise ValueError(f"pad_value names {unknown[0]!r}, but {whose} has {has}")
    if is_sequence:
        rows = [
            torch.as_tensor(native(s).copy() if isinstance(s, np.ndarray) else s) for s in samples
        ]
        if rows[0].is_sparse and len({row.shape for row in rows}) == 1:
            return torch.stack(rows)
        dtype = max(rows, key=lambda row: (len(row) > 0, row.is_floating_point())).dtype
        if by_name:
            pad_value = padding_of(name) if dtype in (torch.int64, torch.int32) else 0
        return pad_sequence([row.to(dtype) for row in rows], True, pad_value, side)
    if isinstance(samples[0], list) and all(isinstance(part, str) for part in samples[0]):
        return list(samples)

    def pad_field(name: Any, column: Sequence[Any]) -> Any:
        own = 0 if str(name).endswith("attention_mask") else pad_value
        return _pad(pad_value.get(name, {}) if by_name else own, side, name, column)

    return _by_field(samples, pad_field)


def _is_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biufc"
    if isinstance(value, torch.Tensor):
        return value.ndim > 0
    return isinstance(value, list) and all(isinstance(x, int | float | np.number) for x in value)


def emptied(batch: Any) -> Any:
    """A batch of the same structure with no samples in it."""
    parts = fields(batch)
    if parts is None:
        return batch[:0] if isinstance(batch, torch.Tensor | np.ndarray) and batch.ndim else batch
    if isinstance(batch, list | tuple) and all(isinstance(part, str | bytes) for part in batch):
        return batch[:0]
    return rebuild(batch, {name: emptied(part) for name, part in parts.items()})
