"""One epoch of a plan as the iterable that Lightning reads, with no rank ever left without rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, TypeVar

from paceline.data.feed import Feed
from paceline.data.spec import BatchSpec
from paceline.data.workers.pool import Pool
from paceline.integrations.lightning.position import Position
from paceline.timeline.timeline import UNKNOWN_LENGTH

T = TypeVar("T")
GetPool = Callable[[], Pool]  # the trainer keeps its batches, and must pickle after a fit


class Batches(ABC):
    """This rank's slice of each batch. Where that would be empty, it gets the first sample."""

    def __init__(self, feed: Feed, epoch: int, pool: GetPool, rank: int, world_size: int) -> None:
        self._feed, self._epoch, self._pool = feed, epoch, pool
        self._rank, self._world_size = rank, world_size

    def __iter__(self) -> Iterator[Any]:
        slices = (spec.for_rank(self._rank, self._world_size) for spec in self._specs())
        for _, (batch,) in self._pool().read(self._feed.reader, slices):
            yield batch

    def __len__(self) -> int:
        if not self._feed.timeline.exact:
            raise TypeError(f"these batches have no len(): {UNKNOWN_LENGTH}")
        return self._count()

    @abstractmethod
    def _specs(self) -> Iterator[BatchSpec]: ...

    @abstractmethod
    def _count(self) -> int: ...


class TrainingBatches(Batches):
    """The steps that remain of an epoch. Its length is the whole epoch's, as Lightning expects."""

    def __init__(
        self, feed: Feed, position: Position, pool: GetPool, rank: int, world_size: int
    ) -> None:
        # Lightning asks for batches even when it resumes a plan that is finished.
        epoch = position.epoch - 1 if position.ends_plan else position.epoch
        super().__init__(feed, epoch, pool, rank, world_size)
        self._position = position
        self.weights: dict[int, float] = {}

    # Lightning warns of a loader without these two. The position is saved by the data module.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    def _specs(self) -> Iterator[BatchSpec]:
        if self._position.ends_epoch or self._position.ends_plan:
            return
        start = self._position.step
        for index, spec in enumerate(self._feed.epoch_specs(self._epoch, start), start):
            if len(spec.items) % self._world_size:
                own = spec.for_rank(self._rank, self._world_size)
                self.weights[index] = self._world_size * own.samples / len(spec.items)
            yield spec

    def _count(self) -> int:
        return self._feed.timeline.epoch(self._epoch).steps


class EvaluationBatches(Batches):
    """An epoch's batches, with any that is too short for the ranks joined to its neighbour.

    A metric cannot be told to ignore a filler sample, as a gradient can.
    """

    def __init__(self, feed: Feed, epoch: int, pool: GetPool, rank: int, world_size: int) -> None:
        super().__init__(feed, feed.last_epoch(epoch), pool, rank, world_size)

    def _specs(self) -> Iterator[BatchSpec]:
        specs = self._feed.epoch_specs(self._epoch)
        groups = _groups(specs, lambda spec: len(spec.items), self._world_size)
        return (first.joined(*others) for first, *others in groups)

    def _count(self) -> int:
        cuts = (s.cuts(0, s.steps) for s in self._feed.timeline.segments_of(self._epoch))
        sizes = (high - low for each in cuts for low, high in pairwise(each))
        return sum(1 for _ in _groups(sizes, int, self._world_size))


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
