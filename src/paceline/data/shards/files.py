"""Finding files, and reading ranges of their bytes from a disk or from any fsspec URL."""

import io
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from glob import has_magic
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

T = TypeVar("T")
Read = Callable[[int, int], bytes]  # the bytes from a start up to a stop

_WAITS = (0.1, 0.5, 2.0, 8.0, 20.0)  # seconds before each retry
_BUFFER = 4 * 2**20
# What file systems call a file's version, from the surest to the least sure.
_VERSIONS = (
    *("ETag", "etag", "md5Hash", "blob_id", "CRC"),
    *("mtime", "LastModified", "Last-Modified", "last_modified", "updated", "created"),
)


class Unreadable(OSError):
    """A file cannot be reached, or has changed."""

    @property
    def paceline_index(self) -> int:
        """No sample is to blame, whichever the reader names, so `skip_errors` skips none."""
        raise AttributeError("paceline_index")

    # `replacing` gives a file name to any OSError, which would then print and pickle as that alone.
    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return Unreadable, self.args


class File(NamedTuple):
    """One file, as it was when it was found."""

    name: str  # an absolute path, or a URL
    path: str  # within its file system
    url: str | None  # that gives the file system, which does not survive a fork; None if local
    size: int
    version: str

    @contextmanager
    def opened(self) -> Iterator[Read]:
        """A function that reads from it. A change to the file raises `Unreadable`."""
        if self.url is not None:
            yield self._fetch
            self._check(_retried(self.name, self._remote_stamp))
            return
        with _retried(self.name, lambda: io.FileIO(self.path)) as file:
            self._check(_local_stamp(file.fileno()))

            def read(start: int, stop: int) -> bytes:
                try:
                    file.seek(start)
                    data = file.read(stop - start)
                except OSError as error:
                    raise Unreadable(f"{self.name} cannot be read: {error}") from error
                if len(data) < stop - start:  # one call reads at most 2 GiB
                    self._check(_local_stamp(file.fileno()) if data else None)
                    data += read(start + len(data), stop)
                return data

            yield read

    def _fetch(self, start: int, stop: int) -> bytes:
        def attempt() -> bytes:
            data: bytes = url_to_fs(self.url)[0].cat_file(self.path, start=start, end=stop)
            if len(data) == self.size > stop - start:
                warnings.warn(
                    "a server ignores range requests, and sends all of a file for each part that "
                    "is read; download the files, or serve them otherwise",
                    stacklevel=1,
                )
                return data[start:stop]
            if len(data) != stop - start:
                self._check(self._remote_stamp())
                raise OSError(f"bytes {start} to {stop} were asked for, and {len(data)} came")
            return data

        return _retried(self.name, attempt) if stop > start else b""

    def _remote_stamp(self) -> tuple[int, str]:
        system = url_to_fs(self.url)[0]
        system.invalidate_cache(self.path)
        return _stamp(system.info(self.path))

    def _check(self, stamp: tuple[int, str] | None) -> None:
        if stamp != (self.size, self.version):
            raise Unreadable(
                f"{self.name} has changed since it was indexed; put it back, or make the Shards "
                "again to read it as it is now"
            )


def find(pattern: str) -> tuple[str, list[File]]:
    """A path, glob or URL in its absolute form, and the files that it names."""
    system, path = url_to_fs(pattern)
    is_local = type(system) is LocalFileSystem
    system.invalidate_cache()

    def listing() -> list[Any]:
        if has_magic(path) and not (is_local and os.path.isfile(path)):
            # But for an ETag, a listing can word a version otherwise than `info` will.
            listed = system.glob(path, detail=True).items()
            return [(n, info if "ETag" in info else system.info(n)) for n, info in listed]
        try:
            return [(path, system.info(path))]
        except FileNotFoundError:
            return []

    entries, files = _retried(pattern, listing), []
    for each, info in entries:
        if info["type"] == "directory":
            continue
        if is_local:
            files.append(File(each, each, None, *_local_stamp(each)))
        elif info.get("size") is None:
            raise ValueError(f"the server of {each} gives no size, so it cannot be read in parts")
        else:
            name = "::".join([system.unstrip_protocol(each), *pattern.split("::")[1:]])
            files.append(File(name, each, pattern, *_stamp(info)))
    if not files:
        hint = f"; it is a folder, so add a pattern such as {pattern}/*.tar" if entries else ""
        hint = "; write * or [0-9] in place of the braces" if "{" in pattern else hint
        raise FileNotFoundError(f"no file matches {path if is_local else pattern}{hint}")
    return path if is_local else pattern, files


def as_stream(read: Read, size: int, buffer: int = _BUFFER) -> io.BufferedReader:
    """A file object, for the libraries that want one."""
    return io.BufferedReader(_Ranges(read, size), buffer)


def check_distinct(files: list[File]) -> None:
    """Refuse a sorted list that has a file twice."""
    for file, following in pairwise(files):
        if file.name == following.name:
            raise ValueError(f"paths names {file.name} twice; to repeat data, weight it in a Mix")


class _Ranges(io.RawIOBase):
    def __init__(self, read: Read, size: int) -> None:
        self._read, self._size, self._at = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self._size - self._at), 0)
        buffer[:count] = self._read(self._at, self._at + count)
        self._at += count
        return count


def _retried(name: str, attempt: Callable[[], T]) -> T:
    waits = iter(_WAITS)
    while True:
        try:
            return attempt()
        except Unreadable:
            raise
        except Exception as error:  # each library has errors of its own for a lost connection
            lasts = isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError)
            if lasts or (wait := next(waits, None)) is None:
                cause = f"{type(error).__name__}: {error}"
                raise Unreadable(f"{name} cannot be read ({cause})") from error
            time.sleep(wait)


def _local_stamp(file: int | str) -> tuple[int, str]:
    status = os.stat(file)
    return status.st_size, str(status.st_mtime_ns)


def _stamp(info: dict[str, Any]) -> tuple[int, str]:
    return info["size"], next((str(info[name]) for name in _VERSIONS if info.get(name)), "")
