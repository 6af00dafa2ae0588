"""Signals, turned into flags that the run reads when its step is finished."""

import signal
import sys
import threading
from typing import Any, Self

from paceline.data.read.workers.worker import PARENTS_SIGNALS

SNAPSHOT = getattr(signal, "SIGHUP", None)


def is_interactive() -> bool:
    """Whether this is a notebook or a prompt, which must outlive an interrupt."""
    return "ipykernel" in sys.modules or hasattr(sys, "ps1")


class Signals:
    """Catches signals inside a `with` block. Outside the main thread, Python allows none."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in PARENTS_SIGNALS:  # those that workers leave to this process
                earlier = signal.getsignal(number)
                # None is a handler from outside Python, which could not be put back.
                if earlier is not None and not (number == SNAPSHOT and earlier == signal.SIG_IGN):
                    self._earlier[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        while self._earlier:
            signal.signal(*self._earlier.popitem())

    def has_ending(self) -> bool:
        return any(number != SNAPSHOT for number in self.received)

    def take(self) -> list[int]:
        """The signals since the last call."""
        return [self.received.pop(0) for _ in range(len(self.received))]

    def _note(self, number: int, _: object) -> None:
        self.received.append(number)
        if number == signal.SIGINT:  # a second one ends the process at once, even inside C code
            signal.signal(
                number, signal.default_int_handler if is_interactive() else signal.SIG_DFL
            )


def exit_for(number: int) -> BaseException:
    """What to raise so that the process ends with this signal's usual status."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
