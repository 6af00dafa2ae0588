"""What a resume would otherwise lose: monitored metrics, and steps of schedules by epoch."""

from copy import deepcopy
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging

from paceline.checkpoint.lengths import lengths
from paceline.checkpoint.script import caught_up
from paceline.integrations.lightning.follower import Follower
from paceline.integrations.lightning.position import newest_metrics

# These set themselves up at each epoch's start, and do no harm by doing so twice.
_BY_EPOCH = (GradientAccumulationScheduler, StochasticWeightAveraging)


class Schedulers(Callback):
    """Makes up for what Lightning leaves out.

    It steps a plateau scheduler after the checkpoint, and never in a resumed epoch. And a resumed
    epoch gets no `on_train_epoch_start`.
    """

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._metrics: dict[str, float] = {}
        self._owes_step = self._owes_start = self._plan_changed = False
        self._as_made: list[tuple[Any, Any]] = []  # schedulers, before the checkpoint is loaded

    def metrics(self, trainer: Trainer) -> dict[str, float]:
        """The newest value of each metric, for a checkpoint."""
        values = newest_metrics(trainer).items()
        return {name: float(v) for name, v in values if torch.is_tensor(v) and v.numel() == 1}

    def resume(self, metrics: dict[str, float], *, plan_changed: bool) -> None:
        """A checkpoint has been loaded."""
        self._metrics, self._plan_changed = metrics, plan_changed
        self._owes_step = self._follower.position.closing

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        schedulers = (c.scheduler for c in trainer.lr_scheduler_configs if not c.reduce_on_plateau)
        self._as_made = [(scheduler, _state_of(scheduler)) for scheduler in schedulers]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._owes_start = True
        metrics, self._metrics = self._metrics, {}
        device = trainer.strategy.root_device
        newest_metrics(trainer).update(
            {n: torch.tensor(v, device=device) for n, v in metrics.items()}
        )
        as_made, self._as_made = self._as_made, []
        for scheduler, state in as_made if self._plan_changed else ():
            _follow_new_plan(scheduler, *state)
        self._plan_changed = False

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._owes_start = False
        self._step_on_plateau(trainer, pl_module)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        owes_start, self._owes_start = self._owes_start, False
        for callback in trainer.callbacks if owes_start else ():  # type: ignore[attr-defined]
            if type(callback) in _BY_EPOCH:
                callback.on_train_epoch_start(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._owes_step = trainer.fit_loop.restarting

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step_on_plateau(trainer, pl_module)

    def _step_on_plateau(self, trainer: Trainer, pl_module: LightningModule) -> None:
        owes_step, self._owes_step = self._owes_step, False
        position = self._follower.position
        if not (owes_step and position.closing and pl_module.automatic_optimization):
            return
        for config in trainer.lr_scheduler_configs:
            is_due = config.interval == "epoch" and not position.epoch % config.frequency
            value = newest_metrics(trainer).get(config.monitor or "")
            if config.reduce_on_plateau and is_due and value is not None:
                pl_module.lr_scheduler_step(config.scheduler, value)


def _state_of(scheduler: Any) -> tuple[Any, list[dict[str, Any]]]:
    """A copy of its own state, and of its optimizer's settings."""
    groups = scheduler.optimizer.param_groups
    settings = [{k: v for k, v in group.items() if k != "params"} for group in groups]
    return deepcopy((scheduler.state_dict(), settings))


def _follow_new_plan(scheduler: Any, own: Any, settings: list[dict[str, Any]]) -> None:
    """The checkpoint has put the old plan's schedule back. Step the script's up to here instead."""
    saved = deepcopy(scheduler.state_dict())
    if lengths(own) != lengths(saved) or "lr_lambdas" in own:  # a function can hide a length
        scheduler.load_state_dict(own)
        for group, values in zip(scheduler.optimizer.param_groups, settings, strict=True):
            group.update(values)
        with caught_up(scheduler, saved):
            pass
