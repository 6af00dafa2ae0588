"""Seed each sample, but pay only for the generators that the user's code really uses.

The first batch is made with every generator seeded, and shows which are used. From then on the
others are only watched. If one has moved after a batch, it joins those in use and the batch is made
again. So the result is always that of seeding all of them.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from paceline.data import generators
from paceline.data.generators import SEEDS

T = TypeVar("T")
Seed = Callable[[int], object]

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
        self._used: set[int] = set()  # places in SEEDS
        self._seed: Seed | None = None
        self._learned = not repeatable
        if not repeatable:  # as when a transform may change a stream's sample in place
            self._adopt(set(range(len(SEEDS))))

    def run(self, make: Callable[[Seed | None], T]) -> T:
        """Call `make(seed)`, with None if no seeding is needed. The caller's generators stay."""
        saved = generators.save()
        untouched = False
        try:
            if not self._learned:
                return self._learn(make)
            while True:
                try:
                    result = make(self._seed)
                except Exception:
                    if not self._adopt(_moved(saved.marks)):
                        raise
                    continue
                moved = _moved(saved.marks) if len(self._used) < len(SEEDS) else self._used
                if not (moved and self._adopt(moved)):
                    untouched = not moved and saved.spare is None
                    return result
        finally:
            if not untouched:
                generators.restore(saved)

    def _adopt(self, moved: set[int]) -> bool:
        """Seed these generators from now on. Say whether any is new."""
        if moved <= self._used:
            return False
        self._used = self._used | moved
        first, *others = (SEEDS[number] for number in self._used)
        self._seed = (lambda key: (first(key), others[0](key))) if others else first
        if len(self._used) == len(SEEDS):
            self._seed = generators.seed_all
        return True

    def _learn(self, make: Callable[[Seed], T]) -> T:
        used: set[int] = set()
        marks = generators.marks()

        def seed(key: int) -> None:
            nonlocal marks
            used.update(_moved(marks))
            generators.seed_all(key)
            marks = generators.marks()

        with _noting_peeks(used):
            result = make(seed)
        self._adopt(used | _moved(marks))
        self._learned = True
        return result


def _moved(before: tuple[Any, ...]) -> set[int]:
    now = generators.marks()
    return set() if now == before else {n for n, mark in enumerate(now) if mark != before[n]}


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
