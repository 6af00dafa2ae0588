"""Time spent training, and the intervals that are counted in it."""

import math
import time
from dataclasses import asdict, dataclass
from typing import Any

from paceline.timeline.intervals import Interval


@dataclass
class Timer:
    """An interval in time that has been asked about."""

    period: float
    left: int | None  # firings, if it has a limit
    earlier: int = -1  # the two steps on which it fired last
    last: int = -1


class Clock:
    """Read once between steps, by rank 0. It stops for pauses, and goes on after a restart."""

    def __init__(self, seconds: float = 0.0, before: float = 0.0, timers: Any = ()) -> None:
        self.seconds, self._before = seconds, before
        self._timers = {text: Timer(**timer) for text, timer in dict(timers).items()}
        self._alarm = 0.0  # no timer fires before this reading
        self.resume()

    def saved(self) -> dict[str, Any]:
        """The arguments that make this clock again."""
        timers = {text: asdict(timer) for text, timer in self._timers.items()}
        return {"seconds": self.seconds, "before": self._before, "timers": timers}

    def fired(self) -> list[str]:
        """The intervals that have fired so far."""
        return [text for text, timer in self._timers.items() if timer.last >= 0]

    def resume(self) -> None:
        """Leave out the time since the last reading."""
        self.origin = time.monotonic() - self.seconds

    def advance(self, seconds: float, step: int) -> None:
        """Take the reading with which `step` starts."""
        self._before, self.seconds = self.seconds, seconds
        if seconds >= self._alarm:
            self._alarm = math.inf
            for timer in self._timers.values():
                self._tick(timer, step)

    def timer(self, interval: Interval, step: int) -> Timer:
        """How an interval in time stands at the present `step`."""
        timer = self._timers.get(interval._text)
        if timer is None:
            timer = Timer(float(interval._period or 1), interval._limit)
            self._timers[interval._text] = timer
            self._tick(timer, step)
        return timer

    def _tick(self, timer: Timer, step: int) -> None:
        passed = self.seconds // timer.period
        self._alarm = min(self._alarm, (passed + 0.999) * timer.period)  # early, against rounding
        if passed > self._before // timer.period and timer.left != 0:
            timer.earlier, timer.last = timer.last, step
            timer.left = timer.left and timer.left - 1
