"""Writing files so that a reader, or a crash, never sees half of one, on storage that may fail."""

import errno
import json
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

T = TypeVar("T")

_WAITS = (0.02, 0.5, 2.0, 8.0)  # seconds before each retry
_REMOTE_WAITS = (0.1, 0.5, 2.0, 8.0, 20.0)
_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EISDIR, None}
_MISTAKES = (
    *(FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError, PermissionError),
    *(ValueError, TypeError, ImportError, NotImplementedError, re.error, Warning),
)
_BINARY = getattr(os, "O_BINARY", 0)  # without it, Windows takes a last byte 0x1A off the file
UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK}


def retried(
    operation: Callable[[], T],
    *,
    remote: bool = False,
    lasting: tuple[type[Exception], ...] = (),
) -> T:
    """Call it, and call it again after an error that may pass. The last error is raised as it is.

    Args:
        operation: It must be safe to repeat.
        remote: Whether it talks to a server, which gets 30 seconds. A file system gets 10.
        lasting: Further errors that waiting does not cure.
    """
    may_pass = _may_pass_remotely if remote else _may_pass_locally
    waits, patience = (_REMOTE_WAITS, 30) if remote else (_WAITS, 10)
    failed = 0.0
    for wait in waits:
        try:
            return operation()
        except Exception as error:
            failed = failed or time.monotonic()
            is_late = time.monotonic() - failed > patience  # a library may retry by itself too
            if isinstance(error, lasting) or is_late or not may_pass(error):
                raise
        time.sleep(wait)
    return operation()


def _may_pass_locally(error: Exception) -> bool:
    """As NFS's errors do. On Windows, access is denied while a virus scanner reads a file."""
    if not isinstance(error, OSError) or error.errno in _LASTING:
        return False
    return error.errno != errno.EACCES or sys.platform == "win32"


def _may_pass_remotely(error: Exception) -> bool:
    """Each library has errors of its own for a lost connection, so all count but plain mistakes."""
    cause = error.__cause__ or error  # over HTTP, fsspec calls any failure a missing file
    if isinstance(status := getattr(cause, "status", None), int) and status >= 400:
        return status >= 500 or status in (408, 429)
    is_cut_off = isinstance(cause, OSError) and not isinstance(cause, _MISTAKES)
    return is_cut_off or not isinstance(error, _MISTAKES)


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's list of names, survive a loss of power."""
    is_folder = path.is_dir()
    if sys.platform == "win32" and is_folder:
        return
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR | _BINARY)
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
        if sys.platform == "win32":  # it fails while anyone has either file open
            retried(lambda: os.replace(aside, path))
        else:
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
        with open(os.open(path, os.O_RDWR | os.O_CREAT | _BINARY, 0o666), "r+b") as file:
            if offset < (size := file.seek(0, os.SEEK_END)) < offset + len(data):
                file.write(b" " * (offset + len(data) - size))  # takes the room first
                file.flush()
            file.seek(offset)
            file.write(data)
            file.truncate()
    except OSError as error:
        error.filename = os.fspath(path)
        raise
