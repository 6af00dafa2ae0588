"""Streams: data that can only be read in order, made afresh for each epoch."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import islice
from typing import Any, Literal

from paceline.data import generators
from paceline.data.sources.indexed import tell_epoch
from paceline.data.spec import BatchSpec
from paceline.timeline.checks import by_epoch, integer
from paceline.timeline.counts import ENDLESS, Limits, Shape, Timeline
from paceline.timeline.keys import key
from paceline.timeline.shuffle import shuffle_buffer

_MOST_SURPLUS = 100_000  # a stream that runs over is counted this far, for it may never end


@dataclass(frozen=True)
class Stream:
    """Data that `factory(epoch)` makes afresh for each epoch, as any iterable of samples.

    `length` is the number of samples in an epoch: an int, a function of the epoch, "count" (read
    each epoch once, when the plan is made) or None (unknown). `shuffle` is the size of a seeded
    shuffle buffer. Under the same global seeds, the factory must give the same samples again.

    >>> squares = Stream(lambda epoch: (n * n for n in range(5)), length=5)
    >>> [batch.tolist() for batch in Plan(squares, batch_size=3, epochs=2).loader()]
    [[0, 1, 4], [9, 16], [0, 1, 4], [9, 16]]
    """

    factory: Callable[[int], Iterable[Any]]
    length: int | Callable[[int], int] | Literal["count"] | None = None
    _: KW_ONLY
    shuffle: int = 0

    def __post_init__(self) -> None:
        if not callable(self.factory):
            raise TypeError(
                f"the factory is a {type(self.factory).__name__}; it must be a function that makes "
                "a fresh iterable for each epoch, as in Stream(lambda epoch: read_rows())"
            )
        if isinstance(self.length, str) and self.length != "count":
            raise ValueError(f'length is {self.length!r}; the only text that it takes is "count"')
        integer("shuffle", self.shuffle, least=0)


def stream_of(dataset: Iterable[Any]) -> Stream:
    """An IterableDataset as a stream."""
    return Stream(partial(_same, dataset), len(dataset) if isinstance(dataset, Sized) else None)


def _same(dataset: Iterable[Any], epoch: int) -> Iterable[Any]:
    return dataset


class _Reading:
    """One pass over one epoch, with global generators of its own that nothing else disturbs."""

    def __init__(self, stream: Stream, seed: int, epoch: int, before: "_Reading | None") -> None:
        self.epoch = epoch
        self.position = 0  # of the next sample to hand out
        self.length: int | None = None  # known once the end has been seen
        self._ahead: deque[Any] = deque()
        with generators.keyed(key(seed, "stream", epoch)):
            iterable = stream.factory(epoch)
            tell_epoch(iterable, epoch)
            self._source = self._samples = iter(iterable)
            self._generators = generators.save()
        # A file or a user's own iterator may have been rewound. Python's cannot be.
        one_shot = type(self._source).__module__ in ("builtins", "itertools")
        if before is not None and before._source is self._source and one_shot:
            raise self._spent()
        if stream.shuffle:
            order = key(seed, "order", epoch)
            self._samples = shuffle_buffer(self._source, stream.shuffle, order)

    def reach(self, stop: int, *, keep_from: int = 0) -> int:
        """Read up to position `stop`, dropping what lies before `keep_from`. Say how far it got."""
        while self._ahead and self.position < keep_from:
            self._ahead.popleft()
            self.position += 1
        if self.length is None and self.position + len(self._ahead) < stop:
            callers = generators.save()
            generators.restore(self._generators)
            try:
                for _ in islice(self._samples, max(keep_from - self.position, 0)):
                    self.position += 1
                self._ahead.extend(islice(self._samples, stop - self.position - len(self._ahead)))
            except Exception as error:
                place = self.position + len(self._ahead)
                error.add_note(f"while reading epoch {self.epoch}, stream position {place}")
                raise
            finally:
                self._generators = generators.save()
                generators.restore(callers)
            if self.position + len(self._ahead) < stop:
                self.length = self.position + len(self._ahead)
            if self.length == 0:
                raise self._spent()
        return self.position + len(self._ahead)

    def take(self, count: int) -> list[Any]:
        """Hand out samples that have been reached."""
        self.position += count
        return [self._ahead.popleft() for _ in range(count)]

    def _spent(self) -> ValueError:
        return ValueError(
            f"the stream for epoch {self.epoch} is empty or used up: its factory must make a fresh "
            "iterable on each call, and not return the same spent iterator"
        )


class StreamFeed:
    """Says which samples each step holds, by reading them."""

    def __init__(
        self,
        stream: Stream,
        batch_size: Callable[[int], Any],
        max_steps: Callable[[int], Any],
        limits: Limits,
        seed: int,
    ) -> None:
        self._stream, self._seed = stream, seed
        self.batch_size, self.max_steps = batch_size, max_steps
        self._length_of = by_epoch("length", stream.length)
        self._counted: dict[int, int] = {}
        # Lengths that reading brings to light are facts about the stream, so they are kept here,
        # and a later epoch can be found without reading the earlier ones again.
        self.timeline = Timeline(self._shape, limits)
        self._capped: set[int] = set()  # epochs that were seen to outlast max_steps_per_epoch

    def settings(self, number: int) -> dict[str, Any]:
        """What decides this epoch's samples, for the fingerprint."""
        sampler = f"Stream(shuffle={self._stream.shuffle})"
        return {"data size": self._shape(number).size, "sampler": sampler}

    def jobs(self, start: int, stop: int, last_epoch: int = ENDLESS) -> Iterator[BatchSpec]:
        """The jobs of the steps from `start` up to `stop`, or to the end of `last_epoch`."""
        reading, step = None, start
        while step < min(stop, self.timeline.total_steps):
            number, index = self.timeline.locate(step)
            if number > last_epoch:
                return
            if reading is None or reading.epoch != number:
                # Finding one epoch's end can move the step past other epochs of unknown length.
                if step == start and self.discover(lambda timeline: timeline.locate(start)[0]):
                    continue
                reading = _Reading(self._stream, self._seed, number, reading)
            low, high = self.timeline.epochs[number].cuts(index, index + 1)
            if self._read(reading, low, high):
                continue  # the step may be shorter now, or lie in a later epoch
            edge = self.timeline.epochs[number].size
            items = reading.take(min(high, edge) - low)
            if high > edge:
                reading = _Reading(self._stream, self._seed, number + 1, reading)
                self._read(reading, 0, high - edge)
                items += reading.take(high - edge)
            yield BatchSpec(step, number, low, edge, items)
            step += 1

    def findings(self, step: int) -> list[int | None]:
        """The lengths learned in the steps before this one; None where no end came in sight."""
        if not (self.timeline.provisional and step):
            return []
        epochs = self.timeline.locate(step - 1)[0] + 1
        return [self.timeline.learned.get(number) for number in range(epochs)]

    def recall(self, findings: list[int | None]) -> None:
        """Take over the findings of an earlier process."""
        if self.timeline.provisional:
            lengths = {number: length for number, length in enumerate(findings) if length}
            self.timeline = self.timeline.with_lengths(lengths)
            self._capped.update(range(len(findings) - 1))

    def discover(self, wanted: Callable[[Timeline], int]) -> bool:
        """Read until the place of epoch `wanted(timeline)` is certain. Say if anything moved."""
        before, number = self.timeline, 0
        while self.timeline.provisional and number < min(
            wanted(self.timeline), len(self.timeline.epochs)
        ):
            epoch = self.timeline.epochs[number]
            if epoch.size == ENDLESS and number not in self._capped:
                end = epoch.position(epoch.steps)
                self._read(_Reading(self._stream, self._seed, number, None), end, end)
            number += 1
        return self.timeline is not before

    def _read(self, reading: _Reading, low: int, high: int) -> bool:
        """Reach a step's positions, check the length, and say whether that changed the timeline."""
        timeline, number = self.timeline, reading.epoch
        size, limits = timeline.size_of(number), timeline.limits
        # Looking past the step shows whether another follows, so that it knows if it is the last.
        beyond = high + (int(self.batch_size(number)) if limits.drop_last else 1)
        if size == ENDLESS:
            reading.reach(beyond, keep_from=low)
            if reading.length is not None:
                self.timeline = timeline.with_lengths({number: reading.length})
            elif self._is_capped_at(number, high):
                self._capped.add(number)
            return reading.length is not None
        reached = reading.reach(high if beyond <= size else size + 1, keep_from=low)
        if reached > size or reading.length not in (None, size):
            most = size + _MOST_SURPLUS
            gave = reading.reach(most + 1, keep_from=most + 1)
            origin = "gave before" if timeline.provisional else "is declared or counted as"
            raise ValueError(
                f"in epoch {number} the stream gives {gave if gave <= most else f'over {most}'} "
                f"samples, but it {origin} {size}; correct its length, or end epochs early with "
                "max_steps_per_epoch"
            )
        return False

    def _is_capped_at(self, number: int, position: int) -> bool:
        epochs = self.timeline.epochs
        return number + 1 < len(epochs) and position == epochs[number].position(
            epochs[number].steps
        )

    def _shape(self, number: int) -> Shape:
        length = self._length_of(number)
        if length == "count":
            if number not in self._counted:
                reading = _Reading(self._stream, self._seed, number, None)
                self._counted[number] = reading.reach(ENDLESS, keep_from=ENDLESS)
            length = self._counted[number]
        elif length is not None:
            length = integer(f"the stream's length for epoch {number}", length)
        return Shape(length, self.batch_size(number), self.max_steps(number))
