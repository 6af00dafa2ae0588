"""Reading checkpoints: finding them and checking them. What is in their files is not known here.

A checkpoint is a folder of files with an index. One save can have several names: its step's own,
and those of snapshots such as "best". It counts under all of them as soon as its first folder is
in place, so that a kill between two copies loses none.
"""

import json
import os
import re
import warnings
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from paceline.store import migrate
from paceline.store.checkpoints.index import Index as Index
from paceline.store.files import read_json
from paceline.store.folder import Folder

INDEX = "checkpoint.json"
CHANGES = "changes.json"  # of the plan, if it has had any
DAMAGED = "DAMAGED"  # marks a checkpoint that is corrupt, so that it is never pruned
REPLACED = ".replaced-"


@dataclass(frozen=True)
class Checkpoint:
    """A saved state, after `step` finished steps. Only a named snapshot has a `name`."""

    step: int
    name: str | None
    snapshot: bool
    path: Path
    serial: int = field(default=0, repr=False)  # counts a run's saves
    finite: bool = field(default=True, repr=False)  # whether its weights are

    @property
    def order(self) -> tuple[int, int]:
        """A later save is greater."""
        return self.step, self.serial


class _Save(Protocol):
    @property
    def name(self) -> str | None: ...
    @property
    def order(self) -> tuple[int, int]: ...
    @property
    def finite(self) -> bool: ...


S = TypeVar("S", bound=_Save)


def path_for(folder: Folder, step: int, name: str | None = None) -> Path:
    return folder.snapshots / name if name else folder.checkpoints / f"step-{step:06d}"


def check_name(name: Any) -> None:
    """Refuse a snapshot's name unless it can be a file name on every system."""
    if name is not None and not (
        isinstance(name, str) and re.fullmatch(r"\w[\w .=+-]{0,59}(?<![. ])", name)
    ):
        raise ValueError(
            f"{name!r} cannot name a snapshot; use up to 60 letters, digits, spaces and . _ - + =, "
            "starting with a letter or digit"
        )


def listed(folder: Folder) -> list[Checkpoint]:
    """All checkpoints and snapshots, newest first, corrupt ones too."""
    found = newest_first(stored(folder))
    if found and found[0].serial:
        copied = {each.name for each in found if each.order == found[0].order}
        missing = set(read_json(found[0].path / INDEX).get("names", ())) - copied
        found = [each for each in found if each.name not in missing]
        found += [replace(found[0], name=name, snapshot=True) for name in missing] if found else []
    return newest_first(found)


def stored(folder: Folder) -> list[Checkpoint]:
    """Those that have a folder of their own, in any order."""
    found = []
    for parent, named in ((folder.checkpoints, False), (folder.snapshots, True)):
        for path in _entries(parent):
            name = path.name.removeprefix(REPLACED)
            if name.startswith(".") or (name != path.name and (parent / name).exists()):
                continue
            if named and path.is_dir() and not is_alias(path):
                found.append(described(path, name))
            elif match := re.fullmatch(r"step-(\d+)", name):
                found.append(replace(described(path, None), step=int(match[1])))
    return found


def is_alias(path: Path) -> bool:
    """Whether it is one of the links that `aliases.link` makes."""
    try:
        return bool(re.fullmatch(r"[^/]+\.slot-\d+", os.readlink(path)))
    except OSError:  # it is no link
        return False


def superseded(folder: Folder) -> list[Checkpoint]:
    """The earlier snapshots of each name that are kept for a fork or a rewind, newest first."""
    paths = (path for path in _entries(folder.superseded) if not path.name.startswith("."))
    return newest_first(described(path, path.name.rpartition("@")[0]) for path in paths)


def to_keep(saves: Sequence[S], keep: int | None) -> list[S]:
    """Of checkpoints, newest first: the newest `keep`, and the newest with finite weights."""
    healthy = next((each for each in saves if each.finite), None)
    return [each for n, each in enumerate(saves) if keep is None or n < keep or each is healthy]


