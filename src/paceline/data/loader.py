"""The batches of a plan as a plain iterable, for any loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from paceline.data.collate import emptied
from paceline.data.reader import Reader
from paceline.data.spec import BatchSpec
from paceline.data.workers.pool import Pool
from paceline.timeline.counts import UNKNOWN_LENGTH


@dataclass(frozen=True, repr=False)
class Loader:
    """What `Plan.loader` gives. It has no position: each iteration starts at the same step."""

    _jobs: Callable[[], Iterator[BatchSpec]]
    _reader: Reader
    _length: int | None
    _share: tuple[int, int]  # rank and world size
    _workers: int
    _timeout: float

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError(f"this loader has no len(): {UNKNOWN_LENGTH}")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        if self._workers or self._share[1] > 1:
            return self._shares()
        return map(self._reader.read, self._jobs())

    def _shares(self) -> Iterator[Any]:
        rank, ranks = self._share
        work = ((len(job.items), [job.share_or_stand_in(rank, ranks)]) for job in self._jobs())
        with Pool(self._workers, self._timeout) as pool:
            for samples, (batch,) in pool.map(self._reader, work):
                # An empty batch takes its structure from the stand-in.
                yield batch if rank < samples else emptied(batch)
