"""JSON Lines: an object on each line. It is parsed when it is read, so a bad line fails alone.

A file that is one JSON array of objects is read too, with its elements in the place of lines.
"""

import json
import re
import zlib
from array import array
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from typing import IO, Any

from paceline.data.shards.scan import Block, Scan, add_map
from paceline.data.shards.shard_file import Read, ShardFile

Record = tuple[int, bytes, int]  # where it starts, its bytes, and the number of its first line

_OPENING = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[")
_SEPARATOR: Any = re.compile(r"\s*([,\]]?)\s*", re.ASCII)  # it always matches


def scan(stream: IO[bytes], name: str, index: IO[bytes], block_bytes: float) -> Scan:
    """Note the start, the stop, the line number and the checksum of each record."""
    blocks: list[Block] = []
    rows = array("q")

    def end_block() -> None:
        blocks.append(Block(len(rows) // 4, rows[0], rows[-3], *add_map(index, rows.tobytes())))
        del rows[:]

    head = stream.read(4096)
    if head.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) or b"\0" in head[:2]:
        raise ValueError(f"{name} is UTF-16, or is not text; save it as UTF-8")
    stream.seek(0)
    checksum = 0
    for at, record, line in (_elements if _OPENING.match(head) else _lines)(stream, name):
        checksum = zlib.crc32(record, checksum)
        if record.removeprefix(BOM_UTF8).strip():
            rows.extend((at, at + len(record), line, zlib.crc32(record)))
            if at + len(record) - rows[0] >= block_bytes:
                end_block()
    if rows:
        end_block()
    return Scan(blocks, {}, checksum)


def _lines(stream: IO[bytes], name: str) -> Iterator[Record]:
    at = 0
    for number, line in enumerate(stream, 1):
        if not line.endswith(b"\n") and line.removeprefix(BOM_UTF8).strip():
            if re.search(rb"}\s*\r\s*{", line):
                raise ValueError(f"the lines of {name} end in CR alone; save it with LF or CRLF")
            _parsed(line, f"{name} seems truncated, or is not JSON Lines: its last line", number)
        yield at, line, number
        at += len(line)


def _elements(stream: IO[bytes], name: str) -> Iterator[Record]:
    text = stream.read().decode("latin-1")  # a character for each byte, so that places are offsets
    decoder, line, counted = json.JSONDecoder(), 1, 0
    after = _SEPARATOR.match(text, text.index("[") + 1)
    try:
        while after[1] != "]":
            line, counted = line + text.count("\n", counted, after.end()), after.end()
            stop = decoder.raw_decode(text, counted)[1]
            yield counted, text[counted:stop].encode("latin-1"), line
            after = _SEPARATOR.match(text, stop)
            if not after[1]:
                raise json.JSONDecodeError("Expecting ',' or ']'", text, after.end())
        if after.end() < len(text):
            raise json.JSONDecodeError("Extra data", text, after.end())
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{name} starts as a JSON array, but is truncated or not valid ({error}); it must be "
            "one array of objects, or have an object on each line"
        ) from None


class Samples:
    """The samples of one block."""

    def __init__(
        self,
        file: ShardFile,
        read: Read,
        map: bytes,
        columns: list[str] | None,
        partition: dict[str, Any],
    ) -> None:
        self._file, self._read, self._where = file, read, f"{file.name}, line"
        self._rows, self._columns, self._partition = memoryview(map).cast("q"), columns, partition

    def get(self, row: int) -> dict[str, Any]:
        start, stop, line, checksum = self._rows[4 * row : 4 * row + 4]
        if zlib.crc32(record := self._read(start, stop)) != checksum:
            raise self._file.changed()
        sample = _parsed(record, self._where, line)
        for name, value in self._partition.items():
            sample.setdefault(name, value)
        try:
            return {name: sample[name] for name in self._columns} if self._columns else sample
        except KeyError as error:
            raise ValueError(
                f"{self._where} {line}, has no field {error}; it has {list(sample)}"
            ) from None


def _parsed(record: bytes, where: str, line: int) -> dict[str, Any]:
    try:
        sample = json.loads(record)
    except (ValueError, RecursionError) as error:
        cause = error
        if isinstance(error, json.JSONDecodeError):  # its own words would speak of line 1
            cause = ValueError(f"{error.msg}: character {error.pos + 1}")
        raise ValueError(f"{where} {line}, is not valid JSON ({cause})") from None
    if not isinstance(sample, dict):
        raise ValueError(f"{where} {line}, holds a {type(sample).__name__}, and not an object")
    return sample
