"""The rows and media of finished steps, on their way to the folder and to the followers."""

import threading
from contextlib import suppress
from itertools import chain
from typing import Any

from paceline.run.run_folder import RunFolder
from paceline.store import media_log, metrics
from paceline.store.checkpoints.index import Index
from paceline.store.files import read_json, retried
from paceline.store.folder import Folder
from paceline.store.media_log import Media
from paceline.store.metrics import Row
from paceline.store.metrics.log import MetricsLog
from paceline.timeline.not_exact import Warnings


def stored_rows(folder: Folder | None) -> list[Row]:
    return list(chain.from_iterable(metrics.read(folder.metrics))) if folder else []


class MetricsWriter:
    """With no folder, it keeps the rows in memory. Only `write_files` is for another thread."""

    def __init__(self, files: RunFolder) -> None:
        self._files = files
        self.latest: dict[str, float] = {}  # the last value of each metric
        self._log: MetricsLog | None = None
        self._media_log: media_log.Writer | None = None
        self._rows: list[Row] = []  # that are not in a file
        self._media: list[Media] = []  # likewise
        self._new_rows: list[Row] = []  # that the followers have not been given
        self._new_media: list[Media] = []  # likewise
        self._lock = threading.RLock()
        self._warnings = Warnings()

    def begin(self, index: Index) -> None:
        """The run goes on from this checkpoint: truncate the files from its step on."""
        step, self.latest = index["step"], dict(index["metrics"])
        if self._files.held is None:
            return
        folder = self._files.held.folder
        if not self._log and (report := read_json(folder.status)).get("next_step") == step:
            self.latest = report.get("metrics", self.latest)  # with those from after the loop
        with self._lock:
            self._log = retried(lambda: MetricsLog(folder, step))
            self._media_log = retried(lambda: media_log.Writer(folder, step))
        logged, last = index["logged"], self._log.last_step
        if logged is not None and (last is None or last < logged):
            self._warnings.once(
                "gap",
                f"{folder.metrics} lacks the steps from {0 if last is None else last + 1} to "
                f"{logged}, which were logged before the checkpoint; if the folder was copied "
                "while its run was live, copy that file again",
                UserWarning,
            )

    def add(self, rows: list[Row], media: list[Media]) -> None:
        with self._lock:
            rows = metrics.extend(self._rows, rows)
            for row in rows:
                self.latest.update(row)
            if rows:
                del self.latest["step"], self.latest["epoch"]
            if self._files.folder is None:
                metrics.extend(self._new_rows, rows)
                self._new_media += media
            else:
                self._media += media

    def write(self, *, at_once: bool = False) -> None:
        """Write what waits, as far as the disk allows, and tell the followers."""
        with self._files.tolerating("the metrics", at_once=at_once):
            retried(self._write_rows) if at_once else self._write_rows()
        with self._files.tolerating("what was shown", at_once=at_once):
            self._write_media()
        with self._lock:
            rows, media = self._new_rows, self._new_media
            self._new_rows, self._new_media = [], []
        if rows or media:
            self._files.followers.write(rows, media)

    def write_files(self) -> None:
        """While the loop is in a long step. It will meet any error itself."""
        with suppress(OSError):
            self._write_rows()
            self._write_media()

    def flush(self) -> dict[str, Any]:
        """Write every row, or raise. Return what a checkpoint notes of the metrics."""
        retried(self._write_rows)
        self.write()
        return {"logged": self._log and self._log.last_step, "metrics": dict(self.latest)}

    def finish(self) -> None:
        """Write what has failed so far, and bring metrics.csv up to date."""
        self.write(at_once=True)
        if self._log is not None:
            with self._files.tolerating("metrics.csv", at_once=True):
                retried(self._log.export)

    def rows(self) -> list[Row]:
        """All of them, written or not."""
        with self._lock:
            metrics.extend(
                rows := stored_rows(self._files.folder), [dict(row) for row in self._rows]
            )
        return rows

    def _write_rows(self) -> None:
        with self._lock:
            if self._log is not None and self._rows:
                metrics.extend(self._new_rows, self._log.append(self._rows))
                self._rows = []

    def _write_media(self) -> None:
        with self._lock:
            while self._media and self._media_log is not None:
                self._media_log.append(self._media[0])
                self._new_media.append(self._media.pop(0))
