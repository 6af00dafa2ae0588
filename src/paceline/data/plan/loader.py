"""The batches of a plan as a plain iterable, for any loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from paceline.data.collate import emptied
from paceline.data.read.reader import Reader
from paceline.data.read.workers.pool import Pool
from paceline.data.read_ahead import reading_ahead
from paceline.data.spec import BatchSpec
from paceline.timeline.timeline import UNKNOWN_LENGTH


@dataclass(frozen=True, repr=False)
class Loader:
    """What `Plan.loader` gives. It has no position: each iteration starts at the same step."""

    _specs: Callable[[], Iterator[BatchSpec]]
    _reader: Reader
    _length: int | None
    _rank: int
    _world_size: int
    _workers: int
    _timeout: float

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError(f"this loader has no len(): {UNKNOWN_LENGTH}")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        specs = reading_ahead(self._specs(), self._reader.parts["dataset"])
        if self._workers or self._world_size > 1:
            return self._sliced(specs)
        return map(self._reader.read, specs)

    def _sliced(self, specs: Iterator[BatchSpec]) -> Iterator[Any]:
        slices = (spec.for_rank(self._rank, self._world_size) for spec in specs)
        with Pool(self._workers, self._timeout) as pool:
            for own, (batch,) in pool.read(self._reader, slices):
                yield batch if own.samples else emptied(batch)
