"""JSON Lines: an object on each line. It is parsed when it is read, so a bad line fails alone."""

import json
import zlib
from array import array
from codecs import BOM_UTF8
from typing import IO, Any

from paceline.data.shards.files import Read
from paceline.data.shards.scan import Block, Scan, add_map


def scan(stream: IO[bytes], name: str, index: IO[bytes], block_bytes: float) -> Scan:
    """Note the start, the stop and the number of each line that is not blank."""
    blocks: list[Block] = []
    lines = array("q")

    def end_block() -> None:
        blocks.append(Block(len(lines) // 3, lines[0], lines[-2], *add_map(index, lines.tobytes())))
        del lines[:]

    if stream.read(64).removeprefix(BOM_UTF8).lstrip().startswith(b"["):
        raise ValueError(
            f"{name} starts with a JSON array; it must have an object on each line, as "
            'to_json(orient="records", lines=True) writes'
        )
    stream.seek(0)
    at = checksum = 0
    for number, line in enumerate(stream, 1):
        checksum = zlib.crc32(line, checksum)
        if not line.isspace():
            if not line.endswith(b"\n"):
                _parsed(line, f"{name} seems truncated: its last line", number)
            lines.extend((at, at + len(line), number))
            if at + len(line) - lines[0] >= block_bytes:
                end_block()
        at += len(line)
    if lines:
        end_block()
    return Scan(blocks, {}, checksum)


class Samples:
    """The samples of one block."""

    def __init__(self, name: str, block: Block, map: bytes, columns: list[str] | None) -> None:
        self._where, self._columns = f"{name}, line", columns
        self._lines = memoryview(map).cast("q")

    def get(self, row: int, read: Read) -> dict[str, Any]:
        start, stop, number = self._lines[3 * row : 3 * row + 3]
        sample = _parsed(read(start, stop), self._where, number)
        try:
            return {name: sample[name] for name in self._columns} if self._columns else sample
        except KeyError as error:
            raise ValueError(
                f"{self._where} {number}, has no field {error}; it has {list(sample)}"
            ) from None


def _parsed(line: bytes, where: str, number: int) -> dict[str, Any]:
    try:
        sample = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = error
        if isinstance(error, json.JSONDecodeError):  # its own words would speak of line 1
            cause = ValueError(f"{error.msg}: character {error.pos + 1}")
        raise ValueError(f"{where} {number}, is not valid JSON ({cause})") from None
    if not isinstance(sample, dict):
        raise ValueError(f"{where} {number}, holds a {type(sample).__name__}, and not an object")
    return sample
