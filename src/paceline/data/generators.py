"""The global generators of torch (CPU), NumPy and `random`: seeding, saving and restoring them."""

import ctypes
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_TORCH = torch.default_generator  # torch.manual_seed would also reseed every GPU, 100 times slower
_TWISTER_BYTES = 625 * 4  # 624 words and a position


class Generator(NamedTuple):
    """One library's global generator."""

    seed: Callable[[int], object]  # takes a 64-bit key
    draw: Callable[[], float]


# All three are Mersenne Twisters, and torch and NumPy start theirs alike from 32 bits. So torch
# takes the low half of a key and NumPy the high half, or they would draw the same numbers.
GENERATORS = (
    Generator(_TORCH.manual_seed, lambda: torch.rand((), dtype=torch.float64, device="cpu").item()),
    Generator(lambda key: np.random.seed(key >> 32), np.random.random),
    Generator(random.seed, random.random),
)


def seed_all(key: int) -> None:
    """Seed the three generators from one 64-bit key."""
    for generator in GENERATORS:
        generator.seed(key)


def save() -> tuple[Any, ...]:
    """The state of the three generators, for `restore`."""
    return _TORCH.get_state(), _save_numpy(), random.getstate()


def restore(state: tuple[Any, ...]) -> None:
    """Put the generators back as they were at `save`."""
    _TORCH.set_state(state[0])
    _restore_numpy(*state[1])
    random.setstate(state[2])


@contextmanager
def keyed(key: int) -> Iterator[None]:
    """Seed the generators for a block, and leave the caller's as they were."""
    state = save()
    try:
        seed_all(key)
        yield
    finally:
        restore(state)


def _save_numpy() -> tuple[Any, Any, float | None]:
    # np.random.get_state takes as long as reading a small batch, so copy the bytes instead.
    bits = get_bit_generator()
    if type(bits) is not np.random.MT19937:
        return bits, np.random.get_state(legacy=False), None
    words = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
    # Normal numbers are made in pairs. One that comes without moving the state was the spare.
    normal = np.random.standard_normal()
    spare = normal if words == ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES) else None
    _restore_numpy(bits, words, spare)
    return bits, words, spare


def _restore_numpy(bits: Any, state: Any, spare: float | None) -> None:
    set_bit_generator(bits)  # this also drops any spare
    if not isinstance(state, bytes):
        np.random.set_state(state)
    elif spare is None:
        ctypes.memmove(bits.ctypes.state_address, state, _TWISTER_BYTES)
    else:
        *words, position = memoryview(state).cast("I").tolist()
        np.random.set_state(("MT19937", words, position, 1, spare))  # type: ignore[arg-type]
