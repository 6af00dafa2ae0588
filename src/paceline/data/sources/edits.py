"""Noticing that a tensor may have been edited, so that rows gathered earlier are not used.

A tensor's version counter misses edits through `.data` and `.numpy()`, and an inference tensor has
none. But torch can mark a tensor's memory as copy-on-write, and takes the mark off as soon as
anything asks for a pointer to write through. With no second owner, nothing is ever copied.

The mark is private to torch, so it is used only where a self-test finds that it works.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch

_has_mark = getattr(torch._C, "_is_cow_tensor", lambda _: False)
# Where its storage lies. `data_ptr()` would take the mark off.
address_of = getattr(torch._C, "_data_address", torch.Tensor.data_ptr)


def watched_view(tensor: torch.Tensor) -> tuple[np.ndarray, Callable[[], bool]]:
    """`tensor.numpy()`, only for reading, and a function that says if it is surely unedited."""
    if not _passes_self_test():
        return tensor.numpy(), lambda: False
    view = _marked_view(tensor)
    return view, partial(_has_mark, view.base)


@cache
def _passes_self_test() -> bool:
    tensor = torch.zeros(2, device="cpu")
    with suppress(AttributeError, TypeError, RuntimeError):
        view = _marked_view(tensor)
        was_untouched = _has_mark(view.base)
        tensor.data.add_(1)
        return bool(was_untouched and not _has_mark(view.base) and view.all())
    return False


def _marked_view(tensor: torch.Tensor) -> np.ndarray:
    """Its memory gets the mark, unless others can write to it.

    A mark that was taken off is not put back while this view lives, so no edit can be hidden.
    """
    can_watch = _has_mark(tensor) or not _may_be_exported(tensor)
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
