"""Reporting how the run stands: status.json, times.jsonl and the progress bar."""

import time

from paceline.data.plan.feed import Feed
from paceline.run.reporting.progress import Forecast, Progress
from paceline.run.reporting.times import Times
from paceline.run.reporting.writer import FolderWriter
from paceline.run.run_state import RunState, Start
from paceline.store import configs
from paceline.timeline.describe import outline

_OUTLINE = 2.0  # seconds between writes of the outline of a plan that keeps changing


class Reporter:
    """Silent on every rank but 0."""

    def __init__(
        self, current: RunState, writer: FolderWriter, *, speaks: bool, progress: bool
    ) -> None:
        self._current, self._writer, self._speaks = current, writer, speaks
        self._forecast = Forecast()
        self._progress = Progress(shown=progress and speaks)
        # The folder's outline may be of changes that a fork, a replay or a kill has left behind.
        self._outlined: Feed | None = None
        self._next_outline = 0.0
        self._times: Times | None = None

    def opened(self, start: Start) -> None:
        """Say where the run goes on from, or why it does not."""
        current = self._current
        if not current.lifecycle.live:
            self._progress.close()
            longer = " with a longer plan" * current.at_end
            restart, reopen = 'if_exists="restart"', "reopen=True"
            if (folder := self._writer.folder) is not None and configs.saved_by_train(folder):
                restart, reopen = "--restart", "run.reopen=true"  # it is `paceline train`'s
            self.say(
                f"this run has already {current}, so there is nothing to train; "
                f"{restart} starts it anew, and {reopen}{longer} lets it go on"
            )
        elif start.checkpoint is not None:
            self.say(f"resuming at step {current.next_step} from {start.checkpoint}")

    def say(self, text: str) -> None:
        if self._speaks:
            self._progress.say(text)

    def close(self) -> None:
        self._progress.close()

    def report(self, saved: int | None) -> None:
        """`saved` is the newest step that is safely on disk."""
        if not self._speaks:
            return
        current, settings = self._current, self._current.settings
        life, timeline = current.lifecycle, current.feed.timeline
        pending = current.pending_settings.ahead.get(current.next_step, {})
        left = self._forecast.observe(timeline, current.next_step, current.clock.seconds)
        report = {
            "status": life.status,
            "next_step": current.next_step,
            "total_steps": timeline.known_steps,
            "epoch": timeline.locate(current.next_step)[0],
            "reason": life.reason,
            "checkpoint": saved,
            "plan": current.plans.summary(current.next_step),
            "seconds": current.clock.seconds,
            "seconds_left": left if life.live else None,
            "metrics": self._writer.latest,
            "rates": settings.rates(pending),
            "settings": settings.in_force(pending),
            "groups": settings.script_values(),
            "knobs": settings.knobs,
            "optimizers": {name: len(o.param_groups) for name, o in settings.optimizers().items()},
        }
        self._writer.report(report)
        if self._writer.checkpoints is not None:  # the folder can be written
            self._outline()
            self._record_time()
        self._progress.show(report, last=not life.live)

    def _outline(self) -> None:
        feed, is_running = self._current.feed, self._current.lifecycle.status == "running"
        if feed is not self._outlined and (time.monotonic() > self._next_outline or not is_running):
            with self._writer.tolerating("run.json"):
                self._writer.amend_manifest(epochs=outline(feed.timeline))
                self._next_outline = time.monotonic() + _OUTLINE if self._outlined else 0.0
                self._outlined = feed

    def _record_time(self) -> None:
        if (folder := self._writer.folder) and (self._times or self._current.lifecycle.live):
            with self._writer.tolerating(folder.times.name):
                self._times = self._times or Times(folder)
                self._times.record(self._current)
