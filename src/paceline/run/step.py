"""One step, as the body of the loop sees it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from paceline.data.plan import Plan
from paceline.run.clock import Clock
from paceline.run.distributed.batches import UNREAD, RankBatch
from paceline.run.distributed.device import Device
from paceline.run.distributed.wrappers import no_gradient_sync
from paceline.timeline.checks import Indices
from paceline.timeline.intervals import Interval


class StepContext(NamedTuple):
    """What all the steps of a run have in common."""

    plan: Plan
    device: Device
    clock: Clock
    state: dict[str, Any]


class Step:
    """Where the run is, and this rank's data. `index` and `epoch` count from 0.

    >>> with Run(None, Plan(torch.arange(10), batch_size=2), {}) as run:
    ...     [(step.index, step.since("2/epoch")) for step in run if step.due("2/epoch")]
    [(2, 3), (4, 2)]
    """

    __slots__ = ("_batch", "_own", "_parts", "_scene", "epoch", "index", "weight")

    def __init__(self, scene: StepContext, share: RankBatch) -> None:
        whole, self._own, self._batch, parts = share
        self._scene, self._parts = scene, parts
        self.index: int = whole.step
        self.epoch: int = whole.epoch
        # What to multiply the mean loss of `batch` by, for the gradient of the global batch.
        self.weight: float = parts[0][1] if len(parts) == 1 else sum((w for _, w in parts), 0.0)
        if scene.device.target is not None and self._batch is not UNREAD:
            self._batch = scene.device.move(self._batch)
            self._parts = [(self._batch, weight) for _, weight in parts]

    @property
    def batch(self) -> Any:
        """This rank's batch, on the run's device."""
        if self._batch is UNREAD:  # it was read in microbatches, which may be padded otherwise
            self._batch = self._scene.device.move(self._scene.plan._reader.read(self._own))
        return self._batch

    @property
    def microbatches(self) -> "Microbatches":
        """Pairs (batch, weight). Call backward on each `mean_loss(batch) * weight`."""
        return Microbatches(self)

    @property
    def indices(self) -> Indices:
        """The dataset indices of `batch`."""
        if isinstance(self._own.items, list):
            raise AttributeError("a stream has no indices")
        return self._own.items.copy()  # type: ignore[no-any-return]

    @property
    def index_in_epoch(self) -> int:
        """How many steps of this epoch came before."""
        return self.index - self._scene.plan._timeline.epochs[self.epoch].first_step

    @property
    def starts_epoch(self) -> bool:
        """Whether this is the first step of its epoch."""
        return self.index_in_epoch == 0

    @property
    def ends_epoch(self) -> bool:
        """Whether this is the last step of its epoch."""
        return self.index_in_epoch + 1 == self._scene.plan._timeline.epochs[self.epoch].steps

    @property
    def ends_plan(self) -> bool:
        """Whether this is the last step of all."""
        return self.index + 1 == self._scene.plan._timeline.total_steps

    def due(self, interval: Interval | str) -> bool:
        """Whether the interval fires on this step. Asking changes nothing."""
        interval = Interval.parse(interval)
        if interval._unit == "seconds":
            return self._scene.clock.timer(interval, self.index).last == self.index
        return interval._fires(self.index, self._scene.plan._feed.timeline)

    def since(self, interval: Interval | str) -> int:
        """The steps since it last fired before this one, this one included."""
        interval = Interval.parse(interval)
        if interval._unit == "seconds":
            timer = self._scene.clock.timer(interval, self.index)
            return self.index - (timer.earlier if timer.last >= self.index else timer.last)
        return self.index - interval._previous(self.index, self._scene.plan._timeline)

    def __repr__(self) -> str:
        return f"<Step {self.index}, in epoch {self.epoch}>"


class Microbatches:
    """A step's (batch, weight) pairs. Gradients are synced only during the last one."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def __len__(self) -> int:
        return len(self._step._parts)

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        scene, parts = self._step._scene, self._step._parts
        if len(parts) > 1:
            with no_gradient_sync(scene.state):
                for batch, weight in parts[:-1]:
                    yield scene.device.move(batch), weight
        for batch, weight in parts[-1:]:
            yield scene.device.move(batch), weight
