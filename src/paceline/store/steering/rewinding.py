"""A rewind on disk: later checkpoints and metrics move to abandoned/, where they can be inspected.

Its journal entry comes first and decides all. If a kill falls in between, the next process to open
the folder carries it out.
"""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.store import checkpoints, metrics
from paceline.store.checkpoints import aliases
from paceline.store.checkpoints.writer import remove
from paceline.store.files import replacing
from paceline.store.folder import Folder
from paceline.store.steering.events import Event, Rewind, Rewound, Started

NO_CHECKPOINT = -1  # in the place of a serial


def destination(
    folder: Folder, events: list[Event], latest: int, *, can_restart: bool
) -> dict[str, Any]:
    """The fields of a rewind to the newest valid checkpoint up to this step.

    A run whose script is yet to start needs no checkpoint to go back to step 0.
    """
    saved = checkpoints.listed(folder)
    to, serial = 0, NO_CHECKPOINT
    if latest or not can_restart or any(each.step == 0 for each in saved):
        to, serial = checkpoints.at_or_before(folder, latest)[0].order
    number = sum(isinstance(each, Rewind) for each in events) + 1
    newest = max((each.serial for each in saved), default=0)
    return {"to": to, "serials": [serial, newest], "kept_in": f"{number}-from-step-{to}"}


def is_restarting(events: list[Event]) -> bool:
    """Whether a rewind has set every checkpoint aside, and the run has not started since."""
    last = next((each for each in reversed(events) if isinstance(each, Rewind | Started)), None)
    return isinstance(last, Rewind) and NO_CHECKPOINT in (last.serials or ())


def last_serial(events: list[Event]) -> int:
    """Of any save that has been set aside. No later one may have it again."""
    return max((e.serials[1] for e in events if isinstance(e, Rewind) and e.serials), default=0)


def unfinished(events: list[Event]) -> Rewind | None:
    """The last rewind, unless its files have been moved."""
    last = next((each for each in reversed(events) if isinstance(each, Rewind | Rewound)), None)
    return last if isinstance(last, Rewind) else None


def set_aside(folder: Folder, rewind: Rewind) -> None:
    """It can be called again after a failure."""
    assert rewind.to is not None and rewind.serials and rewind.kept_in
    target, aside = (rewind.to, rewind.serials[0]), folder.abandoned / Path(rewind.kept_in).name
    folder.abandoned.mkdir(exist_ok=True)
    aside.mkdir(exist_ok=True)
    for log in (folder.metrics, folder.media_index):
        if log.exists() and not (aside / log.name).exists():
            with open(log, "rb") as rows, replacing(aside / log.name, binary=True) as copy:
                rows.seek(metrics.offset_of(rows, rewind.to))
                shutil.copyfileobj(rows, copy)
    # Moving one away can uncover the one that it had replaced.
    while later := [each for each in checkpoints.stored(folder) if each.order > target]:
        for each in later:
            (kind := aside / each.path.parent.name).mkdir(exist_ok=True)
            each.path.rename(kind / each.path.name)
    for earlier in checkpoints.superseded(folder):
        named = checkpoints.path_for(folder, earlier.step, earlier.name)
        if earlier.order > target:
            remove(earlier.path)
        elif not named.exists():
            earlier.path.rename(named)
    with suppress(OSError):  # it is not empty
        folder.superseded.rmdir()
    aliases.link(folder)
