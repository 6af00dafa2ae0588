"""Decompressing a whole file. Each codec must raise if the file ends early."""

import gzip
import lzma
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import IO, Any

import pyarrow as pa
import zstandard

from paceline.data.shards.shard_file import ShardFile, Unreadable, as_stream


def _read(opened: AbstractContextManager[Any]) -> Iterator[bytes]:
    with opened as plain:
        yield from iter(partial(plain.read, 2**20), b"")


def _zstd(stream: IO[bytes]) -> Iterator[bytes]:
    """Frame by frame, for zstandard's readers take a cut for the end."""
    codec = zstandard.ZstdDecompressor(max_window_size=2**31)  # as zstd --long=31 needs
    frame = codec.decompressobj()
    for data in iter(partial(stream.read, 2**12), b""):  # which can grow to 128 MiB
        while data:
            frame = codec.decompressobj() if frame.eof else frame
            yield frame.decompress(data)
            data = frame.unused_data
    if not frame.eof:
        raise EOFError("it ends within a frame")


def _zip(stream: IO[bytes]) -> Iterator[bytes]:
    with zipfile.ZipFile(stream) as archive:
        names = [name for name in archive.namelist() if name[-1] != "/" and name[:9] != "__MACOSX/"]
        if len(names) != 1:
            raise _SeveralFiles(len(names))
        yield from _read(archive.open(names[0]))


class _SeveralFiles(Exception):
    pass


CODECS: dict[str, Callable[[IO[bytes]], Iterator[bytes]]] = {
    **dict.fromkeys(["gz", "gzip"], lambda stream: _read(gzip.open(stream))),  # noqa: SIM115
    **dict.fromkeys(["xz", "lzma"], lambda stream: _read(lzma.open(stream))),  # noqa: SIM115
    **dict.fromkeys(["zst", "zstd"], _zstd),
    "bz2": lambda stream: _read(pa.CompressedInputStream(stream, "bz2")),
    "lz4": lambda stream: _read(pa.CompressedInputStream(stream, "lz4")),
    "zip": _zip,
}


def decompressed(file: ShardFile, codec: str) -> Iterator[bytes]:
    """All that the file holds, in pieces."""
    if not file.size:
        raise ValueError(
            f"{file.name} has 0 bytes, so it is truncated; fetch it again or delete it"
        )
    done = 0
    try:
        for piece in CODECS[codec](as_stream(file.read, file.size)):
            done += len(piece)
            yield piece
    except (Unreadable, MemoryError):
        raise
    except _SeveralFiles as error:
        raise ValueError(
            f"{file.name} holds {error} files; name them as in zip://**/*.jsonl::{file.name}"
        ) from None
    except Exception as error:  # each codec has errors of its own
        raise ValueError(
            f"{file.name} is truncated or corrupt after {done:,} decompressed bytes ({error})"
        ) from error
