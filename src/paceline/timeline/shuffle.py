"""The keyed shuffle. Changing any constant here changes the sample order of stored runs."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from math import isqrt
from typing import TypeVar

import numpy as np

from paceline.timeline.checks import Indices
from paceline.timeline.keys import Words, mix, words

T = TypeVar("T")

VERSION = 1
_LARGEST_TABLE = 2**18
_ROUNDS = 6


class Permutation:
    """A random order of `range(size)` that can be read at any position.

    A small one sorts its positions by their keys, which is uniform at every size. A large one is
    a Feistel network, computed position by position in constant memory.
    """

    def __init__(self, size: int, key: int) -> None:
        self._size = size
        self._key = key

    def between(self, start: int, stop: int) -> Indices:
        """The values at the positions from `start` up to `stop`."""
        if self._size <= _LARGEST_TABLE:
            return self._table[start:stop]
        return self._walk(self._encrypt, np.arange(start, stop, dtype=np.uint64))

    def positions_of(self, values: Indices) -> Indices:
        """The position of each of these values: the inverse of `between`."""
        if self._size <= _LARGEST_TABLE:
            positions = np.empty(self._size, np.int64)
            positions[self._table] = np.arange(self._size)
            return positions[values]
        return self._walk(self._decrypt, values.astype(np.uint64))

    def _walk(self, network: Callable[[Words], Words], given: Words) -> Indices:
        # The network permutes a square a little larger than `size`. Walking on from a value
        # outside the range, until it is inside, keeps the map one to one.
        values = network(given)
        while (outside := np.flatnonzero(values >= self._size)).size:
            values[outside] = network(values[outside])
        return values.astype(np.int64)

    @cached_property
    def _table(self) -> Indices:
        # Keys never tie, so the result does not depend on NumPy's sorting algorithm. A radix sort
        # of their top bits leaves little for the second, and both take a third as long as one.
        keys = words(self._key, 0, self._size)
        rough = np.argsort((keys >> 48).astype(np.uint16), kind="stable")
        keys = keys.take(rough)
        return rough.take(np.argsort(keys, kind="stable")).astype(np.int64, copy=False)

    def _encrypt(self, positions: Words) -> Words:
        side = isqrt(self._size - 1) + 1
        left = positions // side
        right = positions - left * side
        for number in range(_ROUNDS):
            total = left + self._shift(number, right, side)
            # Unsigned subtraction wraps, so this is `total % side` without a division.
            left, right = right, np.minimum(total, total - side)
        return left * side + right

    def _decrypt(self, values: Words) -> Words:
        side = isqrt(self._size - 1) + 1
        left, right = values // side, values % side
        for number in reversed(range(_ROUNDS)):
            left, right = (right + side - self._shift(number, left, side)) % side, left
        return left * side + right

    def _shift(self, number: int, half: Words, side: int) -> Words:
        return (mix(mix(self._key, number), half) >> 32) * side >> 32  # type: ignore[return-value]


def shuffle_buffer(items: Iterable[T], size: int, key: int) -> Iterator[T]:
    """Shuffle a stream as far as a buffer of `size` items can."""
    buffer: list[T] = []
    for position, item in enumerate(items):
        if position < size:
            buffer.append(item)
        else:
            slot = mix(key, position) % size
            yield buffer[slot]
            buffer[slot] = item
    for slot in Permutation(len(buffer), key).between(0, len(buffer)):
        yield buffer[slot]
