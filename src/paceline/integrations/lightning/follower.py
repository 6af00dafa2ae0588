"""The callback that follows a trainer through a plan."""

from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from paceline.data.feed import Feed
from paceline.integrations.lightning.position import (
    Position,
    align_loggers,
    drop_batches,
    is_accumulating,
)


class Follower(Callback):
    """Keeps the position, weighs this rank's loss, and ends training with the plan."""

    def __init__(self, feed: Feed) -> None:
        self.position = Position()
        self.weights: dict[int, float] = {}  # by the step's index in its epoch, where it is not 1
        self.feed = feed
        self._weight = 1.0
        self._trainer: Trainer | None = None

    def join(self, trainer: Trainer) -> None:
        """Set a trainer up for one `fit`. A new trainer starts the plan afresh."""
        if trainer is not self._trainer:
            self._trainer, self.position = trainer, Position()
        # It comes first, so that the position is current in whichever hook saves a checkpoint.
        trainer.callbacks = [self, *_others(trainer)]  # type: ignore[attr-defined]
        trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]
        _end_by(trainer, self.feed.timeline.known_epochs or self.feed.timeline.limits.epochs)

    def stop_at_the_end(self, trainer: Trainer) -> None:
        """Let no further epoch begin if the plan is finished."""
        if self.position.ends_plan:
            _end_by(trainer, self.position.epoch)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        drop_batches(trainer)  # any that were asked for so far, before the checkpoint was loaded

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        align_loggers(trainer, self.position)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._weight = self.weights.pop(batch_idx, 1.0)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor
    ) -> None:
        # DDP takes the plain mean of the ranks, however many samples each had.
        if (weight := self._weight) != 1.0:
            loss.register_hook(lambda gradient: gradient * weight)  # type: ignore[no-untyped-call]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not is_accumulating(trainer):
            self.position = Position(
                epoch=self.position.epoch,
                step=batch_idx + 1,
                ends_epoch=trainer.is_last_batch,
                batches=trainer.fit_loop.total_batch_idx + 1,
                updates=self.position.updates + 1,
            )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.position = replace(self.position, validated=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if stopped and not trainer.is_last_batch:
            return  # Lightning calls this hook wherever it stops, but the epoch is not over
        position, timeline = self.position, self.feed.timeline
        following = position.epoch + 1
        # Only reading shows in which epoch a stream of unknown length reaches the plan's end.
        ends_plan = (
            timeline.epoch(position.epoch).first_step + position.step == timeline.total_steps
            or self.feed.last_epoch(following) < following
        )
        self.position = Position(
            following, ends_plan=ends_plan, batches=position.batches, updates=position.updates
        )
        self.stop_at_the_end(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.callbacks = _others(trainer)  # type: ignore[attr-defined]

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.on_fit_end(trainer, pl_module)


def _others(trainer: Trainer) -> list[Callback]:
    return [c for c in trainer.callbacks if not isinstance(c, Follower)]  # type: ignore[attr-defined]


def _end_by(trainer: Trainer, epochs: int | None) -> None:
    """Lower max_epochs to `epochs`. To Lightning, -1 is no limit."""
    limits = [limit for limit in (epochs, trainer.max_epochs) if limit is not None and limit >= 0]
    trainer.fit_loop.max_epochs = min(limits, default=-1)
