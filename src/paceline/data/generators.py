"""The global generators of torch (CPU), NumPy and `random`: seeding, saving and restoring them.

NumPy's `get_state` and `set_state` take longer than reading a small batch. So its Mersenne Twister
is copied as plain memory, from the address that it publishes, if that holds what it reports.
"""

import ctypes
import random
from _random import Random as _PythonTwister
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_TORCH = torch.default_generator  # torch.manual_seed would also reseed every GPU, 100 times slower
_PYTHON: Any = random.seed.__self__  # type: ignore[attr-defined]
_GLOBALS = {"torch": _TORCH, "numpy": np.random.mtrand._rand, "random": _PYTHON}


def global_name(value: Any) -> str | None:
    """The library whose global generator this is, if it is one."""
    return next((name for name, generator in _GLOBALS.items() if value is generator), None)


def global_named(name: str) -> Any:
    return _GLOBALS[name]


def _checked_memory(address: int, expected: list[int]) -> memoryview | None:
    """The memory at this address, if it holds just these 32-bit words."""
    memory = memoryview((ctypes.c_char * (4 * len(expected))).from_address(address)).cast("B")
    return memory if memory.cast("I").tolist() == expected else None


@lru_cache(maxsize=1)
def _numpy_words(bits: Any) -> memoryview | None:
    if type(bits) is not np.random.MT19937:  # the user has given NumPy another kind
        return None
    state = bits.state["state"]
    return _checked_memory(bits.ctypes.state_address, [*state["key"].tolist(), state["pos"]])


_seed_torch, _seed_numpy, _seed_python = _TORCH.manual_seed, np.random.seed, _PythonTwister.seed


def seed_all(key: int) -> None:
    """Seed the three generators from one 64-bit key."""
    _seed_torch(key)
    # torch and NumPy start alike from 32 bits. torch takes the low half of a key, so NumPy must
    # take the high half, or both would draw the same numbers.
    _seed_numpy(key >> 32)
    _seed_python(_PYTHON, key)
    _PYTHON.gauss_next = None


class Saved(NamedTuple):
    """The three generators at one moment. NumPy's state is bytes if it was copied as memory."""

    torch: torch.Tensor
    bits: Any  # NumPy's bit generator
    numpy: Any
    python: Any


def save() -> Saved:
    """Take the state, for `restore`. NumPy's spare normal number may be gone until then."""
    bits = get_bit_generator()
    return Saved(_TORCH.get_state(), bits, _numpy_state(bits), _PYTHON.getstate())


def _numpy_state(bits: Any) -> Any:
    if (memory := _numpy_words(bits)) is None:
        return np.random.get_state(legacy=False)
    # Normal numbers are made in pairs, and NumPy may hold one back, outside this memory.
    before, normal = memory.tobytes(), np.random.standard_normal()
    if memory.tobytes() == before:  # it came without a draw, so it was the spare
        *words, position = memory.cast("I").tolist()
        return "MT19937", words, position, 1, normal
    np.random.standard_normal()  # uses up the spare that this look has made
    memory[:] = before
    return before


def restore(saved: Saved) -> None:
    """Put the generators back as they were at `save`."""
    _TORCH.set_state(saved.torch)
    _PYTHON.setstate(saved.python)
    set_bit_generator(saved.bits)  # this also drops any spare
    if isinstance(saved.numpy, bytes):
        _numpy_words(saved.bits)[:] = saved.numpy  # type: ignore[index]
    else:
        np.random.set_state(saved.numpy)


@contextmanager
def kept() -> Iterator[None]:
    """Put the generators back after the block, as they were before it."""
    restore(saved := save())
    try:
        yield
    finally:
        restore(saved)


@contextmanager
def keyed(key: int) -> Iterator[None]:
    """Seed the generators for a block, and leave the caller's as they were."""
    saved = save()
    try:
        seed_all(key)
        yield
    finally:
        restore(saved)
