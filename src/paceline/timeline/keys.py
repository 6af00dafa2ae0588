"""Random keys as hashes of (seed, purpose, epoch, position).

Every stored run depends on these exact bits, and golden tests pin them.
"""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import chain, count
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]
Position = TypeVar("Position", int, Words)

_MASK = 2**64 - 1


def key(seed: int, purpose: str, *where: int) -> int:
    """A 64-bit key that shares nothing with the key of any other arguments."""
    text = " ".join(map(str, (seed, purpose, *where)))
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "little")


def mix(key: int, position: Position) -> Position:
    """The key of one position under `key`, or of each in an array. No two positions collide."""
    # The constants and shifts are those of SplitMix64 (Steele, Lea and Flood, 2014).
    z: Any = (position * 0x9E3779B97F4A7C15 & _MASK) ^ key
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & _MASK
    mixed: Position = z ^ z >> 31
    return mixed


def words(key: int, start: int, stop: int) -> Words:
    """The keys of the positions from `start` up to `stop`."""
    return mix(key, np.arange(start, stop, dtype=np.uint64))


def onward(key: int, start: int) -> Iterator[int]:
    """The key of each position from `start` on. Many at once are far cheaper than one by one."""
    return chain.from_iterable(words(key, at, at + 256).tolist() for at in count(start, 256))


def uniform(key: int, start: int, stop: int) -> NDArray[np.float64]:
    """A number in [0, 1) for each position from `start` up to `stop`."""
    return (words(key, start, stop) >> 11) * 2.0**-53


def digest(*arrays: NDArray[np.generic]) -> str:
    """A short name for the contents of arrays, to tell on resume whether they changed."""
    hashed = blake2b(digest_size=6)
    for array in arrays:
        hashed.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
    return hashed.hexdigest()
