"""Reporting how the run stands: status.json, run.json's outline, times.jsonl and the progress."""

import threading
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from paceline.run.reporting.metrics_writer import MetricsWriter
from paceline.run.reporting.progress import Forecast, Progress
from paceline.run.reporting.times import Times
from paceline.run.run_folder import RunFolder
from paceline.run.run_state import RunState
from paceline.store.files import write_json
from paceline.store.folder import FolderGone
from paceline.store.replays import ParentCheck
from paceline.store.secrets import masked
from paceline.store.steering import summary
from paceline.timeline.describe import outline
from paceline.timeline.timeline import Timeline

_OUTLINE = 2.0  # seconds between writes of the outline of a plan that keeps changing
_LONG_STEP = 0.6  # seconds, after which a thread writes what the earlier steps have left


class Reporter:
    """Silent on every rank but 0."""

    def __init__(
        self,
        current: RunState,
        files: RunFolder,
        metrics: MetricsWriter,
        *,
        speaks: bool,
        progress: bool,
    ) -> None:
        self._current, self._files, self._metrics, self._speaks = current, files, metrics, speaks
        self._forecast = Forecast()
        self._progress = Progress(shown=progress and speaks)
        # The folder's outline may be of changes that a fork, a replay or a kill has left behind.
        self._outlined: Timeline | None = None
        self._next_outline = 0.0
        self._times: Times | None = None
        folder = files.held.folder if files.held else None
        self._parent = ParentCheck(folder) if folder else None  # of a replay
        self._started = 0, 0.0  # after which load, and when
        self._written: dict[str, Any] = {}  # to status.json
        self._lock, self._is_closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._catch_up, name="paceline-status", daemon=True)
        if files.is_writable:
            self._thread.start()

    def say(self, text: str) -> None:
        if self._speaks:
            self._progress.say(masked(text))

    def close(self) -> None:
        """End the progress bar and the thread. The status can still be reported."""
        self._progress.close()
        self._is_closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def report(self, saved: int | None) -> None:
        """`saved` is the newest step that is safely on disk."""
        self._metrics.write()
        if not self._speaks:
            return
        current, timeline = self._current, self._current.plans.expected()
        report = self._status(timeline) | {"checkpoint": saved} | self._files.followers.status()
        if self._files.is_writable:
            self._amend_manifest(timeline)
            with self._files.tolerating("the status"), self._lock:
                self._files.check()
                self._write(report)
            self._record_time()
        self._compare_with_parent()
        self._progress.show(report, last=not current.lifecycle.live)

    def _compare_with_parent(self) -> None:
        has_ended = not self._current.lifecycle.live
        if has_ended and not self._times:  # it had ended before this start
            return
        if self._parent and (news := self._parent.news(has_ended=has_ended)):
            self.say(news)

    def _status(self, timeline: Timeline) -> dict[str, Any]:
        current, settings, life = self._current, self._current.settings, self._current.lifecycle
        step, steering, feed = current.next_step, current.steering, current.feed
        left = self._forecast.observe(timeline, step, current.clock.seconds)
        if self._started[0] != current.loads:
            self._started = current.loads, time.time()
        return {
            "status": life.status,
            "next_step": step,
            "total_steps": timeline.known_steps,
            "epoch": timeline.locate(step)[0],
            "reason": life.reason,
            "plan": summary.of_plan(timeline, steering, feed.skips, step)
            | {"weights": feed.weights(step)},
            "started": self._started[1],
            "seconds": current.clock.seconds,
            "seconds_left": left if life.live else None,
            "metrics": dict(self._metrics.latest),
            "rates": settings.rates(steering.settings_due(step).settings),
            **summary.of_steering(steering, step),
            "groups": settings.script_values(),
            "knobs": masked(settings.knobs),
            "optimizers": {name: len(o.param_groups) for name, o in settings.optimizers().items()},
            "not_finite_since": current.not_finite_since,
        }

    def _write(self, report: dict[str, Any]) -> None:
        folder, lock = self._files.folder, self._files.lock
        assert folder is not None and lock is not None
        if not folder.manifest.exists():  # or this file would get in the way of rm -r
            raise FolderGone(f"the run's folder {folder.path} is being deleted")
        write_json(folder.status, written := {"updated": time.time(), **report, **lock.holder})
        self._written = written

    def _catch_up(self) -> None:
        """Reports are made between steps, so a long step would hide the quick ones before it."""
        while not self._is_closed.wait(_LONG_STEP):
            with suppress(OSError), self._lock:
                last, step = self._written, self._current.next_step
                if last and step > last["next_step"] and time.time() > last["updated"] + _LONG_STEP:
                    self._metrics.write_files()
                    latest = self._metrics.latest.copy()
                    self._write(last | {"next_step": step, "metrics": latest})

    def _amend_manifest(self, timeline: Timeline) -> None:
        held, current = self._files.held, self._current
        assert held is not None
        settable, known = asdict(current.settings.settable()), held.manifest["settable"]
        is_running = current.lifecycle.status == "running"
        with self._files.tolerating("run.json"):
            if timeline is not self._outlined and (
                time.monotonic() > self._next_outline or not is_running
            ):
                held.amend(epochs=outline(timeline))
                self._next_outline = time.monotonic() + _OUTLINE if self._outlined else 0.0
                self._outlined = timeline
            if not known or _shape(known) != _shape(settable):
                held.amend(settable=masked(settable))

    def _record_time(self) -> None:
        if (folder := self._files.folder) and (self._times or self._current.lifecycle.live):
            with self._files.tolerating(folder.times.name):
                self._times = self._times or Times(folder)
                self._times.record(self._current)


def _shape(settable: dict[str, Any]) -> Any:
    """Without the knobs' defaults, which may change at every step."""
    return settable["optimizers"], {name: type(v) for name, v in settable["knobs"].items()}
