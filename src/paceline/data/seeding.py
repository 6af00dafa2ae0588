"""Seed each sample, but pay only for the generators that the user's code really uses.

The first batch is made with every generator seeded, and shows which are used. From then on the
others are parked at a known state for each batch. If one has moved afterwards, it joins those in
use and the batch is made again. So the result is always that of seeding all of them.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch

from paceline.data import generators
from paceline.data.generators import GENERATORS, Generator

T = TypeVar("T")
Seed = Callable[[int], object]

_PARKED = 0x5EED_FACE_0DD_BA11

# Code can depend on a generator and leave it where it was, as under torch.random.fork_rng.
_PEEKS = (
    (0, torch, "get_rng_state"),
    (0, torch, "initial_seed"),
    (0, torch.random, "get_rng_state"),
    (0, torch.random, "initial_seed"),
    (1, np.random, "get_state"),
    (2, random, "getstate"),
)


class Seeder:
    """Runs code that calls `seed(key)` before each sample, and learns what that has to do."""

    def __init__(self, *, repeatable: bool) -> None:
        # Work that cannot be done twice, as a transform may change a stream's sample in place,
        # always gets every generator.
        self._used: set[int] | None = None if repeatable else set(range(len(GENERATORS)))

    def run(self, make: Callable[[Seed | None], T]) -> T:
        """Call `make(seed)`, with None if no seeding is needed. The caller's generators stay."""
        state = generators.save()
        try:
            if self._used is None:
                return self._learn(make)
            while True:
                parked = [n for n in range(len(GENERATORS)) if n not in self._used]
                for number in parked:
                    GENERATORS[number].seed(_PARKED)
                try:
                    result = make(_seeding(tuple(sorted(self._used))))
                except Exception:
                    if not self._adopt(parked):
                        raise
                else:
                    if not self._adopt(parked):
                        return result
        finally:
            generators.restore(state)

    def _adopt(self, parked: list[int]) -> bool:
        moved = {n for n in parked if GENERATORS[n].draw() != _parked_draw(n)}
        self._used = (self._used or set()) | moved
        return bool(moved)

    def _learn(self, make: Callable[[Seed], T]) -> T:
        used: set[int] = set()
        keys: list[int] = []

        def seed(key: int) -> None:
            for number, generator in enumerate(GENERATORS):
                if keys and number not in used and _moved(generator, keys[-1]):
                    used.add(number)
                generator.seed(key)
            keys.append(key)

        with _noting_peeks(used):
            result = make(seed)
        seed(_PARKED)  # looks at what followed the last key
        self._used = used
        return result


def _moved(generator: Generator, key: int) -> bool:
    drawn = generator.draw()
    generator.seed(key)
    return drawn != generator.draw()


@cache
def _parked_draw(number: int) -> float:
    GENERATORS[number].seed(_PARKED)
    return GENERATORS[number].draw()


@cache
def _seeding(used: tuple[int, ...]) -> Seed | None:
    seeds = [GENERATORS[number].seed for number in used]
    if len(seeds) < 2:
        return seeds[0] if seeds else None
    return lambda key: [seed(key) for seed in seeds]


@contextmanager
def _noting_peeks(used: set[int]) -> Iterator[None]:
    def noting(number: int, peek: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            used.add(number)
            return peek(*args, **kwargs)

        return noted

    originals = [getattr(module, name) for _, module, name in _PEEKS]
    for (number, module, name), peek in zip(_PEEKS, originals, strict=True):
        setattr(module, name, noting(number, peek))
    try:
        yield
    finally:
        for (_, module, name), peek in zip(_PEEKS, originals, strict=True):
            setattr(module, name, peek)
