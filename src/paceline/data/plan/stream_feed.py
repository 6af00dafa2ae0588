"""The feed of a stream: it finds a step's samples by reading up to them."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any, Self

from paceline.data import generators
from paceline.data.plan.feed import Learned
from paceline.data.read.reader import Reader
from paceline.data.sources.stream import Reading, Stream
from paceline.data.spec import BatchSpec
from paceline.store import skipping
from paceline.timeline import changes as plan_changes
from paceline.timeline.changes import Change, Load
from paceline.timeline.checks import ENDLESS, ByEpoch, Indices, integer, within
from paceline.timeline.fingerprint import Fingerprint, fingerprint_of
from paceline.timeline.segments import Limits, Shape
from paceline.timeline.skips import Skip, Skips
from paceline.timeline.timeline import Timeline

_MOST_SURPLUS = 100_000  # a stream that runs over is counted this far, for it may never end


class StreamFeed:
    """A `Feed` whose specs hold raw samples.

    It caches the epoch lengths that reading shows, so that it can find a later epoch without
    reading the earlier ones again.
    """

    def __init__(
        self,
        reader: Reader,
        stream: Stream,
        batch_size: ByEpoch,
        max_steps: ByEpoch,
        limits: Limits,
    ) -> None:
        self.reader, self.seed, self._stream = reader, reader.seed, stream
        self.timeline = Timeline(_Shapes(stream, self.seed, batch_size, max_steps), limits)
        self.skips, self._batch_size = Skips(), batch_size
        self._placed = 0  # so many epochs are known to end where the timeline says

    def specs(self, start: int = 0, stop: int = ENDLESS) -> Iterator[BatchSpec]:
        return self._specs(start, stop, ENDLESS)

    def epoch_specs(self, number: int, skip: int = 0) -> Iterator[BatchSpec]:
        self._discover(lambda _: number)
        epoch = self.timeline.epoch(within("epoch", number, self.timeline.epochs))
        return self._specs(epoch.first_step + skip, epoch.first_step + epoch.steps, number)

    def steps_of(self, index: int) -> list[int]:
        raise TypeError("a stream has no indices; plan.batch(step) gives its samples")

    def last_epoch(self, wanted: int) -> int:
        wanted = min(wanted, (self.timeline.limits.epochs or ENDLESS) - 1)
        self._discover(lambda _: wanted)
        return min(wanted, self.timeline.epochs - 1)

    def fingerprint(self) -> Fingerprint:
        return fingerprint_of(self.timeline, self.seed)

    def checksums(self) -> dict[str, str]:
        return {}

    def learned(self, steps: int) -> Learned:
        if self.timeline.exact or not steps:
            return []
        epochs = self.timeline.locate(steps - 1)[0] + 1
        return [self.timeline.learned.get(number) for number in range(epochs)]

    def knowing(self, learned: Learned) -> Self:
        if self.timeline.exact or not learned:
            return self
        feed = copy(self)
        lengths = {number: length for number, length in enumerate(learned) if length}
        feed.timeline = self.timeline.with_lengths(lengths)
        feed._placed = max(self._placed, len(learned) - 1)
        return feed

    def changed(self, change: Change, load: Load | None = None) -> Self:
        if "sampler" in change:
            raise ValueError("a stream takes no sampler")
        plan_changes.check_no_weights(change, "the data is a stream")
        self._discover(lambda timeline: timeline.locate(max(change["step"] - 1, 0))[0])
        plan_changes.check_fits(self.timeline, change)
        return self.replanned([change])

    def replanned(self, changes: list[Change], load: Load | None = None) -> Self:
        if not changes:
            return self
        feed = copy(self)
        feed.timeline = plan_changes.amended(
            self.timeline, changes, lambda _: self.timeline.shape_of
        )
        feed._placed = min(self._placed, feed.timeline.locate(changes[0]["step"])[0])
        return feed

    def check_skip(self, skip: Skip) -> None:
        skipping.check_bounds(skip, None, None)

    def skipping(self, skips: list[Skip]) -> Self:
        self.check_skip({})
        return self

    def weights(self, step: int) -> dict[str, float] | None:
        return None

    def sources_of(self, indices: Indices) -> list[str] | None:
        return None

    def notes(self) -> list[str]:
        return []

    def outdated(self, epoch: int) -> str | None:
        is_replaced = self.timeline.settings[-1].batch_size is not None
        planned = self.timeline.shape_of(epoch).batch_size
        return (
            "batch_size"
            if not is_replaced and self._batch_size.would_differ(epoch, planned)
            else None
        )

    def iterates(self, value: Any) -> bool:
        with generators.keyed(0):
            return self._stream.factory(0) is value

    def _specs(self, start: int, stop: int, last_epoch: int) -> Iterator[BatchSpec]:
        reading, step = None, start
        while step < min(stop, self.timeline.total_steps):
            number = self.timeline.segment_at(step).epoch
            if number > last_epoch:
                return
            if reading is None or reading.epoch != number:
                # Finding one epoch's end can move the step past other epochs of unknown length.
                if step == start and self._discover(lambda timeline: timeline.locate(start)[0]):
                    continue
                reading = Reading(self._stream, self.seed, number, reading)
            low, high = self.timeline.positions(step)
            if self._read(reading, step, low, high):
                continue  # the step may be shorter now, or lie in a later epoch
            edge = self.timeline.segment_at(step).size
            items = reading.take(min(high, edge) - low)
            if high > edge:
                reading = Reading(self._stream, self.seed, number + 1, reading)
                self._read(reading, step, 0, high - edge)
                items += reading.take(high - edge)
            if self.timeline.segment_at(step).ends_epoch and self.timeline.ends_epoch(step):
                self._placed = max(self._placed, number + 1)
            yield BatchSpec(step, number, low, edge, items)
            step += 1

    def _discover(self, wanted: Callable[[Timeline], int]) -> bool:
        """Read until the place of epoch `wanted(timeline)` is certain. Say if anything moved."""
        before = self.timeline
        while not self.timeline.exact:
            timeline, number = self.timeline, self._placed
            if number >= min(wanted(timeline), timeline.epochs):
                break
            last = timeline.segments_of(number)[-1]
            if last.size == ENDLESS:
                end, reading = last.start + last.samples, Reading(self._stream, self.seed, number)
                self._read(reading, last.first_step + last.steps - 1, end, end)
            if not self.timeline.segments_of(number)[-1].ends_epoch:
                break  # the plan ends within this epoch
            self._placed += 1
        return self.timeline is not before

    def _read(self, reading: Reading, step: int, low: int, high: int) -> bool:
        """Reach a step's positions, check the length, and say whether that changed the timeline."""
        timeline, number = self.timeline, reading.epoch
        size, beyond = timeline.size_of(number), high + 1
        # Looking past the step shows whether another follows, so that it knows if it is the last.
        if timeline.limits.drop_last:
            shape = timeline.shape_of(number)
            beyond = high + max(timeline.batch_size_at(at, shape) for at in (step, step + 1))
        if size == ENDLESS:
            reading.reach(beyond, keep_from=low)
            if reading.length is not None:
                self.timeline = timeline.with_lengths({number: reading.length})
            return reading.length is not None
        reached = reading.reach(high if beyond <= size else size + 1, keep_from=low)
        if reached > size or reading.length not in (None, size):
            most = size + _MOST_SURPLUS
            gave = reading.reach(most + 1, keep_from=most + 1)
            origin = "is declared or counted as" if timeline.exact else "gave before"
            raise ValueError(
                f"in epoch {number} the stream gives {gave if gave <= most else f'over {most}'} "
                f"samples, but it {origin} {size}; correct its length, or end epochs early with "
                "max_steps_per_epoch"
            )
        return False


class _Shapes:
    """The shape of each epoch of a stream."""

    def __init__(self, stream: Stream, seed: int, batch_size: ByEpoch, max_steps: ByEpoch) -> None:
        self._stream, self._seed = stream, seed
        self._settings = ByEpoch("length", stream.length), batch_size, max_steps
        self._known: dict[int, Shape] = {}

    def __call__(self, number: int) -> Shape:
        if number not in self._known:
            self._known[number] = self._shape(number)
        return self._known[number]

    def _shape(self, number: int) -> Shape:
        length, batch_size, max_steps = (setting(number) for setting in self._settings)
        steady = length != "count" and all(setting.is_steady(number) for setting in self._settings)
        if length == "count":
            length = Reading(self._stream, self._seed, number).reach(ENDLESS, keep_from=ENDLESS)
        elif length is not None:
            length = integer(f"the stream's length for epoch {number}", length)
        sampler = f"Stream(shuffle={self._stream.shuffle})"
        return Shape(length, batch_size, max_steps, None, length, sampler, steady)
