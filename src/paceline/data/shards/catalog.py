"""The files of a dataset and their blocks: telling the format, and indexing what is new."""

import re
from functools import partial
from os.path import commonprefix
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from paceline.data.shards import jsonl, parquet, tar
from paceline.data.shards.building import build
from paceline.data.shards.cache import name_of
from paceline.data.shards.compression import CODECS, decompressed
from paceline.data.shards.finding import address_of, find
from paceline.data.shards.partitions import partitions_of
from paceline.data.shards.scan import BLOCK_BYTES, Block, finish, read_scan
from paceline.data.shards.shard_file import ShardFile, as_stream, close_files
from paceline.store.secrets import masked

_VERSION = 3  # of the index files
_FORMATS = {"tar": "tar", "parquet": "Parquet", "pq": "Parquet"}
_FORMATS |= dict.fromkeys(["jsonl", "ndjson", "json"], "JSON Lines")
_MOST_NAMED = 100  # files that `checksums` lists one by one
_WORTH_FORKING = 2**24  # bytes


class Catalog:
    """Files in sorted order, and one table of all their blocks.

    Attributes:
        asked: The columns that the user named, if any.
        columns: Those that a sample has, where that is known without reading it.
        identity: A checksum of all that is read. It names no path and no time, so that a copy of
            the files can resume a run.
        order_identity: The same, but of Parquet's footers alone. Stored runs hold it.
    """

    def __init__(self, patterns: list[str], columns: list[str] | None, cache: Path) -> None:
        patterns, self.files = find(patterns)
        self._text = masked(patterns[0]) + f" and {len(patterns) - 1} more" * (len(patterns) > 1)
        self.key = name_of(list(map(address_of, patterns)), columns)
        kinds = list(map(_kind_of, self.files))
        formats = {kind: file.name for (kind, _), file in zip(kinds, self.files, strict=True)}
        if len(formats) > 1:
            examples = " and ".join(formats.values())
            raise ValueError(f"the files are of several formats, as {examples} are; use a Mix")
        (self.format,), self.compressions = formats, [codec for _, codec in kinds]
        self.asked = self.columns = columns
        settings = _VERSION, BLOCK_BYTES, self.format == "Parquet" and columns
        self.indexes = [
            cache / "index" / name_of(settings, file.address, file.size, file.version)
            for file in self.files
        ]
        # Python goes through tar and JSON record by record, so threads would not help.
        on_disk = sum(file.size for file in self.files if file.url is None)
        forks = self.format != "Parquet" and on_disk >= _WORTH_FORKING
        build(self.indexes, self._write_index, f"indexing {self}", forks=forks)
        close_files()

        scans = [read_scan(path) for path in self.indexes]
        counts = [len(scan.blocks) for scan in scans]
        if not any(counts):
            hint = "; members need names such as 001.jpg" * (self.format == "tar")
            raise ValueError(f"there are no samples in {self}{hint}")
        self._table = np.array([block for scan in scans for block in scan.blocks], np.int64)
        self.file_of = np.repeat(np.arange(len(scans)), counts)
        self.bounds = np.append(0, self._table[:, 0].cumsum())
        self.sizes = self._table[:, 2] - self._table[:, 1]

        known = dict.fromkeys(name for scan in scans for name in scan.fields)
        folders = ["" if self.format == "tar" else _path_of(file) for file in self.files]
        self.partitions = [
            {key: own[key] for key in own if key not in known and key in (columns or own)}
            for own in partitions_of(folders)
        ]
        added = ["__key__"] if self.format == "tar" else self.partitions[0]
        if known and (missing := set(columns or ()) - {*known, *added}):
            raise ValueError(f"{self} has no column {min(missing)!r}; it has {list(known)}")
        if self.format == "Parquet":
            stored = columns and [name for name in columns if name in known]
            self.columns = parquet.common_columns(self.files, scans, stored)
        elif self.format == "tar" and not columns:
            tar.check_names(self.files, scans)

        self.order_identity = name_of(*(scan.checksum for scan in scans))[:12]
        self.contents = [
            name_of(scan.checksum, [block.checksum for block in scan.blocks], own)
            for scan, own in zip(scans, self.partitions, strict=True)
        ]
        self.identity = name_of(*self.contents)[:12]

    def block(self, number: int) -> Block:
        return Block(*self._table[number].tolist())

    def checksums(self) -> dict[str, str]:
        """Of each file, by its name within their common folder; or of all, if they are many."""
        paths = [file.name.split("/") for file in self.files]
        shared = len(commonprefix([path[:-1] for path in paths]))  # noqa: RUF071 (lists)
        names = ["/".join(path[shared:]) for path in paths]
        if len(names) > min(len(set(names)), _MOST_NAMED):
            return {"files": f"{len(names):,} files, {self.bounds[-1]:,} samples, {self.identity}"}
        counts = np.bincount(self.file_of, np.diff(self.bounds), len(names))
        each = zip(names, counts, self.contents, strict=True)
        return {name: f"{int(count):,} samples, {checksum[:12]}" for name, count, checksum in each}

    def _write_index(self, number: int, index: IO[bytes]) -> None:
        file = self.files[number]
        scan = partial(tar.scan if self.format == "tar" else jsonl.scan, name=file.name)
        if codec := self.compressions[number]:  # it is read from its start, so it is one block
            with TemporaryFile(dir=self.indexes[number].parent) as plain:
                plain.writelines(decompressed(file, codec))
                plain.seek(0)
                found = scan(plain, index=index, block_bytes=float("inf"))
        elif self.format == "Parquet":
            found = parquet.scan(file, index, self.asked)
        else:
            found = scan(as_stream(file.read, file.size), index=index, block_bytes=BLOCK_BYTES)
        finish(index, found)

    def __str__(self) -> str:
        return self._text


def _path_of(file: ShardFile) -> str:
    return re.sub(r"^(https?://[^?]*)\?.*", r"\1", file.path)


def _kind_of(file: ShardFile) -> tuple[str, str | None]:
    """Its format and its compression, by the end of its name."""
    *_, before, last = ["", *re.sub(r"\.tgz$", ".tar.gz", _path_of(file).lower()).split(".")]
    codec = last if last in CODECS else None
    kind = _FORMATS.get(before if codec else last)
    if kind is None or (kind == "Parquet" and codec):
        remedy = f"name its files as in zip://**/*.jsonl::{file.name}"
        raise ValueError(
            f"the format of {file.name} is unknown; Shards reads .parquet files, and .tar and "
            ".jsonl files that are plain or compressed, so "
            f"{remedy if codec == 'zip' else 'give a glob that matches only those'}"
        )
    return kind, codec
