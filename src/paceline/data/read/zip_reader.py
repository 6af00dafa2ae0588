"""The batches of a Zip: each source has a reader, and randomness, of its own."""

from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from paceline.data.collate import Allocate
from paceline.data.read.reader import Reader
from paceline.data.sources.combined import Zip, firsts_of
from paceline.data.sources.parts import blame, check_size
from paceline.data.spec import BatchSpec
from paceline.timeline.keys import key


class ZipReader(Reader):
    """Its specs have a row of indices for each sample of the first source: that sample's, and then
    those that go with it. So whatever slices a spec by rank or microbatch slices every source.
    """

    def __init__(self, data: Zip, transform: Any, collate: Any, seed: int) -> None:
        self._data, self._transform, self._collate, self.seed = data, transform, collate, seed
        self._firsts, family = firsts_of(data), object()
        self._readers: dict[str, Reader] = {}
        for name, source in data._sources.items():
            own = (f.get(name) if isinstance(f, dict) else f for f in (transform, collate))
            # The first source's batches are those of a plan that has only that source.
            own_seed = key(seed, f"zip {name}") if self._readers else seed
            self._readers[name] = Reader(source, next(own), next(own), own_seed, family)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._data, self._transform, self._collate, self.seed, self._readers

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._data, self._transform, self._collate, self.seed, self._readers = state
        self._firsts = firsts_of(self._data)

    def reload(self) -> None:
        for reader in self._readers.values():
            reader.reload()

    def check_length(self, epoch: int) -> None:
        for reader in self._readers.values():
            reader.check_length(epoch)

    @property
    def on_device(self) -> bool:
        return any(reader.on_device for reader in self._readers.values())

    @property
    def has_fixed_size(self) -> bool:
        return True

    @property
    def only_gathers(self) -> bool:
        return all(reader.only_gathers for reader in self._readers.values())

    def dataset(self, epoch: int) -> Any:
        return self._data

    def size(self, epoch: int) -> int:
        return len(self._data)

    def read(self, spec: BatchSpec, allocate: Allocate | None = None) -> Any:
        batch = {}
        for name, reader in self._readers.items():
            if not reader.has_fixed_size:
                check_size(name, reader.size(spec.epoch), self._data._sizes[name])
            try:
                batch[name] = reader.read(self._spec_of(name, spec), allocate)
            except Exception as error:
                blame(error, name, self._firsts[name])
                raise
        return batch

    def _spec_of(self, name: str, spec: BatchSpec) -> BatchSpec:
        """One source's part of a spec."""
        ratio, column = self._data._ratios[name], self._columns[name]
        items = np.ravel(spec.items[:, column : column + ratio] - self._firsts[name])
        return BatchSpec(spec.step, spec.epoch, spec.position * ratio, spec.edge * ratio, items)

    @cached_property
    def _columns(self) -> dict[str, int]:
        """Where each source's indices start in a row of a spec."""
        starts = accumulate((self._data._ratios[name] for name in self._readers), initial=0)
        return dict(zip(self._readers, starts, strict=False))
