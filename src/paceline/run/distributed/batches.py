"""This rank's batch of each step: sliced, read, and weighted against the other ranks'."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from paceline.data.collate import Allocate
from paceline.data.reader import Reader
from paceline.data.spec import BatchSpec, Slice
from paceline.data.workers.pool import Pool
from paceline.run.distributed.ranks import Ranks
from paceline.run.distributed.wrappers import sharded_in

Weigh = Callable[[Any], Any]

UNREAD = object()


class RankBatch(NamedTuple):
    """What one rank trains on in one step."""

    spec: BatchSpec
    batch: Any  # UNREAD if it was read in several microbatches
    microbatches: list[tuple[Any, float]]  # each with the weight of its mean loss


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

    def read(self, specs: Iterator[BatchSpec]) -> Iterator[tuple[Slice, list[Any]]]:
        """For each step, this rank's slice and its microbatches."""
        place = self.ranks.rank, self.ranks.size, self.microbatch_size
        return self.pool.read(self.reader, (spec.for_rank(*place) for spec in specs), self.allocate)

    def batches(self, specs: Iterator[BatchSpec]) -> Iterator[RankBatch]:
        """Each step's batch, with weights that make the ranks' mean gradient the true one."""
        if self.ranks.size == 1 and not (self.microbatch_size or self.weigh or self.pool.size):
            read, allocate, new = self.reader.read, self.allocate, tuple.__new__
            for spec in specs:  # what follows comes to this, and takes longer than a small step
                yield new(RankBatch, (spec, (batch := read(spec, allocate)), [(batch, 1.0)]))
            return
        # fully_shard gathers weights in every pass, so all ranks must make as many passes.
        equal_passes = bool(sharded_in(self.state))
        for own, batches in self.read(specs):
            amounts = self.amounts(own, batches)
            total, most = self._totals(own, amounts)
            weighted = [
                (batch, self.ranks.size * amount / total)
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

    def _totals(self, own: Slice, amounts: list[float]) -> tuple[float, int]:
        """The amount in the global batch, and the most microbatches that any rank has."""
        if self.weigh is None:
            largest = own.global_batch.for_rank(0, self.ranks.size, self.microbatch_size)
            return len(own.global_batch.items), len(largest.microbatches)
        table = self.ranks.table(sum(amounts), sum(map(bool, amounts)))
        return sum(row[0] for row in table), int(max(row[1] for row in table))

    def _filler(self, own: Slice, batch: Any) -> tuple[BatchSpec, Any]:
        """A real sample for a rank with nothing to count. A weightless one's mean loss is NaN."""
        spec = own.microbatches[0]
        for place in range(len(own.global_batch.items)):
            if self.weigh is None or self.weigh(batch):
                break
            spec = own.global_batch.part(place, place + 1)
            batch = self.reader.read(spec)
        return spec, batch
