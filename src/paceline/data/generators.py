"""The global generators of torch (CPU), NumPy and `random`: seeding, saving and restoring them.

All three are Mersenne Twisters. The official ways to copy the state of NumPy's and of Python's take
longer than reading a small batch, so their 624 words and a position are copied as plain memory.
"""

import ctypes
import random
from _random import Random as _PythonTwister
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_TORCH = torch.default_generator  # torch.manual_seed would also reseed every GPU, 100 times slower
_PYTHON: random.Random = random.seed.__self__  # type: ignore[attr-defined]
_TorchState = ctypes.c_char * _TORCH.get_state().nbytes


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


# All that follows the header of CPython's generator is its position and its words.
_PYTHON_WORDS = _memory(
    id(_PYTHON) + object.__basicsize__, _PythonTwister.__basicsize__ - object.__basicsize__
)


@lru_cache(maxsize=1)
def _numpy_words(bits: Any) -> memoryview | None:
    """None if the user has given NumPy another kind of generator."""
    return _memory(bits.ctypes.state_address, 625 * 4) if type(bits) is np.random.MT19937 else None


def _seed_numpy(key: int) -> None:
    # torch and NumPy start alike from 32 bits. torch takes the low half of a key, so NumPy must
    # take the high half, or both would draw the same numbers.
    np.random.seed(key >> 32)


SEEDS: tuple[Callable[[int], object], ...] = (_TORCH.manual_seed, _seed_numpy, random.seed)


def seed_all(key: int) -> None:
    """Seed the three generators from one 64-bit key. It is `SEEDS`, unrolled for speed."""
    _TORCH.manual_seed(key)
    np.random.seed(key >> 32)
    _PythonTwister.seed(_PYTHON, key)
    _PYTHON.gauss_next = None  # type: ignore[attr-defined]


class Saved(NamedTuple):
    """The three generators at one moment."""

    marks: tuple[Any, ...]  # equal for a generator that has not moved
    tensor: torch.Tensor
    bits: Any
    spare: float | None  # normal numbers are made in pairs, and NumPy may hold one back


def marks(tensor: torch.Tensor | None = None) -> tuple[Any, ...]:
    """For each generator, something that changes whenever it is seeded or drawn from."""
    tensor = _TORCH.get_state() if tensor is None else tensor
    words = _numpy_words(get_bit_generator())
    return (
        _TorchState.from_address(tensor.data_ptr()).raw,
        repr(np.random.get_state(legacy=False)) if words is None else words.tobytes(),
        (_PYTHON_WORDS.tobytes(), _PYTHON.gauss_next),  # type: ignore[attr-defined]
    )


def save() -> Saved:
    """Take the state, for `restore`. NumPy's spare number is gone until then."""
    tensor, bits = _TORCH.get_state(), get_bit_generator()
    before, words = marks(tensor), _numpy_words(bits)
    if words is None:
        return Saved(before, tensor, (bits, np.random.get_state(legacy=False)), None)
    normal = np.random.standard_normal()
    if words.tobytes() == before[1]:  # it came without a draw, so it was the spare
        return Saved(before, tensor, bits, normal)
    np.random.standard_normal()  # uses up the spare that this look has made
    words[:] = before[1]
    return Saved(before, tensor, bits, None)


def restore(saved: Saved) -> None:
    """Put the generators back as they were at `save`."""
    _, twister, (python, _PYTHON.gauss_next) = saved.marks  # type: ignore[attr-defined]
    _PYTHON_WORDS[:] = python
    _TORCH.set_state(saved.tensor)
    if isinstance(saved.bits, tuple):
        set_bit_generator(saved.bits[0])
        np.random.set_state(saved.bits[1])
        return
    set_bit_generator(saved.bits)  # this also drops any spare
    if saved.spare is None:
        _numpy_words(saved.bits)[:] = twister  # type: ignore[index]
    else:
        *words, position = memoryview(twister).cast("I").tolist()
        np.random.set_state(("MT19937", words, position, 1, saved.spare))  # type: ignore[arg-type]


@contextmanager
def keyed(key: int) -> Iterator[None]:
    """Seed the generators for a block, and leave the caller's as they were."""
    saved = save()
    try:
        seed_all(key)
        yield
    finally:
        restore(saved)
