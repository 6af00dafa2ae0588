"""Time spent training, and the intervals that are counted in it."""

import time
from typing import Any

from paceline.timeline.intervals import Interval


class Clock:
    """Read once between steps, by rank 0. It stops for pauses, and goes on after a restart."""

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self.seconds: float = saved["seconds"] if saved else 0.0
        self._before: float = saved["before"] if saved else 0.0
        # For each interval that has been asked about: its firings, and its last two steps.
        timers = saved["timers"] if saved else {}
        self._timers: dict[Interval, list[int]] = {Interval.parse(t): v for t, v in timers.items()}
        self._periods = {each: float(each._period or 1) for each in self._timers}
        self.resume()

    def saved(self) -> dict[str, Any]:
        timers = {str(interval): list(timer) for interval, timer in self._timers.items()}
        return {"seconds": self.seconds, "before": self._before, "timers": timers}

    def resume(self) -> None:
        """Leave out the time since the last reading."""
        self.origin = time.monotonic() - self.seconds

    def advance(self, seconds: float, step: int) -> None:
        """Take the reading with which `step` starts."""
        self._before = before = self.seconds
        self.seconds = seconds
        for interval, period in self._periods.items():
            if seconds // period > before // period:
                self._fire(interval, step)

    def firings(self, interval: Interval, step: int) -> list[int]:
        """The last two steps on which it fired, up to the present `step`; -1 for none."""
        if interval not in self._timers:
            self._timers[interval] = [0, -1, -1]
            period = self._periods[interval] = float(interval._period or 1)
            if self.seconds // period > self._before // period:
                self._fire(interval, step)
        return self._timers[interval][1:]

    def _fire(self, interval: Interval, step: int) -> None:
        count, _, last = self._timers[interval]
        if count != interval._limit:
            self._timers[interval] = [count + 1, last, step]
