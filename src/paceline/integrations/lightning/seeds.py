"""The global random generators, which Lightning's checkpoints leave out."""

import warnings
import zlib
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from paceline.integrations.lightning.follower import Follower
from paceline.run.distributed.device import Device
from paceline.timeline.keys import key, mix
from paceline.timeline.not_exact import NotExact


class Seeds(Callback):
    """Seeds them wherever a resume can begin or, if it is off, warns of a resume that draws."""

    def __init__(self, follower: Follower, is_on: bool) -> None:
        self._follower, self._is_on = follower, is_on
        self._seed: Callable[[int], None] | None = None
        self._replica = 0
        self._saved: int | None = None  # the checkpoint's digest, until the first step
        self._before: int | None = None  # that step's, if it is another

    def digest(self, trainer: Trainer) -> int:
        """A checksum of the state of torch's generators."""
        states = [torch.get_rng_state()]
        if (device := trainer.strategy.root_device).type in ("cuda", "mps"):
            states.append(torch.get_device_module(device).get_rng_state(device))
        return zlib.crc32(torch.cat(states).numpy().tobytes())

    def resume(self, digest: int | None) -> None:
        """A checkpoint has been loaded."""
        self._saved = digest if self._follower.position.batches and not self._is_on else None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._replica = (trainer.distributed_sampler_kwargs or {}).get("rank", 0)
        self._seed = Device(None, {"model": pl_module}).seed if self._is_on else None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seed_for("epoch start", trainer.current_epoch)

    def on_fetch(self, fetched: int) -> None:
        """For `on_after_batch_transfer`, which may augment, and comes before any callback."""
        self._seed_for("transfer", self._follower.position.epoch, fetched)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        feed = self._follower.feed
        if self._seed is not None:
            step = feed.timeline.epoch(self._follower.epoch).first_step + batch_idx
            self._seed(mix(key(feed.seed, "step", self._replica), step))
        elif self._saved is not None and trainer.is_global_zero:
            now = self.digest(trainer)  # the user's own callback may have restored them
            self._saved, self._before = None, None if now == self._saved else now

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        before, self._before = self._before, None
        if before is not None and before != self.digest(trainer):
            warnings.warn(
                "this resume is not exact: the model draws random "
                "numbers, as dropout does, and Lightning does not save their generators; pass "
                "PlanDataModule(..., seed_steps=True)",
                NotExact,
                stacklevel=1,
            )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seed_for("evaluate")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seed_for("epoch end", trainer.current_epoch)

    def _seed_for(self, purpose: str, *where: int) -> None:
        if self._seed is not None:
            self._seed(key(self._follower.feed.seed, purpose, self._replica, *where))
