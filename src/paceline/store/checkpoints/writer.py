"""Writing checkpoints: each appears atomically and durably, and older ones are pruned after it."""

import json
import os
import shutil
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from paceline.store import arrays, checkpoints
from paceline.store.checkpoints import (
    DAMAGED,
    INDEX,
    REPLACED,
    Checkpoint,
    Index,
    aliases,
    path_for,
)
from paceline.store.files import read_json, retried, sync
from paceline.store.folder import Folder

Name = str | None  # None is the step's own


class CheckpointWriter:
    """For the process that holds the folder. It lists the folder once, and then keeps track."""

    def __init__(self, folder: Folder, resumed: Checkpoint | None, least_serial: int = 0) -> None:
        self._folder = folder
        self._superseded = checkpoints.superseded(folder)
        saved = checkpoints.listed(folder)
        for corrupt in saved[: saved.index(resumed)] if resumed in saved else ():
            if corrupt.path.is_dir():
                (corrupt.path / DAMAGED).touch()
        self._damaged = {_key(each) for each in saved if (each.path / DAMAGED).exists()}
        self.serial = max([least_serial, *(each.serial for each in saved)])  # of the last save
        self._tidy()
        self._saved = {_key(each): each for each in checkpoints.stored(folder)}
        for each in saved:
            if each.name and each.name not in self._damaged:
                self._complete(each)
        self._link()

    def _tidy(self) -> None:
        """Clear what a kill has left half written, half deleted or half replaced."""
        for parent in (self._folder.checkpoints, self._folder.snapshots, self._folder.superseded):
            for path in [*parent.glob(".partial-*"), *parent.glob(".pruned-*")]:
                shutil.rmtree(path)
            for path in parent.glob(f"{REPLACED}*"):
                if (target := path.with_name(path.name.removeprefix(REPLACED))).exists():
                    self._retire(target)
                else:
                    path.rename(target)

    def _complete(self, snapshot: Checkpoint) -> None:
        """Make the copy of a snapshot that a kill has prevented, or warn of one that is corrupt."""
        own = self._saved.get(_key(snapshot))
        try:
            if own is not None and own.order == snapshot.order:
                checkpoints.read_index(own.path)
            else:
                first = next(each for each in self._saved.values() if each.order == snapshot.order)
                self._copy(first, snapshot.name, checkpoints.verify(first.path))
        except ValueError as fault:
            self._damaged.add(_key(snapshot))
            warnings.warn(f"the snapshot {snapshot.path} cannot be loaded: {fault}", stacklevel=1)

    def has_snapshot(self, name: str) -> bool:
        return name in self._saved and name not in self._damaged

    def publish(self, index: Index, names: list[Name]) -> None:
        """Make the files in `staging_for` the first name a checkpoint, under all these names.

        `index["files"]` has the checksums that are known already.
        """
        self.serial += 1
        step, named = index["step"], [name for name in names if name]
        index = index | {"serial": self.serial, "names": named}
        first = self._place(index, names[0])
        for name in names[1:]:
            self._copy(first, name, index)
        self._damaged -= {name or step for name in names}
        if named and index["aliases"]:
            self._link()

    def _link(self) -> None:
        """An alias replaces an older snapshot of its name, as a new snapshot would."""
        with suppress(OSError):  # only tidying, which the next start does again
            for alias in aliases.in_force(checkpoints.newest_first(self._saved.values())).values():
                if self._saved.pop(alias, None):
                    remove(path_for(self._folder, 0, alias))
            aliases.link(self._folder)

    def prune(self, keep: int | None) -> None:
        """Remove all but those `to_keep`. Snapshots and corrupt ones stay, and do not count."""
        plain = [c for at, c in self._saved.items() if not c.snapshot and at not in self._damaged]
        kept = {each.step for each in checkpoints.to_keep(checkpoints.newest_first(plain), keep)}
        for step in sorted({each.step for each in plain} - kept):
            remove(path_for(self._folder, step))
            del self._saved[step]
        self._prune_superseded()

    def prune_arrays(self, needed: Iterable[str]) -> None:
        """Remove the other arrays that no checkpoint names. No save may be under way."""
        unused = arrays.others(self._folder, list(needed))
        for each in self._saved.values() if unused else ():
            changes = checkpoints.changes_in(path_for(self._folder, each.step, each.name))
            unused -= set(arrays.names(changes))
        for name in unused:
            (self._folder.arrays / name).unlink()

    def _prune_superseded(self) -> None:
        if not self._superseded:
            return
        saved = list(self._saved.values())
        saves = checkpoints.newest_first([*saved, *self._superseded])
        needed = set(checkpoints.once_current(saves, sorted(each.order for each in saved)))
        for each in [each for each in self._superseded if each not in needed]:
            remove(self._folder.superseded / each.path.name)
            self._superseded.remove(each)
        if not self._superseded:
            shutil.rmtree(self._folder.superseded, ignore_errors=True)

    def _copy(self, source: Checkpoint, name: Name, index: Index) -> None:
        def stage() -> None:
            staging = make_staging(path_for(self._folder, source.step, name))
            for path in path_for(self._folder, source.step, source.name).iterdir():
                if path.name not in (INDEX, DAMAGED):
                    shutil.copyfile(path, staging / path.name)
                    sync(staging / path.name)

        retried(stage)
        self._place(index, name)

    def _place(self, index: Index, name: Name) -> Checkpoint:
        target = partial(path_for, self._folder, index["step"], name)  # the folder may move
        kept = retried(lambda: seal(target(), index, index["files"]))
        retried(lambda: self._swap_in(target()))
        with suppress(OSError):  # only tidying, which the next start does again
            self._retire(target())
        placed = Checkpoint(
            index["step"], name, bool(name) or kept, target(), index["serial"], index["finite"]
        )
        self._saved[_key(placed)] = placed
        return placed

    def _swap_in(self, target: Path) -> None:
        # No system renames a folder over a full one. Between the two renames, and after a crash
        # there, `listed` finds the old one under its other name.
        if (staging := staging_for(target)).exists():
            if checkpoints.is_alias(target):
                target.unlink()
            elif (target / DAMAGED).exists():
                target.rename(target.with_name(f".damaged-{target.name}-{os.urandom(4).hex()}"))
            elif target.exists():
                self._retire(target)
                target.rename(target.with_name(REPLACED + target.name))
            staging.rename(target)
        sync(target.parent)

    def _retire(self, target: Path) -> None:
        """Put away the folder that `target` has replaced."""
        replaced = target.with_name(REPLACED + target.name)
        if target.parent != self._folder.snapshots:
            remove(replaced)
        elif replaced.exists():
            step, serial = checkpoints.described(replaced, target.name).order
            self._folder.superseded.mkdir(exist_ok=True)
            remove(aside := self._folder.superseded / f"{target.name}@{step}-{serial}")
            self._superseded.append(
                Checkpoint(step, target.name, True, replaced.rename(aside), serial)
            )


