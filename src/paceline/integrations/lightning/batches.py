"""One epoch of a plan as the iterable that Lightning reads, with no rank ever left without rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from paceline.data.plan.feed import Feed
from paceline.data.read.workers.pool import Pool
from paceline.data.read_ahead import reading_ahead
from paceline.data.spec import BatchSpec, Slice
from paceline.timeline.timeline import UNKNOWN_LENGTH

T = TypeVar("T")


class Readers(NamedTuple):
    """Who reads the batches."""

    pool: Callable[[], Pool]  # the trainer keeps its batches, and must pickle after a fit
    rank: int
    world_size: int


class Batches(ABC):
    """This rank's slice of each batch. Where that would be empty, it gets the first sample."""

    def __init__(self, feed: Feed, epoch: int, place: Readers) -> None:
        self._feed, self._epoch = feed, epoch
        self._pool, self._rank, self._world_size = place

    def __iter__(self) -> Iterator[Any]:
        for _, (batch,) in self._read():
            yield batch

    def __len__(self) -> int:
        if not self._feed.timeline.exact:
            raise TypeError(f"these batches have no len(): {UNKNOWN_LENGTH}")
        return self._count()

    def _read(self) -> Iterator[tuple[Slice, list[Any]]]:
        reader, pool = self._feed.reader, self._pool()
        reader.check_length(self._epoch)
        specs = reading_ahead(self._specs(), reader.parts["dataset"])
        return pool.read(reader, (spec.for_rank(self._rank, self._world_size) for spec in specs))

    @abstractmethod
    def _specs(self) -> Iterator[BatchSpec]: ...

    @abstractmethod
    def _count(self) -> int: ...


class TrainingBatches(Batches):
    """The steps from `start` on, or none. Its length is the whole epoch's, as Lightning expects."""

    def __init__(self, feed: Feed, epoch: int, place: Readers, start: int | None = 0) -> None:
        super().__init__(feed, epoch, place)
        self._start = start
        self.weights: dict[int, float] = {}  # by the step's index in its epoch, where it is not 1
        self.on_fetch: Callable[[int], None] | None = None  # is told how many steps are fetched

    def __iter__(self) -> Iterator[Any]:
        fetched = self._start or 0
        for batch in super().__iter__():
            self._tell(fetched := fetched + 1)
            yield batch
        self._tell(fetched + 1)  # where there is no length, Lightning fetches one step ahead

    # Lightning warns of a loader without these two. The position is saved by the data module.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    def _tell(self, fetched: int) -> None:
        if self.on_fetch is not None:
            self.on_fetch(fetched)

    def _specs(self) -> Iterator[BatchSpec]:
        if (start := self._start) is None:
            return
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

    def __init__(self, feed: Feed, epoch: int, place: Readers) -> None:
        super().__init__(feed, feed.last_epoch(epoch), place)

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
