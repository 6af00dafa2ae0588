"""Noticing that a tensor may have been edited, so that rows gathered earlier are not used.

A tensor's version counter misses edits through `.data` and `.numpy()`, and an inference tensor has
none. But torch can mark a tensor's memory as copy-on-write, and takes the mark off as soon as
anything asks for a pointer to write through. With no second owner, nothing is ever copied.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import torch

# Whether nothing can have written to this tensor's memory since `watched_view`.
is_untouched = torch._C._is_cow_tensor  # type: ignore[attr-defined]
# Where its storage lies. `data_ptr()` would take the mark off.
address_of = torch._C._data_address  # type: ignore[attr-defined]


def watched_view(tensor: torch.Tensor) -> np.ndarray:
    """`tensor.numpy()`, only for reading. Its memory gets the mark, unless others can write to it.

    A mark that was taken off is not put back while this view lives, so no edit can be hidden.
    """
    can_watch = is_untouched(tensor) or not _may_be_exported(tensor)
    view = tensor.numpy()
    if can_watch:
        with suppress(RuntimeError):  # from_numpy, shared memory or a file: others can write to it
            torch._lazy_clone(tensor)
    return view


def _may_be_exported(tensor: Any) -> bool:
    """Whether NumPy or DLPack may hold a pointer to its memory already."""
    storage, base = tensor.untyped_storage(), tensor._base
    others = torch._C._storage_Use_Count(storage._cdata) - 2  # than `storage` and this tensor
    # `.numpy()` leaves a storage not resizable for good, and its array is one of its owners.
    if not storage.resizable() and others > (base is not None):
        return True
    # DLPack holds a tensor, and no storage. Each view holds both its base and the storage.
    if base is not None and tensor._use_count() > 1:
        return True
    return bool((tensor if base is None else base)._use_count() - 1 > others)
