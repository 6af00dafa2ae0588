"""The runs below a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from paceline.store.text import natural

_DEEPEST = 5  # folders below the root; a data set that lies beside the runs is not searched through
# The folders of a run's own, which hold no runs.
_OWN = ("checkpoints", "snapshots", "superseded", "abandoned", "columns", "commands", "shown")


def runs_in(folder: Path, depth: int = _DEEPEST) -> Iterator[Path]:
    """Skips symlinks and hidden folders, which include forks that are still being written."""
    try:
        with os.scandir(folder) as entries:
            is_folder = {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
    except OSError:
        return  # deleted meanwhile, or not readable
    if is_run := "run.json" in is_folder:
        yield folder
    for name in sorted(filter(is_folder.get, is_folder), key=natural):
        if depth and not name.startswith(".") and not (is_run and name in _OWN):
            yield from runs_in(folder / name, depth - 1)
