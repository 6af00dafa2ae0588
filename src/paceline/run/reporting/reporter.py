"""Reporting how the run stands: status.json, and the progress bar."""

import time

from paceline.run.reporting.progress import Forecast, Progress
from paceline.run.reporting.writer import FolderWriter
from paceline.run.run_state import RunState, Start
from paceline.store import configs
from paceline.store.journal import merge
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
        self._outlined, self._next_outline = current.feed, 0.0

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
        pending, values = (
            current.pending_settings.ahead.get(current.next_step, {}),
            dict(settings.values),
        )
        merge(values, pending)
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
            "settings": {key: value for key, value in values.items() if value is not None},
            "knobs": settings.knobs,
            "optimizers": {name: len(o.param_groups) for name, o in settings.optimizers().items()},
        }
        self._writer.report(report)
        if current.feed is not self._outlined and (
            time.monotonic() > self._next_outline or not life.live
        ):
            with self._writer.tolerating("run.json"):
                self._writer.amend_manifest(epochs=outline(timeline))
                self._outlined, self._next_outline = current.feed, time.monotonic() + _OUTLINE
        self._progress.show(report, last=not life.live)
