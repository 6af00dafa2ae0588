"""A rewind on disk: later checkpoints and metrics move to abandoned/, where they can be inspected.

Its journal entry comes first and decides all. If a kill falls in between, the next process to open
the folder carries it out.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from paceline.store import checkpoints, journal, metrics
from paceline.store.checkpoints import Checkpoint, aliases
from paceline.store.checkpoints.writer import remove
from paceline.store.files import replacing, retried
from paceline.store.folder import Folder
from paceline.store.journal import Entry, Journal


def entry(
    folder: Folder, entries: list[Entry], step: int, target: Checkpoint, **details: object
) -> Entry:
    """The entry of a rewind from `step` to a checkpoint."""
    number = sum(each["event"] == "rewind" for each in entries) + 1
    newest = max(each.serial for each in checkpoints.listed(folder))
    return journal.entry(
        step,
        "rewind",
        to=target.step,
        serials=[target.serial, newest],
        kept_in=f"{number}-from-step-{target.step}",
        **details,
    )


def last_serial(entries: list[Entry]) -> int:
    """Of any save that has been set aside. No later one may have it again."""
    return max((each["serials"][1] for each in entries if each["event"] == "rewind"), default=0)


def complete(folder: Folder, entries: list[Entry], log: Journal) -> None:
    """Carry out the last rewind of these entries, unless that has been done."""
    last = next(
        (each for each in reversed(entries) if each["event"] in ("rewind", "rewound")), None
    )
    if last is not None and last["event"] == "rewind":
        retried(lambda: _set_aside(folder, last))
        log.commit(done := journal.entry(last["to"], "rewound"))
        entries.append(done)


def _set_aside(folder: Folder, rewind: Entry) -> None:
    target, aside = (
        (rewind["to"], rewind["serials"][0]),
        folder.abandoned / Path(rewind["kept_in"]).name,
    )
    folder.abandoned.mkdir(exist_ok=True)
    aside.mkdir(exist_ok=True)
    for log in (folder.metrics, folder.shown_index):
        if log.exists() and not (aside / log.name).exists():
            with open(log, "rb") as rows, replacing(aside / log.name, binary=True) as copy:
                rows.seek(metrics.offset_of(rows, rewind["to"]))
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
