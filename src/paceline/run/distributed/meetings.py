"""After which steps the ranks meet, to save or to carry out requests. All must decide alike."""

from collections.abc import Callable
from typing import Any

from paceline.run.clock import Clock
from paceline.run.distributed.exchange import Exchange, Message
from paceline.run.distributed.ranks import Ranks
from paceline.timeline.not_exact import Warnings

_LOG = 0.4  # seconds between sendings of the log
_SLOW = 1.0  # seconds of a step beside which a wait costs nothing, and a late preemption much


class Meetings:
    """A signal or a command lands when the next step is finished, so that no rank waits for news.

    A loop's own request must land on the same step after a resume, whatever the timing. So it lands
    in its own step if all ranks make it, or are to wait for each other in that step, and else a
    step later. A save waits with it, or the checkpoint would lack it.
    """

    def __init__(
        self, ranks: Ranks, receivers: range, take: Callable[[], Any], write: Callable[[Any], None]
    ) -> None:
        """The `receivers` call `write` with what every rank's `take` has given: the log."""
        self._ranks, self._exchange = ranks, Exchange(ranks, receivers)
        self._take, self._write = take, write
        self.asked: set[str] = set()  # the commands that the loop has given in this step
        self.is_save_due = False
        self._next_log = 0.0
        self._warnings = Warnings()

    def follows(
        self, step: int, clock: Clock, now: float, *, due: bool, urgent: bool, waits: bool
    ) -> bool:
        """Advance the clock, and say whether the ranks meet now that `step` steps are finished.

        All ranks know that a meeting is `due`, or that a wait is harmless (`waits`). Only this one
        knows of an `urgent` signal or command.
        """
        exchange, asked = self._exchange, set(self.asked)
        earlier = exchange.messages()
        if logs := exchange.attachments():
            self._write(logs)
        seconds, log = earlier[0].seconds if earlier else clock.seconds, None
        if seconds >= self._next_log:
            log, self._next_log = self._take(), seconds + _LOG
        exchange.send(Message(bool(asked), urgent, now - clock.origin), log)

        meets = due or any(each.asked for each in earlier)
        wanted = self.is_save_due or any(each.urgent for each in earlier)
        looks = waits or seconds - clock.seconds >= _SLOW
        if not meets and (wanted or looks or asked):
            latest = exchange.messages()
            wanted |= looks and any(each.urgent for each in latest)
            askers = sum(each.asked for each in latest)
            meets = askers == self._ranks.size or (waits if askers else wanted)
        clock.advance(exchange.messages()[0].seconds if meets else seconds, step)
        if not meets and (late := sorted(asked - {"stop", "pause"})):
            self._warnings.once(
                "late",
                f"in step {step - 1}, rank {self._ranks.rank} called run.{late[0]} and another "
                f"rank did not, so it takes effect a step later, after step {step}; to have it in "
                "the same step, call it on every rank",
            )
        return meets

    def begin(self) -> bool:
        """The ranks meet. Write the logs that were on their way, and say whether to save."""
        if logs := self._exchange.settle():
            self._write(logs)
        self.asked.clear()
        save, self.is_save_due = self.is_save_due, False
        return save

    def close(self) -> None:
        self._exchange.close()
