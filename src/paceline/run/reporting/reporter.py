"""Telling onlookers how the run stands: status.json, and the progress on the terminal."""

from contextlib import suppress

from paceline.run.reporting.progress import Forecast, Progress
from paceline.run.reporting.writer import FolderWriter
from paceline.run.run_state import RunState
from paceline.store.journal import merge


class Reporter:
    """Silent on every rank but 0."""

    def __init__(
        self, mark: RunState, records: FolderWriter, *, speaks: bool, progress: bool
    ) -> None:
        self._mark, self._records, self._speaks = mark, records, speaks
        self._forecast = Forecast(mark.plan._timeline)
        self._total = None
        with suppress(ValueError):  # a stream of unknown length
            self._total = mark.plan.total_steps
        self._progress = Progress(shown=progress and speaks and mark.live, total=self._total)

    def say(self, text: str) -> None:
        if self._speaks:
            self._progress.say(text)

    def close(self) -> None:
        self._progress.close()

    def report(self, saved: int | None) -> None:
        """`saved` is the newest step that is safely on disk."""
        if not self._speaks:
            return
        mark, settings = self._mark, self._mark.settings
        pending, values = mark.agenda.ahead.get(mark.next_step, {}), dict(settings.values)
        merge(values, pending)
        left = self._forecast.observe(mark.next_step, mark.clock.seconds)
        report = {
            "status": mark.status,
            "next_step": mark.next_step,
            "total_steps": self._total,
            "epoch": mark.plan._timeline.locate(mark.next_step)[0],
            "reason": mark.reason,
            "checkpoint": saved,
            "seconds": mark.clock.seconds,
            "seconds_left": left if mark.live else None,
            "metrics": self._records.latest,
            "rates": settings.rates(pending),
            "settings": {key: value for key, value in values.items() if value is not None},
            "knobs": settings.knobs,
            "optimizers": {name: len(o.param_groups) for name, o in settings.optimizers().items()},
        }
        self._records.report(report)
        self._progress.show(report, last=not mark.live)
