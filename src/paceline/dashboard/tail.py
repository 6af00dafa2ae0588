"""Following a file of lines that a run appends to."""

from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

T = TypeVar("T")

_OVERLAP = 256  # bytes that are read again, to tell whether it is still the same file


class Tail(Generic[T]):
    """Keeps a summary of a file up to date: `add(summary, lines)` is given each line once.

    If the file is cut or replaced, the summary is made anew.
    """

    def __init__(self, path: Path, new: Callable[[], T], add: Callable[[T, bytes], None]) -> None:
        self._path, self._new, self._add = path, new, add
        self._summary, self._end, self._last = new(), 0, b""

    def read(self) -> T:
        data = self._from(self._end - len(self._last))
        if not data.startswith(self._last):
            self._summary, self._end, self._last = self._new(), 0, b""
            data = self._from(0)
        if lines := data[len(self._last) : data.rfind(b"\n") + 1]:
            try:
                self._add(self._summary, lines)
            except BaseException:
                self._summary, self._end, self._last = self._new(), 0, b""
                raise
            self._end, self._last = self._end + len(lines), (self._last + lines)[-_OVERLAP:]
        return self._summary

    def _from(self, offset: int) -> bytes:
        try:
            with open(self._path, "rb") as file:
                file.seek(offset)
                return file.read()
        except FileNotFoundError:
            return b""
