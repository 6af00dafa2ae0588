"""Writing files so that a reader, or a crash, never sees half of one."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's list of names, survive a loss of power."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, *, durable: bool = False, encoding: str = "utf-8") -> Iterator[IO[str]]:
    """A text file that takes the place of `path` once it is complete."""
    aside = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with open(aside, "w", encoding=encoding, newline="") as file:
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
    except (FileNotFoundError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def write_at(path: Path, offset: int, data: bytes) -> None:
    """Make `data` the end of a file, from `offset` on."""
    try:
        with open(path, "r+b" if path.exists() else "wb") as file:
            file.seek(offset)
            file.write(data)
            file.truncate()
    except OSError as error:
        error.filename = str(path)
        raise
