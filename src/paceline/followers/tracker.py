"""Sending a run's rows, texts and images from its folder to TensorBoard, MLflow or W&B."""

import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from heapq import merge
from itertools import chain, groupby, islice, takewhile
from typing import Any, Protocol, runtime_checkable

from paceline.followers.task import News, Progress
from paceline.store import media_log, metrics
from paceline.store.folder import Folder
from paceline.store.metrics import Row
from paceline.store.secrets import masked
from paceline.timeline.not_exact import Warnings

_BATCH = 500  # rows


@dataclass
class RunInfo:
    """What a tracker's sink knows of its run. The defaults are for one that is called by hand."""

    id: str = field(default_factory=lambda: os.urandom(8).hex())
    name: str | None = None
    folder: Folder | None = None
    config: dict[str, Any] = field(default_factory=dict)
    status: str = "running"
    warn: Callable[[str, str], None] = field(
        default_factory=lambda: partial(Warnings().once, category=UserWarning)
    )


@runtime_checkable
class Tracker(Protocol):
    """One of paceline's own sinks. It can be offered a step again, and keeps it once."""

    def _attach(self, run: RunInfo, start: int) -> int:
        """Find the tracker's run, and return the step from which it wants the folder's rows.

        It comes before the first write, after a rewind and after a failure. The steps from `start`
        on may have been made again since the tracker got them.
        """

    def write(self, rows: list[Row]) -> None: ...

    def _show(self, item: media_log.Media) -> None: ...

    def close(self) -> None: ...


class TrackerFollower:
    """Keeps one tracker level with the folder."""

    def __init__(self, sink: Tracker, run: RunInfo) -> None:
        assert run.folder is not None
        self.name, self.folder, self.progress = masked(repr(sink)), run.folder, Progress()
        self._sink, self._run = sink, run
        self._starts = 0  # how many of the run's starts the tracker knows of
        self._next: int | None = None  # the first step that may have something unsent
        self._is_attached = False
        self._sent: set[str] = set()  # what has been sent of that step

    def catch_up(self, news: News) -> bool:
        if news == self.progress.level_with:
            return False
        if (unseen := news.starts[self._starts :]) or not self._is_attached:
            self._run.warn = self.progress.warn
            start = min(unseen if self._next is None else (*unseen, self._next))
            self._next, self._sent = self._sink._attach(self._run, start), set()
            self._starts, self._is_attached = len(news.starts), True
        if self._send(self._next or 0, news.until):
            return True
        if news.ending:
            self._run.status = news.ending
            self._sink.close()
        self.progress.level_with = news
        return False

    def note_failure(self, error: Exception, news: News) -> None:
        text = traceback.format_exception_only(error)[0].strip()
        self.progress.error = masked(text, url=getattr(self._sink, "_uri", ""))
        self.progress.is_done, self._is_attached = news.ending is not None, False
        if not news.ending:
            text = f"{self.name} failed, and will be tried again: {self.progress.error}"
            self.progress.warn("failed", text)

    def _send(self, first: int, last: int) -> bool:
        """Send a batch of these steps, and say whether there may be more."""
        rows = chain.from_iterable(metrics.read(self.folder.metrics, first))
        batch = list(islice(takewhile(lambda row: row["step"] <= last, rows), _BATCH))
        if has_more := len(batch) == _BATCH:
            last = batch[-1]["step"]
        media = [entry for entry in media_log.read(self.folder, first) if entry["step"] <= last]
        # In the order of the steps, for W&B takes nothing for a step before its latest.
        items = list(merge(((True, row) for row in batch), ((False, m) for m in media), key=_step))
        unsent = (item for item in items if _step(item) > first or repr(item) not in self._sent)
        for are_rows, group in groupby(unsent, key=lambda item: item[0]):
            if are_rows:
                self._sink.write([dict(row) for _, row in group])
            else:
                for _, entry in group:
                    self._sink._show(media_log.load(self.folder, entry))
        if items:
            self._next = _step(items[-1])
            self._sent = {repr(item) for item in items if _step(item) == self._next}
        return has_more


def _step(item: tuple[bool, Row]) -> int:
    return int(item[1]["step"])
