"""One epoch of a plan as the iterable that Lightning reads, with no rank ever left without rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from paceline.data.plan import Plan
from paceline.data.sources.stream import StreamFeed
from paceline.data.spec import BatchSpec
from paceline.data.workers.pool import Pool
from paceline.integrations.lightning.position import Position
from paceline.timeline.counts import UNKNOWN_LENGTH

T = TypeVar("T")
GetPool = Callable[[], Pool]  # the trainer keeps its batches, and must pickle after a fit


class Batches(ABC):
    """This rank's share of each job. Where that would be empty, it gets the job's first sample."""

    def __init__(self, plan: Plan, epoch: int, pool: GetPool, rank: int, world_size: int) -> None:
        self._plan, self._epoch, self._pool = plan, epoch, pool
        self._rank, self._world_size = rank, world_size

    def __iter__(self) -> Iterator[Any]:
        ranks = self._rank, self._world_size
        work = ((None, [job.share_or_stand_in(*ranks)]) for job in self._jobs())
        for _, (batch,) in self._pool().map(self._plan._reader, work):
            yield batch

    def __len__(self) -> int:
        if self._plan._timeline.provisional:
            raise TypeError(f"these batches have no len(): {UNKNOWN_LENGTH}")
        return self._count()

    @abstractmethod
    def _jobs(self) -> Iterator[BatchSpec]: ...

    @abstractmethod
    def _count(self) -> int: ...


class TrainingBatches(Batches):
    """The steps that remain of an epoch. Its length is the whole epoch's, as Lightning expects."""

    def __init__(
        self, plan: Plan, position: Position, pool: GetPool, rank: int, world_size: int
    ) -> None:
        # Lightning asks for batches even when it resumes a plan that is finished.
        epoch = position.epoch - 1 if position.ends_plan else position.epoch
        super().__init__(plan, epoch, pool, rank, world_size)
        self._position = position
        self.weights: dict[int, float] = {}

    # Lightning warns of a loader without these two. The position is saved by the data module.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    def _jobs(self) -> Iterator[BatchSpec]:
        if self._position.ends_epoch or self._position.ends_plan:
            return
        start = self._position.step
        for index, job in enumerate(self._plan._jobs(self._epoch, start), start):
            if len(job.items) % self._world_size:
                own = job.share(self._rank, self._world_size)
                self.weights[index] = self._world_size * len(own.items) / len(job.items)
            yield job

    def _count(self) -> int:
        return self._plan.steps_in_epoch(self._epoch)


class EvaluationBatches(Batches):
    """An epoch's batches, with any that is too short for the ranks joined to its neighbour.

    A metric cannot be told to ignore a stand-in sample, as a gradient can.
    """

    def __init__(self, plan: Plan, epoch: int, pool: GetPool, rank: int, world_size: int) -> None:
        super().__init__(plan, last_epoch(plan, epoch), pool, rank, world_size)

    def _jobs(self) -> Iterator[BatchSpec]:
        jobs = self._plan._jobs(self._epoch)
        return map(_joined, _groups(jobs, lambda job: len(job.items), self._world_size))

    def _count(self) -> int:
        epoch = self._plan._timeline.epochs[self._epoch]
        sizes = (high - low for low, high in pairwise(epoch.cuts(0, epoch.steps)))
        return sum(1 for _ in _groups(sizes, int, self._world_size))


def last_epoch(plan: Plan, wanted: int) -> int:
    """The epoch `wanted` or, if the plan ends before it, the plan's last."""
    if limit := plan._timeline.limits.epochs:
        wanted = min(wanted, limit - 1)
    if isinstance(plan._feed, StreamFeed):
        plan._feed.discover(lambda _: wanted)
    return min(wanted, len(plan._timeline.epochs) - 1)


def _groups(items: Iterable[T], size: Callable[[T], int], least: int) -> Iterator[list[T]]:
    """Runs of items whose sizes add up to `least` or more. What is left over joins the last."""
    full: list[T] = []
    filling: list[T] = []
    for item in items:
        filling.append(item)
        if sum(map(size, filling)) >= least:
            if full:
                yield full
            full, filling = filling, []
    yield full + filling


def _joined(jobs: list[BatchSpec]) -> BatchSpec:
    """Neighbouring jobs as one. Every sample keeps its position, and so its augmentation."""
    if isinstance(jobs[0].items, list):
        return jobs[0]._replace(items=[item for job in jobs for item in job.items])
    return jobs[0]._replace(items=np.concatenate([job.items for job in jobs]))
