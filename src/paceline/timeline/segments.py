"""Segments: consecutive steps of one epoch that share a batch size."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

from paceline.timeline.checks import ENDLESS, Indices, integer

_FINEST = 2**128  # the largest denominator of an epoch's progress


@dataclass(frozen=True, repr=False)
class ByStep:
    """A value that changes at given steps. `steps` is sorted, and starts with 0."""

    steps: tuple[int, ...]
    values: tuple[Any, ...]

    def at(self, step: int) -> tuple[Any, int]:
        """The value at this step, and the step at which it changes next."""
        place = bisect_right(self.steps, step)
        return self.values[place - 1], self.steps[place] if place < len(self.steps) else ENDLESS

    def _as_data(self) -> dict[str, Any]:
        return {"by_step": [list(pair) for pair in zip(self.steps, self.values, strict=True)]}

    def __repr__(self) -> str:
        return f"by_step({dict(zip(self.steps, self.values, strict=True))})"


class Shape(NamedTuple):
    """What a plan asks of one epoch. Exactly one of `batch_size` and `bounds` is given."""

    size: int | None  # how many samples the epoch offers; None until a stream has been read
    batch_size: int | ByStep | None
    max_steps: int | None = None
    bounds: Indices | None = None  # the positions between batches, if the sampler fixes them
    population: int | None = None  # how many samples the data has
    sampler: Any = None
    steady: bool = False  # whether every later epoch has this shape too
    files: Mapping[str, str] = {}  # the identity of those that the data is read from, by path
    follows_weights: bool = False  # whether new weights move its later bounds, in mid-epoch too


@dataclass(frozen=True)
class Limits:
    """What a plan asks of all its epochs together."""

    epochs: int | None = None
    steps: int | None = None
    drop_last: bool = False
    span_epochs: bool = False
    samples: int | None = None


class Segment(NamedTuple):
    """Steps of one epoch with one batch size. A position is a place in that epoch's order.

    With `repeats`, it stands for so many equal epochs in a row, and its fields describe the first.
    """

    first_step: int
    steps: int
    first_sample: int  # how many samples all earlier steps hold
    samples: int  # how many its own steps hold
    epoch: int
    in_epoch: int  # how many steps of the epoch come before it
    start: int  # the position of its first sample
    size: int  # of the epoch. Positions from here on lie in the next epoch
    batch_size: int  # 0 where the sampler fixes the batches
    shape: Shape
    ends_epoch: bool  # False too where a bound of the plan cuts the epoch short
    # After k of its steps, (done + k * pace) / per_epoch of the epoch is finished.
    done: int = 0
    pace: int = 1
    per_epoch: int = 1
    repeats: int = 1

    def position(self, index: int) -> int:
        """Where its step `index` starts."""
        if self.batch_size:
            return self.start + min(index * self.batch_size, self.samples)
        bounds: Any = self.shape.bounds
        return min(int(bounds[self.in_epoch + index]), self.start + self.samples)

    def cuts(self, start: int, stop: int) -> list[int]:
        """The positions of its steps from `start` to `stop`, both included."""
        end = self.position(stop)
        if self.batch_size:
            return [*range(self.position(start), end, self.batch_size), end]
        bounds: Any = self.shape.bounds
        return [*bounds[self.in_epoch + start : self.in_epoch + stop].tolist(), end]

    def repetition(self, number: int) -> "Segment":
        """One of the equal epochs that it stands for."""
        if self.repeats == 1:
            return self
        return self._replace(
            first_step=self.first_step + number * self.steps,
            first_sample=self.first_sample + number * self.samples,
            epoch=self.epoch + number,
            repeats=1,
        )

    def before(self, step: int) -> list["Segment"]:
        """Its steps that come before this one."""
        epochs, steps = divmod(step - self.first_step, self.steps)
        kept = [self._replace(repeats=epochs)] if epochs else []
        if steps:
            last = self.repetition(epochs)
            samples = last.position(steps) - last.start
            kept.append(last._replace(steps=steps, samples=samples, ends_epoch=False))
        return kept


class Cursor(NamedTuple):
    """Where the next segment starts."""

    step: int = 0
    sample: int = 0
    epoch: int = 0
    in_epoch: int = 0
    position: int = 0
    progress: tuple[int, int] = (0, 1)  # the finished share of the epoch, as a fraction

    @staticmethod
    def after(segment: Segment) -> "Cursor":
        last = segment.repetition(segment.repeats - 1)
        step, sample = last.first_step + last.steps, last.first_sample + last.samples
        end = last.start + last.samples
        if last.ends_epoch:
            return Cursor(step, sample, last.epoch + 1, 0, max(end - last.size, 0))
        progress = last.done + last.steps * last.pace, last.per_epoch
        return Cursor(step, sample, last.epoch, last.in_epoch + last.steps, end, progress)

    def is_past(self, limits: Limits) -> bool:
        """Whether the plan has ended here."""
        return (
            self.step >= (limits.steps or ENDLESS)
            or self.epoch >= (limits.epochs or ENDLESS)
            or (limits.samples is not None and self.sample >= limits.samples)
        )


def rest_of_epoch(
    start: Cursor, shape: Shape, size: int, batch_size: Any, limits: Limits
) -> list[Segment]:
    """The segments from `start` to the end of its epoch, or of the plan if that comes first.

    There are none if `drop_last` drops all that is left of an epoch that has begun.
    """
    segments: list[Segment] = []
    at = start
    while at.epoch == start.epoch and not at.is_past(limits):
        segment = _segment(at, shape, size, batch_size, limits)
        if not segment.steps:
            segments[-1:] = [last._replace(ends_epoch=True) for last in segments[-1:]]
            break
        segments.append(segment)
        if segment.ends_epoch:
            break
        at = Cursor.after(segment)
    return _paced(segments, *start.progress)


def _segment(at: Cursor, shape: Shape, size: int, sizes: Any, limits: Limits) -> Segment:
    number, left, until = at.epoch, size - at.position, ENDLESS
    wanted = None if limits.samples is None else limits.samples - at.sample
    if (bounds := shape.bounds) is not None:
        if shape.batch_size is not None or limits.drop_last or limits.span_epochs:
            raise ValueError(
                f"the sampler for epoch {number} fixes its own batches; "
                "leave out batch_size, drop_last and span_epochs"
            )
        batch_size, spills, possible = 0, False, len(bounds) - 1 - at.in_epoch
        needed = int(bounds.searchsorted(at.position + wanted)) - at.in_epoch if wanted else ENDLESS
    else:
        if isinstance(sizes, ByStep):
            sizes, until = sizes.at(at.step)
        if sizes is None:
            raise ValueError(f"batch_size for epoch {number} is missing; give one, such as 32")
        batch_size = integer(f"batch_size for epoch {number}", sizes)
        if left <= 0:
            raise used_up(number, size, at.position)
        spills = limits.span_epochs and number + 1 != limits.epochs
        possible = left // batch_size if limits.drop_last and not spills else -(-left // batch_size)
        if not (possible or at.in_epoch):
            raise ValueError(
                f"epoch {number} would be empty: it has {left} samples, batch_size is "
                f"{batch_size}, and drop_last drops a short batch"
            )
        needed = -(-wanted // batch_size) if wanted else ENDLESS
    if shape.max_steps is not None:
        most = integer(f"max_steps_per_epoch for epoch {number}", shape.max_steps)
        possible = min(possible, most - at.in_epoch)

    steps = min(possible, needed, until - at.step, (limits.steps or 2 * ENDLESS) - at.step)
    full = steps * batch_size if bounds is None else int(bounds[at.in_epoch + steps]) - at.position
    full = full if spills else min(full, left)
    samples = min(full, wanted or full)
    is_last = steps == possible and (samples == full or samples >= left)
    where = number, at.in_epoch, at.position, size
    return Segment(at.step, steps, at.sample, samples, *where, batch_size, shape, is_last)


def _paced(segments: list[Segment], done: int, whole: int) -> list[Segment]:
    """Spread the unfinished share of an epoch, 1 - done / whole, evenly over these steps."""
    if whole > _FINEST:  # thousands of changes in one epoch would make the integers grow for ever
        done, whole = -(-done * 2**64 // whole), 2**64
    common, steps = gcd(done, whole), sum(segment.steps for segment in segments)
    done, whole = done // common, whole // common
    pace, first = whole - done, segments[0].first_step if segments else 0
    return [
        Segment(*s[:11], done * steps + (s.first_step - first) * pace, pace, whole * steps)
        for s in segments
    ]


def used_up(number: int, size: int, taken: int) -> ValueError:
    """The error for an epoch that has no sample left for a step of its own."""
    if not size:
        return ValueError(f"epoch {number} would be empty: its data has no samples")
    return ValueError(
        f"epoch {number} would be empty: it has {size} samples, and with span_epochs the last "
        f"batch of epoch {number - 1} takes {taken}; use a smaller batch_size"
    )
