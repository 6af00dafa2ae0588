"""The run's folder as every rank sees it. Only rank 0 holds it, and writes.

Only a failure to save may end a run. Whatever else cannot be written is kept, and tried again.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from paceline.distributed.ranks import Ranks
from paceline.run.followers import Followers
from paceline.store.folder import Folder, FolderGone
from paceline.store.lock import Lock
from paceline.store.steering.events import Event
from paceline.store.steering.held import HeldFolder
from paceline.timeline.not_exact import Warnings

_PATIENCE = 2.0  # seconds for which a file may fail to be written before a warning says so


class RunFolder:
    """`record` and `stored` are collectives."""

    def __init__(self, folder: Folder | None, ranks: Ranks, followers: Followers) -> None:
        self.folder, self.followers, self._ranks = folder, followers, ranks
        self.lock: Lock | None = None
        self.held: HeldFolder | None = None  # on rank 0, if the folder can be written
        self.read_only: OSError | None = None  # why it cannot
        self._warnings = Warnings()
        self._failing: dict[str, float] = {}  # since when

    @property
    def is_writable(self) -> bool:
        """By this rank."""
        return self.held is not None

    def check(self) -> None:
        """Raise unless this process may write the folder, if it is the one that should."""
        if self.read_only:
            raise self.read_only
        if self.lock is not None:
            self.lock.check()

    def record(self, events: Sequence[Event]) -> None:
        """Write to the journal. If events that last cannot be written, every rank raises."""
        if any(event.lasts for event in events):
            self._ranks.first(lambda: self.held.commit(events) if self.held else None)
            self.followers.saved()
        else:
            self.note(events)

    def note(self, events: Sequence[Event] = (), *, at_once: bool = False) -> None:
        """Add to the history in the journal. It is no collective."""
        if self.held is not None:
            with self.tolerating("the journal", at_once=at_once):
                self.held.note(events)

    def stored(self, values: dict[str, Any]) -> dict[str, Any]:
        return self._ranks.first(lambda: self.held.stored(values) if self.held else values)

    @contextmanager
    def tolerating(self, name: str, *, at_once: bool = False) -> Iterator[None]:
        """Training goes on after an OSError in the block, with a warning if it lasts."""
        try:
            yield
        except FolderGone as error:  # it can never save again
            if self.followers.status()["mirror"] is not None:
                error.add_note("Start the run again, and it is restored from its mirror.")
            raise
        except OSError as error:
            now = time.monotonic()
            if now - self._failing.setdefault(name, now) >= _PATIENCE or at_once:
                text = f"{name} of the run cannot be written or read ({error}); training goes on"
                self._warnings.once(name, text, UserWarning)
        else:
            self._failing.pop(name, None)
