"""From a spec to its batch. `Plan.batch`, loaders, workers and runs all come through here."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from paceline.data import generators
from paceline.data.collate import Allocate, collate
from paceline.data.seeding import Seed, Seeder
from paceline.data.sources.indexed import Columns, Samples, open_source, tell_epoch
from paceline.data.spec import BatchSpec
from paceline.timeline.keys import key, words

# Whose turn it last was to call set_epoch. Two plans can share a dataset, as for training and
# validation, and each must find it at its own epoch without paying for a call on every batch.
_last_told: list[object] = [None, None]


class Reader:
    """Makes batches as a pure function of their spec. What it keeps between specs is only cache."""

    def __init__(
        self,
        data: Any,  # None for a stream, whose specs carry their samples
        transform: Callable[[Any], Any] | None,
        collate: Callable[[Any], Any] | None,
        seed: int,
    ) -> None:
        self._data, self._transform, self._collate, self.seed = data, transform, collate, seed
        self._varies = callable(data) and not hasattr(data, "__len__")
        self._source = None if data is None or self._varies else open_source(data)
        self._source_epoch: int | None = None
        self._sizes: dict[int, int] = {}  # as counted, of data that is made for each epoch
        self._token = object()
        self._untouched = transform is None and collate is None
        self._seeder = Seeder(repeatable=data is not None or self._untouched)
        fixed = self._source if self._untouched else None
        self._gather = fixed.gather if isinstance(fixed, Columns) else None

    def __reduce__(self) -> tuple[Any, ...]:
        given = self._data, self._transform, self._collate, self.seed
        return Reader, given, {"_sizes": self._sizes}

    @property
    def on_device(self) -> bool:
        """Whether the data lies on an accelerator, out of the reach of workers."""
        return self._source is not None and self._source.on_device

    @property
    def has_fixed_size(self) -> bool:
        """Whether the data is sure to have the same length in every epoch."""
        return not (self._varies or (isinstance(self._source, Samples) and self._source.listens))

    @property
    def only_gathers(self) -> bool:
        """Whether a batch is a copy of rows, with none of the user's code to run."""
        return self._gather is not None

    def source(self, epoch: int) -> Columns | Samples:
        """The data of this epoch, told of the epoch."""
        if self._varies and epoch != self._source_epoch:
            self._source = self._source_epoch = None  # frees the old one first
            with generators.keyed(key(self.seed, "data", epoch)):
                data = self._data(epoch)
            self._source, self._source_epoch = open_source(data), epoch
            _last_told.clear()
        assert self._source is not None
        source = self._source
        if isinstance(source, Samples) and source.listens and _last_told != [self._token, epoch]:
            with generators.keyed(key(self.seed, "set_epoch", epoch)):
                tell_epoch(source.dataset, epoch)
            _last_told[:] = self._token, epoch
        if self._varies and self._sizes.setdefault(epoch, len(source)) != len(source):
            raise ValueError(
                f"the data for epoch {epoch} has {len(source)} samples, but had "
                f"{self._sizes[epoch]} when the plan counted it; the function must give the same "
                "data whenever it is asked for the same epoch"
            )
        return source

    def size(self, epoch: int) -> int:
        """How many samples the data has in this epoch, which `set_epoch` may change."""
        return len(self.source(epoch))

    def read(self, spec: BatchSpec, allocate: Allocate | None = None) -> Any:
        """The batch of this spec. The caller's generators are left as they were."""
        if self._gather is not None:
            return self._gather(spec.items, allocate)
        pieces = spec.pieces()
        if self._varies and self._untouched and len(pieces) == 1:
            source = self.source(pieces[0][0])
            if isinstance(source, Columns):
                return source.gather(spec.items, allocate)
        threads = torch.get_num_threads()
        try:
            if threads > 1:  # workers have one, and a sum over more threads rounds differently
                _use_threads(1)
            return self._seeder.run(partial(self._make, spec, pieces, allocate))
        except StopIteration as error:  # it would end the caller's loop in silence
            notes = getattr(error, "__notes__", [])
            raise RuntimeError(" ".join(["StopIteration was raised", *notes])) from error
        finally:
            if threads > 1:
                _use_threads(threads)

    def _make(
        self,
        spec: BatchSpec,
        pieces: list[tuple[int, int, Any]],
        allocate: Allocate | None,
        seed: Seed | None,
    ) -> Any:
        samples = self._samples(spec, *pieces[0], seed)
        if len(pieces) > 1:
            samples = [*samples, *self._samples(spec, *pieces[1], seed)]
        if seed:
            seed(key(self.seed, "collate", *pieces[0][:2]))
        try:
            return self._collate(samples) if self._collate else collate(samples, allocate)
        except Exception as error:
            error.add_note(f"while collating {spec}")
            if not self._collate:
                error.add_note("Sequences of unequal length need collate=pad_collate(0).")
            raise

    def _samples(
        self, spec: BatchSpec, epoch: int, position: int, items: Any, seed: Seed | None
    ) -> Any:
        source = None if self._data is None else self.source(epoch)
        # Either `given` holds the samples, or it holds what to ask of `dataset`.
        dataset, given = None, items
        if isinstance(source, Columns):
            given = source.rows(items)
        elif source is not None and source.reads_batches:
            if seed:
                seed(key(self.seed, "getitems", epoch, position))
            try:
                given = source.dataset.__getitems__(source.keys(items))
            except Exception as error:
                error.add_note(f"while reading {spec}")
                raise
        elif source is not None:
            dataset, given = source.dataset, source.keys(items)
        transform = self._transform
        if dataset is None and transform is None:
            return given

        left = turns = iter(given)
        if seed:
            keys = words(key(self.seed, "sample", epoch), position, position + len(items))
            turns = _seeded(left, keys.tolist(), seed)
        try:
            if dataset is not None and transform is None:
                return [dataset[index] for index in turns]
            return [transform(turn if dataset is None else dataset[turn]) for turn in turns]  # type: ignore[misc]
        except Exception as error:
            at = len(items) - sum(1 for _ in left) - 1
            place = f"stream position {position + at}" if source is None else f"index {items[at]}"
            error.add_note(f"while reading step {spec.step}, epoch {epoch}, {place}")
            raise


def _seeded(items: Any, keys: list[int], seed: Seed) -> Iterator[Any]:
    for item, own in zip(items, keys, strict=False):
        seed(own)
        yield item


def _use_threads(count: int) -> None:
    """Unlike torch.set_num_threads, this does not change how MKL works from then on."""
    for pool in _openmp_pools():
        pool.set_num_threads(count)


@cache
def _openmp_pools() -> list[Any]:
    return list(ThreadpoolController().select(user_api="openmp").lib_controllers)
