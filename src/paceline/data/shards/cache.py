"""The cache folder. Each file in it is made by whichever process takes its lock first."""

import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from filelock import FileLock, Timeout

from paceline.data.shards.shard_file import Unreadable
from paceline.store.files import replacing
from paceline.store.secrets import masked

Write = Callable[[IO[bytes]], None]

SEAL = 8  # bytes at the end of every file, which give its length
FOREVER = -1  # as a timeout
_CHECKSUM = 4  # bytes before the seal of a block
_DEFAULT_SIZE = 4 * 2**30
_POLL = 0.01  # seconds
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


def mapped(path: Path | str, without: int = SEAL) -> Any:
    """A file as an Arrow buffer, which holds no descriptor open and outlives the file's name."""
    with pa.memory_map(str(path)) as file:
        return file.read_buffer(max(file.size() - without, 0))


def is_whole(path: Path) -> bool:
    """Whether it is there, and was not cut short, as by a copy to a full disk."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.seek(-SEAL, os.SEEK_END) == int.from_bytes(file.read(), "little")
    return False


def make(path: Path, write: Write, timeout: float, *, durable: bool) -> int | None:
    """Write a file unless it is there, and say how many bytes that has added. None means that
    another process or thread is still at it after `timeout` seconds."""
    lock, size = path.with_name(f".{path.name}.lock"), 0
    with suppress(Timeout), FileLock(lock).acquire(timeout, _POLL):
        if not is_whole(path):
            with replacing(path, durable=durable, binary=True) as file:
                write(file)
                file.write((size := file.tell()).to_bytes(SEAL, "little"))
        with suppress(OSError):  # whoever still waits for it will find the file
            lock.unlink()
        return size
    return None


class BlockCache:
    """Fetched and decoded blocks. Those that were last wanted longest ago make room for others.

    With no `size` it holds 4 GiB, or `least` blocks if that is more.

    Blocks are not forced to the disk, which would take longer than decoding them, so a loss of
    power can leave holes in one. That also ends the job. So the first process of a job to want a
    block from before the job's start compares it with its checksum.
    """

    def __init__(self, folder: Path, size: int | None, least: int) -> None:
        self._folder, self._start = folder, time.time()
        self.size, self._least = (_DEFAULT_SIZE, least) if size is None else (size, 1)
        self._unchecked = self.size  # bytes that this process has added since it last made room
        self._intact: set[str] = set()  # for blocks that are another user's, and keep their time

    def __contains__(self, name: str) -> bool:
        return os.path.exists(self._folder / name)

    def get(self, name: str, write: Write) -> Any:
        """The block as a buffer. `write` makes it, unless any process has."""
        with explained(self._folder):
            while True:  # a small cache can lose it again at once
                self.fill(name, write, FOREVER)
                with suppress(FileNotFoundError):
                    return mapped(self._folder / name, _CHECKSUM + SEAL)

    def fill(self, name: str, write: Write, timeout: float = 0) -> None:
        """See that the block is there, or leave it to whoever is making it."""

        def with_checksum(out: IO[bytes]) -> None:
            write(out)
            out.flush()
            out.write(_checksum(mapped(out.name, 0)))

        path = self._folder / name
        if not self._is_ready(path):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._unchecked += make(path, with_checksum, timeout, durable=False) or 0
            if self._unchecked > self.size // 64:  # a listing takes longer than a small block
                self._unchecked = 0
                self._make_room()

    def discard(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(self._folder / name)

    def _is_ready(self, path: Path) -> bool:
        """Whether a block can be used. If so, it is marked as wanted."""
        with suppress(FileNotFoundError):
            if not is_whole(path):
                return False
            if path.stat().st_mtime < self._start and path.name not in self._intact:
                if not _is_intact(path):
                    path.unlink()
                    return False
                self._intact.add(path.name)
            with suppress(OSError):
                os.utime(path)
            return True
        return False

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


def _checksum(data: Any) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM, "little")


def _is_intact(path: Path) -> bool:
    data = memoryview(mapped(path))
    return _checksum(data[:-_CHECKSUM]) == data[-_CHECKSUM:].tobytes()


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    """An error of the file system in the block is put down to the cache."""
    try:
        yield
    except Unreadable:
        raise
    except OSError as error:
        raise Unreadable(
            f"the cache {folder} cannot be used ({error}); pass cache= a folder that can be "
            "written, and has room for cache_size bytes"
        ) from error
