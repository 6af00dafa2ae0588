"""The files of a dataset and their blocks: telling the format, and indexing what is new."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
from fsspec.compression import compr
from fsspec.utils import infer_compression

from paceline.data.shards import jsonl, parquet, tar
from paceline.data.shards.cache import build, name_of
from paceline.data.shards.files import File, Unreadable, as_stream, check_distinct, find
from paceline.data.shards.scan import BLOCK_BYTES, Block, finish, read_scan

_VERSION = 1  # of the index files
_FORMATS = {"tar": "tar", "tgz": "tar", "parquet": "Parquet", "pq": "Parquet"}
_FORMATS |= dict.fromkeys(["jsonl", "ndjson", "json"], "JSON Lines")
_PACKAGES = {"zst": "backports.zstd", "lz4": "lz4"}  # that fsspec needs for these


class Catalog:
    """Files in sorted order, and one table of all their blocks."""

    def __init__(self, patterns: list[str], columns: list[str] | None, cache: Path) -> None:
        found = [find(pattern) for pattern in patterns]
        self.patterns = [pattern for pattern, _ in found]
        self.files = sorted((file for _, files in found for file in files), key=lambda f: f.name)
        check_distinct(self.files)
        formats = {_kind_of(file)[0]: file.name for file in self.files}
        if len(formats) > 1:
            examples = " and ".join(formats.values())
            raise ValueError(f"the files are of several formats, as {examples} are; use a Mix")
        (self.format,) = formats
        self.compressions = [_kind_of(file)[1] for file in self.files]
        self.indexes = [
            cache / "index" / name_of(_VERSION, BLOCK_BYTES, file.name, file.size, file.version)
            for file in self.files
        ]
        build(self.indexes, self._write_index, f"indexing {self}")

        scans = [read_scan(path) for path in self.indexes]
        counts = [len(scan.blocks) for scan in scans]
        if not any(counts):
            hint = "; members need names such as 001.jpg" * (self.format == "tar")
            raise ValueError(f"there are no samples in {self}{hint}")
        self._table = np.array([block for scan in scans for block in scan.blocks], np.int64)
        self.file_of = np.repeat(np.arange(len(scans)), counts)
        self.bounds = np.append(0, self._table[:, 0].cumsum())
        self.sizes = self._table[:, 2] - self._table[:, 1]
        # It names no path and no time, so that a copy of the files can resume a run.
        self.identity = name_of(*(scan.checksum for scan in scans))[:12]
        known = dict.fromkeys(name for scan in scans for name in scan.fields)
        if known and (missing := set(columns or ()) - {*known, "__key__"}):
            raise ValueError(f"{self} has no column {min(missing)!r}; it has {list(known)}")
        self.columns = columns
        if self.format == "Parquet":
            self.columns = parquet.common_columns(self.files, scans, columns)

    def block(self, number: int) -> Block:
        return Block(*self._table[number].tolist())

    def decompress(self, place: int, out: IO[bytes]) -> None:
        """Write out all of a compressed file."""
        file, codec = self.files[place], compr[self.compressions[place]]
        with file.opened() as read:
            out.writelines(_pieces(partial(codec, as_stream(read, file.size), mode="rb"), file))

    def _write_index(self, place: int, index: IO[bytes]) -> None:
        file = self.files[place]
        scan = partial(tar.scan if self.format == "tar" else jsonl.scan, name=file.name)
        if self.compressions[place]:  # it can be read only from its start, so it is one block
            with TemporaryFile(dir=self.indexes[place].parent) as plain:
                self.decompress(place, plain)
                plain.seek(0)
                found = scan(plain, index=index, block_bytes=float("inf"))
        else:
            with file.opened() as read:
                if self.format == "Parquet":
                    found = parquet.scan(read, file, index)
                else:
                    found = scan(as_stream(read, file.size), index=index, block_bytes=BLOCK_BYTES)
        finish(index, found)

    def __str__(self) -> str:
        more = len(self.patterns) - 1
        return self.patterns[0] + f" and {more} more" * bool(more)


def _pieces(opener: Any, file: File) -> Iterator[bytes]:
    done = 0
    try:
        with opener() as plain:
            while piece := plain.read(2**20):
                done += len(piece)
                yield piece
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # each codec has errors of its own
        raise ValueError(
            f"{file.name} is truncated or corrupt after {done:,} decompressed bytes ({error})"
        ) from error


def _kind_of(file: File) -> tuple[str, str | None]:
    """Its format and its compression, by the end of its name."""
    name = re.sub(r"^(https?://[^?]*)\?.*", r"\1", file.path).lower()
    compression = "gzip" if name.endswith(".tgz") else infer_compression(name)
    *_, before, last = ["", *name.split(".")]
    if last in _PACKAGES and not compression:
        raise ImportError(f"to read {file.name}, run: pip install {_PACKAGES[last]}")
    kind = _FORMATS.get(before if compression and last != "tgz" else last)
    if kind is None or (kind == "Parquet" and compression):
        raise ValueError(
            f"the format of {file.name} is unknown; Shards reads .parquet files, and .tar and "
            ".jsonl files that are plain or compressed, so give a glob that matches only those"
        )
    return kind, compression
