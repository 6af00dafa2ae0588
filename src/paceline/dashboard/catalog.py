"""The runs in a folder, by name, and nothing outside that folder."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.store.control import Control

_DEEPEST = 5  # folders below the root; a data set that lies beside the runs is not searched through
_USED = ("run.json", "status.json", "journal.jsonl", "metrics.jsonl", "columns", "lock", "commands")
_SAVED = ("checkpoints", "snapshots")


class Catalog:
    """A run's name is its path from the root, which is "." for the root itself."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()

    def open(self, name: str) -> Control:
        """The run of this name. Symlinks are checked every time, as they can change."""
        path = self._root / name
        if not (self._holds(path) and os.path.lexists(path / "run.json")):
            raise FileNotFoundError(f"there is no run named {name!r} in this folder")
        for file in _USED:
            if not self._holds(path / file):
                raise PermissionError(
                    f"{file} of {name!r} is a link that leaves this folder; "
                    "start the dashboard on a folder that holds both"
                )
        return Control(path.resolve())

    def overview(self) -> dict[str, Any]:
        """A short status of each run."""
        names = [path.relative_to(self._root).as_posix() for path in _runs_in(self._root, _DEEPEST)]
        return {"folder": self._root.name, "runs": [self._brief(name) for name in names]}

    def details(self, name: str) -> dict[str, Any]:
        """All that the page shows of a run, except its curves."""
        control = self.open(name)
        status, journal = control.status(), control.journal()
        parents = [control.path / entry["parent"] for entry in journal if "parent" in entry]
        return {
            "name": name,
            "parent": self._name_of(parents[-1]) if parents else None,
            "status": status,
            "journal": journal,
            "epochs": control.epochs(),
            "checkpoints": [
                {"step": saved.step, "name": saved.name, "snapshot": saved.snapshot}
                for saved in control.checkpoints()
                if self._holds(saved.path / "checkpoint.json")
            ],
        }

    def _brief(self, name: str) -> dict[str, Any]:
        try:
            status = self.open(name).status()
        except (OSError, ValueError):  # it must not hide the others; `details` says what is wrong
            return {"name": name, "status": "unreadable"}
        facts = ("status", "next_step", "total_steps", "updated")
        return {"name": name} | {fact: getattr(status, fact) for fact in facts}

    def _name_of(self, path: Path) -> str | None:
        if not (self._holds(path) and (path / "run.json").is_file()):
            return None
        return path.resolve().relative_to(self._root).as_posix()

    def _holds(self, path: Path) -> bool:
        # Unlike Path.resolve, this takes a loop of links without raising.
        return Path(os.path.realpath(path)).is_relative_to(self._root)


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    """Skips symlinks and hidden folders, which include forks that are still being written."""
    try:
        with os.scandir(folder) as entries:
            is_folder = {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
    except OSError:
        return  # deleted meanwhile, or not readable
    if is_run := "run.json" in is_folder:
        yield folder
    for name in sorted(filter(is_folder.get, is_folder)):
        if depth and not name.startswith(".") and not (is_run and name in _SAVED):
            yield from _runs_in(folder / name, depth - 1)
