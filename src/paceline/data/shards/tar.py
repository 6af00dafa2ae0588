"""Tar files in WebDataset's convention: members whose names agree up to the first dot of their
last part make one sample."""

import marshal
import re
import zlib
from array import array
from collections.abc import Iterator
from itertools import accumulate
from posixpath import normpath
from typing import IO, Any

from paceline.data.shards.scan import Block, Scan, add_map
from paceline.data.shards.shard_file import Read, ShardFile
from paceline.data.shards.tar_headers import files_in

Members = dict[str, tuple[int, int, int]]  # for each extension, a start, a stop and a checksum

_METADATA = re.compile(r"__[^/]*__(/|$)")
_NUMBERED = re.compile(r"\d.*\.")  # what the first dot leaves of cat.0.jpg
_PIECE = 2**20
_SMALL = 2**14  # bytes of a sample that are sooner read at once and cut up


def scan(stream: IO[bytes], name: str, index: IO[bytes], block_bytes: float) -> Scan:
    """Group the members. If the parts of a sample lie apart, the whole file is one block."""
    samples: dict[str, tuple[str, Members]] = {}  # ./a and a are one key
    replaced: dict[str, set[str]] = {}
    checksums: dict[int, int] = {}  # by start, which a hard link shares with an earlier member
    checksum = 0
    for path, start, stop in files_in(stream, name):
        folder, slash, base = path.rpartition("/")
        stem, dot, extension = base.partition(".")
        if not (stem and dot) or _METADATA.match(path):
            continue
        key, extension = folder + slash + stem, extension.lower()
        _, members = samples.setdefault(normpath(key), (key, {}))
        checksum = zlib.crc32(ascii((path, stop - start)).encode(), checksum)
        if members is not samples[next(reversed(samples))][1] or start in checksums:
            block_bytes = float("inf")
        if start not in checksums:
            checksums[start] = 0
            stream.seek(start)
            for at in range(start, stop, _PIECE):
                piece = stream.read(min(_PIECE, stop - at))
                checksum = zlib.crc32(piece, checksum)
                checksums[start] = zlib.crc32(piece, checksums[start])
        if members.get(extension, (start,))[0] != start:  # as by tar -r, so the later one counts
            replaced.setdefault(normpath(key), set()).add(extension)
        members[extension] = start, stop, checksums[start]
    for key, extensions in replaced.items():
        if extensions == samples[key][1].keys():
            raise ValueError(
                f"{name} holds every member of {key} twice, such as {key}.{min(extensions)}, which "
                "may be a correction or another sample; pack it again with each name once"
            )
    fields = {extension: "bytes" for _, members in samples.values() for extension in members}
    numbered = (
        [f"{key}.{extension}" for extension in members][:2]
        for key, members in samples.values()
        if len(members) > 1 and all(map(_NUMBERED.match, members))
    )
    blocks = list(_blocks(list(samples.values()), index, block_bytes))
    return Scan(blocks, fields, checksum, " and ".join(next(numbered, [])))


def check_names(files: list[ShardFile], scans: list[Scan]) -> None:
    """Refuse names whose first dot seems to lie within the key."""
    for file, found in zip(files, scans, strict=True):
        if found.doubtful:
            raise ValueError(
                f"in {file.name}, {found.doubtful} would be one sample, since a key ends at the "
                "first dot of a name; rename them, as cat.0.jpg to cat_0.jpg, or if they are one "
                "sample, name its extensions in columns="
            )


def _blocks(samples: list[tuple[str, Members]], index: IO[bytes], size: float) -> Iterator[Block]:
    records: list[bytes] = []
    low = high = 0
    for count, (key, members) in enumerate(samples, 1):
        starts, stops, _ = zip(*members.values(), strict=True)
        first, last = min(starts), max(stops)
        low, high = min(low, first) if records else first, max(high, last)
        parts = [(name, a - first, b - first, own) for name, (a, b, own) in members.items()]
        # A record is parsed for every sample that is read, and marshal is quick at that.
        records.append(marshal.dumps((key, first, last, parts), 4))
        if high - low >= size or count == len(samples):
            cuts = array("q", accumulate(map(len, records), initial=8 * (len(records) + 1)))
            yield Block(len(records), low, high, *add_map(index, b"".join([cuts, *records])))
            records = []


class Samples:
    """The samples of one block."""

    def __init__(
        self, file: ShardFile, read: Read, block: Block, map: bytes, columns: list[str] | None
    ) -> None:
        self._file, self._read, self._map, self._columns = file, read, map, columns
        self._cuts = memoryview(map)[: 8 * (block.samples + 1)].cast("q")

    def get(self, row: int) -> dict[str, Any]:
        key, low, high, parts = marshal.loads(self._map[self._cuts[row] : self._cuts[row + 1]])
        whole = self._read(low, high) if high - low <= _SMALL else None
        sample = {"__key__": key}
        for extension, start, stop, checksum in (
            self._chosen(key, parts) if self._columns else parts
        ):
            data = self._read(low + start, low + stop) if whole is None else whole[start:stop]
            if zlib.crc32(data) != checksum:
                raise self._file.changed()
            sample[extension] = data
        return sample

    def _chosen(self, key: str, parts: list[Any]) -> list[Any]:
        known = {part[0]: part for part in parts}
        try:
            return [known[name] for name in self._columns or () if name != "__key__"]
        except KeyError as error:
            raise ValueError(
                f"sample {key} of {self._file.name} has no member {key}.{error.args[0]}"
            ) from None
