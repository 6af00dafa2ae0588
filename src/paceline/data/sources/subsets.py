"""Seeing through torch's `Subset`, so that what lies under it is read in the quickest way."""

from typing import Any

import numpy as np
from torch.utils.data import Subset

from paceline.timeline.checks import Indices

Subsets = list[Subset[Any]]  # from the outermost inwards


def without_subsets(data: Any) -> tuple[Any, Subsets]:
    """What lies under any `Subset`, and those that were taken off."""
    subsets = []
    while is_plain(data, Subset):
        subsets.append(data)
        data = data.dataset
    return data, subsets


def under(subsets: Subsets, indices: Indices) -> Indices:
    """Where these samples lie in the data, by the indices that the subsets have now."""
    for subset in subsets:
        if isinstance(chosen := subset.indices, list | tuple | range):
            indices = np.array([chosen[index] for index in indices.tolist()], np.int64)
        else:
            indices = np.asarray(chosen)[indices].astype(np.int64, copy=False)
    return indices


def is_plain(data: Any, kind: type) -> bool:
    """Whether it is a `kind`, and no subclass has changed how it is read."""
    return isinstance(data, kind) and all(
        getattr(type(data), name, None) is getattr(kind, name, None)
        for name in ("__getitem__", "__getitems__", "__len__", "set_epoch")
    )
