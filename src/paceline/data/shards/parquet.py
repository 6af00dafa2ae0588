"""Parquet. A block is a row group, which is decoded once into Arrow's format and then mapped."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from paceline.data.shards.files import File, Read, Unreadable, as_stream
from paceline.data.shards.scan import Block, Scan, add_map, read_map

_GAP = 256  # bytes between two wanted columns that are not worth another request
# Parts of a type's name in which writers differ, though the values are of one kind.
_SPELLING = re.compile(r"large_|_view\b| not null|(?<=list<)\w+: ")


def scan(read: Read, file: File, index: IO[bytes]) -> Scan:
    """Read the footer alone. It is the map of every block."""
    tail = read(max(file.size - 8, 0), file.size)
    start = file.size - 8 - int.from_bytes(tail[:4], "little")
    if tail[4:] != b"PAR1" or start < 0:
        raise ValueError(
            f"{file.name} is truncated, or is not Parquet: no footer ends at byte {file.size:,}"
        )
    footer = b"PAR1" + read(start, file.size)
    with _blaming(f"the footer of {file.name}"):
        metadata = pq.read_metadata(pa.BufferReader(footer))
        schema = metadata.schema.to_arrow_schema()
    place, blocks = add_map(index, footer), []
    for number in range(metadata.num_row_groups):
        if (group := metadata.row_group(number)).num_rows:
            blocks.append(Block(group.num_rows, number, number + group.total_byte_size, *place))
    fields = {field.name: _SPELLING.sub("", str(field.type)) for field in schema}
    return Scan(blocks, fields, zlib.crc32(footer))


def common_columns(files: list[File], scans: list[Scan], columns: list[str] | None) -> list[str]:
    """The columns to read, which every file must have with the same type."""
    everywhere = dict.fromkeys(name for scan in scans for name in scan.fields)
    wanted = columns or [name for name in everywhere if not name.startswith("__index_level_")]
    for name in wanted:
        holders = {
            scan.fields.get(name): file.name for file, scan in zip(files, scans, strict=True)
        }
        holders.pop("null", None)  # a file in which it is always empty
        if len(holders) > 1:
            kinds = [f"{kind or 'missing'} in {file}" for kind, file in holders.items()]
            raise ValueError(
                f"the files' schemas differ: column {name!r} is {' and '.join(kinds)}; "
                "write them alike, or leave it out with columns="
            )
    return wanted


def decode(file: File, block: Block, index: Path, columns: list[str], out: IO[bytes]) -> None:
    """Fetch these columns of a row group, and write them to `out` as an Arrow stream."""
    metadata = _metadata(index, block.map_start, block.map_stop)
    with file.opened() as read:
        ranges = _ranges(metadata.row_group(block.start), columns)
        fetched = [(start, memoryview(read(start, stop))) for start, stop in ranges]

        def held(start: int, stop: int) -> Any:
            for at, data in fetched:
                if at <= start and stop <= at + len(data):
                    return data[start - at : stop - at]
            return read(start, stop)

        with _blaming(f"row group {block.start} of {file.name}"):
            source = pq.ParquetFile(
                as_stream(held, file.size, buffer=1),
                metadata=metadata,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            table = source.read_row_group(block.start, columns, use_threads=False)
            table = table.select(columns).combine_chunks()
    with pa.ipc.new_stream(out, table.schema) as writer:
        writer.write_table(table)


class Rows:
    """The rows of a decoded block."""

    def __init__(self, name: str, block: Block, decoded: Any) -> None:
        self.where = f"row group {block.start} of {name}"
        self.table = pa.ipc.open_stream(decoded).read_all()
        self._columns = [
            (name, column.chunk(0) if column.num_chunks == 1 else column)
            for name, column in zip(self.table.column_names, self.table.columns, strict=True)
        ]

    def get(self, row: int, read: Read) -> dict[str, Any]:
        try:
            return {name: column[row].as_py() for name, column in self._columns}
        except (ValueError, OverflowError) as error:  # such as text that is not UTF-8
            raise ValueError(f"row {row} in {self.where} is corrupt ({error})") from error


@lru_cache(maxsize=64)
def _metadata(index: Path, start: int, stop: int) -> Any:
    return pq.read_metadata(pa.BufferReader(read_map(index, start, stop)))


def _ranges(group: Any, columns: list[str]) -> list[list[int]]:
    """The start and stop of each stretch of the file that holds wanted columns."""
    ranges: list[list[int]] = []
    prefixes = tuple(f"{name}." for name in columns)
    for chunk in map(group.column, range(group.num_columns)):
        if f"{chunk.path_in_schema}.".startswith(prefixes):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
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
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{place} is corrupt ({str(error).strip()})") from error
