"""Where the files of a tar archive lie.

tarfile takes some 40 microseconds for a header, which for small samples is nearly all the time of
indexing. So the plainest kind is read here, and tarfile gets every other.
"""

import os
import re
import struct
import tarfile
import zlib
from collections.abc import Iterator
from tarfile import BLOCKSIZE
from typing import IO, Any

from paceline.data.shards.shard_file import Unreadable

Member = tuple[str, int, int]  # a file's name, its start and its stop

_PIECE = 2**20
_LONGEST_HEADER = 2**17
# The name, the size, the checksum, the type, and whether the name has a prefix.
_HEADER = struct.Struct("100s 24x 12s 12x 8s c 188x ? 166x")
_TIMES = re.compile(rb"(?:\d+ [acm]time=[\d.]+\n)+\0*")  # Python puts these before each file


def files_in(stream: Any, name: str) -> Iterator[Member]:
    """Those of the archive with this name, in their order. A hard link is a file too."""
    spans: dict[str, tuple[int, int]] = {}
    size, last, odd = stream.seek(0, os.SEEK_END), None, None
    stream.seek(0)
    try:
        archive = tarfile.open(fileobj=_Headers(stream), mode="r:")  # type: ignore[call-overload]  # noqa: SIM115
        while member := archive.next():
            at, last = archive.offset, member.name
            if member.issparse() or not (member.isreg() or member.islnk() or member.isdir()):
                odd = last
                break
            if member.size < 0 or not member.offset_data <= at <= size:
                raise tarfile.ReadError(f"it gives a size of {member.size:,} bytes")
            if not member.isdir():
                own = member.offset_data, member.offset_data + member.size
                spans[last] = spans[member.linkname] if member.islnk() else own
                yield last, *spans[last]
            while not archive.pax_headers and (plain := _plain_file(stream, at, size)):
                last, start, stop = plain
                spans[last], at = (start, stop), stop + -stop % BLOCKSIZE
                yield plain
            archive.offset = at
        if odd is None:
            _check_end(stream, archive.offset, size)
    except (Unreadable, MemoryError):
        raise
    except (tarfile.TarError, ArithmeticError, LookupError, RecursionError, ValueError) as error:
        place = "the start" if last is None else f"the header of {last}"
        cause = f"it links to {error}, which is missing" if type(error) is KeyError else error
        raise ValueError(f"{name} is truncated or corrupt after {place} ({cause})") from error
    if odd is not None:
        raise ValueError(
            f"{name} holds {odd}, which is a link, a sparse file or a device; make the archive "
            "with tar --dereference, and without --sparse"
        )


def _plain_file(stream: IO[bytes], at: int, end: int) -> Member | None:
    """The member at this place, if it is a whole file with a short name."""
    stream.seek(at)
    kind, name, size = _parsed(stream.read(BLOCKSIZE))
    if (
        kind == tarfile.XHDTYPE
        and 0 < size < BLOCKSIZE
        and _TIMES.fullmatch(stream.read(BLOCKSIZE))
    ):
        kind, name, size = _parsed(stream.read(BLOCKSIZE))
        at += 2 * BLOCKSIZE
    if kind != tarfile.REGTYPE or not 0 <= size <= end - at - 2 * BLOCKSIZE:
        return None
    path = name.partition(b"\0")[0].decode(tarfile.ENCODING, "surrogateescape")
    return path, at + BLOCKSIZE, at + BLOCKSIZE + size


def _parsed(header: bytes) -> tuple[bytes | None, bytes, int]:
    """The type, the name and the size. The type is None if tarfile must look at it."""
    try:
        name, size, checksum, kind, has_prefix = _HEADER.unpack(header)
        # The checksum is the sum of the bytes, with spaces in its own place. The low half of
        # Adler-32 is that sum too, up to 65,520, and takes a tenth of the time of sum().
        total = (zlib.adler32(header, 0) & 0xFFFF) - sum(checksum) + 8 * ord(" ")
        if total == int(checksum.rstrip(b"\0 "), 8) and not has_prefix:
            return kind, name, int(size.rstrip(b"\0 "), 8)
    except (struct.error, ValueError):
        pass
    return None, b"", 0


class _Headers:
    """A stream for tarfile, which reads as much as a header's size field says."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.seek, self.tell, self._read = stream.seek, stream.tell, stream.read

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LONGEST_HEADER:
            raise tarfile.ReadError(f"a header is said to have {size:,} bytes")
        return self._read(size)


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
