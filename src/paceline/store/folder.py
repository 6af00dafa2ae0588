"""Where things lie in a run folder, and whether a folder is one."""

import json
import os
import re
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.store import migrate
from paceline.store.files import write_json
from paceline.store.migrate import FORMAT
from paceline.store.scratch import moved
from paceline.store.secrets import masked

PathLike = str | os.PathLike[str]

_LITTER = {".DS_Store", "Thumbs.db", "lost+found", "lock"}


class FolderGone(FileNotFoundError):
    """The folder that a live run holds has been deleted."""


class _Entry:
    """A file or folder within a run folder."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: "Folder", _: object) -> Path:
        return folder.path / self._name


class Folder:
    """The paths of one run. Once it is held, they follow the folder if that is moved."""

    manifest = _Entry("run.json")
    status = _Entry("status.json")
    journal = _Entry("journal.jsonl")
    metrics = _Entry("metrics.jsonl")
    csv = _Entry("metrics.csv")
    columns = _Entry("columns")
    config = _Entry("config.yaml")
    hyperparameters = _Entry("hyperparameters.json")  # save_pretrained would replace a config.json
    media = _Entry("shown")
    media_index = _Entry("shown.jsonl")
    checkpoints = _Entry("checkpoints")
    snapshots = _Entry("snapshots")
    superseded = _Entry("superseded")
    abandoned = _Entry("abandoned")
    arrays = _Entry("arrays")
    digests = _Entry("digests.json")
    provenance = _Entry("provenance.json")
    sources = _Entry("sources.json")
    debug = _Entry("debug")
    times = _Entry("times.jsonl")
    commands = _Entry("commands")
    lock = _Entry("lock")

    def __init__(self, path: Path) -> None:
        self.last_path = path  # where it was last seen
        self._held: tuple[int, os.stat_result] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Folder, (self.last_path,)

    @staticmethod
    def at(path: PathLike) -> "Folder":
        """The folder at this path, wherever the process moves later."""
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path is {path!r}; it must name a folder")
        # pathlib turns "s3://bucket" into "s3:/bucket".
        if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(path)):
            raise ValueError(
                f"{masked(os.fspath(path))!r} is a URL, but a run's folder must be on a file "
                "system; give a local path, and Run(..., mirror=URL) to keep a copy there"
            )
        return Folder(moved(Path(path).expanduser().absolute()))

    @property
    def path(self) -> Path:
        """Never that of another folder which has taken its name."""
        if self._held is not None and not self._is_at(self.last_path):
            with suppress(FileNotFoundError):
                moved = Path(os.readlink(f"/proc/self/fd/{self._held[0]}"))
                if self._is_at(moved):
                    self.last_path = moved
                    return moved
            raise FolderGone(f"the run's folder {self.last_path} was deleted or moved out of reach")
        return self.last_path

    def hold(self) -> None:
        """From now on, mean the very folder that has this name now."""
        if sys.platform != "win32":  # there, a folder with an open file cannot be moved
            descriptor = os.open(self.path, os.O_RDONLY)
            self._close = weakref.finalize(self, os.close, descriptor)
            self._held = descriptor, os.fstat(descriptor)

    def release(self) -> None:
        if self._held is not None:
            self._held = None
            self._close()

    def following(self, path: Path) -> os.PathLike[str]:
        """One of its paths, for an object that keeps it: it too follows the folder."""
        return _Following(self, path.name)

    def is_vacant(self) -> bool:
        """Whether a new run can be put here without mixing with anything."""
        if not self.path.is_dir():
            return not self.path.exists()
        names = {entry.name for entry in self.path.iterdir()} - _LITTER
        return all(name.startswith(".run.json.") for name in names)

    def others(self) -> list[Path]:
        """What lies in it besides the entries above."""
        own = {getattr(self, n) for n, each in vars(Folder).items() if isinstance(each, _Entry)}
        return [path for path in self.path.iterdir() if path not in own]

    def read_manifest(self) -> dict[str, Any]:
        """The contents of run.json. Anything but a run of a known format is refused."""
        if not self.manifest.is_file():
            if self.is_vacant():
                raise FileNotFoundError(f"there is no run in {self.path}")
            if not self.manifest.is_file():  # a run may have started just now
                raise FileExistsError(f"{self.path} holds something other than a paceline run")
        try:
            manifest: dict[str, Any] = json.loads(self.manifest.read_bytes())
            newer = manifest["format"] > FORMAT
            valid = newer or {"plan", "epochs", "versions"} <= manifest.keys()
        except (ValueError, KeyError, TypeError):
            valid = False
        if not valid:
            raise ValueError(f"{self.manifest} is corrupt, or was not written by paceline")
        if newer:
            raise ValueError(
                f"{self.path} has format {manifest['format']}, which is newer than format {FORMAT} "
                "that this paceline reads; upgrade paceline"
            )
        return migrate.manifest(manifest)

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        write_json(self.manifest, {**manifest, "format": FORMAT}, durable=True)

    def _is_at(self, path: Path) -> bool:
        try:
            return self._held is not None and os.path.samestat(os.stat(path), self._held[1])
        except (FileNotFoundError, NotADirectoryError):
            return False


class _Following(os.PathLike[str]):
    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name = folder, name

    def __fspath__(self) -> str:
        return os.path.join(self._folder.path, self._name)
