"""The batches of a Zip: each source has a reader, and randomness, of its own."""

from typing import Any

import numpy as np

from paceline.data.collate import Allocate
from paceline.data.reader import Reader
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
        batch, column = {}, 0
        for name, reader in self._readers.items():
            ratio, first = self._data._ratios[name], self._firsts[name]
            items = np.ravel(spec.items[:, column : column + ratio] - first)
            own = BatchSpec(spec.step, spec.epoch, spec.position * ratio, spec.edge * ratio, items)
            if not reader.has_fixed_size:
                check_size(name, reader.size(spec.epoch), self._data._sizes[name])
            try:
                batch[name] = reader.read(own, allocate)
            except Exception as error:
                blame(error, name, first)
                raise
            column += ratio
        return batch
