"""The runs in a folder, by name, and nothing outside that folder."""

import os
import threading
from itertools import filterfalse
from pathlib import Path
from typing import Any

from paceline.dashboard.run_view import RunView
from paceline.dashboard.texts import Verbatim
from paceline.store.finding import runs_in

_MOST_VALUES = 2**25  # logged values that stay in memory, at 16 bytes each
# These must lie within the root. Anything else that does not, such as checkpoints, is left out.
_USED = {"run.json", "status.json", "journal.jsonl", "metrics.jsonl", "columns", "lock", "commands"}
_USED |= {"shown.jsonl", "times.jsonl", "provenance.json", "sources.json"}


class Catalog:
    """A run's name is its path from the root, which is "." for the root itself."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._views: dict[Path, RunView] = {}  # the one that was used last comes last
        self._lock = threading.Lock()

    def names(self) -> list[str]:
        return [path.relative_to(self.root).as_posix() for path in runs_in(self.root)]

    def open(self, name: str) -> RunView:
        """The run of this name. Symlinks are checked every time, as they can change."""
        path = Path(os.path.realpath(self.root / name))
        if not (path.is_relative_to(self.root) and os.path.lexists(path / "run.json")):
            raise FileNotFoundError(f"there is no run named {name!r} in this folder")
        with os.scandir(path) as entries:
            links = [entry.name for entry in entries if entry.is_symlink()]
        self.check_holds(*(path / file for file in links if file in _USED))
        with self._lock:
            run = self._views.pop(path) if path in self._views else RunView(path)
            self._views[path] = run
        return run

    def check_holds(self, *paths: Path) -> None:
        for path in filterfalse(self.holds, paths):
            raise PermissionError(
                f"{path.relative_to(self.root)} is a link that leaves this folder; "
                "start the dashboard on a folder that holds both"
            )

    def trim(self) -> None:
        """Forget the runs that were used longest ago, if their metrics take too much memory."""
        with self._lock:
            values = sum(run.metrics.size for run in self._views.values())
            while values > _MOST_VALUES and len(self._views) > 1:
                values -= self._views.pop(next(iter(self._views))).metrics.size

    def parent_of(self, run: RunView, origin: dict[str, Any] | None) -> Verbatim | None:
        """The name of the run that this one was forked or replayed from, if that is here too."""
        path = run.control.path / (origin["parent"] if origin else "")
        if not (origin and self.holds(path) and (path / "run.json").is_file()):
            return None
        return Verbatim(path.resolve().relative_to(self.root).as_posix())

    def checkpoints_of(self, run: RunView) -> list[dict[str, Any]]:
        return [
            {"step": saved.step, "name": saved.name, "snapshot": saved.snapshot}
            for saved in run.control.checkpoints()
            if self.holds(saved.path / "checkpoint.json")
        ]

    def config_of(self, run: RunView) -> dict[str, Any]:
        links = filter(os.path.islink, (run.folder.config, run.folder.hyperparameters))
        return run.control.config() if all(map(self.holds, links)) else {}

    def image_in(self, directory: Path, file: str) -> Path:
        path = directory / file
        if not (
            path.name == file and file.endswith(".png") and self.holds(path) and path.is_file()
        ):
            raise FileNotFoundError(f"the run has no image {file!r} in this folder")
        return path

    def holds(self, path: Path) -> bool:
        # Unlike Path.resolve, this takes a loop of links without raising.
        return Path(os.path.realpath(path)).is_relative_to(self.root)
