"""The callback that follows a trainer through a plan."""

from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from paceline.data.plan.feed import Feed
from paceline.integrations.lightning.batches import Readers, TrainingBatches
from paceline.integrations.lightning.position import (
    Position,
    align_loggers,
    check_place,
    drop_batches,
    is_accumulating,
    seek,
)
from paceline.timeline.not_exact import Warnings


class Follower(Callback):
    """Keeps the position, and weighs this rank's loss."""

    def __init__(self, feed: Feed) -> None:
        self.feed, self.position = feed, Position()
        self.is_fitting = False
        self._weights: dict[int, float] = {}
        self._weight = 1.0
        self._sought: Position | None = None
        self._warnings = Warnings()

    @property
    def epoch(self) -> int:
        """The plan's epoch that is under way or, if none is, the last that was."""
        return self.position.epoch - (self.position.ends_plan or self.position.closing)

    def batches(self, trainer: Trainer, place: Readers) -> TrainingBatches:
        """The rest of the epoch, with the trainer put where that starts."""
        position = self._sought = self.position
        seek(trainer, position)
        epoch, timeline = position.epoch - position.ends_plan, self.feed.timeline
        if trainer.overfit_batches:  # type: ignore[attr-defined]
            epoch = 0
        elif position.ends_plan and epoch and timeline.exact:
            # StochasticWeightAveraging reads one more. The plan's end may have cut the last short.
            epoch = max(epoch, epoch - 1, key=lambda n: timeline.epoch(n).samples)
        start = None if position.ends_epoch else position.step
        batches = TrainingBatches(self.feed, epoch, place, start)
        self._weights = batches.weights
        return batches

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        drop_batches(trainer)  # any that were asked for so far, before the checkpoint was loaded

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        align_loggers(trainer, self.position)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.position = replace(self.position, closing=False)
        if "plan" not in self._warnings and (setting := self.feed.outdated(self.epoch)):
            self._warnings.once(
                "plan",
                f"{setting} for epoch {self.epoch} is not what it was when the plan was made, and "
                "a plan never asks again; give it every epoch's value beforehand, or stop, and "
                "resume under plan.replan(step, ...)",
            )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._weight = self._weights.pop(batch_idx, 1.0)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor
    ) -> None:
        # DDP takes the plain mean of the ranks, however many samples each had.
        if (weight := self._weight) != 1.0:
            loss.register_hook(lambda gradient: gradient * weight)  # type: ignore[no-untyped-call]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._sought is not None:
            check_place(trainer, batch_idx, self._sought)
            self._sought = None
        if not (is_accumulating(trainer) or self.position.ends_plan):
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
        position, timeline = self.position, self.feed.timeline
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if position.ends_plan or (stopped and not trainer.is_last_batch):
            return  # Lightning calls this hook wherever it stops, but the epoch is not over
        following = position.epoch + 1
        steps = timeline.epoch(position.epoch).first_step + position.step
        # Only reading shows in which epoch a stream of unknown length reaches the plan's end.
        ends_stream = not timeline.exact and steps == timeline.total_steps
        self.position = Position(
            following,
            ends_plan=ends_stream or self.feed.last_epoch(following) < following,
            closing=True,
            batches=trainer.fit_loop.total_batch_idx + 1,
            updates=position.updates,
        )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.position = replace(self.position, closing=False)
        self.is_fitting = False
