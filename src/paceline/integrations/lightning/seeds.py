"""The global random generators, which Lightning's checkpoints leave out."""

import pickle
import random
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from paceline.distributed.device import Device
from paceline.integrations.lightning.follower import Follower
from paceline.timeline.keys import key, mix
from paceline.timeline.not_exact import NotExact


class Seeds(Callback):
    """Seeds them wherever a resume can begin or, if it is off, warns of a resume that draws."""

    def __init__(self, follower: Follower, is_on: bool) -> None:
        self._follower, self._is_on = follower, is_on
        self._seed: Callable[[int], None] | None = None
        self._replica, self._device = 0, torch.device("cpu")
        self._saved: dict[str, int] = {}  # the checkpoint's digests, until the first step is over
        self._before: dict[str, int] = {}  # those at that step's start
        self._initial_seed = 0

    def digests(self) -> dict[str, int]:
        """A checksum of each generator's state."""
        states = {
            "torch": torch.get_rng_state().numpy().tobytes(),
            "np.random": pickle.dumps(np.random.get_state(legacy=False)),
            "random": pickle.dumps(random.getstate()),
        }
        if (device := self._device).type in ("cuda", "mps"):
            state = torch.get_device_module(device).get_rng_state(device)
            states[f"torch.{device.type}"] = state.numpy().tobytes()
        return {name: zlib.crc32(state) for name, state in states.items()}

    def resume(self, digests: dict[str, int]) -> None:
        """A checkpoint has been loaded."""
        self._saved = digests if self._follower.position.batches and not self._is_on else {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._replica = (trainer.distributed_sampler_kwargs or {}).get("rank", 0)
        self._device = trainer.strategy.root_device
        self._seed = Device(None, {"model": pl_module}).seed if self._is_on else None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seed_for("epoch start", trainer.current_epoch)

    def on_fetch(self, fetched: int) -> None:
        """For `on_after_batch_transfer`, which may augment, and comes before any callback."""
        self._seed_for("transfer", self._follower.position.epoch, fetched)
        if self._saved:
            self._before, self._initial_seed = self.digests(), torch.initial_seed()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._seed is not None:
            feed = self._follower.feed
            step = feed.timeline.epoch(self._follower.epoch).first_step + batch_idx
            self._seed(mix(key(feed.seed, "step", self._replica), step))

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        saved, self._saved = self._saved, {}
        # The user's own code may seed each step, or may have restored the generators.
        if not saved or not trainer.is_global_zero or torch.initial_seed() != self._initial_seed:
            return
        now = self.digests()
        if drawn := [
            name for name, was in self._before.items() if saved.get(name) != was != now[name]
        ]:
            warnings.warn(
                f"this resume is not exact: the training step draws from {' and '.join(drawn)}, as "
                "dropout does, and Lightning does not save random generators; pass "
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
