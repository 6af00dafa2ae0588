"""Progress on a terminal, in a notebook or in a log file."""

import shutil
import sys
import time
from contextlib import suppress
from typing import Any

import numpy as np
from tqdm import tqdm

from paceline.run.signals import is_interactive
from paceline.store.text import printable
from paceline.timeline.timeline import Timeline

_LINE_SECONDS = 30.0  # between plain lines, within an epoch
_EPOCH_SECONDS = 1.0  # between plain lines, where epochs are short
_MEMORY = 0.98  # of the estimate, per report


class Forecast:
    """Time to go. A step costs a fixed time plus a time per sample, and both are measured."""

    def __init__(self) -> None:
        self._last: np.ndarray | None = None
        self._by_size: dict[int, np.ndarray] = {}  # steps, samples and seconds, by batch size

    def observe(self, timeline: Timeline, step: int, seconds: float) -> float | None:
        """The seconds left, given that `step` was reached at this reading of the clock."""
        if (total := timeline.known_steps) is None:
            return None
        samples = timeline.samples_before if timeline.exact else int  # else one for each step
        now = np.array([step, samples(step), seconds], dtype=float)
        if self._last is not None and (spent := now - self._last)[:2].min() > 0:
            size = round(2 * np.log2(spent[1] / spent[0]))
            self._by_size[size] = self._by_size.get(size, 0) * _MEMORY + spent
        self._last = now
        if not self._by_size:
            return None
        seen = np.array(list(self._by_size.values()))
        # Until two batch sizes have been seen, take it that all the time goes with the samples.
        costs = np.array([0, seen[:, 2].sum() / seen[:, 1].sum()])
        if len(seen) > 1:
            fitted = np.linalg.lstsq(seen[:, :2], seen[:, 2])[0]
            if fitted.min() >= 0:
                costs = fitted
            elif fitted[1] < 0:
                costs = np.array([seen[:, 2].sum() / seen[:, 0].sum(), 0])
        return float(costs @ (np.array([total, samples(total)], dtype=float) - now[:2]))


class Progress:
    """A bar where someone is watching, and a plain line now and then elsewhere."""

    def __init__(self, *, shown: bool) -> None:
        self._shown = shown
        self._bar: Any = None
        self._printed = (-1, -1, -_LINE_SECONDS)  # the step, epoch and time of the last line
        self._first: int | None = None  # the step of the first report
        self._watched = sys.stderr.isatty() or is_interactive()

    def say(self, text: str) -> None:
        """One line about the life of the run. These show even with progress=False."""
        with suppress(OSError):  # a log file on a full disk, or a closed pipe, must not end the run
            tqdm.write(f"paceline: {printable(text)}", file=sys.stderr)

    def show(self, report: dict[str, Any], *, last: bool = False) -> None:
        if self._shown:
            with suppress(OSError):
                self._show(report, last=last)

    def _show(self, report: dict[str, Any], *, last: bool) -> None:
        step, epoch, now = report["next_step"], report["epoch"], time.monotonic()
        if self._first is None:
            self._first = step
        if self._watched:
            if step == self._first:
                return  # what the script prints before its loop would run into the bar
            if self._bar is None:
                self._bar = _bar(step, report["total_steps"])
            self._bar.n, self._bar.total = step, report["total_steps"]
            self._bar.set_description_str(_line(report))
        elif step != self._printed[0]:
            wait = _LINE_SECONDS if epoch == self._printed[1] else _EPOCH_SECONDS
            if last or now - self._printed[2] >= wait:
                print(_line(report), file=sys.stderr, flush=True)
                self._printed = step, epoch, now

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._shown = None, False


def _bar(step: int, total: int | None) -> Any:
    layout = "{percentage:3.0f}%|{bar:20}| {desc}" if total else "{desc}"
    # The run paces its reports, so tqdm needs no thread of its own to watch them.
    bar = type("Bar", (tqdm,), {"monitor_interval": 0})
    width = shutil.get_terminal_size((120, 24)).columns
    return bar(initial=step, total=total, bar_format=layout, ncols=width)


def _line(report: dict[str, Any]) -> str:
    total = f"/{report['total_steps']}" if report["total_steps"] else ""
    parts = [f"step {report['next_step']}{total}", f"epoch {report['epoch']}"]
    parts.append(tqdm.format_interval(report["seconds"]))
    if report["status"] == "paused":
        parts.append("paused")
    elif report["status"] == "running" and report["seconds_left"] is not None:
        parts.append(f"{tqdm.format_interval(report['seconds_left'])} to go")
    parts += [f"{name}={value:.4g}" for name, value in report["metrics"].items()]
    return printable("  ".join(parts))
