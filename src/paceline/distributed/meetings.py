"""After which steps the ranks meet, to save or to carry out requests. All must decide alike.

Every few steps each rank sends a short message, and reads all of them when it has finished the
next step, by which time they have arrived. Only a meeting makes a rank wait.
"""

from collections.abc import Callable
from typing import Any

from paceline.distributed.exchange import Exchange, Message
from paceline.distributed.ranks import Ranks
from paceline.run.clock import Clock

# All in seconds.
_GAP = 0.05  # between messages, each of which takes a good part of a small step's time
_LOG = 0.4  # between sendings of the log
_SLOW = 1.0  # of a step beside which a wait costs nothing, and a late preemption much

_MOST_STEPS = 16  # between messages, since the steps may turn slow


class Meetings:
    """The `receivers` call `write` with what every rank's `take` has given: the log."""

    def __init__(
        self, ranks: Ranks, receivers: range, take: Callable[[], Any], write: Callable[[Any], None]
    ) -> None:
        self._exchange = Exchange(ranks, receivers)
        self._take, self._write = take, write
        self._steps = 0  # that this process has finished
        self._sent = self._read = 0  # after how many the last message was sent, and the last read
        self._pace = _GAP  # the seconds of a step
        self._next_log = 0.0

    def follows(
        self, step: int, clock: Clock, now: float, *, due: bool, waits: bool, urgent: bool
    ) -> bool:
        """Advance the clock, and say whether the ranks meet now that `step` steps are finished.

        All ranks know that a meeting is `due`, or that they are to wait for this step's messages
        (`waits`). Only this one knows of an `urgent` request.
        """
        self._steps += 1
        seconds, meets = self._receive(clock.seconds)
        meets |= due
        waits = waits or meets or self._pace >= _SLOW
        # The first steps say little about the pace.
        gap = min(_GAP / self._pace, _MOST_STEPS, self._steps / 8)
        if waits or self._steps - self._sent >= gap:
            log = None
            if seconds >= self._next_log:
                log, self._next_log = self._take(), seconds + _LOG
            self._exchange.send(Message(urgent, now - clock.origin), log)
            self._sent = self._steps
        if waits:
            seconds, is_urgent = self._receive(seconds)
            meets |= is_urgent
        clock.advance(seconds, step)
        return meets

    def begin(self) -> None:
        """The ranks meet, so the last messages are no news. Write the logs that came with them."""
        if logs := self._exchange.receive()[1]:
            self._write(logs)
        self._exchange.settle()

    def close(self) -> None:
        self._exchange.close()

    def _receive(self, seconds: float) -> tuple[float, bool]:
        """Rank 0's reading of the clock, or else this one, and whether any rank wants to meet."""
        messages, logs = self._exchange.receive()
        if logs:
            self._write(logs)
        if not messages:
            return seconds, False
        self._pace = max((messages[0].seconds - seconds) / (self._sent - self._read), 1e-6)
        self._read = self._sent
        return messages[0].seconds, any(each.urgent for each in messages)
