"""Tokenized documents in shards, as `Packed` reads them."""

from functools import cache
from typing import IO, Any

import numpy as np

from paceline.data.shards.blocks import Blocks, Opened
from paceline.data.shards.cache import build, mapped, name_of
from paceline.data.shards.files import Unreadable
from paceline.data.sources.documents import (
    Span,
    arrow_lengths,
    arrow_values,
    as_tokens,
    column_among,
    document_in,
    parts_of,
    starts_of,
)
from paceline.timeline.checks import Indices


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
        suffix = f"-{name_of(self._column, length)}"
        self._paths = [path.with_name(path.name + suffix) for path in catalog.indexes]
        build(self._paths, self._count, f"counting the tokens of {catalog}")
        self.starts = np.zeros(catalog.bounds[-1] + 1, np.int64)
        for place in range(len(catalog.files)):
            start, stop = catalog.bounds[self._firsts[place : place + 2]]
            self.starts[start + 1 : stop + 1] = self._stored(place)[start - stop :]
        self.starts.cumsum(out=self.starts)
        self._cuts = self.starts[catalog.bounds]
        self._heads = starts_of(np.minimum(np.diff(self._cuts), length))

    def read(self, spans: list[Span]) -> list[np.ndarray]:
        parts = [list(parts_of(self._cuts, span)) for span in spans]
        opened = self.blocks.open([n for own in parts for n, _, stop in own if stop > self._length])

        @cache
        def values(number: int) -> Any:
            chunks = list(map(arrow_values, opened[number].samples.table[self._column].chunks))
            return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)

        def part(number: int, start: int, stop: int) -> Any:
            if stop <= self._length:
                return self._head(number)[start:stop]
            if self._is_arrow:
                return values(number)[start:stop]
            at = int(self._cuts[number])
            rows = list(parts_of(self.starts, (at + start, at + stop)))
            documents = self._documents(number, opened[number], [row for row, _, _ in rows])
            pieces = [each[a:b] for each, (_, a, b) in zip(documents, rows, strict=True)]
            return np.concatenate(pieces)

        return [np.concatenate([part(*each) for each in own], dtype=np.int64) for own in parts]

    def _head(self, number: int) -> Indices:
        place = self.blocks.catalog.file_of[number]
        start, stop = self._heads[number : number + 2] - self._heads[self._firsts[place]]
        return self._stored(place)[start:stop]

    def _stored(self, place: int) -> Indices:
        try:
            return np.frombuffer(mapped(self._paths[place]), np.int64)
        except OSError as error:
            raise Unreadable(f"an index cannot be read ({error}); make the Packed again") from error

    def _count(self, place: int, out: IO[bytes]) -> None:
        """Write the first tokens of each of a file's blocks, and then all lengths."""
        catalog, lengths = self.blocks.catalog, []
        for number in range(*self._firsts[place : place + 2]):
            block, room = self.blocks.load(number), self._length
            if self._is_arrow:
                chunks = block.samples.table.column(self._column).chunks
                where = f"column {self._column!r} in {block.samples.where}"
                counted = ((arrow_lengths(each, where), arrow_values(each)) for each in chunks)
            else:
                indices = range(*catalog.bounds[number : number + 2])
                some = (indices[at : at + 1024] for at in range(0, len(indices), 1024))
                read = (self._documents(number, block, each) for each in some)
                counted = ((np.array(list(map(len, ds))), np.concatenate(ds)) for ds in read)
            for own, values in counted:
                lengths.append(own.astype(np.int64))
                room -= out.write(values[:room].astype(np.int64).tobytes()) // 8
        out.writelines(each.tobytes() for each in lengths)

    def _documents(self, number: int, block: Opened, indices: Any) -> list[np.ndarray]:
        catalog = self.blocks.catalog
        first, name = int(catalog.bounds[number]), catalog.files[block.file].name
        before = catalog.bounds[self._firsts[block.file]]
        samples = self.blocks.rows([block] * len(indices), [index - first for index in indices])
        places = [f"record {index - before + 1} of {name}" for index in indices]
        return [
            as_tokens(document_in(sample, self._column, where), where).astype(np.int64)
            for sample, where in zip(samples, places, strict=True)
        ]
