"""A run's folder as the process that holds its lock sees it, and where the run goes on from."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from paceline.store import arrays, checkpoints, journal, provenance
from paceline.store.checkpoints import CHANGES
from paceline.store.checkpoints.index import Index, blank
from paceline.store.files import read_json, retried
from paceline.store.folder import Folder
from paceline.store.journal import Journal
from paceline.store.steering import events, rewinding
from paceline.store.steering.events import Event, Rewound
from paceline.store.steering.in_force import Steering


@dataclass(frozen=True)
class Start:
    """Where a run goes on from, after a restart or a rewind."""

    checkpoint: checkpoints.Checkpoint | None = None
    index: Index = field(default_factory=blank)
    steering: Steering = field(default_factory=Steering)
    new_plan: bool = False  # whether the script's plan is another than the checkpoint's

    @property
    def path(self) -> Path | None:
        return self.checkpoint.path if self.checkpoint else None


def start_of(folder: Folder, history: list[Event]) -> Start:
    """The newest valid checkpoint. A run whose checkpoints are gone never starts afresh."""
    found = checkpoints.newest_valid(checkpoints.listed(folder))
    step = read_json(folder.status).get("checkpoint")
    if found is None and step is not None and not rewinding.is_restarting(history):
        raise FileNotFoundError(
            f"{folder.path} was saved at step {step}, but its checkpoints are gone; put them "
            "back, or use a new folder to start from step 0"
        )
    return _start_at(*found, history) if found else Start(steering=events.fold(history))


def likely_start(folder: Folder) -> Start:
    """The same for a mere look, which cannot afford to check a checkpoint's large files."""
    history = events.parsed(journal.read(folder.journal))
    for checkpoint in checkpoints.listed(folder):
        with suppress(ValueError, KeyError):
            return _start_at(checkpoint, checkpoints.read_index(checkpoint.path), history)
    return Start(steering=events.fold(history))


def _start_at(checkpoint: checkpoints.Checkpoint, index: Index, history: list[Event]) -> Start:
    changes = read_json(checkpoint.path / CHANGES)["changes"] if CHANGES in index["files"] else []
    return Start(checkpoint, index, events.fold(history, index["step"], index["settings"], changes))


class HeldFolder:
    """The one writer of the manifest and the journal. The caller holds the lock."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.manifest = folder, folder.read_manifest()
        # Of the events that are written from now on, only those that last are kept here.
        self.history = events.parsed(journal.read(folder.journal))
        self._journal = Journal(folder.following(folder.journal))
        self.finish_rewind()

    def claim(self, **fields: Any) -> None:
        """Nothing has refused the folder. Give it these fields, an id, and today's format."""
        self.manifest = {"id": os.urandom(8).hex()} | self.manifest | fields
        if self.manifest != retried(lambda: read_json(self.folder.manifest)):
            retried(lambda: self.folder.write_manifest(self.manifest))

    def amend(self, **fields: Any) -> None:
        """Change fields of the manifest."""
        if (manifest := self.manifest | fields) != self.manifest:
            retried(lambda: self.folder.write_manifest(manifest))
            self.manifest = manifest

    def commit(self, new: Sequence[Event]) -> None:
        """Journal what must survive a kill. If this raises, none of it was journalled."""
        self._journal.commit(*(event.as_entry() for event in new))
        self.history += new

    def note(self, new: Sequence[Event] = ()) -> None:
        """Journal what is only history. If this raises, the next call writes it."""
        for event in new:
            self._journal.note(event.as_entry())
        self._journal.flush()

    def stored(self, values: dict[str, Any]) -> dict[str, Any]:
        return retried(lambda: dict(arrays.stored(self.folder, values)))

    def arrays_needed(self) -> set[str]:
        """The files that are named by events that last."""
        return set(arrays.names([each.as_entry() for each in self.history if each.lasts]))

    def destination(self, latest: int, *, can_restart: bool = False) -> dict[str, Any]:
        find = partial(rewinding.destination, self.folder, self.history, can_restart=can_restart)
        return retried(lambda: find(latest))

    def finish_rewind(self) -> None:
        """Move the files of the last rewind, unless that has been done."""
        if (rewind := rewinding.unfinished(self.history)) is not None:
            retried(lambda: rewinding.set_aside(self.folder, rewind))
            retried(lambda: provenance.rewound(self.folder, rewind.to or 0))
            self.commit([Rewound(step=rewind.to or 0)])

    def start(self) -> Start:
        return retried(lambda: start_of(self.folder, self.history))
