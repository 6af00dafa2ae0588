"""Restoring a folder from the mirror: all is downloaded and checked first, and then moved in.

The folder itself is locked, so it cannot be replaced. One rename marks the download as complete,
and if a kill interrupts the moves that follow, the next start finishes them.
"""

import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from paceline.followers.mirror.contents import JOURNAL, Files, Save
from paceline.followers.mirror.remote import Corrupt, Remote
from paceline.store import checkpoints
from paceline.store.files import sync, write_json
from paceline.store.folder import Folder

# With these names, a folder that has nothing else still counts as vacant.
_PARTIAL, _COMPLETE = ".run.json.downloading", ".run.json.downloaded"
_DIRECTORIES = ("arrays", "superseded", "snapshots", "checkpoints")


@contextmanager
def records(remote: Remote) -> Iterator[Folder]:
    """A temporary folder with the mirror's manifest and, where intact, its small records."""
    with tempfile.TemporaryDirectory(prefix="paceline-") as path:
        folder = Folder(Path(path))
        write_json(folder.manifest, remote.contents.manifest)
        for file in (folder.journal, folder.hyperparameters, folder.provenance):
            with suppress(KeyError, Corrupt):
                file.write_bytes(b"".join(remote.get(remote.contents.files[file.name])))
        yield folder


def fetch(folder: Folder, remote: Remote) -> None:
    """Download the mirror into a hidden directory, leaving out what is corrupt."""
    discard(folder)
    draft = Folder(folder.path / _PARTIAL)
    for name in _DIRECTORIES:
        (draft.path / name).mkdir(parents=True)
    faults = _fetch_saves(draft, remote)
    for name, parts in remote.contents.files.items():
        try:
            _fetch(draft.path, {name: parts}, remote)
        except Corrupt as fault:
            if name == JOURNAL:
                raise
            faults.append(f"{fault}; it is restored only up to there")
    write_json(draft.manifest, remote.contents.manifest, durable=True)
    for directory, _, _ in os.walk(draft.path):
        sync(Path(directory))
    for text in faults:
        warnings.warn(f"in the mirror {remote.name}, {text}", stacklevel=1)


def _fetch_saves(draft: Folder, remote: Remote) -> list[str]:
    """Return what was wrong with any of them."""
    faults: dict[Save, str] = {}
    step: int | None = None  # from which the run will go on
    named: set[str] = set()
    lost: set[str] = set()  # names for which an earlier snapshot must not pass as the current one
    for save in remote.contents.saves:
        checkpoints.check_name(save.name)
        path = checkpoints.path_for(draft, save.step, save.name)
        if save.name in named:
            path = draft.superseded / f"{save.name}@{save.step}-{save.serial}"
        try:
            if save.name in lost:
                raise Corrupt("a later one of its name is corrupt")
            _fetch(draft.path, save.arrays, remote)
            _fetch(path, save.files, remote)
        except Corrupt as fault:
            shutil.rmtree(path, ignore_errors=True)
            kind = f"the snapshot {save.name!r}" if save.name else "the checkpoint"
            faults[save] = f"{kind} of step {save.step} cannot be used: {fault}"
            if save.name and step is not None:
                lost.add(save.name)
        else:
            step = save.step if step is None else step
            named.update(filter(None, [save.name]))
    if faults and step is None:
        raise Corrupt(f"every checkpoint is corrupt: {'; '.join(faults.values())}")
    remote.forget(faults)
    return [f"{text}; the newest valid checkpoint is of step {step}" for text in faults.values()]


def _fetch(directory: Path, files: Files, remote: Remote) -> None:
    for name, parts in files.items():
        if Path(name).anchor or ".." in Path(name).parts:
            raise Corrupt(f"{name!r} is not a path within a run's folder")
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(path, "wb") as file:
                file.writelines(remote.get(parts))
        except Corrupt as fault:
            raise Corrupt(f"{name} is corrupt ({fault})") from None
        sync(path)


def discard(folder: Folder) -> None:
    shutil.rmtree(folder.path / _PARTIAL, ignore_errors=True)


def accept(folder: Folder) -> None:
    """From here on, the download is the run."""
    (folder.path / _PARTIAL).rename(folder.path / _COMPLETE)
    sync(folder.path)


def move_in(folder: Folder, keep: int | None) -> None:
    """Put an accepted download, if there is one, in place of what the folder has."""
    if not (draft := Folder(folder.path / _COMPLETE)).path.exists():
        return
    aside = Folder(folder.abandoned / f"before-restore-{os.urandom(4).hex()}")
    if draft.manifest.exists():  # first, or the folder would not be taken for a run
        draft.manifest.replace(folder.manifest)
    shutil.rmtree(folder.columns, ignore_errors=True)
    for outdated in (folder.csv, folder.status):
        outdated.unlink(missing_ok=True)
    # The checkpoints come last, so that they are never ahead of the journal or the metrics.
    for name in sorted(os.listdir(draft.path), key=lambda name: (name in _DIRECTORIES[1:], name)):
        if (target := folder.path / name).exists():
            aside.path.mkdir(parents=True, exist_ok=True)
            target.rename(aside.path / name)
        (draft.path / name).rename(target)
        with suppress(OSError):
            target.rmdir()  # if it is an empty directory
    sync(folder.path)
    draft.path.rmdir()
    restored = {(each.name, each.order) for each in checkpoints.listed(folder)}
    for each in checkpoints.stored(aside):  # only what pruning would have spared is worth its room
        if (each.name, each.order) in restored or not (each.snapshot or keep is None):
            shutil.rmtree(each.path)
