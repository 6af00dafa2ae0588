"""Tokenized documents in shards, as `Packed` reads them.

It holds only caches, so the search for generators and changes stays out of it.
"""

from collections.abc import Iterator
from functools import cache
from typing import IO, Any

import numpy as np
import pyarrow as pa

from paceline.data.shards.blocks import Blocks, Opened
from paceline.data.shards.building import build
from paceline.data.shards.cache import mapped, name_of
from paceline.data.shards.shard_file import Unreadable
from paceline.data.sources.documents import (
    IDS,
    Columns,
    CommonColumns,
    Span,
    arrow_columns,
    column_among,
    columns_in,
    concatenated,
    cut,
    joined,
    parts_of,
    starts_of,
)
from paceline.timeline.checks import Indices

_LENGTHS = " lengths"  # their name in the cache, beside the columns


class ShardTokens:
    """For each file, the cache keeps the documents' lengths and the first tokens of each block.

    A block's last sequence runs on into the next block, which is in another window. Without
    those first `length` tokens, every block would be fetched twice an epoch.
    """

    def __init__(self, blocks: Blocks, column: str | None, length: int) -> None:
        catalog = blocks.catalog
        self.blocks, self._length = blocks, length
        self._is_arrow = catalog.format == "Parquet"
        self._column = column_among(catalog.columns, column) if catalog.columns else column
        self._firsts = catalog.file_of.searchsorted(range(len(catalog.files) + 1))  # by file
        folder, settings = catalog.indexes[0].parent, (catalog.columns, self._column, length)
        self._paths = [
            folder / name_of(settings, file.address, catalog.contents[number])
            for number, file in enumerate(catalog.files)
        ]
        build(self._paths, self._count, f"counting the tokens of {catalog}")
        self.starts, common = np.zeros(catalog.bounds[-1] + 1, np.int64), CommonColumns()
        for number, file in enumerate(catalog.files):
            start, stop = catalog.bounds[self._firsts[number : number + 2]]
            heads = self._stored(number)
            self.starts[start + 1 : stop + 1] = heads.pop(_LENGTHS)
            common.add(heads, file.name)
        self.starts.cumsum(out=self.starts)
        self.types, self._cuts = common.types, self.starts[catalog.bounds]
        self._heads = starts_of(np.minimum(np.diff(self._cuts), length))

    def read(self, spans: list[Span]) -> list[Columns]:
        parts = (each for span in spans for each in parts_of(self._cuts, span))
        opened = self.blocks.open([number for number, _, stop in parts if stop > self._length])

        @cache
        def whole(number: int) -> Columns:
            chunks = [
                columns for lengths, columns, _ in self._chunks(opened[number]) if lengths.any()
            ]
            return chunks[0] if len(chunks) == 1 else concatenated(chunks, self.types)

        def part(number: int, start: int, stop: int) -> Columns:
            if stop <= self._length:
                file = self.blocks.catalog.file_of[number]
                at = self._heads[number] - self._heads[self._firsts[file]]
                return cut(self._stored(file), at + start, at + stop, "the cache")
            if self._is_arrow:
                return cut(whole(number), start, stop, "the cache")
            at = int(self._cuts[number])
            rows = list(parts_of(self.starts, (at + start, at + stop)))
            documents = self._documents(opened[number], [row for row, _, _ in rows])
            each = zip(documents, rows, strict=True)
            return concatenated((cut(d, a, b, where) for (d, where), (_, a, b) in each), self.types)

        return [joined(self._cuts, span, part, self.types) for span in spans]

    def _stored(self, file: int) -> Columns:
        try:
            batch = pa.ipc.open_stream(mapped(self._paths[file])).read_next_batch()
        except OSError as error:
            raise Unreadable(f"an index cannot be read ({error}); make the Packed again") from error
        return {name: batch.column(name).values.to_numpy() for name in batch.column_names}

    def _count(self, file: int, out: IO[bytes]) -> None:
        """Write a file's lengths, and the first tokens of its blocks, as one row of lists."""
        lengths, heads, common = [np.empty(0, np.int64)], [], CommonColumns()
        for number in range(*self._firsts[file : file + 2]):
            room = self._length
            for own, columns, where in self._chunks(self.blocks.load(number)):
                common.add(columns, where)
                lengths.append(own)
                if room and own.any():  # a copy, so that the block can be let go
                    heads.append({name: np.array(columns[name][:room]) for name in columns})
                    room -= len(heads[-1][IDS])
        stored = {IDS: lengths[0], _LENGTHS: np.concatenate(lengths)}
        stored |= concatenated(heads, common.types)
        row = pa.record_batch(
            {n: pa.LargeListArray.from_arrays([0, len(each)], each) for n, each in stored.items()}
        )
        with pa.ipc.new_stream(out, row.schema) as writer:
            writer.write_batch(row)

    def _chunks(self, block: Opened) -> Iterator[tuple[Indices, Columns, str]]:
        """A block, some documents at a time: their lengths, their columns and their place."""
        if self._is_arrow:
            for batch in block.samples.table.to_batches():
                yield *arrow_columns(batch, self._column, block.samples.where), block.samples.where
            return
        indices = range(*self.blocks.catalog.bounds[block.number : block.number + 2])
        for at in range(0, len(indices), 1024):
            for columns, where in self._documents(block, indices[at : at + 1024]):
                length = len(columns[IDS])
                yield np.array([length]), cut(columns, 0, length, where), where

    def _documents(self, block: Opened, indices: Any) -> list[tuple[Columns, str]]:
        catalog = self.blocks.catalog
        first, name = int(catalog.bounds[block.number]), catalog.files[block.file].name
        before = catalog.bounds[self._firsts[block.file]]
        samples = self.blocks.rows([block] * len(indices), [index - first for index in indices])
        places = [f"record {index - before + 1} of {name}" for index in indices]
        return [
            (columns_in(sample, self._column, where), where)
            for sample, where in zip(samples, places, strict=True)
        ]
