"""Starting anew in a folder that has a run: the old one is renamed, and never deleted."""

import re
from itertools import count
from pathlib import Path

from paceline.store.folder import Folder
from paceline.store.lock import Lock


def move_aside(path: Path) -> Path:
    """Rename runs/a to runs/a.old-1, or the next number that is free. A live run is refused."""
    path = path.resolve()  # a link must keep leading to the new run
    if Path.cwd().is_relative_to(path):
        raise ValueError(f"cannot restart: {path} holds the current directory, so it cannot move")
    Lock(Folder(path), takes_commands=False).release()
    names = (path.with_name(f"{path.name}.old-{number}") for number in count(1))
    aside = next(name for name in names if not name.exists())
    try:
        path.rename(aside)
    except OSError as error:
        error.add_note("The old run could not be moved aside to restart; use another folder.")
        raise
    path.mkdir(exist_ok=True)
    return aside


def is_moved_aside(path: Path) -> bool:
    return bool(re.fullmatch(r".+\.old-\d+", path.name))
