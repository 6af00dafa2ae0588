"""One file of a dataset, and reading ranges of its bytes from a disk or from any fsspec URL."""

import io
import os
import random
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, TypeVar

import fsspec
from fsspec.core import url_to_fs

from paceline.store.files import retried
from paceline.store.secrets import masked

T = TypeVar("T")
Read = Callable[[int, int], bytes]  # the bytes from a start up to a stop

PIECE = 16 * 2**20  # the most bytes in one request
_BUFFER = 2**22
_MOST_OPEN = 64
# These draw the pause before a retry from the global `random`, on a thread of their own.
_JITTERING = ("botocore.retryhandler", "gcsfs.retry")
_JITTER = random.SystemRandom()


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
        return type(self), self.args


class Changed(Unreadable):
    """The bytes of a file are not those that were indexed."""


@dataclass(frozen=True)
class ShardFile:
    """One file, as it was when it was found. Only `name` may be shown or stored."""

    name: str  # an absolute path, or a URL with its secrets masked
    size: int
    version: str  # whatever changes when the file is replaced, such as its ETag
    address: str = field(repr=False)  # what it is known by: a URL lacks its password and signature
    path: str = field(repr=False)  # within its file system
    url: str | None = field(repr=False)  # that gives the file system; None if local

    def read(self, start: int, stop: int) -> bytes:
        if self.url is not None:
            return self._fetch(start, stop)
        try:
            data = _reader(self.path, self.version)(stop - start, start)
        except OSError as error:
            close_files()
            raise Unreadable(f"{self.name} cannot be read ({error.strerror})") from None
        if len(data) == stop - start:
            return data
        if not data:
            raise self.changed()
        return data + self.read(start + len(data), stop)  # one call reads at most 2 GiB

    def changed(self) -> Changed:
        close_files()  # so that a file that is put back is seen
        hint = ", with another cache= if it kept its size and date" * (self.url is not None)
        return Changed(
            f"{self.name} has changed since it was indexed; put it back or, to read it as it is "
            f"now, make the Shards again{hint}"
        )

    def _fetch(self, start: int, stop: int) -> bytes:
        def attempt(system: Any, _: str) -> bytes:
            # fsspec's own cat_file opens the file, which asks for its size and reads 5 MiB ahead.
            opens = type(system).cat_file is fsspec.AbstractFileSystem.cat_file
            is_plain = opens and not system.async_impl and "::" not in url
            options = {"cache_type": "none", "size": self.size} if is_plain else {}
            data: bytes = system.cat_file(self.path, start=start, end=stop, **options)
            if len(data) == self.size > stop - start:
                warnings.warn(
                    "a server ignores range requests, and sends all of a file for each part that "
                    "is read; download the files, or serve them otherwise",
                    stacklevel=1,
                )
                return data[start:stop]
            if len(data) != stop - start:
                raise OSError(f"bytes {start} to {stop} were asked for, and {len(data)} came")
            return data

        url = self.url or ""
        return asked(url, attempt, self.name) if stop > start else b""


@lru_cache(maxsize=_MOST_OPEN)
def _reader(path: str, version: str) -> Callable[[int, int], bytes]:
    """What reads so many bytes from an offset, in any thread or forked process. The latest files
    stay open, since opening one takes longer than reading a small sample."""
    if sys.platform == "win32":  # which has no pread, and cannot delete an open file
        return partial(_open_and_read, path)
    descriptor = retried(lambda: os.open(path, os.O_RDONLY), lasting=(FileNotFoundError,))
    weakref.finalize(read := partial(os.pread, descriptor), os.close, descriptor)
    return read


close_files = _reader.cache_clear


def _open_and_read(path: str, size: int, offset: int) -> bytes:
    with retried(lambda: io.FileIO(path), lasting=(FileNotFoundError,)) as file:
        file.seek(offset)
        return file.read(size)


def asked(url: str, request: Callable[[Any, str], T], name: str) -> T:
    """`request(file system, path)` for a URL, retried, and with no secret in its error."""
    refusal = getattr(sys.modules.get("botocore.exceptions"), "NoCredentialsError", Unreadable)
    try:
        return retried(lambda: request(*file_system(url)), remote=True, lasting=(refusal,))
    except (ImportError, MemoryError, Warning):
        raise
    except Exception as error:
        # Over HTTP, fsspec calls any failure a missing file.
        cause = (isinstance(error, FileNotFoundError) and error.__cause__) or error
        text = masked(f"{type(cause).__name__}: {cause}", url=url)
    raise Unreadable(f"{name} cannot be read ({text})")  # out here, it carries no other error


def file_system(url: str) -> tuple[Any, str]:
    """That of a URL, and the path in it. Its retries leave the run's generators alone.

    It does not survive a fork, so it is never kept. fsspec has one for each process.
    """
    options = {}
    for protocol in ("s3", "s3a"):
        if f"{protocol}://" in url:  # some of botocore's modes bind `random` for good
            config = fsspec.config.conf.get(protocol, {}).get("config_kwargs", {})
            options[protocol] = {"config_kwargs": config | {"retries": {"total_max_attempts": 1}}}
    system, path = url_to_fs(url, **options)
    for module in filter(None, map(sys.modules.get, _JITTERING)):
        vars(module)["random"] = _JITTER
    return system, path


def as_stream(read: Read, size: int, buffer: int = _BUFFER) -> io.BufferedReader:
    """A file object, for the libraries that want one."""
    return io.BufferedReader(_Ranges(read, size), buffer)


def pieces(read: Read, start: int, stop: int) -> Iterator[bytes]:
    """A range that may be too large for one request."""
    return (read(at, min(at + PIECE, stop)) for at in range(start, stop, PIECE))


class _Ranges(io.RawIOBase):
    def __init__(self, read: Read, size: int) -> None:
        self._read, self._size, self._at = read, size, 0
        self._start, self._latest = 0, b""  # so that a short step back fetches nothing again

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        if not 0 <= self._at - self._start < len(self._latest):
            stop = max(min(self._at + len(buffer), self._size), self._at)
            self._start, self._latest = self._at, self._read(self._at, stop)
        data = memoryview(self._latest)[self._at - self._start :][: len(buffer)]
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def readall(self) -> bytes:
        start, self._at = self._at, max(self._at, self._size)
        return b"".join(pieces(self._read, start, self._size))
