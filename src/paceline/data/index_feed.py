"""The feed of data that is read by index: the sampler's order, cut where the timeline says."""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice, pairwise
from typing import Any, Self

import numpy as np

from paceline.data import generators
from paceline.data.feed import Learned
from paceline.data.reader import Reader
from paceline.data.sources.indexed import tell_epoch
from paceline.data.spec import BatchSpec
from paceline.timeline.checks import ENDLESS, ByEpoch, Indices, within
from paceline.timeline.fingerprint import Fingerprint, fingerprint_of
from paceline.timeline.keys import key
from paceline.timeline.samplers import Draw, Recorded, Sampler, Shuffle
from paceline.timeline.segments import Limits, Shape
from paceline.timeline.timeline import Timeline

# Indices are worked out for about this many positions at once, so that a batch costs one slice.
_BLOCK = 8192
_MOST_UNSIZED = 20_000_000


class IndexFeed:
    """A `Feed` whose specs hold dataset indices."""

    def __init__(
        self, reader: Reader, sampler: Any, batch_size: ByEpoch, max_steps: ByEpoch, limits: Limits
    ) -> None:
        self.reader, self.seed = reader, reader.seed
        samplers = _by_epoch(sampler, batched=batch_size(0) is None)
        self.timeline = Timeline(_Shapes(reader, samplers, batch_size, max_steps), limits)
        self._latest: tuple[int, Draw] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}

    def specs(self, start: int = 0, stop: int = ENDLESS) -> Iterator[BatchSpec]:
        new = tuple.__new__  # three times as fast as BatchSpec(...)
        step, stop = start, min(stop, self.timeline.total_steps)
        while step < stop:
            segment = self.timeline.segment_at(step)
            number, index, edge = segment.epoch, step - segment.first_step, segment.size
            average = -(-segment.samples // segment.steps)
            count = min(stop - step, segment.steps - index, _BLOCK // average + 1)
            cuts = segment.cuts(index, index + count)
            first = cuts[0]
            block = self._between(number, first, min(cuts[-1], edge))
            if cuts[-1] > edge:
                block = np.concatenate([block, self._between(number + 1, 0, cuts[-1] - edge)])
            for low, high in pairwise(cuts):
                yield new(BatchSpec, (step, number, low, edge, block[low - first : high - first]))
                step += 1

    def epoch_specs(self, number: int, skip: int = 0) -> Iterator[BatchSpec]:
        epoch = self.timeline.epoch(within("epoch", number, self.timeline.epochs))
        return self.specs(epoch.first_step + skip, epoch.first_step + epoch.steps)

    def last_epoch(self, wanted: int) -> int:
        return min(wanted, self.timeline.epochs - 1)

    def fingerprint(self) -> Fingerprint:
        return fingerprint_of(self.timeline, self.seed)

    def learned(self, steps: int) -> Learned:
        return []

    def knowing(self, learned: Learned) -> Self:
        return self

    def _between(self, number: int, start: int, stop: int) -> Indices:
        latest = self._latest
        if latest is None or latest[0] != number:
            shape = self.timeline.shape_of(number)
            draw = shape.sampler._draw(shape.population, key(self.seed, "order", number))
            latest = self._latest = number, draw
        return latest[1].between(start, stop)


class _Shapes:
    """The shape of each epoch. The user's functions and samplers are asked once for each."""

    def __init__(
        self, reader: Reader, samplers: ByEpoch, batch_size: ByEpoch, max_steps: ByEpoch
    ) -> None:
        self._reader, self._samplers = reader, samplers
        self._batch_size, self._max_steps = batch_size, max_steps
        self._known: dict[int, Shape] = {}
        self._steady_from = ENDLESS

    def __call__(self, number: int) -> Shape:
        number = min(number, self._steady_from)
        if number not in self._known:
            self._known[number] = self._shape(number)
            if self._known[number].steady:
                self._steady_from = number
        return self._known[number]

    def _shape(self, number: int) -> Shape:
        population, sampler = self._reader.size(number), self._sampler(number)
        draw = sampler._draw(population, key(self._reader.seed, "order", number))
        settings = self._samplers, self._batch_size, self._max_steps
        steady = (
            self._reader.has_fixed_size
            and all(setting.is_steady(number) for setting in settings)
            and draw.bounds is None
            and not isinstance(sampler, Recorded)
        )
        sizes = self._batch_size(number), self._max_steps(number)
        return Shape(draw.samples, *sizes, draw.bounds, population, sampler, steady)

    def _sampler(self, number: int) -> Sampler:
        if not self._samplers.function and isinstance(sampler := self._samplers(number), Sampler):
            return sampler
        with generators.keyed(key(self._reader.seed, "sampler", number)):
            sampler = self._samplers(number)
            if sampler is None:
                return Shuffle()
            return sampler if isinstance(sampler, Sampler) else _record(sampler, number)


def _by_epoch(sampler: Any, *, batched: bool) -> ByEpoch:
    """Tell a list by epoch from a list that is itself a sampler, of indices or of batches."""
    if sampler is None:
        sampler = Shuffle()
    if isinstance(sampler, type):
        raise TypeError(f"sampler is the class {sampler.__name__}; call it to make a sampler")
    if callable(sampler):
        return ByEpoch("sampler", sampler)
    listed = isinstance(sampler, list | tuple)
    if listed and sampler:
        first = sampler[0]
        is_batch = batched and hasattr(first, "__getitem__") and len(first) and _is_index(first[0])
        listed = not (_is_index(first) or is_batch)
    return ByEpoch("sampler", sampler if listed else [sampler])


def _is_index(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def _record(sampler: Any, number: int) -> Recorded:
    """Read a torch sampler, once. It may have state, so a second reading could differ."""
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
