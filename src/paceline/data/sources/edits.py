"""Noticing that a tensor may have been edited, so that rows gathered earlier are not used.

A tensor's version counter misses edits through `.data` and `.numpy()`, and an inference tensor has
none. But torch can mark a tensor's memory as copy-on-write, and takes the mark off as soon as
anything asks for a pointer to write through. With no second owner, nothing is ever copied.
"""

from contextlib import suppress

import numpy as np
import torch

# Whether nothing can have written to this tensor's memory since `watched_view`.
is_untouched = torch._C._is_cow_tensor  # type: ignore[attr-defined]
# Where its storage lies. `data_ptr()` would take the mark off.
address_of = torch._C._data_address  # type: ignore[attr-defined]


def watched_view(tensor: torch.Tensor) -> np.ndarray:
    """`tensor.numpy()`, only for reading. Its memory gets the mark, unless NumPy can write to it.

    A mark that was taken off is not put back while this view lives, so no edit can be hidden.
    """
    can_watch = is_untouched(tensor) or not _may_have_array(tensor)
    view = tensor.numpy()
    if can_watch:
        with suppress(RuntimeError):  # from_numpy, shared memory or a file: others can write to it
            torch._lazy_clone(tensor)
    return view


def _may_have_array(tensor: torch.Tensor) -> bool:
    """`.numpy()` leaves a storage not resizable for good, and its array is one of its owners."""
    storage = tensor.untyped_storage()
    known = 2 + (tensor._base is not None)  # `storage`, the tensor, and what that is a view of
    return not storage.resizable() and torch._C._storage_Use_Count(storage._cdata) > known
