"""This rank's batch of each step: sliced, read, and weighted against the other ranks'."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from paceline.data.collate import Allocate
from paceline.data.digest import digest
from paceline.data.read.reader import Reader
from paceline.data.read.workers.pool import Pool
from paceline.data.read_ahead import reading_ahead
from paceline.data.spec import BatchSpec, Slice
from paceline.distributed.ranks import Ranks
from paceline.distributed.wrappers import communicates_in_every_pass

Weigh = Callable[[Any], Any]

UNREAD = object()


class RankBatch(NamedTuple):
    """What one rank trains on in one step."""

    spec: BatchSpec
    batch: Any  # UNREAD if it was read in several microbatches
    microbatches: list[tuple[Any, float]]  # each with the weight of its mean loss


_Weighed = tuple[Slice, list[Any], list[float], float, int]


class Failure(NamedTuple):
    """Why one rank has no batch."""

    rank: int
    kind: str
    text: str
    index: int | None  # type: ignore[assignment]  # of the sample, if one is to blame


def _failure(rank: int, error: Exception) -> Failure:
    kind, index = type(error).__name__, getattr(error, "paceline_index", None)
    return Failure(rank, kind, f"{kind}: {error}"[:500], index)


class ReadFailed(Exception):
    """Raised on every rank if any has failed. `error` is this rank's own, or tells of another's."""

    def __init__(self, failures: list[Failure], error: Exception | None) -> None:
        rank, _, text, _ = failures[0]
        self.failures = failures
        self.error = error or RuntimeError(f"rank {rank} could not read its batch: {text}")


@dataclass(frozen=True)
class RankBatcher:
    """Turns the specs of global batches into this rank's batches. It keeps nothing."""

    reader: Reader
    pool: Pool
    ranks: Ranks
    state: Mapping[str, Any]
    microbatch_size: int | None = None
    weigh: Weigh | None = None
    allocate: Allocate | None = None
    while_waiting: Callable[[], None] | None = None

    def read(self, specs: Iterator[BatchSpec]) -> Iterator[tuple[Slice, list[Any]]]:
        """For each step, this rank's slice and its microbatches."""
        place = self.ranks.replica, self.ranks.replicas, self.microbatch_size
        specs = reading_ahead(specs, self.reader.parts["dataset"])
        slices = (spec.for_rank(*place) for spec in self._compared(specs))
        return self.pool.read(self.reader, slices, self.allocate, while_waiting=self.while_waiting)

    def batches(self, specs: Iterator[BatchSpec]) -> Iterator[RankBatch]:
        """Each step's batch, with weights that make the ranks' mean gradient the true one."""
        equal_passes = communicates_in_every_pass(self.state)
        for own, batches, amounts, total, most in self._weighed(self.read(specs)):
            weighted = [
                (batch, self.ranks.replicas * amount / total)
                for batch, amount in zip(batches, amounts, strict=True)
                if amount
            ]
            spec, batch = own.own, batches[0] if len(batches) == 1 else UNREAD
            if total and not weighted:
                spec, batch = self._filler(own, batches[0])
                weighted = [(batch, 0.0)]
            if equal_passes and weighted:
                weighted += [(weighted[-1][0], 0.0)] * (most - len(weighted))
            yield RankBatch(spec, batch, weighted)

    def amounts(self, own: Slice, batches: list[Any]) -> list[float]:
        """How much each of this rank's microbatches counts."""
        if not own.samples:
            return [0.0]
        if self.weigh is None:
            return [len(spec.items) for spec in own.microbatches]
        amounts = [float(self.weigh(batch)) for batch in batches]
        if not all(0 <= amount < float("inf") for amount in amounts):
            raise ValueError(
                f"weigh gave {amounts} on {own.global_batch}; it must be finite, not negative"
            )
        return amounts

    def _weighed(self, reading: Iterator[tuple[Slice, list[Any]]]) -> Iterator[_Weighed]:
        """With the amount in the global batch, and the most microbatches that any rank has.

        If one rank has no batch, none may start the step: then they can all skip, or all save.
        """
        if self.ranks.size > 1 and self.reader.only_gathers and not (self.weigh or self.pool.size):
            for own, batches in reading:  # copying rows hardly fails, and is not worth an exchange
                total = len(own.global_batch.items)
                largest = -(-total // self.ranks.replicas)
                most = -(-largest // (self.microbatch_size or largest))
                yield own, batches, self.amounts(own, batches), total, most
            return
        while True:
            error = None
            try:
                own, batches = next(reading)
                amounts = self.amounts(own, batches)
            except StopIteration:
                return
            except Exception as raised:
                error, amounts = raised, []
            failure = None if error is None else _failure(self.ranks.rank, error)
            told = self.ranks.gather((failure, sum(amounts), sum(map(bool, amounts))))
            failures, sums, counts = zip(*told, strict=True)
            if any(failures):
                raise ReadFailed(list(filter(None, failures)), error)
            by_replica = dict(zip(self.ranks.replica_of, sums, strict=True))
            yield own, batches, amounts, sum(by_replica.values()), max(counts)

    def _compared(self, specs: Iterator[BatchSpec]) -> Iterator[BatchSpec]:
        """Refuse a stream that differs by rank: each would keep only a part of its own part."""
        if self.ranks.size > 1 and self.reader.parts["dataset"] is None:
            first = None
            try:
                first = next(specs, None)
            finally:
                digests = self.ranks.gather(first and digest(first.items))
            if first is not None and len(set(digests)) > 1:
                raise ValueError(
                    f"at step {first.step} the ranks get different samples from the stream, so "
                    "many would be lost; paceline splits each batch by rank itself, so every rank "
                    "must read the same: remove split_dataset_by_node or split_by_node (WebDataset "
                    "takes nodesplitter=None), and shuffle with Stream(shuffle=) or a fixed seed"
                )
            yield from filter(None, [first])
        yield from specs

    def _filler(self, own: Slice, batch: Any) -> tuple[BatchSpec, Any]:
        """A real sample for a rank with nothing to count. A weightless one's mean loss is NaN."""
        spec = own.microbatches[0]
        for place in range(len(own.global_batch.items)):
            if self.weigh is None or self.weigh(batch):
                break
            spec = own.global_batch.part(place, place + 1)
            batch = self.reader.read(spec)
        return spec, batch
