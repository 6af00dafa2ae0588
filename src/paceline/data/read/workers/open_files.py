"""Open files under fork. Processes share their offsets, so that one's seek moves all the others."""

import io
import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress

from paceline.data.contents import Reference, walk
from paceline.data.read.reader import Reader

_OPEN = "/proc/self/fd"


def offsets_of_open_files(readers: Iterable[Reader]) -> dict[int, int]:
    """By descriptor, for read-only files and for those that the data holds to read and write.

    The parent takes them, for it may read on while a worker is starting.
    """
    if sys.platform != "linux" or not os.path.isdir(_OPEN):
        return {}
    import fcntl

    held: set[int] = set()

    def visit(place: Reference) -> None:
        file = vars(place.value)["file"] if _is_temporary(place.value) else place.value
        if issubclass(type(file), io.IOBase):
            with suppress(OSError, ValueError):
                held.add(file.fileno())

    for reader in readers:
        walk(reader.parts, visit)
    offsets = {}
    for descriptor in map(int, os.listdir(_OPEN)):
        with suppress(OSError):  # such as the descriptor of this listing
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            is_read = mode == os.O_RDONLY or (mode == os.O_RDWR and descriptor in held)
            if descriptor > 2 and is_read and stat.S_ISREG(os.fstat(descriptor).st_mode):
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets


def _is_temporary(value: object) -> bool:
    return type(value).__name__ == "_TemporaryFileWrapper"


def reopen(offsets: dict[int, int]) -> None:
    """In a worker: give each of these descriptors an offset of its own."""
    for descriptor, offset in offsets.items():
        import fcntl

        with suppress(OSError):  # it has been closed since, or may no longer be opened
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_DIRECT)
            own = os.open(f"{_OPEN}/{descriptor}", mode)
            os.lseek(own, offset, os.SEEK_SET)
            os.dup2(own, descriptor, os.get_inheritable(descriptor))
            os.close(own)
