"""Stacking large samples, such as images, one by one as they are made.

Each is copied while it is in the processor's cache, and the next is made in the memory that it
frees. Keeping them all until the batch is collated takes twice the memory, and a tenth longer.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import torch

from paceline.data.collate import Allocate, Stacked

_LARGE = 2**16  # bytes in a field of one sample


class Stacker:
    """Collects `count` samples for `collate`, which makes the same batch of them as it would have.

    Where a large field is alike in all of them, each gets the one `Stacked` in its place.
    """

    def __init__(self, samples: list[Any], count: int, allocate: Allocate | None) -> None:
        self._samples, self._count, self._allocate = samples, count, allocate
        self._stacks: dict[Any, Stacked] = {}
        self._rows: dict[Any, list[Any]] = {}  # of each stack, as tensors or as arrays

    def add(self, sample: Any) -> None:
        if not self._samples:
            for name, value in _fields(sample).items():
                with suppress(Exception):  # collate will meet it again, and blame no sample
                    self._begin(name, value)
        if self._stacks and not self._copied(_fields(sample)):
            self._give_up()
        self._samples.append(_with(sample, self._stacks) if self._stacks else sample)

    def _begin(self, name: Any, value: Any) -> None:
        is_array = type(value) is np.ndarray
        if not ((is_array or _is_plain(value)) and value.nbytes >= _LARGE):
            return
        shape = self._count, *value.shape
        dtype = torch.from_numpy(np.empty(0, value.dtype)).dtype if is_array else value.dtype
        batch = self._allocate(shape, dtype) if self._allocate else None
        batch = torch.empty(shape, dtype=dtype, device="cpu") if batch is None else batch
        rows = list(batch.numpy() if is_array else batch.unbind())
        self._stacks[name], self._rows[name] = Stacked(batch), rows

    def _copied(self, fields: dict[Any, Any]) -> bool:
        for name, rows in self._rows.items():
            row, value = rows[len(self._samples)], fields.get(name)
            if not _is_like(value, row):
                return False
            if type(row) is np.ndarray:
                row[...] = value
            else:
                row.copy_(value)
        return True

    def _give_up(self) -> None:
        """Give the samples their values back, for `collate` to convert them or to refuse them."""
        for place, sample in enumerate(self._samples):
            own = {name: rows[place] for name, rows in self._rows.items()}
            self._samples[place] = _with(sample, own)
        self._stacks = {}


def _is_plain(value: Any) -> bool:
    if type(value) is not torch.Tensor or value.is_nested or value.layout is not torch.strided:
        return False
    return (
        value.is_cpu and value.is_contiguous() and not (value.requires_grad or value.is_quantized)
    )


def _is_like(value: Any, row: Any) -> bool:
    if type(value) is not type(row):
        return False
    # torch.stack keeps channels last, and the rounding of a convolution depends on that.
    if type(row) is torch.Tensor and not (_is_plain(value) and value.stride() == row.stride()):
        return False
    return bool(value.dtype == row.dtype and value.shape == row.shape)


def _fields(sample: Any) -> dict[Any, Any]:
    if type(sample) in (tuple, list):
        return dict(enumerate(sample))
    return sample if type(sample) is dict else {None: sample}


def _with(sample: Any, fields: dict[Any, Any]) -> Any:
    """A copy of the sample, with these fields in place of its own."""
    if type(sample) in (tuple, list):
        return [fields.get(place, value) for place, value in enumerate(sample)]
    return sample | fields if type(sample) is dict else fields[None]
