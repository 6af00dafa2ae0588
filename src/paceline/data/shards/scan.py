"""What reading through a file finds out. It is kept in the cache, as the file's index."""

import json
from pathlib import Path
from typing import IO, NamedTuple

from paceline.data.shards.cache import SEAL
from paceline.data.shards.shard_file import Unreadable

# It decides the sample order of stored runs. Small blocks mix well; large ones fetch faster.
BLOCK_BYTES = 2 * 2**20


class Block(NamedTuple):
    """Consecutive samples that are fetched together."""

    samples: int
    start: int  # its bytes in the file, after decompression; of a row group, number and size
    stop: int
    map_start: int  # the bytes of the index that say where its samples lie
    map_stop: int
    checksum: int = 0  # of a row group; the maps of other blocks have one for each sample


class Scan(NamedTuple):
    """A file's blocks, the types of its fields if it declares them, and a checksum."""

    blocks: list[Block]
    fields: dict[str, str]
    checksum: int
    doubtful: str = ""  # members of a tar file that may not be meant as one sample


def add_map(index: IO[bytes], data: bytes) -> tuple[int, int]:
    """Write a block's map to the index, and give its place."""
    start = index.tell()
    return start, start + index.write(data)


def finish(index: IO[bytes], scan: Scan) -> None:
    """End an index, after its maps, with the scan and the scan's length."""
    index.write(index.write(json.dumps(scan).encode()).to_bytes(8, "little"))


def read_scan(path: Path) -> Scan:
    """The scan at the end of an index."""
    try:
        end = path.stat().st_size - SEAL - 8
        size = int.from_bytes(read_map(path, end, end + 8), "little")
        blocks, *rest = json.loads(read_map(path, end - size, end))
    except (OSError, ValueError) as error:
        raise ValueError(f"the index {path} is corrupt; delete it to have it made again") from error
    return Scan([Block(*block) for block in blocks], *rest)


def read_map(path: Path, start: int, stop: int) -> bytes:
    """Some bytes of an index."""
    try:
        with open(path, "rb") as index:
            index.seek(start)
            return index.read(stop - start)
    except OSError as error:
        raise Unreadable(f"an index cannot be read ({error}); make the Shards again") from error
