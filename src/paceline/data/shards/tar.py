"""Tar files in WebDataset's convention: members whose names agree up to the first dot of their
last part make one sample."""

import marshal
import re
import tarfile
import zlib
from array import array
from collections.abc import Iterator
from itertools import accumulate
from typing import IO, Any

from paceline.data.shards.files import Read
from paceline.data.shards.scan import Block, Scan, add_map

Members = dict[str, tuple[int, int]]  # the start and stop of the bytes of each extension

_METADATA = re.compile(r"__[^/]*__(/|$)")
_PIECE = 2**20
_SMALL = 2**14  # bytes of a sample that are sooner read at once and cut up


def scan(stream: IO[bytes], name: str, index: IO[bytes], block_bytes: float) -> Scan:
    """Group the members. If the parts of a sample lie apart, the whole file is one block."""
    samples: list[tuple[str, Members]] = []
    latest: dict[str, Members] = {}
    checksum = end = 0
    for path, start, stop in _members(stream, name):
        folder, slash, base = path.rpartition("/")
        stem, dot, extension = base.partition(".")
        if not (stem and dot) or _METADATA.match(path):
            continue
        key, extension = folder + slash + stem, extension.lower()
        if key not in latest or extension in latest[key]:
            samples.append((key, {}))
            latest[key] = samples[-1][1]
        latest[key][extension] = start, stop
        checksum = zlib.crc32(ascii((path, stop - start)).encode(), checksum)
        if latest[key] is not samples[-1][1] or start < end:
            block_bytes = float("inf")
        if start >= end:  # and not a hard link to an earlier member
            stream.seek(start)
            for at in range(start, stop, _PIECE):
                checksum = zlib.crc32(stream.read(min(_PIECE, stop - at)), checksum)
            end = stop
    fields = {extension: "bytes" for _, members in samples for extension in members}
    return Scan(list(_blocks(samples, index, block_bytes)), fields, checksum)


def _members(stream: IO[bytes], name: str) -> Iterator[tuple[str, int, int]]:
    places: dict[str, tuple[int, int]] = {}
    at, last = 0, "the start"
    try:
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            for member in archive:
                at, last = archive.offset, f"the header of {member.name}"
                if member.isreg() and not member.issparse():
                    places[member.name] = member.offset_data, member.offset_data + member.size
                elif member.islnk() and member.linkname in places:
                    places[member.name] = places[member.linkname]
                elif member.isdir():
                    continue
                else:
                    raise ValueError(
                        f"{name} holds {member.name}, which is a link, a sparse file or a device; "
                        "make the archive with tar --dereference, and without --sparse"
                    )
                yield member.name, *places[member.name]
        # tarfile takes a missing or corrupt header for the end, which is really a run of zeros.
        stream.seek(at)
        rest = [piece.count(0) == len(piece) for piece in iter(lambda: stream.read(_PIECE), b"")]
        if not all(rest) or stream.tell() < at + tarfile.BLOCKSIZE:
            raise tarfile.ReadError(f"byte {at:,} starts neither a member nor the end")
    except tarfile.TarError as error:
        raise ValueError(f"{name} is truncated or corrupt after {last} ({error})") from error


def _blocks(samples: list[tuple[str, Members]], index: IO[bytes], size: float) -> Iterator[Block]:
    records: list[bytes] = []
    low = high = 0
    for place, (key, members) in enumerate(samples, 1):
        starts, stops = zip(*members.values(), strict=True)
        low, high = min(starts + (low,) * bool(records)), max(high, *stops)
        # A record is parsed for every sample that is read, and marshal is quick at that.
        records.append(marshal.dumps((key, min(starts), max(stops), members), 4))
        if high - low >= size or place == len(samples):
            cuts = array("q", accumulate(map(len, records), initial=8 * (len(records) + 1)))
            yield Block(len(records), low, high, *add_map(index, b"".join([cuts, *records])))
            records = []


class Samples:
    """The samples of one block."""

    def __init__(self, name: str, block: Block, map: bytes, columns: list[str] | None) -> None:
        self._name, self._map, self._columns = name, map, columns
        self._cuts = memoryview(map)[: 8 * (block.samples + 1)].cast("q")

    def get(self, row: int, read: Read) -> dict[str, Any]:
        key, low, high, members = marshal.loads(self._map[self._cuts[row] : self._cuts[row + 1]])
        sample = {"__key__": key}
        if high - low <= _SMALL and not self._columns:
            data = read(low, high)
            for extension, (start, stop) in members.items():
                sample[extension] = data[start - low : stop - low]
            return sample
        for extension in self._columns or members:
            if extension in members:
                sample[extension] = read(*members[extension])
            elif extension != "__key__":
                raise ValueError(f"sample {key} of {self._name} has no member {key}.{extension}")
        return sample
