"""Tar files in WebDataset's convention: members whose names agree up to the first dot of their
last part make one sample."""

import marshal
import os
import re
import tarfile
import zlib
from array import array
from collections.abc import Iterator
from itertools import accumulate
from posixpath import normpath
from typing import IO, Any

from paceline.data.shards.scan import Block, Scan, add_map
from paceline.data.shards.shard_file import Read, ShardFile, Unreadable

Members = dict[str, tuple[int, int, int]]  # for each extension, a start, a stop and a checksum

_METADATA = re.compile(r"__[^/]*__(/|$)")
_NUMBERED = re.compile(r"\d.*\.")  # what the first dot leaves of cat.0.jpg
_PIECE = 2**20
_LONGEST_HEADER = 2**17
_SMALL = 2**14  # bytes of a sample that are sooner read at once and cut up


def scan(stream: IO[bytes], name: str, index: IO[bytes], block_bytes: float) -> Scan:
    """Group the members. If the parts of a sample lie apart, the whole file is one block."""
    samples: dict[str, tuple[str, Members]] = {}  # ./a and a are one key
    replaced: dict[str, set[str]] = {}
    checksums: dict[int, int] = {}  # by start, which a hard link shares with an earlier member
    checksum = 0
    for path, start, stop in _members(stream, name):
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


class _Headers:
    """A stream for tarfile, which reads as much as a header's size field says."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.seek, self.tell, self._read = stream.seek, stream.tell, stream.read

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LONGEST_HEADER:
            raise tarfile.ReadError(f"a header is said to have {size:,} bytes")
        return self._read(size)


def _members(stream: Any, name: str) -> Iterator[tuple[str, int, int]]:
    """The name, start and stop of each file in the archive."""
    spans: dict[str, tuple[int, int]] = {}
    size, at, last, odd = stream.seek(0, os.SEEK_END), 0, "the start", None
    stream.seek(0)
    try:
        with tarfile.open(fileobj=_Headers(stream), mode="r:") as archive:  # type: ignore[call-overload]
            for member in archive:
                at, last = archive.offset, f"the header of {member.name}"
                if member.issparse() or not (member.isreg() or member.islnk() or member.isdir()):
                    odd = member.name
                    break
                if member.size < 0 or not member.offset_data <= at <= size:
                    raise tarfile.ReadError(f"it gives a size of {member.size:,} bytes")
                if member.isreg():
                    spans[member.name] = member.offset_data, member.offset_data + member.size
                elif member.islnk():
                    spans[member.name] = spans[member.linkname]
                else:
                    continue
                yield member.name, *spans[member.name]
        if odd is None:
            _check_end(stream, at, size)
    except (Unreadable, MemoryError):
        raise
    except (tarfile.TarError, ArithmeticError, LookupError, RecursionError, ValueError) as error:
        cause = f"it links to {error}, which is missing" if type(error) is KeyError else error
        raise ValueError(f"{name} is truncated or corrupt after {last} ({cause})") from error
    if odd is not None:
        raise ValueError(
            f"{name} holds {odd}, which is a link, a sparse file or a device; make the archive "
            "with tar --dereference, and without --sparse"
        )


def _check_end(stream: IO[bytes], at: int, size: int) -> None:
    """tarfile takes any bad header for the end, which is really two blocks of zeros, and then as
    many as fill a record."""
    end = at + 2 * tarfile.BLOCKSIZE
    record = tarfile.RECORDSIZE
    if size % record:  # so it is not the usual size, and may be a larger power of two
        record = max(record, size & -size)
    stream.seek(at)
    are_zeros = all(
        piece.count(0) == len(piece) for piece in iter(lambda: stream.read(_PIECE), b"")
    )
    if not are_zeros or size < at + tarfile.BLOCKSIZE:
        raise tarfile.ReadError(f"byte {at:,} starts neither a member nor the end")
    if size > end + -end % record:
        raise tarfile.ReadError(
            f"its last {size - at:,} bytes are zeros, as after an unfinished download; if nothing "
            "is missing, pack it again"
        )


def _blocks(samples: list[tuple[str, Members]], index: IO[bytes], size: float) -> Iterator[Block]:
    records: list[bytes] = []
    low = high = 0
    for count, (key, members) in enumerate(samples, 1):
        starts, stops, _ = zip(*members.values(), strict=True)
        low, high = min(starts + (low,) * bool(records)), max(high, *stops)
        # A record is parsed for every sample that is read, and marshal is quick at that.
        records.append(marshal.dumps((key, min(starts), max(stops), members), 4))
        if high - low >= size or count == len(samples):
            cuts = array("q", accumulate(map(len, records), initial=8 * (len(records) + 1)))
            yield Block(len(records), low, high, *add_map(index, b"".join([cuts, *records])))
            records = []


class Samples:
    """The samples of one block."""

    def __init__(
        self, file: ShardFile, block: Block, map: bytes, columns: list[str] | None
    ) -> None:
        self._file, self._map, self._columns = file, map, columns
        self._cuts = memoryview(map)[: 8 * (block.samples + 1)].cast("q")

    def get(self, row: int, read: Read) -> dict[str, Any]:
        key, low, high, members = marshal.loads(self._map[self._cuts[row] : self._cuts[row + 1]])
        whole = read(low, high) if high - low <= _SMALL and not self._columns else None
        sample = {"__key__": key}
        for extension in self._columns or members:
            if extension in members:
                start, stop, checksum = members[extension]
                data = read(start, stop) if whole is None else whole[start - low : stop - low]
                sample[extension] = self._file.verified(data, checksum)
            elif extension != "__key__":
                raise ValueError(
                    f"sample {key} of {self._file.name} has no member {key}.{extension}"
                )
        return sample
