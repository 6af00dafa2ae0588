"""One thread for the user's code, as in a worker: a sum over more threads rounds differently."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from paceline.torch_private import native_library


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit OpenMP, BLAS and torch's own MKL for a block.

    `torch.set_num_threads` would change how MKL works from then on, and with it the training.
    """
    torch.get_num_threads()  # at its first use, torch sets the threads up
    counts = [(pool, pool.get_num_threads()) for pool in _pools(len(sys.modules))]
    counts = [(pool, count) for pool, count in counts if count and count > 1]
    for pool, _ in counts:
        pool.set_num_threads(1)
    mkl = _mkl_setter()
    before = mkl and mkl(1)
    try:
        yield
    finally:
        if mkl:
            mkl(before)
        for pool, count in counts:
            pool.set_num_threads(count)


@lru_cache(maxsize=1)
def _pools(modules: int) -> list[Any]:
    """The thread pools that are loaded. An import may bring another, hence the argument."""
    return list(ThreadpoolController().lib_controllers)


@cache
def _mkl_setter() -> Any:
    """MKL is linked into torch, where threadpoolctl does not see it. It returns the old count."""
    return getattr(ctypes.CDLL(native_library()), "MKL_Set_Num_Threads_Local", None)
