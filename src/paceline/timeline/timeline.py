"""The timeline: how many steps each epoch has, and which positions each step holds."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from paceline.timeline.checks import ENDLESS
from paceline.timeline.segments import (
    ByStep,
    Cursor,
    Limits,
    Segment,
    Shape,
    rest_of_epoch,
    used_up,
)

MOST_EPOCHS = 1_000_000

UNKNOWN_LENGTH = (
    "the stream's length is unknown; give it a length, as in Stream(factory, length=1000), "
    'or have it counted with Stream(factory, length="count")'
)

_FIRST_STEP, _EPOCH, _STEP = attrgetter("first_step"), attrgetter("epoch"), attrgetter("step")


class Settings(NamedTuple):
    """What lays out the steps from `step` on."""

    step: int
    shape_of: Callable[[int], Shape]  # of the epochs that have not begun by then
    limits: Limits
    batch_size: int | ByStep | None = None  # in place of the shapes' own
    weights: Mapping[str, ByStep] = {}  # in place of a Mix's own, by the path of the source


class Epoch(NamedTuple):
    """One epoch's segments, added up."""

    first_step: int
    steps: int
    samples: int  # in its own steps
    size: int  # how many positions it has
    batch_sizes: tuple[int, ...]  # in order, with 0 where the sampler fixes the batches


