"""What rank 0 writes besides checkpoints: the lock, manifest, journal, metrics and status.

Only a failure to save may end a run. Whatever else cannot be written is kept, and tried again.
"""

import errno
import os
import platform
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch

from paceline.followers.mirror import Mirror
from paceline.run import opening
from paceline.run.reporting.sinks import Sinks
from paceline.run.run_state import Start
from paceline.store import arrays, checkpoints, configs, journal, metrics, rewinding, shown
from paceline.store.checkpoints import Checkpoint
from paceline.store.checkpoints.writer import CheckpointWriter
from paceline.store.commands import CommandDir
from paceline.store.configs import Config
from paceline.store.files import read_json, retried, write_json
from paceline.store.folder import Folder, FolderGone
from paceline.store.journal import Entry
from paceline.store.lock import Lock
from paceline.store.metrics import Row
from paceline.store.metrics.log import MetricsLog
from paceline.store.version import __version__
from paceline.timeline.not_exact import Warnings

_PATIENCE = 2.0  # seconds for which a file may fail to be written before a warning says so


class FolderWriter:
    """With no folder, it keeps the metrics in memory and nothing else."""

    def __init__(
        self, folder: Folder | None, sinks: Sinks, mirror: Mirror | None, config: Config
    ) -> None:
        self.folder, self._sinks, self.mirror, self.config = folder, sinks, mirror, config
        self.checkpoints: CheckpointWriter | None = None
        self.commands: CommandDir | None = None
        self.latest: dict[str, float] = {}  # the last value of each metric
        self.read_only: OSError | None = None  # why the folder cannot be written
        self.journal_arrays: set[str] = set()  # the files of entries that apply again
        self._manifest: dict[str, Any] = {}
        self._holder: dict[str, Any] = {}
        self._resumed: Checkpoint | None = None
        self._journal: journal.Journal | None = None
        self._metrics: MetricsLog | None = None
        self._rows: list[Row] = []  # that are not in a file
        self._shown_writer: shown.Writer | None = None
        self._shown: list[shown.Shown] = []  # likewise
        self._warnings = Warnings()
        self._failing: dict[str, float] = {}  # since when

    def open(
        self, stack: ExitStack, manifest: dict[str, Any], accept: Callable[[Start, Any], Start]
    ) -> Start:
        """Lock the folder and find the checkpoint to go on from. A refusal changes nothing.

        `manifest` is that of a new run, and `accept(start, fingerprint)` checks an old one's plan.
        """
        self._sinks.open(self.folder, self.config, self._read)
        stack.callback(self._sinks.close)
        if (folder := self.folder) is None:
            return Start()
        if not folder.is_vacant():
            folder.read_manifest()
        self._lock(folder, stack)
        stack.callback(self._sinks.close)  # they write in the folder, so before it is unlocked
        if self.mirror is not None and not self.read_only:
            self.mirror.restore(manifest["plan"])
        if folder.is_vacant():
            folder.write_manifest({"id": os.urandom(8).hex(), **manifest, "versions": _versions()})
        self._manifest = folder.read_manifest()
        journal.check_known(entries := journal.read(folder.journal), folder.journal)
        if not self.read_only:
            self._journal = journal.Journal(folder.following(folder.journal))
            rewinding.complete(folder, entries, self._journal)
        found = opening.newest(folder)
        self._resumed = found[0] if found else None
        return accept(opening.start_at(found, entries), self._manifest["plan"])

    def _lock(self, folder: Folder, stack: ExitStack) -> None:
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            lock = Lock(folder)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS) or folder.is_vacant():
                raise
            error.add_note("A folder that is read-only can only load a run that has ended.")
            self.read_only = error
        else:
            stack.callback(lock.release)
            self._holder = lock.holder

    def begin(self, start: Start) -> None:
        """The state is loaded, so the run will go on: truncate the metrics from its step on."""
        step, folder = start.index.get("step", 0), self.folder
        self.latest = start.index.get("metrics", {})
        if folder is None:
            self._sinks.begin(step, None)
        if folder is None or self.read_only:
            return
        if not self._metrics and (report := read_json(folder.status)).get("next_step") == step:
            self.latest = report.get("metrics", {})  # it may have more, from after the loop
        serial = rewinding.last_serial(start.entries)
        self.checkpoints = retried(lambda: CheckpointWriter(folder, self._resumed, serial))
        self._metrics = retried(lambda: MetricsLog(folder, step))
        self._shown_writer = retried(lambda: shown.Writer(folder, step))
        if self._sinks.need_an_id and "id" not in self._manifest:  # as in a fork
            self.amend_manifest(id=os.urandom(8).hex())
        self._sinks.begin(step, self._manifest.get("id"))
        self._holder["started"] = time.time()
        self.journal_arrays = set(arrays.names(list(filter(_applies_again, start.entries))))
        self.commands = self.commands or CommandDir(
            folder.following(folder.commands), self._holder["token"]
        )
        logged, last = start.index.get("logged"), self._metrics.last_step
        if logged is not None and (last is None or last < logged):
            self._warnings.once(
                "gap",
                f"{folder.metrics} lacks the steps from {0 if last is None else last + 1} to "
                f"{logged}, which were logged before the checkpoint; if the folder was copied "
                "while its run was live, copy that file again",
                UserWarning,
            )

    def record_config(self, start: Start, *, live: bool, reopen: bool) -> None:
        """Keep the config that the run began with, unless the user has said that it changes."""
        if (folder := self.folder) is None:
            return
        old, step = configs.read(folder), start.index.get("step", 0)
        changes = configs.changes(old, self.config) if step else ""
        events = [entry["event"] for entry in start.entries]
        is_new_branch = "fork" in events and "start" not in events[events.index("fork") :]
        if adopts := bool(self.config) and live and (reopen or is_new_branch or not changes):
            if self.config != old:
                retried(lambda: write_json(folder.hyperparameters, self.config, durable=True))
        else:
            self.config = self._sinks.run.config = old or self.config
        if changes:
            self._warnings.once("config", opening.other_config(changes, step, live, adopts))

    def rewind(self, step: int, latest: int, **details: Any) -> Start:
        """Set aside all that follows the newest checkpoint up to `latest`, and go on from that."""
        folder, log = self.folder, self._journal
        assert folder is not None and log is not None
        self.flush()
        found = retried(lambda: checkpoints.at_or_before(folder, latest))
        entries = retried(lambda: journal.read(folder.journal))
        self.commit(
            entry := retried(lambda: rewinding.entry(folder, entries, step, found[0], **details))
        )
        rewinding.complete(folder, entries := [*entries, entry], log)
        self._resumed = found[0]
        return retried(lambda: opening.start_at(found, entries))

    def note(self, step: int, event: str, **details: Any) -> None:
        """Add to the history in the journal."""
        if self._journal is not None:
            self._journal.note(journal.entry(step, event, **details))
            with self.tolerating("the journal"):
                self._journal.flush()

    def commit(self, entry: Entry) -> None:
        """Journal what must survive a kill. If this raises, it was not journalled."""
        if self._journal is not None:
            if entry["event"] not in ("set", "reopen"):
                self.amend_manifest(format=2)
            self._journal.commit(entry)
            self.journal_arrays.update(arrays.names(entry))
            self.wake_mirror()

    def stored(self, values: dict[str, Any]) -> dict[str, Any]:
        """A change or a skip as the journal holds it, with its arrays in files."""
        if (folder := self.folder) is None:
            return values
        self.amend_manifest(format=2)
        return retried(lambda: dict(arrays.stored(folder, values)))

    def amend_manifest(self, **fields: Any) -> dict[str, Any]:
        """Say what these fields were before."""
        before = {name: self._manifest.get(name) for name in fields}
        if (folder := self.folder) is not None and self._journal is not None and before != fields:
            retried(lambda: folder.write_manifest(folder.read_manifest() | fields))
            self._manifest |= fields
        return before

    def began_with(self) -> str:
        """The version of paceline that began the run."""
        return str(self._manifest.get("versions", {}).get("paceline", __version__))

    def manifest(self, *names: str) -> dict[str, Any]:
        return {name: self._manifest[name] for name in names}

    def write(self, rows: list[Row]) -> None:
        rows = metrics.extend(self._rows, rows)
        for row in rows:
            self.latest.update(row)
        if rows:
            del self.latest["step"], self.latest["epoch"]
        if self.folder is None:
            self._sinks.write(rows)
        elif self._rows:
            with self.tolerating("the metrics"):
                self._write_rows()

    def show(self, items: list[shown.Shown]) -> None:
        self._sinks.show(items)
        if self.folder is not None:
            self._shown += items
            self._write_shown()

    def _write_shown(self, *, at_once: bool = False) -> None:
        with self.tolerating("what was shown", at_once=at_once):
            while self._shown and self._shown_writer is not None:
                self._shown_writer.append(self._shown[0])
                del self._shown[0]

    def flush(self) -> dict[str, Any]:
        """Write all that waits, or raise. Return what a checkpoint notes of the metrics."""
        if self.read_only:
            raise self.read_only
        if self._metrics is None or self._journal is None:
            return {}
        retried(self._write_rows)
        with self.tolerating("the note of what the sinks lack"):
            self._sinks.before_checkpoint()
        self._write_shown()
        with self.tolerating("the journal"):
            self._journal.flush()
        return {"logged": self._metrics.last_step, "metrics": dict(self.latest)}

    def _write_rows(self) -> None:
        if self._metrics is not None:
            rows, self._rows = self._metrics.append(self._rows), []
            self._sinks.write(rows)

    def _read(self, since: int) -> Iterator[list[Row]]:
        """The rows that the sinks have been given, from a step on."""
        if self.folder is not None:
            return metrics.read(self.folder.metrics, since)
        first = bisect_left(self._rows, since, key=lambda row: row["step"])
        return (self._rows[at : at + 100] for at in range(first, len(self._rows), 100))

    def rows(self) -> list[Row]:
        written = chain.from_iterable(metrics.read(self.folder.metrics)) if self.folder else ()
        metrics.extend(rows := list(written), [dict(row) for row in self._rows])
        return rows

    def report(self, report: dict[str, Any]) -> None:
        self._sinks.note_status(report["status"], report["reason"])
        self._sinks.tend()
        if self.folder is not None and self._metrics is not None:
            report = {**report, "mirror": self.mirror and self.mirror.status(), **self._holder}
            with self.tolerating("the status"):
                if not self.folder.manifest.exists():  # or this file would get in the way of rm -r
                    raise FolderGone(f"the run's folder {self.folder.path} is being deleted")
                write_json(self.folder.status, {**report, "updated": time.time()})

    def finish(self) -> None:
        """Bring metrics.csv up to date, and write what has failed so far."""
        if self._metrics is not None and self._journal is not None:
            self._write_shown(at_once=True)
            for name, write in (
                ("the metrics", self._write_rows),
                ("the journal", self._journal.flush),
                ("metrics.csv", self._metrics.export),
                ("an answer to a command", self.commands.flush if self.commands else list),
            ):
                with self.tolerating(name, at_once=True):
                    retried(write)

    def wake_mirror(self) -> None:
        if self.mirror is not None and self._metrics is not None:
            self.mirror.wake()

    @contextmanager
    def tolerating(self, name: str, *, at_once: bool = False) -> Iterator[None]:
        """Training goes on after an OSError in the block, with a warning if it lasts."""
        try:
            yield
        except FolderGone as error:  # it can never save again
            if self.mirror is not None:
                error.add_note("Start the run again, and it is restored from its mirror.")
            raise
        except OSError as error:
            now = time.monotonic()
            if now - self._failing.setdefault(name, now) >= _PATIENCE or at_once:
                text = f"{name} of the run cannot be written or read ({error}); training goes on"
                self._warnings.once(name, text, UserWarning)
        else:
            self._failing.pop(name, None)


def _applies_again(entry: Entry) -> bool:
    return entry["event"] == "skip" or journal.applies_again(entry)


def _versions() -> dict[str, str]:
    return {
        "paceline": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
    }
