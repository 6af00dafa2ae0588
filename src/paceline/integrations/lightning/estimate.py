"""An exact `trainer.estimated_stepping_batches`. Lightning's takes every epoch for the first."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from paceline.data.plan.plan import Plan, feed_of
from paceline.timeline.timeline import Timeline


def count_exactly(trainer: Trainer, plan: Plan) -> None:
    """Have this one trainer count its updates from `plan`, for as long as it has this data."""
    # It is a read-only property with no hook behind it, so only a subclass can change it.
    if not isinstance(trainer, _Exact):
        kind = type(trainer)
        trainer.__class__ = type(kind.__name__, (_Exact, kind), {})
    vars(trainer)["_paceline"] = plan, trainer.datamodule  # type: ignore[attr-defined]


class _Exact(Trainer):
    _paceline: tuple[Plan, object]

    @property
    def estimated_stepping_batches(self) -> int | float:
        plan, datamodule = self._paceline
        if self.datamodule is not datamodule:  # type: ignore[attr-defined]
            return super().estimated_stepping_batches
        return _estimate(self, feed_of(plan).timeline)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as the class that it was, which has a name that can be imported."""
        return object.__new__, (type(self).__bases__[1],), vars(self)


def _estimate(trainer: Trainer, timeline: Timeline) -> int:
    counts = [updates(trainer, timeline, trainer.max_epochs), trainer.max_steps]
    known = [count for count in counts if count is not None and count >= 0]
    if not known:
        timeline.counted("estimated_stepping_batches")
    return min(known)


def updates(trainer: Trainer, timeline: Timeline, epochs: int | None = None) -> int | None:
    """How many updates the plan makes in so many epochs, or None if only reading can show it."""
    limit = trainer.limit_train_batches
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    schedule = next((c for c in callbacks if isinstance(c, GradientAccumulationScheduler)), None)
    if not timeline.exact:
        is_plain = trainer.accumulate_grad_batches == 1 and schedule is None
        return timeline.known_steps if is_plain else None
    total, overfits = 0, trainer.overfit_batches  # type: ignore[attr-defined]
    for number in range(timeline.epochs)[: None if epochs == -1 else epochs]:
        steps = limited(timeline.epoch(0 if overfits else number).steps, limit)
        together = trainer.accumulate_grad_batches
        if schedule is not None:
            together = schedule.get_accumulate_grad_batches(number)
        total += -(-steps // together)  # an epoch's last batch always makes an update
    return total


def limited(steps: int, limit: int | float) -> int:
    """What `limit_train_batches` leaves of an epoch. A fraction leaves at least one step."""
    return min(steps, limit) if isinstance(limit, int) else max(int(steps * limit), limit > 0)
