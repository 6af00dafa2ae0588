"""Tar, Parquet and JSON Lines files as a map-style dataset."""

import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from paceline.data.read_ahead import Prefetch
from paceline.store.extras import missing_extra
from paceline.store.secrets import masked
from paceline.timeline.blocks import BlockShuffle
from paceline.timeline.checks import Indices, integer

PathName = str | os.PathLike[str]


class Shards:
    """A dataset of tar (WebDataset), Parquet or JSON Lines files, read where they lie.

    A sample is a dict: `__key__` and the bytes of each extension for tar, and the row otherwise.
    A plan that is given no sampler shuffles blocks of the files, and the samples within a window
    of blocks, so that ranks and workers that share `cache` fetch each byte once an epoch.

    Args:
        paths: A path, a glob, an fsspec URL such as "s3://bucket/train-*.tar", or a list of these.
            Files count in sorted order, and new ones are read through once, to index them. Tar and
            JSON Lines may be compressed.
        columns: The columns, fields or extensions to read. By default, all.
        cache: The folder for the index, and for blocks that are remote, compressed or Parquet.
            By default, `~/.cache/paceline`.
        window: How many blocks are shuffled together: more mix better, and need more memory and
            cache. A block is a row group, a compressed file, or 2 MiB of any other. By default,
            as many as hold 256 MiB, from 8 to 256.
        cache_size: The most bytes of these files' blocks to keep in `cache`. By default 4 GiB, or
            four windows if that is more.

    >>> with open("reviews.jsonl", "w") as file:
    ...     print('{"text": "dull", "stars": 1}', file=file)
    ...     print('{"text": "fine", "stars": 4}', file=file)
    >>> reviews = Shards("*.jsonl", cache="cache")
    >>> len(reviews), reviews[1]
    (2, {'text': 'fine', 'stars': 4})
    >>> Plan(reviews, batch_size=2).batch(0)["stars"].sum()
    tensor(5)
    """

    def __init__(
        self,
        paths: PathName | Iterable[PathName],
        *,
        columns: Sequence[str] | None = None,
        cache: PathName | None = None,
        window: int | None = None,
        cache_size: int | None = None,
    ) -> None:
        try:
            from paceline.data.shards.blocks import Blocks
            from paceline.data.shards.cache import folder_of
            from paceline.data.shards.catalog import Catalog
        except ModuleNotFoundError as error:
            raise ImportError(missing_extra("Shards", "shards")) from error
        window = None if window is None else integer("window", window)
        cache_size = None if cache_size is None else integer("cache_size", cache_size)
        names = None if columns is None else list(dict.fromkeys(_texts("columns", columns)))
        folder = folder_of(cache)
        catalog = Catalog(_texts("paths", paths), names, folder)
        self._blocks = Blocks(catalog, folder, window, cache_size)
        self._length = int(catalog.bounds[-1])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._blocks.samples(checked_indices([index], self._length))[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        if type(self).__getitem__ is not Shards.__getitem__:  # a subclass, under torch's Subset
            return [self[index] for index in indices]
        return self._blocks.samples(checked_indices(indices, self._length))

    def _order(self) -> BlockShuffle:
        catalog = self._blocks.catalog
        return BlockShuffle(catalog.bounds, self._blocks.window, catalog.order_identity)

    def _identity(self) -> str:
        return self._blocks.catalog.identity

    def _checksums(self) -> dict[str, str]:
        return self._blocks.catalog.checksums()

    def _is_local(self) -> bool:
        return not any(file.url for file in self._blocks.catalog.files)

    def _is_slow_out_of_order(self) -> bool:
        return self._blocks.exceeds_cache

    def _prefetcher(self) -> Prefetch | None:
        blocks = self._blocks
        return (lambda some: blocks.prefetch(some, len(some))) if blocks.cached_bytes else None

    def __repr__(self) -> str:
        catalog = self._blocks.catalog
        return (
            f"<Shards of {catalog}: {self._length:,} samples, {len(catalog.files):,} files, "
            f"{len(catalog.sizes):,} blocks, window={self._blocks.window}>"
        )


def checked_indices(indices: Iterable[Any], length: int) -> Indices:
    """As an array, with those that count from the end turned round."""
    given = list(map(operator.index, indices))
    low, high = min(given, default=0), max(given, default=0)
    if low < -length or high >= length:
        raise IndexError(f"there is no index {high if high >= length else low} in {length} samples")
    array = np.array(given, np.int64)
    return array % length if low < 0 else array


def _texts(name: str, given: Any) -> list[str]:
    """One name or path, or several, as a list."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    entries = list(given) if is_many else [given]
    if not entries:
        raise ValueError(f"{name} is empty; it needs at least one entry")
    for entry in entries:
        if not isinstance(entry, str | os.PathLike):
            held = masked(repr(entry))
            raise TypeError(f"{name} holds {held}; it must be a string, or a list of them")
    return [os.fspath(entry) for entry in entries]
