"""Parquet. A block is a row group, which is decoded once into Arrow's format and then mapped."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, reduce
from itertools import permutations
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from paceline.data.shards.arrow_values import getter
from paceline.data.shards.scan import Block, Scan, add_map, read_map
from paceline.data.shards.shard_file import ShardFile, Unreadable, as_stream, pieces

_GAP = 256  # bytes between two wanted columns that are not worth another request
# Parts of a type's name in which writers differ, though the values are the same in Python.
_SPELLING = re.compile(
    r"large_|_view\b| not null|(?<=list<)\w+: |dictionary<values=|, indices=\w+, ordered=\d>"
    r"|\bu(?=int\d)|(?<=int)(8|16|32|64)\b"
)


def scan(file: ShardFile, index: IO[bytes], columns: list[str] | None) -> Scan:
    """The footer is the map of every block. The wanted columns are read for their checksums."""
    tail = file.read(max(file.size - 8, 0), file.size)
    start = file.size - 8 - int.from_bytes(tail[:4], "little")
    if tail[4:] != b"PAR1" or start < 0:
        raise ValueError(
            f"{file.name} is truncated, or is not Parquet: no footer ends at byte {file.size:,}"
        )
    footer = b"PAR1" + file.read(start, file.size)
    where, blocks = add_map(index, footer), []
    with _blaming(f"the footer of {file.name}"):
        metadata = pq.read_metadata(pa.BufferReader(footer))
        fields = {field.name: str(field.type) for field in metadata.schema.to_arrow_schema()}
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        counts = [group.num_rows for group in groups]
        if sum(counts) != metadata.num_rows or not all(0 <= count < 2**40 for count in counts):
            raise ValueError(f"its row groups do not add up to {metadata.num_rows:,} rows")
        for number, group in enumerate(groups):
            if group.num_rows:
                checksum, size = 0, min(max(group.total_byte_size, 0), 2**40)
                for low, high in _ranges(group, columns):
                    if not 0 <= low <= high <= start:
                        raise ValueError(f"row group {number} lies outside the file")
                    for piece in pieces(file.read, low, high):
                        checksum = zlib.crc32(piece, checksum)
                blocks.append(Block(group.num_rows, number, number + size, *where, checksum))
    return Scan(blocks, fields, zlib.crc32(footer))


def common_columns(
    files: list[ShardFile], scans: list[Scan], columns: list[str] | None
) -> list[str]:
    """The columns to read, which every file with rows must have, with values of the same kind."""
    filled = [(file, scan) for file, scan in zip(files, scans, strict=True) if scan.blocks]
    if columns is None:
        everywhere = dict.fromkeys(name for _, scan in filled for name in scan.fields)
        columns = [name for name in everywhere if not name.startswith("__index_level_")]
    for name in columns:
        holders = {scan.fields.get(name, "missing"): file.name for file, scan in filled}
        for one, other in permutations(holders, 2):
            if one == "missing" or not (_fits(one, other) or _fits(other, one)):
                raise ValueError(
                    f"the files' schemas differ: column {name!r} is {one} in {holders[one]} and "
                    f"{other} in {holders[other]}; write them alike, or leave it out with columns="
                )
    return columns


def _fits(one: str, other: str) -> bool:
    """Where a file has only nulls or empty lists, its writer could not know the type."""
    pattern = re.sub(r"\bnull\b", ".+", re.escape(_SPELLING.sub("", one)))
    return bool(re.fullmatch(pattern, _SPELLING.sub("", other)))


def decode(
    file: ShardFile,
    block: Block,
    index: Path,
    asked: list[str] | None,
    columns: list[str],
    out: IO[bytes],
) -> None:
    """Fetch what was `asked` of a row group, and write `columns` to `out` as an Arrow stream."""
    metadata = _metadata(index, block.map_start, block.map_stop)
    ranges = _ranges(metadata.row_group(block.start), asked)
    fetched = [(start, memoryview(file.read(start, stop))) for start, stop in ranges]
    if reduce(lambda crc, each: zlib.crc32(each[1], crc), fetched, 0) != block.checksum:
        raise file.changed()

    def held(start: int, stop: int) -> Any:
        for at, data in fetched:
            if at <= start and stop <= at + len(data):
                return data[start - at : stop - at]
        return file.read(start, stop)

    with _blaming(f"row group {block.start} of {file.name}"):
        source = pq.ParquetFile(
            as_stream(held, file.size, buffer=1),
            metadata=metadata,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        table = source.read_row_group(block.start, columns, use_threads=False)
        table = table.select(columns).combine_chunks()
        if table.num_rows != block.samples:
            raise ValueError(f"it has {table.num_rows:,} rows of {block.samples:,}")
    with pa.ipc.new_stream(out, table.schema) as writer:
        writer.write_table(table)


class Rows:
    """The rows of a decoded block."""

    def __init__(self, name: str, block: Block, decoded: Any, partition: dict[str, Any]) -> None:
        self.where = f"row group {block.start} of {name}"
        self.table = pa.ipc.open_stream(decoded).read_all()
        self._columns = [
            (name, getter(column.chunk(0) if column.num_chunks == 1 else column))
            for name, column in zip(self.table.column_names, self.table.columns, strict=True)
        ]
        self._columns += [(name, lambda _, same=value: same) for name, value in partition.items()]

    def get(self, row: int) -> dict[str, Any]:
        sample = {}
        try:
            for name, get in self._columns:
                sample[name] = get(row)
        except (ValueError, OverflowError) as error:  # such as text that is not UTF-8
            raise ValueError(f"row {row} in {self.where} is corrupt ({error})") from error
        return sample


@lru_cache(maxsize=64)
def _metadata(index: Path, start: int, stop: int) -> Any:
    return pq.read_metadata(pa.BufferReader(read_map(index, start, stop)))


def _ranges(group: Any, columns: list[str] | None) -> list[list[int]]:
    """The start and stop of each stretch of the file that holds wanted columns."""
    ranges: list[list[int]] = []
    prefixes = tuple(f"{name}." for name in columns) if columns else ""
    for chunk in map(group.column, range(group.num_columns)):
        if f"{chunk.path_in_schema}.".startswith(prefixes):
            start = min(
                chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset
            )
            if not ranges or not 0 <= start - ranges[-1][1] <= _GAP:
                ranges.append([start, start])
            ranges[-1][1] = start + chunk.total_compressed_size
    return ranges


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except (Unreadable, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise ValueError(f"{place} is corrupt ({str(error).strip()})") from error
