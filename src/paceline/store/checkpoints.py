"""Checkpoints as folders: atomic, durable and checked. What is in their files is not known here."""

import json
import os
import re
import shutil
import warnings
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.store.files import read_json, sync
from paceline.store.folder import Folder

INDEX = "checkpoint.json"
_DAMAGED = "DAMAGED"  # marks a checkpoint that is corrupt, so that it is never pruned
_REPLACED = ".replaced-"


@dataclass(frozen=True)
class Checkpoint:
    """A saved state, after `step` finished steps. Only a named snapshot has a `name`."""

    step: int
    name: str | None
    snapshot: bool
    path: Path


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
    found = []
    for parent in (folder.checkpoints, folder.snapshots):
        for path in parent.iterdir() if parent.is_dir() else ():
            name = path.name.removeprefix(_REPLACED)
            if name.startswith(".") or (name != path.name and (parent / name).exists()):
                continue
            if parent == folder.snapshots and path.is_dir():
                found.append(Checkpoint(read_json(path / INDEX).get("step", 0), name, True, path))
            elif match := re.fullmatch(r"step-(\d+)", name):
                kept = bool(read_json(path / INDEX).get("snapshot"))
                found.append(Checkpoint(int(match[1]), None, kept, path))
    return sorted(found, key=lambda each: (-each.step, each.name or ""))


def verify(path: Path) -> dict[str, Any]:
    """The index of a valid checkpoint. A ValueError says what is wrong with any other."""
    index = read_json(path / INDEX)
    if index.pop("crc32", None) != _index_checksum(index):
        raise ValueError(f"{INDEX} is missing or corrupt")
    for name, checksum in index["files"].items():
        if not (path / name).is_file():
            raise ValueError(f"{name} is missing")
        if _file_checksum(path / name) != checksum:
            raise ValueError(f"{name} does not match its checksum")
    return index


def newest_valid(candidates: Iterable[Checkpoint]) -> tuple[Checkpoint, dict[str, Any]] | None:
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
        raise ValueError(
            "every checkpoint is corrupt, and nothing was changed:\n" + "\n".join(faults)
        )
    return None


def tidy(folder: Folder, resumed: Checkpoint | None) -> None:
    """Clear what a kill left half done, and mark the checkpoints that were found corrupt."""
    for checkpoint in listed(folder):
        if resumed is None or checkpoint == resumed:
            break
        if checkpoint.path.is_dir():
            (checkpoint.path / _DAMAGED).touch()
    wanted = {checkpoint.path for checkpoint in listed(folder)}
    for parent in (folder.checkpoints, folder.snapshots):
        for pattern in (".partial-*", ".pruned-*", f"{_REPLACED}*"):
            for path in set(parent.glob(pattern)) - wanted:
                shutil.rmtree(path)


def staging_for(target: Path) -> Path:
    """Where a checkpoint's files are written, until `publish`."""
    return target.with_name(f".partial-{target.name}")


def publish(target: Path, index: dict[str, Any]) -> None:
    """Seal the staged files with their checksums, sync them, and give them their name."""
    staging = staging_for(target)
    files = sorted(path for path in staging.iterdir() if path.name not in (INDEX, _DAMAGED))
    index = {**index, "files": {path.name: _file_checksum(path) for path in files}}
    index["snapshot"] = index.get("snapshot") or bool(read_json(target / INDEX).get("snapshot"))
    sealed = json.dumps({**index, "crc32": _index_checksum(index)}, indent=1)
    (staging / INDEX).write_text(sealed + "\n", encoding="utf-8")
    for path in (*files, staging / INDEX, staging):
        sync(path)
    # No system renames a folder over a full one. Between the two renames, and after a crash
    # there, `listed` finds the old one under its other name.
    replaced = target.with_name(_REPLACED + target.name)
    if (target / _DAMAGED).exists():
        target.rename(target.with_name(f".damaged-{target.name}-{os.urandom(4).hex()}"))
    elif target.exists():
        _remove(replaced)
        target.rename(replaced)
    staging.rename(target)
    sync(target.parent)
    _remove(replaced)


def duplicate(source: Path, target: Path, index: dict[str, Any]) -> None:
    """Publish a copy of a checkpoint's files."""
    shutil.copytree(source, staging_for(target), ignore=shutil.ignore_patterns(_DAMAGED))
    publish(target, index)


def prune(folder: Folder, keep: int) -> None:
    """Remove all but the newest `keep`. Snapshots and corrupt ones stay, and do not count."""
    plain = [c for c in listed(folder) if not c.snapshot and not (c.path / _DAMAGED).exists()]
    for checkpoint in plain[keep:]:
        _remove(checkpoint.path)


def _remove(path: Path) -> None:
    """Renamed first, so that a kill halfway leaves nothing that looks like a corrupt checkpoint."""
    with suppress(FileNotFoundError):
        shutil.rmtree(path.rename(path.with_name(f".pruned-{os.urandom(4).hex()}")))


def _file_checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _index_checksum(index: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(index).encode())
