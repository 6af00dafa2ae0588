"""An exact `trainer.estimated_stepping_batches`. Lightning's takes every epoch for the first."""

from typing import Any

from lightning.pytorch import Trainer

from paceline.data.plan import Plan, feed_of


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
        return _updates(self, plan)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as the class that it was, which has a name that can be imported."""
        return object.__new__, (type(self).__bases__[1],), vars(self)


def _updates(trainer: Trainer, plan: Plan) -> int:
    limit, together = trainer.limit_train_batches, trainer.accumulate_grad_batches
    timeline = feed_of(plan).timeline
    if not timeline.exact:
        counts = [] if trainer.max_steps == -1 else [trainer.max_steps]
        if timeline.known_steps and together == 1:
            counts.append(timeline.known_steps)
        if counts:
            return min(counts)
    total = 0
    for number in range(timeline.counted("estimated_stepping_batches").epochs)[
        : trainer.max_epochs
    ]:
        epoch = timeline.epoch(number)
        steps = min(epoch.steps, limit) if isinstance(limit, int) else int(epoch.steps * limit)
        total += -(-steps // together)  # an epoch's last batch always makes an update
    return total if trainer.max_steps == -1 else min(total, trainer.max_steps)
