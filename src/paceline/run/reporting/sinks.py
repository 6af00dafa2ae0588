"""Copies of the metrics for other trackers, each written by a thread of its own."""

import signal
import sys
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Protocol

from paceline.run.reporting.sink_thread import Read, RunInfo, SinkThread
from paceline.run.steering.signals import Signals
from paceline.store.configs import Config
from paceline.store.files import read_json, write_json
from paceline.store.folder import Folder
from paceline.store.metrics import Row
from paceline.store.shown import Shown
from paceline.timeline.not_exact import Warnings

_UNSENT = "unsent.json"  # in the run's folder: the first step that each sink has still to get
_POLL = 0.002
_GRACE = 5.0  # seconds that the sinks get after preemption or Ctrl-C
_FIRST_WAIT, _WAIT_SHARE = 0.1, 0.01  # for checkpoints: so many seconds, and this share of the run


class Sink(Protocol):
    """Anything that wants a copy of the metrics. A `close` method is called if there is one.

    Both are called on a thread of the sink's own, unless it has the attribute `threaded = False`.
    """

    def write(self, rows: list[dict[str, Any]]) -> None:
        """Take rows in the order of their steps. One for an earlier step again replaces it."""


class Sinks:
    """A run's sinks, which only rank 0 opens. A tracker that is down must not cost the run."""

    def __init__(self, sinks: Iterable[Sink]) -> None:
        if not isinstance(sinks, Iterable) or isinstance(sinks, str) or hasattr(sinks, "write"):
            raise TypeError(f"sinks is {sinks!r}; it must be a list of sinks")
        self._given = list(sinks)
        for sink in self._given:
            if not hasattr(sink, "write"):
                raise TypeError(f"sinks holds {sink!r}, which has no method write(rows)")
        self._threads: dict[str, SinkThread] = {}
        self._notes: deque[tuple[str, str, type[Warning]]] = deque()  # for the loop's thread
        self._warnings = Warnings()
        self.run = RunInfo(warn=lambda *note: self._notes.append(note))
        self._rows: list[Row] = []
        self._shown: list[Shown] = []
        self._unsent: dict[str, Any] | None = None  # as in the file, once the run has begun
        self._is_signalled = False
        self._opened, self._waited = time.monotonic(), 0.0

    @property
    def need_an_id(self) -> bool:
        return any(thread.is_tracker for thread in self._threads.values())

    def open(self, folder: Folder | None, config: Config, read: Read) -> None:
        self.run.folder, self.run.config = folder, config
        for place, sink in enumerate(self._given):
            thread = SinkThread(sink, self.run, read, threaded=_can_be_threaded(sink))
            self._threads[f"{place} {type(sink).__name__}"] = thread

    def begin(self, step: int, run_id: str | None) -> None:
        """The run goes on from this step, at its start or after a rewind."""
        self.run.id = run_id or self.run.id
        lacks, folder = {}, self.run.folder
        if self._unsent is None and self._threads:
            lacks = self._unsent = read_json(folder.path / _UNSENT) if folder else {}
        for key, thread in self._threads.items():
            thread.begin(step, lacks.get(key))

    def write(self, rows: list[Row]) -> None:
        self._rows += rows if self._threads else []

    def show(self, items: list[Shown]) -> None:
        self._shown += items if self._threads else []

    def note_status(self, status: str, reason: str | None) -> None:
        self.run.status = status
        self._is_signalled = reason in signal.Signals.__members__

    def tend(self) -> None:
        """Between steps: pass on what has come, look after the threads, and give their warnings."""
        self._pass_on()
        for thread in self._threads.values():
            thread.tend()
        self._warn()

    def before_checkpoint(self) -> None:
        """A resume does not log again what a checkpoint covers, so note what has not arrived."""
        self.tend()
        began = time.monotonic()
        end = began + _FIRST_WAIT + _WAIT_SHARE * (began - self._opened) - self._waited
        end = min(end, began + _FIRST_WAIT)
        while not all(t.is_idle for t in self._threads.values()) and time.monotonic() < end:
            time.sleep(_POLL)
            self.tend()
        self._waited += time.monotonic() - began
        self._note_unsent()

    def close(self) -> None:
        """Wait until every sink has all and is closed, but not for one that hangs."""
        if not (waiting := [t for t in self._threads.values() if not t.is_closed]):
            return
        self._pass_on()
        for thread in waiting:
            thread.close()
        with Signals() as signals:
            self._wait_for(waiting, signals)
        for number in signals.take():  # they are meant for the run
            signal.raise_signal(number)
        with suppress(OSError):
            self._note_unsent()
        self._warn()

    def _wait_for(self, waiting: list[SinkThread], signals: Signals) -> None:
        end, say_at = float("inf"), time.monotonic() + _GRACE + 1
        while waiting := [thread for thread in waiting if not thread.is_closed]:
            now = time.monotonic()
            if self._is_signalled or signals.has_ending():
                end = min(end, now + _GRACE)
            if now > say_at:
                say_at = float("inf")
                print(f"paceline: waiting for {type(waiting[0].sink).__name__}", file=sys.stderr)
            for thread in waiting:
                if now > end or thread.hangs:
                    thread.abandon()
                else:
                    thread.tend()
            time.sleep(_POLL)

    def _pass_on(self) -> None:
        """All at once, so that each thread can put the rows and what is shown in one order."""
        rows, shown, self._rows, self._shown = self._rows, self._shown, [], []
        for thread in self._threads.values():
            thread.put(rows, shown)

    def _warn(self) -> None:
        while self._notes:
            self._warnings.once(*self._notes.popleft())

    def _note_unsent(self) -> None:
        """paceline's own sinks need no note: they ask their tracker."""
        steps = {key: t.first_waiting for key, t in self._threads.items() if not t.is_tracker}
        unsent = {key: step for key, step in steps.items() if step is not None}
        if (folder := self.run.folder) is not None and self._unsent not in (None, unsent):
            if unsent:
                write_json(folder.path / _UNSENT, unsent)
            else:
                (folder.path / _UNSENT).unlink(missing_ok=True)
            self._unsent = unsent


def _can_be_threaded(sink: Sink) -> bool:
    # `mlflow.log_metrics` on another thread would not see the active run, and start a new one.
    active_run = getattr(sys.modules.get("mlflow"), "active_run", lambda: None)
    return getattr(sink, "threaded", True) and (hasattr(sink, "_attach") or active_run() is None)
