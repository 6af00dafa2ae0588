"""From indices to samples: reading blocks where they lie, or through the cache."""

import warnings
import weakref
from collections.abc import Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from paceline.data.read_ahead import THREADS, Fetch, in_background
from paceline.data.shards import jsonl, parquet, tar
from paceline.data.shards.cache import BlockCache, Write, name_of
from paceline.data.shards.catalog import Catalog
from paceline.data.shards.compression import decompressed
from paceline.data.shards.scan import read_map
from paceline.data.shards.shard_file import Changed, Read, close_files, pieces
from paceline.timeline.checks import Indices

# The default window, which decides the sample order of stored runs.
_WINDOW_BYTES = 256 * 2**20
_FEWEST, _MOST = 8, 256
_CACHED_WINDOWS = 4  # one in use, up to two fetched ahead, and one for a rank that lags
_WASTE = 4  # a batch is wasteful if its new blocks hold so many times its samples


@dataclass(frozen=True)
class Opened:
    """A block that is ready to be read."""

    samples: Any
    file: int
    number: int


class Blocks:
    """Reads a catalog's samples. It holds no lock or thread, so it can be forked."""

    def __init__(self, catalog: Catalog, cache: Path, window: int | None, size: int | None) -> None:
        self.catalog = catalog
        average = int(catalog.sizes.sum()) // len(catalog.sizes) + 1
        self.window = window or min(max(_WINDOW_BYTES // average, _FEWEST), _MOST)
        self._cache = BlockCache(
            cache / "blocks" / catalog.key, size, _CACHED_WINDOWS * self.window
        )
        files = zip(catalog.files, catalog.compressions, strict=True)
        is_cached = [
            bool(file.url or packed or catalog.format == "Parquet") for file, packed in files
        ]
        self._is_cached = np.array(is_cached)[catalog.file_of]
        self.cached_bytes = int(catalog.sizes[self._is_cached].sum())
        self._opened: dict[int, Opened] = {}
        self._fetches: dict[int, Fetch] = {}
        self._wasted = 0  # blocks for the latest batches, if each used little of what it brought
        weakref.finalize(self, close_files)
        needed = min(_CACHED_WINDOWS * self.window * average, self.cached_bytes)
        if size is not None and size < needed:
            warnings.warn(
                f"cache_size is {size:,} bytes, and {catalog} needs about {needed:,} to fetch each "
                f"block once an epoch; raise cache_size, or lower window from {self.window}",
                stacklevel=3,
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": {}, "_fetches": {}}

    @property
    def exceeds_cache(self) -> bool:
        """If so, a full shuffle fetches a whole block for every few samples."""
        return self.cached_bytes > self._cache.size

    def block_of(self, indices: Any) -> Any:
        return self.catalog.bounds.searchsorted(indices, "right") - 1

    def samples(self, indices: Indices) -> list[dict[str, Any]]:
        numbers = self.block_of(indices)
        rows, numbers = (indices - self.catalog.bounds[numbers]).tolist(), numbers.tolist()
        opened = self.open(numbers)
        return self.rows([opened[number] for number in numbers], rows)

    def rows(self, blocks: list[Opened], rows: Iterable[int]) -> list[dict[str, Any]]:
        """One row of each of these blocks."""
        samples = []
        for block, row in zip(blocks, rows, strict=True):
            try:
                samples.append(block.samples.get(row))
            except Changed:  # perhaps only the copy in the cache
                self._cache.discard(self._job(block.number)[0])
                again = self._opened[block.number] = self.load(block.number)
                samples.append(again.samples.get(row))
        return samples

    def open(self, numbers: list[int]) -> dict[int, Opened]:
        """At least these blocks. Those that must be fetched are fetched side by side."""
        if not (missing := sorted(set(numbers).difference(self._opened))):
            return self._opened
        for fetch in filter(None, map(self._fetches.get, missing)):
            with suppress(CancelledError):
                fetch.future.exception()  # which waits for it
        opened = dict(self._opened)
        slow = [n for n in missing if self._is_cached[n] and self._job(n)[0] not in self._cache]
        if len(slow) > 1:
            with ThreadPoolExecutor(THREADS) as pool:
                opened.update(zip(slow, pool.map(self.load, slow), strict=True))
        for number in missing:
            self._opened[number] = opened[number] = opened.get(number) or self.load(number)
        _keep_newest(self._opened, 2 * self.window)
        return opened

    def load(self, number: int) -> Opened:
        """One block, without keeping it open."""
        catalog, block = self.catalog, self.catalog.block(number)
        which = int(catalog.file_of[number])
        file, partition, columns = catalog.files[which], catalog.partitions[which], catalog.columns
        read: Read = file.read
        if self._is_cached[number]:
            data = self._cache.get(*self._job(number))
            if catalog.format == "Parquet":
                return Opened(parquet.Rows(file.name, block, data, partition), which, number)
            shift = 0 if catalog.compressions[which] else block.start
            read = partial(_slice, memoryview(data), shift)
        own_map = read_map(catalog.indexes[which], block.map_start, block.map_stop)
        if catalog.format == "tar":
            return Opened(tar.Samples(file, read, block, own_map, columns), which, number)
        return Opened(jsonl.Samples(file, read, own_map, columns, partition), which, number)

    def prefetch(self, indices: Indices, used: int) -> list[Fetch]:
        """Start to fetch the blocks of these samples, except those that were lately asked for.

        `used` is the number of samples that the batch reads, with any that follow these.
        """
        fetches, brought, bounds = [], 0, self.catalog.bounds
        for number in dict.fromkeys(self.block_of(indices).tolist()):
            if number not in self._fetches and self._is_cached[number]:
                fetch = in_background(
                    partial(self._cache.fill, *self._job(number)), 1 / self.window
                )
                fetches.append(self._fetches.setdefault(number, fetch))
                fetch.future.add_done_callback(partial(_forget_cancelled, self._fetches, number))
                brought += bounds[number + 1] - bounds[number]
        _keep_newest(self._fetches, _CACHED_WINDOWS * self.window)
        self._note_waste(len(fetches) if brought > _WASTE * used else 0)
        return fetches

    def _note_waste(self, blocks: int) -> None:
        """In the default order, a batch that brings a new window is followed by some that don't."""
        before, self._wasted = self._wasted, self._wasted + blocks if blocks else 0
        is_endless = before <= _CACHED_WINDOWS * self.window < self._wasted
        if is_endless and self.exceeds_cache:
            warnings.warn(
                f"the plan reads {self.catalog} in a scattered order, and the cache cannot hold "
                "it all, so a whole block is fetched for every few samples; give the plan the "
                "Shards itself with no sampler, and hold out files rather than indices, or raise "
                f"cache_size above {self.cached_bytes:,}",
                stacklevel=1,
            )

    def _job(self, number: int) -> tuple[str, Write]:
        """A block's name in the cache, and what writes it there."""
        catalog, block = self.catalog, self.catalog.block(number)
        which = int(catalog.file_of[number])
        file, index = catalog.files[which], catalog.indexes[which]

        def write(out: IO[bytes]) -> None:
            if catalog.format == "Parquet":
                parquet.decode(file, block, index, catalog.asked, catalog.columns or [], out)
            elif codec := catalog.compressions[which]:
                try:
                    out.writelines(decompressed(file, codec))
                except ValueError as error:  # it could be decompressed when it was indexed
                    raise file.changed() from error
            else:
                out.writelines(pieces(file.read, block.start, block.stop))

        return f"{name_of(file.address, catalog.contents[which])}-{block.start}", write


def _slice(data: memoryview, shift: int, start: int, stop: int) -> bytes:
    return data[start - shift : stop - shift].tobytes()


def _forget_cancelled(fetches: dict[int, Fetch], number: int, future: Future[None]) -> None:
    if future.cancelled():
        fetches.pop(number, None)


def _keep_newest(entries: dict[int, Any], count: int) -> None:
    for number in list(entries)[:-count] if len(entries) > count else ():
        entries.pop(number, None)
