"""This rank's share of each step: sliced, read, and weighed against the other ranks'."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from paceline.data.collate import Allocate
from paceline.data.plan import Plan
from paceline.data.spec import BatchSpec
from paceline.data.workers.pool import Pool
from paceline.run.distributed.ranks import Ranks
from paceline.run.distributed.wrappers import sharded_in

Weigh = Callable[[Any], Any]
Parts = list[tuple[Any, float]]  # (batch, weight)
# The whole step, this rank's job, that job's batch if it was read in one piece, and its parts.
RankBatch = tuple[BatchSpec, BatchSpec, Any, Parts]

UNREAD = object()


@dataclass(frozen=True)
class RankBatcher:
    """Deals a plan's steps out to this rank."""

    plan: Plan
    pool: Pool
    ranks: Ranks
    state: Mapping[str, Any]
    microbatch_size: int | None = None
    weigh: Weigh | None = None
    allocate: Allocate | None = None

    def read(
        self, jobs: Iterator[BatchSpec]
    ) -> Iterator[tuple[tuple[BatchSpec, BatchSpec, list[BatchSpec]], list[Any]]]:
        """For each step: the whole job, this rank's and its microbatches', and their batches."""
        return self.pool.map(self.plan._reader, map(self._cut, jobs), self.allocate)

    def shares(self, jobs: Iterator[BatchSpec]) -> Iterator[RankBatch]:
        """Each step's share, with weights that make the ranks' mean gradient the true one."""
        if self.ranks.size == 1 and not (self.microbatch_size or self.weigh or self.pool.size):
            read, allocate = self.plan._reader.read, self.allocate
            for job in jobs:  # what follows comes to this, and takes longer than a small step
                yield job, job, (batch := read(job, allocate)), [(batch, 1.0)]
            return
        # fully_shard gathers weights in every pass, so all ranks must make as many passes.
        in_step = bool(sharded_in(self.state))
        for (whole, own, cuts), batches in self.read(jobs):
            amounts = self.amounts(whole, cuts, batches)
            total, most = self._totals(whole, amounts)
            parts = [
                (batch, self.ranks.size * amount / total)
                for batch, amount in zip(batches, amounts, strict=True)
                if amount
            ]
            batch = batches[0] if len(batches) == 1 else UNREAD
            if total and not parts:
                own, batch = self._filler(whole, cuts[0], batches[0])
                parts = [(batch, 0.0)]
            if in_step and parts:
                parts += [(parts[-1][0], 0.0)] * (most - len(parts))
            yield whole, own, batch, parts

    def amounts(self, whole: BatchSpec, cuts: list[BatchSpec], batches: list[Any]) -> list[float]:
        """How much each of this rank's microbatches counts."""
        if len(whole.items) <= self.ranks.rank:
            return [0.0]
        if self.weigh is None:
            return [len(cut.items) for cut in cuts]
        amounts = [float(self.weigh(batch)) for batch in batches]
        if not all(0 <= amount < float("inf") for amount in amounts):
            raise ValueError(f"weigh gave {amounts} on {whole}; it must be finite, not negative")
        return amounts

    def _cut(
        self, whole: BatchSpec
    ) -> tuple[tuple[BatchSpec, BatchSpec, list[BatchSpec]], list[BatchSpec]]:
        own = whole.share_or_stand_in(self.ranks.rank, self.ranks.size)
        size = self.microbatch_size or len(own.items)
        cuts = [own.part(start, start + size) for start in range(0, len(own.items), size)]
        return (whole, own, cuts), cuts

    def _totals(self, whole: BatchSpec, amounts: list[float]) -> tuple[float, int]:
        """The amount in the whole step, and the most microbatches that any rank has."""
        if self.weigh is None:
            largest = -(-len(whole.items) // self.ranks.size)
            return len(whole.items), -(-largest // (self.microbatch_size or largest))
        table = self.ranks.table(sum(amounts), sum(map(bool, amounts)))
        return sum(row[0] for row in table), int(max(row[1] for row in table))

    def _filler(self, whole: BatchSpec, job: BatchSpec, batch: Any) -> tuple[BatchSpec, Any]:
        """A real sample for a rank with nothing to count. A weightless one's mean loss is NaN."""
        for place in range(len(whole.items)):
            if self.weigh is None or self.weigh(batch):
                break
            job = whole.part(place, place + 1)
            batch = self.plan._reader.read(job)
        return job, batch