def once_current(saves: Iterable[S], orders: list[tuple[int, int]]) -> Iterator[S]:
    """Of saves, newest first, the earlier ones of each name that were current at one of `orders`.

    An earlier "best" is kept while some checkpoint is from the time when it was the best.
    """
    until: dict[str, tuple[int, int]] = {}
    for save in saves:
        if save.name:
            stop, until[save.name] = until.get(save.name, save.order), save.order
            if bisect_left(orders, save.order) < bisect_left(orders, stop):
                yield save


def replaced(folder: Folder) -> list[Checkpoint]:
    """The snapshots that are on their way to `superseded`, or that a kill has left on it."""
    paths = (path for path in _entries(folder.snapshots) if path.name.startswith(REPLACED))
    return [described(path, path.name.removeprefix(REPLACED)) for path in paths]


def described(path: Path, name: str | None) -> Checkpoint:
    """The checkpoint in this folder, as far as its index can be read."""
    index = read_json(path / INDEX)
    step, serial = (n if type(n := index.get(key)) is int else 0 for key in ("step", "serial"))
    is_snapshot, is_finite = bool(name or index.get("snapshot")), index.get("finite") is not False
    return Checkpoint(step, name, is_snapshot, path, serial, is_finite)


def newest_first(found: Iterable[Checkpoint]) -> list[Checkpoint]:
    return sorted(found, key=lambda each: (-each.step, -each.serial, each.name or ""))


def _entries(parent: Path) -> list[Path]:
    return list(parent.iterdir()) if parent.is_dir() else []


def read_index(path: Path) -> Index:
    """A checkpoint's index, or a ValueError."""
    stored = read_json(path / INDEX)
    if (checksum := stored.pop("crc32", None)) != index_checksum(stored):
        raise ValueError(f"{INDEX} is missing or corrupt")
    return cast(Index, migrate.index(stored) | {"crc32": checksum})


def changes_in(path: Path) -> list[dict[str, Any]]:
    """The changes of the plan that a checkpoint holds, as far as they can be read."""
    return list(read_json(path / CHANGES).get("changes", []))


def verify(path: Path) -> Index:
    """The index of a valid checkpoint. A ValueError says what is wrong with any other."""
    index = read_index(path)
    for name, checksum in index["files"].items():
        if not (path / name).is_file():
            raise ValueError(f"{name} is missing")
        if file_checksum(path / name) != checksum:
            raise ValueError(f"{name} does not match its checksum")
    return index


def newest_valid(candidates: Iterable[Checkpoint]) -> tuple[Checkpoint, Index] | None:
    """The first valid one and its index, or None if there are none. If all are corrupt, raise."""
    faults = []
    for checkpoint in candidates:
        try:
            index = verify(checkpoint.path)
        except ValueError as fault:
            faults.append(f"{checkpoint.path} is corrupt: {fault}")
            continue
        for text in faults:
            warnings.warn(f"{text}; using step {checkpoint.step} instead", stacklevel=1)
        return checkpoint, index
    if faults:
        lines = ["every checkpoint is corrupt, and nothing was changed:", *faults]
        raise ValueError("\n".join(lines))
    return None


def at_or_before(folder: Folder, step: int) -> tuple[Checkpoint, Index]:
    """The newest valid checkpoint up to this step, for a fork or a rewind."""
    saved = listed(folder)
    if (found := newest_valid(each for each in saved if each.step <= step)) is None:
        steps = ", ".join(str(at) for at in sorted({each.step for each in saved})) or "none"
        raise ValueError(
            f"{folder.path} has no checkpoint at or before step {step} (it has: {steps}); "
            "`paceline replay` starts again from step 0, as does `paceline rewind --step 0` while "
            "the run is not live; a larger keep= keeps more"
        )
    return found


def checksums(path: Path, names: Iterable[str]) -> dict[str, int]:
    return {name: file_checksum(path / name) for name in names}


def file_checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def index_checksum(index: object) -> int:
    return zlib.crc32(json.dumps(index).encode())
