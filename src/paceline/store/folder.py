"""Where things lie in a run folder, and whether a folder is one."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.store.files import write_json

FORMAT = 1

PathLike = str | os.PathLike[str]

_LITTER = {".DS_Store", "Thumbs.db", "lost+found", "lock"}


@dataclass(frozen=True)
class Folder:
    """The paths of one run."""

    path: Path

    @staticmethod
    def at(path: PathLike) -> "Folder":
        """The folder at this path, wherever the process moves later."""
        return Folder(Path(path).expanduser().absolute())

    @property
    def manifest(self) -> Path:
        return self.path / "run.json"

    @property
    def status(self) -> Path:
        return self.path / "status.json"

    @property
    def journal(self) -> Path:
        return self.path / "journal.jsonl"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def csv(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def columns(self) -> Path:
        return self.path / "columns"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def snapshots(self) -> Path:
        return self.path / "snapshots"

    @property
    def commands(self) -> Path:
        return self.path / "commands"

    @property
    def lock(self) -> Path:
        return self.path / "lock"

    def is_vacant(self) -> bool:
        """Whether a new run can be put here without mixing with anything."""
        if not self.path.is_dir():
            return not self.path.exists()
        names = {entry.name for entry in self.path.iterdir()} - _LITTER
        return all(name.startswith(".run.json.") for name in names)

    def read_manifest(self) -> dict[str, Any]:
        """The contents of run.json. Anything but a run of a known format is refused."""
        if self.is_vacant():
            raise FileNotFoundError(f"there is no run in {self.path}")
        if not self.manifest.is_file():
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
        return manifest

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        write_json(self.manifest, {"format": FORMAT, **manifest}, durable=True)
