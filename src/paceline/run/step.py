"""One step, as the body of the loop sees it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from paceline.data.plan.feed import Feed
from paceline.distributed.batches import UNREAD, RankBatch
from paceline.distributed.device import Device
from paceline.distributed.wrappers import no_gradient_sync
from paceline.run.clock import Clock
from paceline.timeline.checks import Indices
from paceline.timeline.intervals import Interval


class StepContext(NamedTuple):
    """What all the steps of a run have in common."""

    feed: Feed
    device: Device
    clock: Clock
    state: dict[str, Any]


class Step:
    """Where the run is, and this rank's data. A `Run` yields these.

    Attributes:
        index: The number of this step in the run, from 0.
        epoch: The number of its epoch, from 0.
        weight: What to multiply the mean loss of `batch` by, for the gradient of the global batch.
            It is 1.0 on one rank.

    >>> with Run(None, Plan(torch.arange(10), batch_size=2), {}) as run:
    ...     [(step.index, step.since("2/epoch")) for step in run if step.due("2/epoch")]
    [(2, 3), (4, 2)]
    """

    __slots__ = ("_batch", "_context", "_parts", "_spec", "epoch", "index", "weight")

    def __init__(self, context: StepContext, given: RankBatch) -> None:
        self._spec, self._batch, parts = given
        self._context, self._parts = context, parts
        self.index: int = self._spec.step
        self.epoch: int = self._spec.epoch
        self.weight: float = parts[0][1] if len(parts) == 1 else sum((w for _, w in parts), 0.0)
        if context.device.target is not None and self._batch is not UNREAD:
            self._batch = context.device.move(self._batch)
            self._parts = [(self._batch, weight) for _, weight in parts]

    @property
    def batch(self) -> Any:
        """This rank's batch, on the run's device."""
        if self._batch is UNREAD:  # it was read in microbatches, which may be padded otherwise
            self._batch = self._context.device.move(self._context.feed.reader.read(self._spec))
        return self._batch

    @property
    def microbatches(self) -> "Microbatches":
        """For gradient accumulation: pairs (batch, weight). Call backward on each
        `mean_loss(batch) * weight`.
        """
        return Microbatches(self)

    @property
    def indices(self) -> Indices:
        """The dataset indices of `batch`."""
        if (indices := self._spec.indices) is None:
            raise AttributeError("a stream has no indices")
        return indices  # type: ignore[no-any-return]

    @property
    def index_in_epoch(self) -> int:
        """How many steps of this epoch came before."""
        return self._context.feed.timeline.locate(self.index)[1]

    @property
    def starts_epoch(self) -> bool:
        """Whether this is the first step of its epoch."""
        return self.index_in_epoch == 0

    @property
    def ends_epoch(self) -> bool:
        """Whether this is the last step of its epoch."""
        return self._context.feed.timeline.ends_epoch(self.index)

    @property
    def ends_plan(self) -> bool:
        """Whether this is the last step of all."""
        return self.index + 1 == self._context.feed.timeline.total_steps

    def due(self, interval: Interval | str) -> bool:
        """Whether the interval fires on this step. Asking changes nothing."""
        interval = Interval.parse(interval)
        if interval._unit == "seconds":
            return self._context.clock.timer(interval, self.index).last == self.index
        return interval._fires(self.index, self._context.feed.timeline)

    def since(self, interval: Interval | str) -> int:
        """The steps since it last fired before this one, this one included."""
        interval = Interval.parse(interval)
        if interval._unit == "seconds":
            timer = self._context.clock.timer(interval, self.index)
            return self.index - (timer.earlier if timer.last >= self.index else timer.last)
        return self.index - interval._previous(self.index, self._context.feed.timeline)

    def __repr__(self) -> str:
        return f"<Step {self.index}, in epoch {self.epoch}>"


class Microbatches:
    """A step's (batch, weight) pairs. DDP syncs gradients only during the last one."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def __len__(self) -> int:
        return len(self._step._parts)

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        context, parts = self._step._context, self._step._parts
        if len(parts) > 1:
            with no_gradient_sync(context.state):
                for batch, weight in parts[:-1]:
                    yield context.device.move(batch), weight
        for batch, weight in parts[-1:]:
            yield context.device.move(batch), weight