def staging_for(target: Path) -> Path:
    """Where a checkpoint's files are written and synced, until they are published."""
    return target.with_name(f".partial-{target.name}")


def make_staging(target: Path) -> Path:
    """Make that folder, but never the run's folder itself, which may have been moved away."""
    staging = staging_for(target)
    staging.parent.mkdir(exist_ok=True)
    staging.mkdir(exist_ok=True)
    return staging


def seal(target: Path, index: Index, known: Mapping[str, int] = {}) -> bool:
    """Give the staged files their index, with the checksums that are `known` and all others.

    Say whether `keep` must spare them.
    """
    staging = staging_for(target)
    names = sorted({path.name for path in staging.iterdir()} - {INDEX, DAMAGED, *known})
    stored = {key: value for key, value in index.items() if key != "crc32"}
    stored["files"] = {**known, **checkpoints.checksums(staging, names)}
    stored["snapshot"] = index["snapshot"] or bool(read_json(target / INDEX).get("snapshot"))
    sealed = json.dumps({**stored, "crc32": checkpoints.index_checksum(stored)}, indent=1)
    (staging / INDEX).write_text(sealed + "\n", encoding="utf-8")
    sync(staging / INDEX)
    sync(staging)
    return bool(stored["snapshot"])


def remove(path: Path) -> None:
    """Renamed first, so that a kill halfway leaves nothing that looks like a corrupt checkpoint."""
    with suppress(FileNotFoundError):
        pruned = path.rename(path.with_name(f".pruned-{os.urandom(4).hex()}"))
        retried(lambda: shutil.rmtree(pruned) if pruned.exists() else None)


def _key(checkpoint: Checkpoint) -> int | str:
    return checkpoint.name or checkpoint.step
