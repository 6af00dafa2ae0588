"""Reading the file of an offline W&B run, for which its client has no function.

It is a LevelDB log of protobuf records: blocks of 32 KiB, filled with pieces of records.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _FILE_HEADER = 2**15, 7
_PIECE = struct.Struct("<IHB")  # its checksum, length and kind
_STARTS, _ENDS = (1, 2), (1, 4)  # kinds: a whole record, and its first, a middle and its last piece


def records(path: Path) -> Iterator[Any]:
    """All complete records. The file of a process that was killed can end anywhere."""
    with open(path, "rb") as file:
        at, data = _FILE_HEADER, b""
        while block := file.read(_BLOCK):
            while at + _PIECE.size <= len(block):
                _, length, kind = _PIECE.unpack_from(block, at)
                if (at := at + _PIECE.size + length) > len(block):
                    return
                data = (b"" if kind in _STARTS else data) + block[at - length : at]
                if kind in _ENDS:
                    yield Record.FromString(data)
            at = 0


def last_step(folder: Path, run_id: str) -> int | None:
    """Of this run's history, over all processes that have written it offline."""
    paths = (p for p in folder.glob("offline-run-*/*.wandb") if p.stem == f"run-{run_id}")
    rows = (each.history for path in paths for each in records(path) if each.HasField("history"))
    return max((row.step.num for row in rows), default=None)
