"""Jobs for data that is read by index: the sampler's order, cut where the timeline says."""

from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import islice, pairwise
from typing import Any

import numpy as np

from paceline.data import generators
from paceline.data.reader import Reader
from paceline.data.sources.indexed import tell_epoch
from paceline.data.spec import BatchSpec
from paceline.timeline.checks import Indices, by_epoch
from paceline.timeline.counts import Limits, Shape, Timeline
from paceline.timeline.keys import key
from paceline.timeline.samplers import Draw, Recorded, Sampler, Shuffle

# Indices are worked out for about this many positions at once, so that a batch costs one slice.
_BLOCK = 8192
_MOST_UNSIZED = 20_000_000


class IndexFeed:
    """Says which indices each step holds."""

    def __init__(
        self,
        reader: Reader,
        sampler: Any,
        batch_size: Callable[[int], Any],
        max_steps: Callable[[int], Any],
        limits: Limits,
        seed: int,
    ) -> None:
        self._reader, self._seed = reader, seed
        self.batch_size, self.max_steps = batch_size, max_steps
        self._sampler_of = _by_epoch(sampler, batched=batch_size(0) is None)
        self._makes_samplers = callable(sampler)
        self._epochs: list[tuple[int, Sampler]] = []  # the size of the data, and the sampler
        self._latest: tuple[int, Draw] | None = None
        self.timeline = Timeline(self._shape, limits)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}

    def settings(self, number: int) -> dict[str, Any]:
        """What decides this epoch's samples, for the fingerprint."""
        size, sampler = self._epochs[number]
        return {"data size": size, "sampler": repr(sampler)}

    def jobs(self, start: int, stop: int) -> Iterator[BatchSpec]:
        """The jobs of the steps from `start` up to `stop`, or to the end if that comes first."""
        new = tuple.__new__  # three times as fast as BatchSpec(...)
        step, stop = start, min(stop, self.timeline.total_steps)
        while step < stop:
            number, index = self.timeline.locate(step)
            epoch = self.timeline.epochs[number]
            average = -(-epoch.samples // epoch.steps)
            count = min(stop - step, epoch.steps - index, _BLOCK // average + 1)
            cuts = epoch.cuts(index, index + count)
            first, edge = cuts[0], epoch.size
            block = self._between(number, first, min(cuts[-1], edge))
            if cuts[-1] > edge:
                block = np.concatenate([block, self._between(number + 1, 0, cuts[-1] - edge)])
            for low, high in pairwise(cuts):
                yield new(BatchSpec, (step, number, low, edge, block[low - first : high - first]))
                step += 1

    def _between(self, number: int, start: int, stop: int) -> Indices:
        latest = self._latest
        if latest is None or latest[0] != number:
            latest = self._latest = number, self._draw(number)
        return latest[1].between(start, stop)

    def _draw(self, number: int) -> Draw:
        size, sampler = self._epochs[number]
        return sampler._draw(size, key(self._seed, "order", number))

    def _shape(self, number: int) -> Shape:
        self._epochs.append((self._reader.size(number), self._sampler(number)))
        draw = self._draw(number)
        return Shape(draw.samples, self.batch_size(number), self.max_steps(number), draw.bounds)

    def _sampler(self, number: int) -> Sampler:
        if not self._makes_samplers and isinstance(sampler := self._sampler_of(number), Sampler):
            return sampler
        with generators.keyed(key(self._seed, "sampler", number)):
            sampler = self._sampler_of(number)
            if sampler is None:
                return Shuffle()
            return sampler if isinstance(sampler, Sampler) else _record(sampler, number)


def _by_epoch(sampler: Any, *, batched: bool) -> Callable[[int], Any]:
    """Tell a list by epoch from a list that is itself a sampler, of indices or of batches."""
    if sampler is None:
        sampler = Shuffle()
    if isinstance(sampler, type):
        raise TypeError(f"sampler is the class {sampler.__name__}; call it to make a sampler")
    if callable(sampler):
        return by_epoch("sampler", sampler)
    listed = isinstance(sampler, list | tuple)
    if listed and sampler:
        first = sampler[0]
        is_batch = batched and hasattr(first, "__getitem__") and len(first) and _is_index(first[0])
        listed = not (_is_index(first) or is_batch)
    return by_epoch("sampler", sampler if listed else [sampler])


def _is_index(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def _record(sampler: Any, number: int) -> Recorded:
    """Read a sampler from outside, once. It may have state, so a second reading could differ."""
    name = f"the sampler for epoch {number}"
    if isinstance(sampler, str) or not isinstance(sampler, Iterable):
        raise TypeError(f"{name} is {sampler!r}; it must be a paceline or torch sampler")
    if getattr(getattr(sampler, "sampler", sampler), "num_replicas", 1) > 1:
        raise ValueError(f"{name} divides the data among ranks; a plan does that, so leave it out")
    tell_epoch(sampler, number)
    sized = isinstance(sampler, Sized)
    given = list(islice(sampler, None if sized else _MOST_UNSIZED + 1))
    if not sized and len(given) > _MOST_UNSIZED:
        raise ValueError(f"{name} has no __len__, and has not ended after {_MOST_UNSIZED:,} items")
    if not given:
        raise ValueError(f"{name} gave nothing; a generator is used up after one epoch")
    return Recorded(given)