class Timeline:
    """Exact counts for epochs of any length, as a list of segments. A lookup is a binary search.

    An epoch of a stream of unknown length is laid out as `ENDLESS` until its end is seen. All
    arithmetic on the steps before that end then comes out as it will on the true length.
    """

    def __init__(self, shape_of: Callable[[int], Shape], limits: Limits) -> None:
        self.settings = [Settings(0, shape_of, limits)]
        self.segments: list[Segment] = []
        self.exact = True  # False if lengths are only learned by reading
        self.learned: dict[int, int] = {}
        self._last_learned = -1
        self._recent: Segment  # the loop asks about the same one again and again
        self._lay_out()

    def amended(self, settings: list[Settings]) -> "Timeline":
        """This timeline, with these settings from their first step on. Earlier steps stay."""
        timeline, first = copy(self), settings[0].step
        kept = bisect_right(self.settings, first, key=_STEP)
        timeline.settings = [*self.settings[:kept], *settings]
        timeline._lay_out(first)
        return timeline

    def with_lengths(self, lengths: Mapping[int, int]) -> "Timeline":
        """This timeline, now that these epochs of a stream are known to be so long."""
        if not lengths:
            return self
        timeline = copy(self)
        timeline.learned = {**self.learned, **lengths}
        timeline._last_learned = max(self._last_learned, *lengths)
        timeline._lay_out(self.epoch(min(max(min(lengths) - 1, 0), self.epochs - 1)).first_step)
        return timeline

    @property
    def limits(self) -> Limits:
        """Those that end the plan."""
        return self.settings[-1].limits

    @property
    def known_steps(self) -> int | None:
        """The number of steps, or None if only reading a stream can show it."""
        if self.exact:
            return self.total_steps
        if self.limits.epochs:
            return None
        if self.limits.samples:
            return self.total_steps if self.counts_samples else None
        return self.limits.steps

    @property
    def counts_samples(self) -> bool:
        """Whether the samples before each step are known. They are, if every batch is full."""
        if self.exact:
            return True
        spans = self.limits.span_epochs and not any(each.limits.epochs for each in self.settings)
        return (spans or self.limits.drop_last) and self.segments[0].shape.steady

    @property
    def known_epochs(self) -> int | None:
        """The number of epochs, or None if only reading a stream can show it."""
        if self.exact:
            return self.epochs
        return None if self.limits.steps or self.limits.samples else self.limits.epochs

    def counted(self, question: str) -> "Timeline":
        """This timeline, if all its counts are known. Otherwise `question` cannot be answered."""
        if not self.exact:
            raise ValueError(f"{question} is unknown: {UNKNOWN_LENGTH}")
        return self

    def segment_at(self, step: int) -> Segment:
        """The segment of a step or, past the end, the last."""
        segment = self._recent
        if not 0 <= step - segment.first_step < segment.steps:
            segment = self.segments[bisect_right(self.segments, step, key=_FIRST_STEP) - 1]
            number = min((step - segment.first_step) // segment.steps, segment.repeats - 1)
            segment = self._recent = segment.repetition(number)
        return segment

    def locate(self, step: int) -> tuple[int, int]:
        """The epoch of a step, and its index in that epoch."""
        segment = self.segment_at(step)
        return segment.epoch, segment.in_epoch + step - segment.first_step

    def positions(self, step: int) -> tuple[int, int]:
        """Where a step's samples start and end in the order of its epoch."""
        segment = self.segment_at(step)
        index = step - segment.first_step
        return segment.position(index), segment.position(index + 1)

    def step_at(self, epoch: int, position: int) -> int:
        """The step that holds a position of this epoch."""
        for number in range(max(epoch - 1, 0), min(epoch + 1, self.epochs)):
            for segment in self.segments_of(number):  # with span_epochs, the epoch before may
                own = position + segment.size * (number < epoch)
                if segment.start <= own < segment.start + segment.samples:
                    later = bisect_right(range(segment.steps), own, key=segment.position)
                    return segment.first_step + later - 1
        raise IndexError(f"no step holds position {position} of epoch {epoch}")

    def positions_used(self, epoch: int) -> int:
        """The position of this epoch from which on no step holds any."""
        last = self.segments_of(min(epoch, self.epochs - 1))[-1]
        return last.start + last.samples - last.size * (last.epoch < epoch)

    def samples_before(self, step: int) -> int:
        """How many samples the steps before this one hold. `step` may be `total_steps`."""
        segment = self.segment_at(step)
        return segment.first_sample + segment.position(step - segment.first_step) - segment.start

    def equal_steps(self, step: int) -> tuple[int, int]:
        """How many samples a step holds, and a later step before which all hold as many."""
        whole = self.segments[bisect_right(self.segments, step, key=_FIRST_STEP) - 1]
        if whole.samples == whole.steps * whole.batch_size:
            return whole.batch_size, whole.first_step + whole.steps * whole.repeats
        segment, (start, stop) = self.segment_at(step), self.positions(step)
        last = segment.first_step + segment.steps - 1
        return stop - start, last if segment.batch_size and step < last else step + 1

    def epochs_finished(self, steps: int) -> tuple[int, int]:
        """How many epochs are finished after so many steps, as a numerator and a denominator."""
        if not steps:
            return 0, 1
        # It is asked of the step that has ended, so that no later change can alter the answer.
        last = self.segment_at(steps - 1)
        done = last.done + (steps - last.first_step) * last.pace
        return last.epoch * last.per_epoch + done, last.per_epoch

    def epochs_touched(self, steps: int) -> int:
        """How many epochs have given samples to the first `steps` steps."""
        if not steps:
            return 0
        segment = self.segment_at(steps - 1)
        return segment.epoch + 1 + (self.positions(steps - 1)[1] > segment.size)

    def ends_epoch(self, step: int) -> bool:
        """Whether no later step belongs to this step's epoch."""
        segment = self.segment_at(step)
        return step + 1 == segment.first_step + segment.steps and (
            segment.ends_epoch or step + 1 == self.total_steps
        )

    def segments_of(self, number: int) -> list[Segment]:
        """The segments of one epoch."""
        stop = bisect_right(self.segments, number, key=_EPOCH)
        if (last := self.segments[stop - 1]).repeats > 1:
            return [last.repetition(number - last.epoch)]
        return self.segments[bisect_left(self.segments, number, key=_EPOCH) : stop]

    def epoch(self, number: int) -> Epoch:
        """The counts of one epoch."""
        own = self.segments_of(number)
        first, last = own[0], own[-1]
        return Epoch(
            first.first_step,
            last.first_step + last.steps - first.first_step,
            last.first_sample + last.samples - first.first_sample,
            first.size,
            tuple(size for size, _ in groupby(segment.batch_size for segment in own)),
        )

    def equal_epochs(self) -> Iterator[tuple[int, Epoch]]:
        """Every epoch, as (how many in a row are sure to be equal, the first of them)."""
        for segment in self.segments:
            if not segment.in_epoch:
                yield segment.repeats, self.epoch(segment.epoch)

    def shape_of(self, number: int) -> Shape:
        """The shape of an epoch, even of one that the last step only reaches into."""
        if number < self.epochs:
            return self.segments[bisect_right(self.segments, number, key=_EPOCH) - 1].shape
        return self.settings_at(self.total_steps - 1)[0].shape_of(number)

    def size_of(self, number: int) -> int:
        """How many positions an epoch has."""
        return self._size(number, self.shape_of(number))

    def batch_size_at(self, step: int, shape: Shape) -> int:
        """The batch size that a full step at this place would have, in an epoch of this shape."""
        sizes = self.settings_at(step)[0].batch_size or shape.batch_size or 0
        return int(sizes.at(step)[0] if isinstance(sizes, ByStep) else sizes)

    def settings_at(self, step: int) -> tuple[Settings, int]:
        """The settings in force at a step, and the step from which others are."""
        place = bisect_right(self.settings, step, key=_STEP)
        until = self.settings[place].step if place < len(self.settings) else 2 * ENDLESS
        return self.settings[place - 1], until

    def _size(self, number: int, shape: Shape) -> int:
        if shape.size is not None:
            return shape.size
        self.exact = False
        return self.learned.get(number, ENDLESS)

    def _lay_out(self, start: int = 0) -> None:
        """Lay out the steps from `start` on."""
        self.segments = segments = self.segments.copy()
        at = _truncate(segments, start)
        while True:
            settings, until = self.settings_at(at.step)
            limits = settings.limits
            if at.is_past(limits) or (at.sample > ENDLESS // 2 and not self.exact):
                break
            # With span_epochs, the step before may have begun this epoch.
            begun = self.settings_at(at.step - 1)[0] if at.position else settings
            shape = segments[-1].shape if at.in_epoch else begun.shape_of(at.epoch)
            if shape.follows_weights:
                shape = settings.shape_of(at.epoch)
            sizes, size = settings.batch_size or shape.batch_size, self._size(at.epoch, shape)
            new = rest_of_epoch(at, shape, size, sizes, limits)
            _check_epochs(at, new, limits)
            if not new:
                segments[-1] = segments[-1]._replace(ends_epoch=True)
            elif (
                len(new) == 1
                and at.epoch > self._last_learned
                and begun.shape_of is settings.shape_of
            ):
                new = [_repeated(new[0], sizes, limits)]
            segments += new
            if (at := Cursor.after(segments[-1])).step > until:
                at = _truncate(segments, until)
        self.total_steps: int = at.step
        self.epochs: int = at.epoch + bool(at.in_epoch)
        self._recent = segments[0].repetition(0)
        if not at.in_epoch and at.position > 0 and at.position > (size := self.size_of(at.epoch)):
            raise used_up(at.epoch, size, at.position)


def _truncate(segments: list[Segment], step: int) -> Cursor:
    """Remove the steps from this one on, and say where the next one then starts."""
    place = bisect_left(segments, step, key=_FIRST_STEP)
    segments[max(place - 1, 0) :] = segments[place - 1].before(step) if place else []
    return Cursor.after(segments[-1]) if segments else Cursor()


def _repeated(epoch: Segment, sizes: int | ByStep | None, limits: Limits) -> Segment:
    """An epoch of one segment, standing for all that follow it and are sure to be equal."""
    spilled = max(epoch.start + epoch.samples - epoch.size, 0)
    if epoch.in_epoch or not (epoch.shape.steady and epoch.ends_epoch) or spilled != epoch.start:
        return epoch
    change = sizes.at(epoch.first_step)[1] if isinstance(sizes, ByStep) else ENDLESS
    repeats = min(
        min(limits.epochs or ENDLESS, MOST_EPOCHS) - 1 - epoch.epoch,  # the last may differ
        (min(limits.steps or ENDLESS, change) - epoch.first_step) // epoch.steps,
        ((limits.samples or 2**128) - epoch.first_sample) // epoch.samples,
    )
    return epoch._replace(repeats=repeats) if repeats > 1 and epoch.samples < 2**60 else epoch


def _check_epochs(at: Cursor, new: list[Segment], limits: Limits) -> None:
    """Refuse a plan of too many epochs as soon as that is certain."""
    if not new or (limits.epochs or ENDLESS) <= MOST_EPOCHS:
        return
    last, left = new[-1], MOST_EPOCHS - at.epoch
    certain = left <= 0 or not (limits.steps or limits.samples)
    if last.shape.steady and last.ends_epoch and not isinstance(last.shape.batch_size, ByStep):
        steps, samples = last.in_epoch + last.steps + 1, last.size + last.batch_size
        beyond = (limits.steps or ENDLESS) > at.step + left * steps and not at.in_epoch
        certain |= beyond and (limits.samples or 2**128) > at.sample + left * samples
    if certain:
        raise ValueError(f"a plan can have at most {MOST_EPOCHS:,} epochs; make the epochs longer")
