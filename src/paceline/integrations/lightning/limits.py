"""The trainer's limits, fitted to a plan: where training ends, and epochs of unequal length."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging

from paceline.integrations.lightning.batches import Batches
from paceline.integrations.lightning.estimate import limited, updates
from paceline.integrations.lightning.follower import Follower
from paceline.timeline.not_exact import Warnings


class Limits(Callback):
    """Ends training with the plan, and says so if the trainer has asked for more."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._max_epochs = -1  # as the user gave it. To Lightning, -1 is no limit
        self._extra_epochs = 0
        self._changed: list[tuple[Any, str, Any]] = []  # for one epoch, with the old values
        self._warnings = Warnings()

    def join(self, trainer: Trainer) -> None:
        """Lower `max_epochs` to the plan's, from the user's and not from an earlier plan's."""
        timeline, loop = self._follower.feed.timeline, trainer.fit_loop
        given, lowered = vars(trainer).get("_paceline_epochs", (None, None))
        if loop.max_epochs != lowered:
            given = loop.max_epochs
        self._max_epochs = loop.max_epochs = -1 if given is None else given
        _end_by(trainer, timeline.known_epochs or timeline.limits.epochs)
        vars(trainer)["_paceline_epochs"] = given, loop.max_epochs

    def before_epoch(self, trainer: Trainer, batches: Batches, *, is_lr_finder: bool) -> None:
        """Set the limits for these batches. The finder may take more steps than the plan has."""
        self.put_back()
        if is_lr_finder:
            self._change(trainer.fit_loop, "max_epochs", -1)
        else:
            self._stop_at_the_end(trainer)
        if self._follower.feed.timeline.exact:
            self._allow_short_epoch(trainer, len(batches))

    def put_back(self) -> None:
        """Undo what was changed for one epoch."""
        while self._changed:
            setattr(*self._changed.pop())

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # It is about to raise max_epochs, for a pass that updates the batch norm statistics.
        self._extra_epochs = trainer.max_epochs != -1 and any(
            isinstance(callback, StochasticWeightAveraging)
            and callback.pl_module_contains_batch_norm(pl_module)
            for callback in trainer.callbacks  # type: ignore[attr-defined]
        )
        timeline = self._follower.feed.timeline
        # Under manual optimization, a batch may make any number of steps.
        counts = pl_module.automatic_optimization and (trainer.max_steps >= 0 or trainer.min_steps)
        steps = updates(trainer, timeline) if counts else None
        self._warn_if_short(trainer, timeline.known_epochs, steps)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_at_the_end(trainer)
        if self._follower.position.ends_plan:  # by now the counts are known in any case
            self._warn_if_short(trainer, self._follower.position.epoch, trainer.global_step)

    def _stop_at_the_end(self, trainer: Trainer) -> None:
        if self._follower.position.ends_plan:
            _end_by(trainer, self._follower.position.epoch + self._extra_epochs)

    def _allow_short_epoch(self, trainer: Trainer, steps: int) -> None:
        """Lightning refuses an epoch that is too short for a limit, which may come hours later."""
        limit, interval = trainer.limit_train_batches, trainer.val_check_interval
        if isinstance(limit, float) and 0 < steps * limit < 1 <= self._longest() * limit:
            self._change(trainer, "limit_train_batches", 1)
        is_by_epoch = isinstance(interval, int) and trainer.check_val_every_n_epoch is not None
        if is_by_epoch and limited(steps, limit) < interval <= limited(self._longest(), limit):
            self._change(trainer, "val_check_interval", limited(steps, limit))

    def _longest(self) -> int:
        return max(epoch.steps for _, epoch in self._follower.feed.timeline.equal_epochs())

    def _change(self, owner: Any, name: str, value: Any) -> None:
        self._changed.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def _warn_if_short(self, trainer: Trainer, epochs: int | None, steps: int | None) -> None:
        """`epochs` and `steps` are the plan's, or None where they are unknown."""
        most = {"max_epochs": (self._max_epochs, epochs), "max_steps": (trainer.max_steps, steps)}
        least = {
            "min_epochs": (trainer.min_epochs, epochs),
            "min_steps": (trainer.min_steps, steps),
        }
        given = {name: pair for name, pair in most.items() if pair[0] >= 0}
        if any(count is None or limit <= count for limit, count in given.values()):
            return  # the trainer's own limit ends training, or may
        for name, (limit, count) in (given | least).items():
            if limit and count is not None and limit > count and trainer.is_global_zero:
                unit = name.partition("_")[2]
                noun = "epoch" if unit == "epochs" else "optimizer step"
                self._warnings.once(
                    "short",
                    f"the trainer has {name}={limit}, but training ends with the plan, after "
                    f"{count} {noun}{'s' * (count != 1)}; lengthen it with Plan({unit}=...), or "
                    f"leave {name} out",
                )


def _end_by(trainer: Trainer, epochs: int | None) -> None:
    """Lower max_epochs to `epochs`."""
    limits = [limit for limit in (epochs, trainer.max_epochs) if limit is not None and limit >= 0]
    trainer.fit_loop.max_epochs = min(limits, default=-1)
