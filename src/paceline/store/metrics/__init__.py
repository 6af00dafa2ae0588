"""metrics.jsonl: one line for each logged step, in the order of the steps."""

import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from paceline.store.files import write_at

Row = dict[str, Any]

_CHUNK = 2**16  # bytes; its rows fit the processor's cache, and larger ones parse slower


def read(path: Path, since: int = 0) -> Iterator[list[Row]]:
    """The rows from step `since` on, a chunk at a time. An incomplete last line is left out."""
    if not path.exists():
        return
    with open(path, "rb") as file:
        file.seek(offset_of(file, since) if since > 0 else 0)
        while chunk := file.read(_CHUNK) + file.readline():
            lines = chunk[: chunk.rfind(b"\n") + 1]
            try:
                yield _parse(b"[" + lines.rstrip().replace(b"\n", b",") + b"]")
            except ValueError:
                rows = [_row(line) for line in lines.splitlines(keepends=True) if line.strip()]
                if None in rows:
                    warnings.warn(f"{path} has corrupt lines, which are left out", stacklevel=1)
                yield [row for row in rows if row]
            if len(lines) < len(chunk):
                return  # the rest of that line may arrive meanwhile, and is no row by itself


# pydantic's JSON is several times as fast as Python's. It is imported late, as commands need none.
def _parse(text: bytes) -> Any:
    from pydantic_core import from_json

    return from_json(text)


def _lines(rows: list[Row]) -> bytes:
    from pydantic_core import to_json

    # One call for all rows. Quotes in names are escaped, so this text is always between two rows.
    return to_json(rows, ensure_ascii=True)[1:-1].replace(b'},{"step":', b'}\n{"step":') + b"\n"


def _row(line: bytes) -> Row | None:
    with suppress(ValueError):
        if line.endswith(b"\n") and isinstance(row := _parse(line), dict) and "step" in row:
            return row
    return None


def offset_of(file: IO[bytes], step: int) -> int:
    """Where the last complete row before this step ends, by bisection over the file's bytes."""
    return _last_before(file, step)[1]


def _last_before(file: IO[bytes], step: int) -> tuple[int, int, Row | None]:
    found: tuple[int, int, Row | None] = (0, 0, None)
    low, high = 0, file.seek(0, os.SEEK_END)
    while low < high:
        middle = (low + high) // 2
        file.seek(max(middle - 1, 0))
        if middle:
            file.readline()
        while (line := file.readline()) and not (row := _row(line)):
            pass
        if line and row and row["step"] < step:
            low = file.tell()
            found = (low - len(line), low, row)
        else:
            high = middle
    return found


def extend(rows: list[Row], more: list[Row]) -> list[Row]:
    """Append to `rows`, merging a second row for its last step. Return the rows as added."""
    if rows and more and more[0]["step"] == rows[-1]["step"]:
        more = [rows.pop() | more[0], *more[1:]]
    rows += more
    return more


class Writer:
    """Appends rows, after truncating the file from step `start` on."""

    def __init__(self, path: os.PathLike[str], start: int) -> None:
        self._path = path
        with open(path, "a+b") as file:
            self._last_at, self._size, self._last = _last_before(file, start)
            if self._size != file.seek(0, os.SEEK_END):
                file.truncate(self._size)

    @property
    def last_step(self) -> int | None:
        return self._last["step"] if self._last else None

    def append(self, rows: list[Row]) -> list[Row]:
        """Write rows, and return them as written: one for the last step again is merged into it."""
        offset = self._size
        if self._last and rows and rows[0]["step"] == self._last["step"]:
            rows, offset = extend([self._last], rows), self._last_at
            if rows[0] == self._last:  # as when a finished script is run again
                rows, offset = rows[1:], self._size
        if rows:
            lines = _lines(rows)
            write_at(self._path, offset, lines)
            self._last, self._last_at = rows[-1], offset + lines.rfind(b"\n", 0, -1) + 1
            self._size = offset + len(lines)
        return rows
