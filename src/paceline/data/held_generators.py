"""Generators that the user's objects hold, as albumentations' do: finding and seeding them."""

import random
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator

from paceline.data import generators
from paceline.data.contents import GENERATORS, SAMPLED, SCALARS, Reference, namespace, nearest, walk
from paceline.timeline.keys import key, mix
from paceline.timeline.not_exact import NotExact

_MOST_GENERATORS = 1024  # each is seeded for every sample
_MOST_WATCHED = 128  # places that are looked at around every batch
_MOST_MOVES = 3  # a place that keeps changing is a cache or a counter, and is watched no more
_DATA = (*SCALARS, np.ndarray, torch.Tensor)


class _Handle(NamedTuple):
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


class HeldGenerators:
    """The generators within some named objects. Each has a key of its own, made from its path."""

    def __init__(self, **roots: Any) -> None:
        self._roots = roots
        self._found: dict[str, Any] = {}
        self._left_alone: set[str] = set()
        self._moves: Counter[str] = Counter()
        self.search()

    def seed(self, key: int) -> None:
        """Seed them, and the global generators."""
        generators.seed_all(key)
        for own, handle in self._handles:
            handle.seed(mix(key, own))

    def save(self) -> Any:
        """Their state and that of the global generators, for `restore`."""
        return generators.save(), [(h.set_state, h.get_state()) for _, h in self._handles]

    def restore(self, saved: Any) -> None:
        generators.restore(saved[0])
        for set_state, state in saved[1]:
            set_state(state)

    @contextmanager
    def keyed(self, key: int) -> Iterator[None]:
        """Seed all generators for a block, and leave them as they were: the loop may share one."""
        saved = self.save()
        try:
            self.seed(key)
            yield
        finally:
            self.restore(saved)

    def find_new(self, *, again: bool = False) -> str | None:
        """Take in generators that have been made since the last look, and name one of them.

        Those that are replaced `again` are made for each sample, and are left to their maker.
        """
        moved = [
            path for path, get, owner, name, old in self._places if get(owner, name) is not old
        ]
        moved += [path for path, part, size in self._sizes if len(part) != size]
        if not moved:
            return None
        before = self._found
        self._moves.update(moved)
        self.search()
        new = {path for path, one in self._found.items() if before.get(path) is not one}
        if again and (remade := new & before.keys()):
            self._left_alone |= remade
            self.search()
        return min(new - self._left_alone, default=None)

    def search(self) -> None:
        """Look through everything again."""
        found: dict[int, tuple[int, str, Any]] = {}
        holders: list[Reference] = []
        others: list[Reference] = []  # through which a generator may yet come
        sized: list[tuple[str, Any]] = []

        def visit(place: Reference) -> bool | None:
            path, value = place.path, place.value
            if issubclass(type(value), GENERATORS):
                if path in self._left_alone or not _can_be_keyed(value):
                    return False
                holders.append(place)
                value = value.bit_generator if isinstance(value, np.random.Generator) else value
                ours = len(path), path, value
                found[id(value)] = min(found.get(id(value), ours), ours, key=lambda way: way[:2])
                return True
            if value is not None and issubclass(type(value), _DATA):
                return False
            inside = value if type(value) in (list, dict) else namespace(value)
            if type(value).__module__ == "datasets.iterable_dataset":
                # Hugging Face draws from copies of these, and `take` and `skip` rely on them.
                self._left_alone.update(f"{path}.{name}" for name in inside or ())
            if self._moves[path] < _MOST_MOVES and ".__class__" not in path:
                others.append(place)
                if inside is not None and (inside is not value or len(value) <= SAMPLED):
                    sized.append((path, inside))
            return None

        walk(self._roots, visit)
        ways = sorted(found.values(), key=lambda way: way[:2])
        if len(ways) > _MOST_GENERATORS:
            warnings.warn(
                f"the data holds {len(ways):,} or more random generators, and only "
                f"{_MOST_GENERATORS:,} are seeded for each sample, so {ways[-1][1]} will not "
                "repeat; let them share one generator",
                NotExact,
                stacklevel=2,
            )
        self._found = {path: value for _, path, value in ways}
        self._handles = [(key(0, path), _handle(one)) for _, path, one in ways[:_MOST_GENERATORS]]
        self._places = nearest(holders, _MOST_WATCHED) + nearest(others, _MOST_WATCHED)
        self._sizes = [(path, part, len(part)) for path, part in nearest(sized, _MOST_WATCHED)]


def _can_be_keyed(generator: Any) -> bool:
    if isinstance(generator, torch.Generator) and generator.device.type != "cpu":
        return False  # a forked worker must not touch an accelerator
    bits = getattr(generator, "bit_generator", generator)
    is_global = bits is get_bit_generator() or generators.global_name(generator)
    return not (is_global or isinstance(generator, random.SystemRandom))


def _handle(generator: Any) -> _Handle:
    if isinstance(generator, torch.Generator):
        return _Handle(generator.manual_seed, generator.get_state, generator.set_state)
    if isinstance(generator, random.Random):
        methods = random.Random.seed, random.Random.getstate, random.Random.setstate
        return _Handle(*(partial(method, generator) for method in methods))
    if isinstance(generator, np.random.RandomState):
        seed = partial(_seed_legacy, generator, _handle(generator._bit_generator).seed)
        return _Handle(seed, partial(generator.get_state, legacy=False), generator.set_state)
    if type(generator) is np.random.MT19937:  # its own seeding takes twenty times as long
        seed = partial(_seed_legacy, np.random.RandomState(generator), None)
    else:
        seed = partial(_seed_bits, generator)
    state = generator, "state"
    return _Handle(seed, partial(getattr, *state), partial(setattr, *state))


def _seed_legacy(generator: Any, seed_bits: Any, key: int) -> None:
    if type(generator._bit_generator) is np.random.MT19937:
        generator.seed(key >> 32)
    else:
        seed_bits(key)
        generator.set_state(generator._bit_generator.state)  # drops a spare normal number


def _seed_bits(bits: Any, key: int) -> None:
    kind = type(bits)
    if kind is np.random.PCG64:  # the default, so it is spared a SeedSequence
        state = {"state": key << 64 | mix(key, 1), "inc": mix(key, 2) << 1 | 1}
        bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    else:
        bits.state = kind(key).state
