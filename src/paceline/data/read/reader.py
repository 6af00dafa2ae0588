"""From a spec to its batch. `Plan.batch`, loaders, workers and runs all come through here."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np

from paceline.data.collate import Allocate, collate, copied, lengths_differ
from paceline.data.held_generators import HeldGenerators
from paceline.data.read.threads import one_thread
from paceline.data.sources.arrays import Columns
from paceline.data.sources.combined import data_being_read, open_data
from paceline.data.sources.datasets import Samples, tell_epoch
from paceline.data.sources.indexed import check_not_columns, open_source
from paceline.data.sources.parts import Parts, blame
from paceline.data.spec import BatchSpec
from paceline.timeline.keys import key, mix
from paceline.timeline.not_exact import NotExact

Piece = tuple[int, int, Any]  # an epoch, a position in it, and the items from there on

_MOST_ATTEMPTS = 8  # at one batch, while it keeps making generators

# Whose turn it last was to call set_epoch. Two plans can share a dataset, as for training and
# validation, and each must find it at its own epoch without paying for a call on every batch.
# It holds a family of readers and an epoch, and then a token of each member that has been told.
_last_told: list[object] = [None, None]


class Reader:
    """Makes batches as a pure function of their spec. What it keeps between specs is only cache.

    An error in reading or transforming a sample of indexed data has that sample's index as its
    attribute `paceline_index`.
    """

    varies = False  # whether the data is a function of the epoch
    batches_made = 0  # by the user's code in this process, which may fill caches as it reads

    def __init__(
        self,
        data: Any,  # None for a stream, whose specs carry their samples
        transform: Any,  # a function or None or, for a Mix, a dict of those by source
        collate: Any,
        seed: int,
        family: object = None,  # shared by the readers of one plan
    ) -> None:
        self._data, self._transform, self._collate, self.seed = data, transform, collate, seed
        self._sizes: dict[int, int] = {}  # by epoch, as counted; a fixed size is that of epoch 0
        self._family = family or object()
        self._open()
        if family is None:
            check_not_columns(data)

    def _open(self) -> None:
        """Make all that is cache."""
        data = self._dataset = self._data
        self.varies = callable(data) and not hasattr(data, "__len__")
        source = self._source = None if data is None or self.varies else open_data(data)
        if source is not None and self.has_fixed_size:
            self._sizes.setdefault(0, len(source))
        self._source_epoch: int | None = None  # the last that it was made for, or told of
        self._searched_epoch: int | None = None
        self._token = object()
        self._held: HeldGenerators | None = None
        self._is_first = True
        self._untouched = self._transform is None and self._collate is None
        is_arrays = isinstance(source, Columns) or (isinstance(source, Parts) and source.are_arrays)
        self._gather: Any = source.gather if self._untouched and is_arrays else None  # type: ignore[union-attr]

    def __getstate__(self) -> tuple[Any, ...]:
        return self._data, self._transform, self._collate, self.seed, self._sizes, self._family

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._data, self._transform, self._collate, self.seed, self._sizes, self._family = state
        self._open()

    def reload(self) -> None:
        """Open the data again, as it is now. It must be as long as it was."""
        if self._data is None:
            self._open()
            return
        epoch, fresh = self._source_epoch or 0, copy(self)  # a copy opens the data for itself
        fresh._check_size(epoch, fresh.size(epoch))
        vars(self).update(vars(fresh))

    def forget_epoch(self) -> None:
        """Have a function of the epoch make its data again, as the state may be loaded by then."""
        if self.varies:
            self._source = self._source_epoch = self._dataset = self._held = None

    def check_length(self, epoch: int) -> None:
        """Refuse data that has grown or shrunk since the plan counted it."""
        if self._source is not None and self.has_fixed_size:
            self._check_size(0, self.size(epoch))

    def _check_size(self, epoch: int, size: int) -> None:
        if self._sizes.setdefault(epoch, size) != size:
            raise ValueError(
                f"the data for epoch {epoch} has {size} samples, but had {self._sizes[epoch]} when "
                "the plan counted it; its length must stay the same, so to use more or fewer of "
                "its samples, change the plan's sampler"
            )

    @property
    def parts(self) -> dict[str, Any]:
        """What the user gave, by the names that messages use."""
        return {"dataset": self._data, "transform": self._transform, "collate": self._collate}

    @property
    def on_device(self) -> bool:
        """Whether the data lies on an accelerator, out of the reach of workers."""
        return self._source is not None and self._source.on_device

    @property
    def has_fixed_size(self) -> bool:
        """Whether the data is sure to have the same length in every epoch."""
        return not (self.varies or (isinstance(self._source, Samples) and self._source.listens))

    @property
    def only_gathers(self) -> bool:
        """Whether a batch is a copy of rows, with none of the user's code to run."""
        return self._gather is not None

    def dataset(self, epoch: int) -> Any:
        """The data of this epoch as the user gave or made it, or None for a stream."""
        if self.varies:
            self.source(epoch)
        return self._dataset

    def source(self, epoch: int) -> Columns | Samples | Parts:
        """The data of this epoch, told of the epoch."""
        if self.varies and epoch != self._source_epoch:
            self.forget_epoch()  # frees the old
            held = HeldGenerators(data=self._data)
            with one_thread(), held.keyed(key(self.seed, "data", epoch)):
                self._dataset = self._data(epoch)
            self._source, self._source_epoch = open_source(self._dataset), epoch
            _last_told.clear()
            if not self._sizes:
                check_not_columns(self._dataset)
        assert self._source is not None
        source = self._source
        if not isinstance(source, Columns) and source.listens and not self._has_told(epoch):
            held = self._generators(self._searched_epoch)
            with one_thread(), held.keyed(key(self.seed, "set_epoch", epoch)):
                tell_epoch(source.dataset, epoch)
            if _last_told[:2] != [self._family, epoch]:
                _last_told[:] = self._family, epoch
            _last_told.append(self._token)
            self._source_epoch, self._searched_epoch = epoch, None
            self._sizes.setdefault(epoch, len(source))
        if self.varies:
            self._check_size(epoch, len(source))
        return source

    def _has_told(self, epoch: int) -> bool:
        return _last_told[:2] == [self._family, epoch] and self._token in _last_told

    def size(self, epoch: int) -> int:
        """How many samples the data has in this epoch, which `set_epoch` may change."""
        return len(self.source(epoch))

    def read(self, spec: BatchSpec, allocate: Allocate | None = None) -> Any:
        """The batch of this spec. The caller's generators are left as they were."""
        if self._gather is not None:
            return self._gather(spec.items, allocate)
        pieces = spec.pieces()
        if self._untouched and (len(pieces) == 1 or not self.varies):
            source = None if self._data is None else self.source(pieces[0][0])
            if isinstance(source, Columns):
                return source.gather(spec.items, allocate)
            if source is None or (isinstance(source, Samples) and source.runs_no_user_code):
                with suppress(LookupError, ValueError):  # the long way says which sample fails
                    samples = spec.items if source is None else source.stored(spec.items)
                    return self._collated(spec, samples, allocate)
        Reader.batches_made += 1
        reading = data_being_read.set(self._data)
        try:
            with one_thread():
                return self._seeded_batch(spec, pieces, allocate)
        except StopIteration as error:  # it would end the caller's loop in silence
            notes = getattr(error, "__notes__", [])
            instead = RuntimeError(" ".join(["StopIteration was raised", *notes]))
            if hasattr(error, "paceline_index"):
                vars(instead)["paceline_index"] = error.paceline_index
            raise instead from error
        finally:
            data_being_read.reset(reading)

    def _generators(self, epoch: int | None) -> HeldGenerators:
        """Those that the current source, the transform and the collate hold just now."""
        if self._held is None:
            dataset = self._source.dataset if isinstance(self._source, Samples | Parts) else None
            self._held = HeldGenerators(**self.parts | {"dataset": dataset})
        elif epoch != self._searched_epoch:
            self._held.search()
        else:
            self._held.find_new()
        self._searched_epoch = epoch
        return self._held

    def _seeded_batch(self, spec: BatchSpec, pieces: list[Piece], allocate: Allocate | None) -> Any:
        samples = self._seeded(spec, pieces[0], self._samples)
        if len(pieces) > 1:
            samples = [*samples, *self._seeded(spec, pieces[1], self._samples)]
        if self._collate is None:
            batch = self._collated(spec, samples, allocate)
        else:
            batch = self._seeded(spec, pieces[0], self._own_collate, samples)
        self._is_first = False
        return batch

    def _seeded(
        self, spec: BatchSpec, piece: Piece, make: Callable[..., Any], given: Any = None
    ) -> Any:
        """`make(spec, piece, given, seed)`, which leaves every generator as it was.

        A generator that the user's code makes on first use has been drawn from before it could be
        seeded. Only then is the work done again, once in each process.
        """
        source = None
        if given is None:
            source = None if self._data is None else self.source(piece[0])
            given = piece[2] if source is None else None
            if isinstance(source, Samples) and source.is_plain:
                with suppress(LookupError):
                    given = source.stored(piece[2])
        held = self._generators(piece[0])
        spare = copied(given) if self._is_first else None  # `make` may change them in place
        for attempt in range(_MOST_ATTEMPTS):
            saved = held.save()
            try:
                made = make(spec, piece, given, held.seed)
            finally:
                held.restore(saved)
            if (new := held.find_new(again=attempt > 0)) is None:
                break
            if given is not None and spare is None:
                warnings.warn(
                    f"the random generator {new} was made during {spec}, too late to be seeded "
                    "for it, so that batch will not repeat; make the generator in __init__",
                    NotExact,
                    stacklevel=2,
                )
                break
            given = copied(spare)
        return made

    def _own_collate(
        self, spec: BatchSpec, piece: Piece, samples: Any, seed: Callable[[int], None]
    ) -> Any:
        seed(key(self.seed, "collate", *piece[:2]))
        return self._collated(spec, samples, None)

    def _collated(self, spec: BatchSpec, samples: Any, allocate: Allocate | None) -> Any:
        own, source = self._collate, self._source
        if isinstance(own, dict) and isinstance(source, Parts):
            own = next(source.split(spec.items[:1]))[0].own(own)
        try:
            return collate(samples, allocate) if own is None else own(samples)
        except Exception as error:
            error.add_note(f"while collating {spec}")
            if own is None and lengths_differ(samples):
                error.add_note("Sequences of unequal length need collate=pad_collate().")
            if isinstance(source, Parts) and len(list(source.split(spec.items))) > 1:
                error.add_note(source.advice(spec.items))
            raise

    def _samples(
        self, spec: BatchSpec, piece: Piece, given: Any, seed: Callable[[int], None]
    ) -> Any:
        """The transformed samples of a piece. They are `given`, or else read from the source."""
        if not isinstance(source := self._source, Parts):
            return self._samples_of(source, self._transform, spec, piece, given, seed)
        epoch, position, items = piece
        samples = [None] * len(items)
        for part, places in source.split(items):
            own = epoch, position + int(places[0]), items[places] - part.first
            transform, offsets = part.own(self._transform), places - places[0]
            try:
                made = self._samples_of(part.source, transform, spec, own, None, seed, offsets)
                for place, sample in zip(places.tolist(), made, strict=True):
                    samples[place] = sample
            except Exception as error:
                blame(error, part.path, part.first)
                raise
        return samples

    def _samples_of(
        self,
        source: Columns | Samples | None,
        transform: Callable[[Any], Any] | None,
        spec: BatchSpec,
        piece: Piece,
        given: Any,
        seed: Callable[[int], None],
        offsets: Any = None,  # of the items from the piece's position, unless they are consecutive
    ) -> Any:
        epoch, position, items = piece
        dataset = None  # with a `dataset`, `given` holds what to ask of it
        if isinstance(source, Columns):
            given = source.rows(items)
        elif source is not None and source.reads_batches:
            given = self._batch_of(source, spec, piece, seed)
        elif source is not None and given is None:
            dataset, given = source.dataset, source.keys(items)
        if dataset is None and transform is None:
            return given

        positions = position + (np.arange(len(items)) if offsets is None else offsets)
        keys = mix(key(self.seed, "sample", epoch), positions.astype(np.uint64)).tolist()
        samples: list[Any] = []
        try:
            for sample, own in zip(given, keys, strict=False):
                seed(own)
                sample = sample if dataset is None else dataset[sample]
                samples.append(sample if transform is None else transform(sample))
        except Exception as error:
            at = len(samples)
            place = f"stream position {position + at}" if source is None else f"index {items[at]}"
            error.add_note(f"while reading step {spec.step}, epoch {epoch}, {place}")
            if source is not None:
                vars(error)["paceline_index"] = int(items[at])
            raise
        return samples

    def _batch_of(
        self, source: Samples, spec: BatchSpec, piece: Piece, seed: Callable[[int], None]
    ) -> Any:
        epoch, position, items = piece
        seed(key(self.seed, "getitems", epoch, position))
        try:
            return source.dataset.__getitems__(source.keys(items))
        except Exception as error:
            error.add_note(f"while reading {spec}")
            for index, own in zip(items.tolist(), source.keys(items), strict=True):
                try:
                    source.dataset.__getitems__([own])
                except Exception:
                    error.add_note(f"Index {index} fails by itself.")
                    vars(error)["paceline_index"] = index
                    break
            raise
