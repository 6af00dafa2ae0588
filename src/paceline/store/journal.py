"""The journal: what happened to a run, and what people changed at which step."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.store.files import retried, sync, write_at

Entry = dict[str, Any]


def read(path: Path) -> list[Entry]:
    """Every entry. An incomplete last line was never acknowledged, so it does not count."""
    return parse(_complete_lines(path), path)


def parse(data: bytes, path: Path) -> list[Entry]:
    """The entries in some complete lines of this file."""
    lines = data.splitlines()
    with suppress(ValueError):  # several times as fast as line by line
        entries: list[Entry] = json.loads(b"[" + b",".join(lines) + b"]")
        if len(entries) == len(lines) and all(map(_is_entry, entries)):
            return entries
    return [_entry(line, number, path) for number, line in enumerate(lines, 1) if line.strip()]


def _entry(line: bytes, number: int, path: Path) -> Entry:
    with suppress(ValueError):
        if _is_entry(entry := json.loads(line)):
            return dict(entry)
    raise ValueError(
        f"line {number} of {path} is corrupt; repair it, or delete it if it changed no setting"
    )


def _is_entry(value: Any) -> bool:
    return type(value) is dict and "step" in value and "event" in value


def _complete_lines(path: Path) -> bytes:
    data = path.read_bytes() if path.exists() else b""
    return data[: data.rfind(b"\n") + 1]


class Journal:
    """Appends entries."""

    def __init__(self, path: os.PathLike[str]) -> None:
        self._path = path
        self._size = len(_complete_lines(Path(path)))
        self._unwritten: list[Entry] = []
        self._has_remains = False  # of a write that failed

    def note(self, entry: Entry) -> None:
        """Keep an entry that is only history, for the next `flush`."""
        self._unwritten.append(entry)

    def flush(self) -> None:
        if self._unwritten or self._has_remains:
            self._write([], durable=False)

    def commit(self, *entries: Entry) -> None:
        """Write entries so that they survive a loss of power. If this raises, they do not count."""
        try:
            retried(lambda: self._write(entries, durable=True))
        except OSError:
            with suppress(OSError):
                os.truncate(self._path, self._size)
            raise

    def _write(self, entries: Iterable[Entry], *, durable: bool) -> None:
        data = "".join(json.dumps(each) + "\n" for each in [*self._unwritten, *entries]).encode()
        self._has_remains = True
        write_at(self._path, self._size, data)
        if durable:
            sync(Path(self._path))
        self._size += len(data)
        self._unwritten, self._has_remains = [], False
