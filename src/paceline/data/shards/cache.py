"""The cache folder. Whatever is in it is made by one process, while the others wait."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from filelock import FileLock, Timeout
from tqdm import tqdm

from paceline.data.read_ahead import THREADS
from paceline.data.shards.shard_file import Unreadable
from paceline.store.files import replacing
from paceline.store.secrets import masked

Write = Callable[[IO[bytes]], None]

SEAL = 8  # bytes at the end of every file, which give its length
_DEFAULT_SIZE = 4 * 2**30
_POLL = 0.01  # seconds
_QUIET = 2.0  # seconds of work or waiting that go without a word
_ABANDONED = 3600  # seconds after which a half-written block has no writer


def name_of(*parts: Any) -> str:
    """A file name that stands for these values."""
    return blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


def folder_of(cache: Any) -> Path:
    """The folder that the user named, or the default one."""
    if cache is None:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paceline"
    if not isinstance(cache, str | os.PathLike) or "://" in str(cache):
        raise TypeError(f"cache is {masked(repr(cache))}; it must be a folder on a file system")
    return Path(cache).expanduser().absolute()


def mapped(path: Path) -> Any:
    """A file as an Arrow buffer, which holds no descriptor open and outlives the file's name."""
    with pa.memory_map(str(path)) as file:
        return file.read_buffer(max(file.size() - SEAL, 0))


def _write(path: Path, write: Write) -> int:
    with replacing(path, durable=True, binary=True) as file:
        write(file)
        file.write((size := file.tell()).to_bytes(SEAL, "little"))
    return int(size)


def _is_whole(path: Path) -> bool:
    """Whether it is there, and was not cut short, as by a copy to a full disk."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.seek(-SEAL, os.SEEK_END) == int.from_bytes(file.read(), "little")
    return False


def build(paths: Sequence[Path], write: Callable[[int, IO[bytes]], None], work: str) -> None:
    """Make the files that are missing, with progress. `write` gets the number of one in `paths`."""
    if all(map(_is_whole, paths)):
        return

    def make(number: int) -> None:
        _write(paths[number], partial(write, number))

    with _explained(folder := paths[0].parent):
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / f"{name_of(*(path.name for path in paths))}.lock")
        try:
            lock.acquire(_QUIET)
        except Timeout:
            print(f"paceline: waiting for another process that is {work}", file=sys.stderr)
            lock.acquire()
        try:
            missing = [number for number, path in enumerate(paths) if not _is_whole(path)]
            with ThreadPoolExecutor(THREADS) as pool:
                made = pool.map(make, missing)
                list(tqdm(made, f"paceline: {work}", len(missing), unit="file", delay=_QUIET))
        finally:
            lock.release()


class BlockCache:
    """Fetched and decoded blocks. Those that were last wanted longest ago make room for others.

    With no `size` it holds 4 GiB, or `least` blocks if that is more.
    """

    def __init__(self, folder: Path, size: int | None, least: int) -> None:
        self._folder = folder
        self.size, self._least = (_DEFAULT_SIZE, least) if size is None else (size, 1)
        self._unchecked = self.size  # bytes that this process has added since it last made room

    def __contains__(self, name: str) -> bool:
        return os.path.exists(self._folder / name)

    def get(self, name: str, write: Write) -> Any:
        """The block as a buffer. `write` makes it, unless any process has."""
        with _explained(self._folder):
            while True:  # a small cache can lose it again at once
                self.fill(name, write, wait=True)
                with suppress(FileNotFoundError):
                    return mapped(self._folder / name)

    def fill(self, name: str, write: Write, *, wait: bool) -> None:
        """See that the block is there. Without `wait`, leave it to whoever is making it."""
        path, lock = self._folder / name, self._folder / f".{name}.lock"
        if _touch(path):
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        with suppress(Timeout), FileLock(lock).acquire(-1 if wait else 0, _POLL):
            if not _is_whole(path):
                self._unchecked += _write(path, write)
            with suppress(OSError):  # whoever still waits for it will find the block
                lock.unlink()
        if self._unchecked > self.size // 64:  # a listing takes longer than a small block
            self._unchecked = 0
            self._make_room()

    def discard(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(self._folder / name)

    def _make_room(self) -> None:
        blocks = []
        for entry in list(os.scandir(self._folder)):
            with suppress(OSError):  # another process is at it too
                status = entry.stat()
                if not entry.name.startswith("."):
                    blocks.append((status.st_mtime_ns, status.st_size, entry.path))
                elif status.st_mtime < time.time() - _ABANDONED:
                    os.unlink(entry.path)
        total = 0
        for newer, (_, size, path) in enumerate(sorted(blocks, reverse=True)):
            total += size
            if total > self.size and newer >= self._least:
                with suppress(OSError):
                    os.unlink(path)


def _touch(path: Path) -> bool:
    """Mark a block as wanted, and tell whether it is there."""
    with suppress(OSError):  # it is missing, or another user's
        os.utime(path)
    return _is_whole(path)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except OSError as error:
        raise Unreadable(
            f"the cache {folder} cannot be used ({error}); pass cache= a folder that can be "
            "written, and has room for cache_size bytes"
        ) from error
