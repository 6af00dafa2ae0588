"""Writing files so that a reader, or a crash, never sees half of one, on storage that may fail."""

import errno
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

T = TypeVar("T")

_WAITS = (0.02, 0.5, 2.0, 8.0)  # seconds before each retry
_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EFBIG, errno.EISDIR, None}
UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK}


def retried(operation: Callable[[], T]) -> T:
    """Call it, and for ten seconds call it again after an error that may pass, as on NFS."""
    for wait in _WAITS:
        try:
            return operation()
        except OSError as error:
            if error.errno in _LASTING:
                raise
            time.sleep(wait)
    return operation()


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's list of names, survive a loss of power."""
    is_folder = path.is_dir()
    if sys.platform == "win32" and is_folder:
        return
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        warnings.warn(
            f"this file system cannot fsync a {'folder' if is_folder else 'file'}, so a loss of "
            "power can cost the newest checkpoint and settings; a killed process loses nothing",
            stacklevel=1,
        )
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, *, durable: bool = False, binary: bool = False) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` once it is complete."""
    aside = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    text: Any = {} if binary else {"encoding": "utf-8", "newline": ""}
    try:
        with open(aside, "wb" if binary else "w", **text) as file:
            yield file
        if durable:
            sync(aside)
        os.replace(aside, path)
    except BaseException as error:
        aside.unlink(missing_ok=True)
        if isinstance(error, OSError):
            error.filename = str(path)
        raise
    if durable:
        sync(path.parent)


def write_json(path: Path, value: Any, *, durable: bool = False) -> None:
    """Replace `path` with one JSON value. Durable files are also laid out for people to read."""
    with replacing(path, durable=durable) as file:
        file.write(json.dumps(value, indent=1 if durable else None) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file that only reports on a run, or nothing if it is gone or corrupt."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def write_at(path: os.PathLike[str], offset: int, data: bytes) -> None:
    """Make `data` the end of a file, from `offset` on. A full disk leaves its lines as they are."""
    try:
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            if offset < (size := file.seek(0, os.SEEK_END)) < offset + len(data):
                file.write(b" " * (offset + len(data) - size))  # takes the room first
                file.flush()
            file.seek(offset)
            file.write(data)
            file.truncate()
    except OSError as error:
        error.filename = os.fspath(path)
        raise
