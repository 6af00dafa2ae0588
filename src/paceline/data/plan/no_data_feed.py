"""The feed of `Plan(None, steps=n)`: steps with no data, as in reinforcement learning."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from paceline.data.collate import Allocate
from paceline.data.plan.index_feed import IndexFeed
from paceline.data.read.reader import Reader
from paceline.data.spec import BatchSpec, Slice
from paceline.timeline.changes import Change
from paceline.timeline.checks import ENDLESS, ByEpoch
from paceline.timeline.fingerprint import Fingerprint
from paceline.timeline.samplers import InOrder
from paceline.timeline.segments import Limits
from paceline.timeline.skips import Skip


class NoDataFeed(IndexFeed):
    """A step counts as one sample, and its batch is None."""

    def __init__(self, steps: int, seed: int) -> None:
        reader = _NoReader(range(steps), None, None, seed)
        one, no_cap = ByEpoch("batch_size", 1), ByEpoch("max_steps_per_epoch", None)
        super().__init__(reader, InOrder(), one, no_cap, Limits(steps=steps))

    def specs(self, start: int = 0, stop: int = ENDLESS) -> Iterator[BatchSpec]:
        return map(_NoSamples._make, super().specs(start, stop))

    def steps_of(self, index: int) -> list[int]:
        raise TypeError("the plan has no data, and so no samples")

    def fingerprint(self) -> Fingerprint:
        fingerprint = super().fingerprint()  # whose data is as long as the plan, which may grow
        rows = [row | {"data size": 0, "sampler": "no data"} for row in fingerprint["by_epoch"]]
        return fingerprint | {"by_epoch": rows}

    def check_skip(self, skip: Skip) -> None:
        raise ValueError("the plan has no data, so there is nothing to skip")

    def _check_change(self, change: Change) -> None:
        if change.keys() - {"step", "end"}:
            raise ValueError("the plan has no data, so only its end can change, as with steps=")


class _NoReader(Reader):
    @property
    def only_gathers(self) -> bool:
        return True

    def read(self, spec: BatchSpec, allocate: Allocate | None = None) -> None:
        return None


class _NoSamples(BatchSpec):
    @property
    def indices(self) -> Any:
        return np.empty(0, np.int64)

    def for_rank(self, rank: int, world_size: int, microbatch_size: int | None = None) -> Slice:
        """Every rank makes the step, with the same weight."""
        return Slice(self._replace(items=self.items.repeat(world_size)), self, 1, [self])
