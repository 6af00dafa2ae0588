"""The timeline: how many steps each epoch has, and which positions each step holds."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

from paceline.timeline.checks import Indices, integer

MOST_EPOCHS = 1_000_000

# An epoch of unknown length is laid out as this long until its end is seen. All arithmetic on
# the steps before that end then comes out as it will on the true length.
ENDLESS = 2**61

UNKNOWN_LENGTH = (
    "the stream's length is unknown; give it a length, as in Stream(factory, length=1000), "
    'or have it counted with Stream(factory, length="count")'
)


class Shape(NamedTuple):
    """What a plan asks of one epoch. Exactly one of `batch_size` and `bounds` is given."""

    size: int | None
    batch_size: int | None
    max_steps: int | None = None
    bounds: Indices | None = None


@dataclass(frozen=True)
class Limits:
    """What a plan asks of all its epochs together."""

    epochs: int | None = None
    steps: int | None = None
    drop_last: bool = False
    span_epochs: bool = False


class Epoch(NamedTuple):
    """One epoch, laid out. A position is a place in the order of its `size` samples."""

    first_step: int
    steps: int
    first_sample: int  # how many samples all earlier steps hold
    samples: int  # how many its own steps hold
    offset: int  # the positions that the last step of the epoch before has taken
    size: int
    batch_size: int  # 0 where `bounds` fixes the batches
    bounds: Indices | None

    def position(self, index: int) -> int:
        """Where its step `index` starts. Past `size`, positions lie in the next epoch."""
        if self.bounds is not None:
            return int(self.bounds[index])
        return self.offset + min(index * self.batch_size, self.samples)

    def cuts(self, start: int, stop: int) -> list[int]:
        """The positions of its steps from `start` to `stop`, both included."""
        if self.bounds is not None:
            return self.bounds[start : stop + 1].tolist()  # type: ignore[no-any-return]
        end = self.position(stop)
        return [*range(self.position(start), end, self.batch_size), end]


class Timeline:
    """Exact counts for epochs of any length. A lookup is a binary search over the epochs."""

    def __init__(self, shape_of: Callable[[int], Shape], limits: Limits) -> None:
        if limits.steps is None and (limits.epochs or 0) > MOST_EPOCHS:
            raise _too_many_epochs()
        self.limits = limits
        self.epochs: list[Epoch] = []
        self.provisional = False  # whether lengths are only learned by reading
        self.learned: dict[int, int] = {}
        self._shape_of = shape_of
        self._first_steps: list[int] = []
        self._lay_out()

    def with_lengths(self, lengths: Mapping[int, int]) -> "Timeline":
        """This timeline, now that these epochs of a stream are known to be so long."""
        keep = max(min(lengths, default=0) - 1, 0)
        timeline = copy(self)
        timeline.learned = {**self.learned, **lengths}
        timeline.epochs, timeline._first_steps = self.epochs[:keep], self._first_steps[:keep]
        timeline._lay_out()
        return timeline

    def locate(self, step: int) -> tuple[int, int]:
        """The epoch of a step, and its index in that epoch."""
        number = bisect_right(self._first_steps, step) - 1
        return number, step - self._first_steps[number]

    def samples_before(self, step: int) -> int:
        """How many samples the steps before this one hold. `step` may be `total_steps`."""
        number, index = self.locate(step)
        epoch = self.epochs[number]
        return epoch.first_sample + epoch.position(index) - epoch.offset

    def epochs_touched(self, step: int) -> int:
        """How many epochs the steps before this one have drawn samples from."""
        if not step:
            return 0
        number, index = self.locate(step - 1)
        epoch = self.epochs[number]
        return number + 1 + (epoch.position(index + 1) > epoch.size)

    def size_of(self, number: int) -> int:
        """How many positions an epoch has, even one that the last step only reaches into."""
        if number < len(self.epochs):
            return self.epochs[number].size
        return self._size(number, self._shape_of(number))

    def _size(self, number: int, shape: Shape) -> int:
        if shape.size is not None:
            return shape.size
        self.provisional = True
        return self.learned.get(number, ENDLESS)

    def _lay_out(self) -> None:
        while True:
            number = len(self.epochs)
            last = self.epochs[-1] if number else Epoch(0, 0, 0, 0, 0, 0, 0, None)
            self.total_steps: int = last.first_step + last.steps
            offset = max(last.position(last.steps) - last.size, 0)
            if number == self.limits.epochs or self.total_steps == self.limits.steps:
                if offset and offset > (size := self.size_of(number)):
                    raise _swallowed(number, size, offset)
                return
            if last.samples > ENDLESS // 2:
                return
            if number == MOST_EPOCHS:
                raise _too_many_epochs()
            self.epochs.append(self._next_epoch(number, last.first_sample + last.samples, offset))
            self._first_steps.append(self.total_steps)

    def _next_epoch(self, number: int, first_sample: int, offset: int) -> Epoch:
        limits, shape = self.limits, self._shape_of(number)
        size = self._size(number, shape)
        most = ENDLESS if limits.steps is None else limits.steps - self.total_steps
        if shape.max_steps is not None:
            most = min(most, integer(f"max_steps_per_epoch for epoch {number}", shape.max_steps))

        if shape.bounds is not None:
            if shape.batch_size is not None or limits.drop_last or limits.span_epochs:
                raise ValueError(
                    f"the sampler for epoch {number} fixes its own batches; "
                    "leave out batch_size, drop_last and span_epochs"
                )
            steps = min(len(shape.bounds) - 1, most)
            samples = int(shape.bounds[steps])
            return Epoch(self.total_steps, steps, first_sample, samples, 0, size, 0, shape.bounds)

        if shape.batch_size is None:
            raise ValueError(f"batch_size for epoch {number} is missing; give one, such as 32")
        batch_size = integer(f"batch_size for epoch {number}", shape.batch_size)
        left = size - offset
        if left <= 0:
            raise _swallowed(number, size, offset)
        spills = limits.span_epochs and number + 1 != limits.epochs
        drops = limits.drop_last and not spills
        steps = min(left // batch_size if drops else -(-left // batch_size), most)
        if not steps:
            raise ValueError(
                f"epoch {number} would be empty: it has {left} samples, batch_size is "
                f"{batch_size}, and drop_last drops a short batch"
            )
        samples = steps * batch_size if spills else min(steps * batch_size, left)
        return Epoch(self.total_steps, steps, first_sample, samples, offset, size, batch_size, None)


def _swallowed(number: int, size: int, offset: int) -> ValueError:
    if not size:
        return ValueError(f"epoch {number} would be empty: its data has no samples")
    return ValueError(
        f"epoch {number} would be empty: it has {size} samples, and with span_epochs the last "
        f"batch of epoch {number - 1} takes {offset}; use a smaller batch_size"
    )


def _too_many_epochs() -> ValueError:
    return ValueError(f"a plan can have at most {MOST_EPOCHS:,} epochs; make the epochs longer")
