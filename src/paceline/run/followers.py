"""What a run tells its sinks and its mirror."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from paceline.data import generators
from paceline.followers.mirror import Mirror
from paceline.run.reporting.sinks import Sink, Sinks
from paceline.store import metrics
from paceline.store.configs import Config
from paceline.store.folder import Folder
from paceline.store.metrics import Row
from paceline.store.shown import Shown

__all__ = ["Followers", "Sink"]


class Followers:
    """Every rank makes one, which checks the arguments. Only rank 0 calls `restore` and `begin`."""

    def __init__(
        self, sinks: Iterable[Sink], mirror: str | None, folder: Folder | None, keep: int | None
    ) -> None:
        if mirror is not None and folder is None:
            raise ValueError("mirror copies the run's folder, and path is None; give a local path")
        self._folder, self._sinks = folder, Sinks(sinks)
        self._mirror = None if mirror is None or folder is None else Mirror(mirror, folder, keep)
        self._rows: list[Row] = []
        self._has_begun = False

    def mirror_has_run(self) -> bool:
        """Whether a start in an empty folder would restore one."""
        with generators.kept():
            return self._mirror is not None and self._mirror.has_run()

    def restore(self, fingerprint: dict[str, Any], config: Config, *, reopen: bool) -> None:
        """The folder is locked, and may be empty. Bring it up to the mirror if that is ahead."""
        if self._mirror is not None:
            with generators.kept():
                self._mirror.restore(fingerprint)

    def begin(self, step: int, config: Config) -> None:
        """The run goes on from this step, at its start or after a rewind. Later rows are gone."""
        if not self._has_begun:
            self._sinks.open(self._folder, config, self._read)
        self._sinks.begin(step, self._folder and self._folder.read_manifest().get("id"))
        self._has_begun = True
        self.saved()

    def write(self, rows: list[Row], shown: Sequence[Shown] = ()) -> None:
        """These are in the folder now, and no checkpoint covers them yet."""
        if self._has_begun:
            metrics.extend(self._rows, [] if self._folder else rows)
            self._sinks.write(rows)
            self._sinks.show(list(shown))
            self._sinks.before_checkpoint()

    def saved(self) -> None:
        """A checkpoint or a change has been written. It may be called from any thread."""
        if self._has_begun and self._mirror is not None:
            self._mirror.wake()

    def status(self) -> dict[str, Any]:
        """Entries for status.json. It also gives the warnings that are due."""
        self._sinks.tend()
        return {"mirror": self._mirror.status() if self._mirror else None}

    def close(self, status: str, *, hurry: bool) -> None:
        """The run has ended with this status. `hurry` says that a signal has ended it."""
        if self._has_begun:
            self._has_begun = False
            self._sinks.note_status(status, "SIGTERM" if hurry else None)
            self._sinks.close()
            if self._mirror is not None:
                self._mirror.close()

    def _read(self, since: int) -> Iterator[list[Row]]:
        if self._folder is not None:
            return metrics.read(self._folder.metrics, since)
        return iter([[row for row in self._rows if row["step"] >= since]])
