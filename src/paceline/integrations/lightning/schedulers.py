"""What a resume would otherwise lose: monitored metrics, and steps of schedules by epoch."""

import warnings
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging

from paceline.integrations.lightning.follower import Follower
from paceline.integrations.lightning.position import newest_metrics
from paceline.timeline.not_exact import NotExact

_LENGTHS = ("total_steps", "T_max", "total_iters")  # as torch's schedulers name theirs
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
        self._lengths: dict[str, Any] = {}  # as configure_optimizers gave them

    def metrics(self, trainer: Trainer) -> dict[str, float]:
        """The newest value of each metric, for a checkpoint."""
        values = newest_metrics(trainer).items()
        return {name: float(v) for name, v in values if torch.is_tensor(v) and v.numel() == 1}

    def resume(self, metrics: dict[str, float], *, plan_changed: bool) -> None:
        """A checkpoint has been loaded."""
        self._metrics, self._plan_changed = metrics, plan_changed
        self._owes_step = self._follower.position.closing

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._lengths = _lengths(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._owes_start = True
        metrics, self._metrics = self._metrics, {}
        device = trainer.strategy.root_device
        newest_metrics(trainer).update(
            {n: torch.tensor(v, device=device) for n, v in metrics.items()}
        )
        for name, length in _lengths(trainer).items() if self._plan_changed else ():
            if (given := self._lengths.get(name, length)) != length:
                warnings.warn(
                    f"configure_optimizers gave {name}={given}, but the checkpoint has put the old "
                    f"plan's {length} back; use a LambdaLR, whose function is not saved, or take "
                    "only the weights with load_from_checkpoint",
                    NotExact,
                    stacklevel=1,
                )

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


def _lengths(trainer: Trainer) -> dict[str, Any]:
    return {
        f"{type(config.scheduler).__name__}.{name}": getattr(config.scheduler, name)
        for config in trainer.lr_scheduler_configs
        for name in _LENGTHS
        if hasattr(config.scheduler, name)
    }
