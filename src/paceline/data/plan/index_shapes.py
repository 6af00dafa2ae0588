"""The shape of each epoch of indexed data, from the user's samplers and functions."""

import sys
from collections.abc import Iterable, Sized
from copy import copy
from itertools import islice
from typing import Any

from torch.utils import data as torch_data

from paceline.data import generators
from paceline.data.digest import sampled_digest
from paceline.data.read.reader import Reader
from paceline.data.sources.arrays import Array
from paceline.data.sources.combined import Mix, leading
from paceline.data.sources.datasets import tell_epoch
from paceline.data.sources.identity import files_of
from paceline.timeline.changes import Replanned
from paceline.timeline.checks import ENDLESS, ByEpoch
from paceline.timeline.keys import key
from paceline.timeline.samplers import (
    OWN,
    Recorded,
    Sampler,
    Shuffle,
    drawn_from,
    inputs_of,
    slow_work,
)
from paceline.timeline.segments import Shape
from paceline.timeline.timeline import Timeline

_SHUFFLE = Shuffle()
_MOST_UNSIZED = 20_000_000
_CHEAP = 4096  # samples. A sampler over more is made again only once that many have been trained on


class IndexShapes:
    """A function from the epoch to its shape, which asks the user's code once for each."""

    def __init__(
        self, reader: Reader, sampler: Any, batch_size: ByEpoch, max_steps: ByEpoch
    ) -> None:
        self._reader, self._samplers = reader, _by_epoch(sampler, batched=batch_size(0) is None)
        self._batch_size, self._max_steps = batch_size, max_steps
        self._has_sampler = sampler is not None
        self._known: dict[int, Shape] = {}
        self._steady_from = ENDLESS
        self._files = files_of(reader.parts["dataset"])
        self._replanned: Replanned | None = None
        self._first = self  # the shapes that the plan was made with
        self._inputs: list[int] = []

    def __call__(self, number: int) -> Shape:
        number = min(number, self._steady_from)
        if number not in self._known:
            self._known[number] = self._shape(number)
            if self._known[number].steady:
                self._steady_from = number
        return self._known[number]

    def with_sampler(self, sampler: Replanned) -> "IndexShapes":
        """The shapes under the sampler of a change."""
        shapes = copy(self)
        shapes._replanned, shapes._known, shapes._steady_from = sampler, {}, ENDLESS
        return shapes

    def note_inputs(self) -> None:
        """The plan is made. Note what its samplers hold, to see later if the loop changes that."""
        self._inputs = [_input_of(sampler) for sampler in self._samplers.entries]

    def has_changed_input(self, number: int) -> bool:
        """Whether the sampler that was given for this epoch holds other values by now."""
        place = min(number, len(self._inputs) - 1)
        return _input_of(self._samplers.entries[place]) != self._inputs[place]

    def outdated(self, number: int, timeline: Timeline) -> str | None:
        """The setting that the plan follows in this epoch, and that would now answer otherwise."""
        segment = timeline.segments_of(number)[0]
        shape, settings = segment.shape, timeline.settings_at(segment.first_step)[0]
        if not settings.batch_size and self._batch_size.would_differ(number, shape.batch_size):
            return "batch_size"
        if self._max_steps.would_differ(number, shape.max_steps):
            return "max_steps_per_epoch"
        if settings.shape_of is not self or shape.sampler is not self(number).sampler:
            return None
        before, count = timeline.segment_at(max(segment.first_step - 1, 0)), shape.population or 1
        if self._samplers.function:
            is_due = count <= _CHEAP or segment.first_sample // count > before.first_sample // count
        else:
            is_due = self.has_changed_input(number)
            if isinstance(self._samplers(number), Sampler):
                return "the array that the sampler was made from" if is_due else None
        return "the sampler" if is_due and self._now_differs(number, shape) else None

    def _now_differs(self, number: int, shape: Shape) -> bool:
        """One that answers otherwise every time has not changed: it has a generator of its own."""
        try:
            now = repr(self._sampler(number, again=True))
            return now != repr(shape.sampler) and now == repr(self._sampler(number, again=True))
        except Exception:  # as when a function hands out an iterator that is used up
            return False

    def _shape(self, number: int) -> Shape:
        population, settings = self._reader.size(number), [self._batch_size, self._max_steps]
        if self._replanned is None:
            sampler, is_steady = self._sampler(number), self._samplers.is_steady(number)
        elif self._replanned.keeps_indices:
            first = self._first(number)
            sampler = self._replanned.among(drawn_from(first.sampler), population)
            is_steady = first.steady
        else:
            sampler, is_steady = self._replanned.among(None, population), True
        if work := slow_work(sampler):
            print(f"paceline: {work} for epoch {number}", file=sys.stderr, flush=True)
        draw = sampler._draw(population, key(self._reader.seed, "order", number))
        steady = (
            is_steady
            and self._reader.has_fixed_size
            and all(setting.is_steady(number) for setting in settings)
            and draw.bounds is None
            and not isinstance(sampler, Recorded)
        )
        size = None if self._replanned and draw.bounds is not None else self._batch_size(number)
        cap = self._max_steps(number)
        files = files_of(self._reader.dataset(number)) if self._reader.varies else self._files
        return Shape(draw.samples, size, cap, draw.bounds, population, sampler, steady, files)

    def _sampler(self, number: int, *, again: bool = False) -> Any:
        if not self._samplers.function and hasattr(sampler := self._samplers(number), "_draw"):
            return sampler
        if not self._samplers.function and sampler is None:
            return self._default(number)
        with generators.keyed(key(self._reader.seed, "sampler", number)):
            sampler = self._samplers(number)
            if sampler is None:
                return self._default(number)
            if hasattr(sampler, "_draw"):
                return sampler
            return _record(copy(sampler) if again else sampler, number)

    def _default(self, number: int) -> Any:
        data = leading(self._reader.dataset(number))
        # Beside a sampler in other epochs, a Mix is its sources end to end in all of them.
        return _SHUFFLE if self._has_sampler and isinstance(data, Mix) else order_of(data)


def order_of(data: Any) -> Any:
    """The sampler of a plan that is given none. Data can have its own, to read in blocks."""
    return data._order() if hasattr(type(data), "_order") else _SHUFFLE


def _input_of(sampler: Any) -> int:
    """What a torch sampler holds, or the arrays that one of paceline's has copied."""
    return sampled_digest(inputs_of(sampler) if isinstance(sampler, OWN) else sampler)


def _by_epoch(sampler: Any, *, batched: bool) -> ByEpoch:
    """Tell a list by epoch from a list that is itself a sampler, of indices or of batches."""
    if sampler is None:
        return ByEpoch("sampler", None)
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
    return Recorded(given, _choices(sampler, given))


def _choices(sampler: Any, given: list[Any]) -> Any:
    """The indices that it picks from, if it is a list of them or one of torch's own samplers."""
    if type(sampler) is torch_data.BatchSampler:
        sampler = sampler.sampler
    elif hasattr(sampler, "__getitem__") and not _is_index(given[0]):
        return None  # a list of batches
    if type(sampler) in (torch_data.RandomSampler, torch_data.SequentialSampler):
        return range(len(sampler.data_source))
    if type(sampler) is torch_data.WeightedRandomSampler:
        return range(len(sampler.weights))
    if type(sampler) is torch_data.SubsetRandomSampler:
        return sampler.indices
    return sampler if isinstance(sampler, list | tuple | range | Array) else None
