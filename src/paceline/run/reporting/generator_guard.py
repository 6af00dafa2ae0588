"""Keeps a sink's thread away from the global random generators while the loop uses them.

One draw from another thread, such as the jitter of an HTTP retry, would change a step's random
numbers. So that thread is profiled, and stopped just before a draw. Between two steps the loop
swaps in another state for the generators, and lets it go on for a moment. Profiling makes that
thread's Python code two or three times slower, so a sink that is known not to draw is spared it.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import numpy as np

from paceline.data import generators

# All in seconds.
_QUIET = 0.002  # without a draw, after which the loop takes the generators back
_LONGEST_LOAN = 0.02
_LONGEST_DRAW = 1.0
_LONGEST_WAIT = 600.0  # the thread may hold a lock that the loop is waiting for

_PYTHON, _NUMPY = generators.global_named("random"), generators.global_named("numpy")
_TORCH_DRAWS = frozenset(
    "bernoulli bernoulli_ dropout exponential_ manual_seed multinomial normal normal_ poisson rand "  # noqa: SIM905
    "rand_like randint randint_like randn randn_like random_ randperm uniform_".split()
)


class GeneratorGuard:
    """`breached()` is called, from either thread, if a draw may have met a step after all."""

    def __init__(self, breached: Callable[[], None]) -> None:
        self._breached = breached
        self._lent, self._drawing = threading.Event(), threading.Lock()
        self._wanted_since: float | None = None
        self._draws = 0
        self._own: generators.Saved | None = None
        self._known: dict[int, tuple[bool, CodeType]] = {}  # by id, since code is slow to hash

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Guard the calling thread during the block."""
        known, holds = self._known, False

        def on_event(frame: FrameType, event: str, function: Any) -> None:
            nonlocal holds
            if event == "c_call":
                draws = function.__self__ is _PYTHON or function.__name__ in _TORCH_DRAWS
            else:
                running = (frame.f_back or frame) if event == "return" else frame
                if (key := id(running.f_code)) not in known:
                    known[key] = _names_numpys_generator(running), running.f_code
                draws = known[key][0]
            if draws and not holds:
                holds = self._borrow()
            elif holds and not draws:
                holds = False
                self._drawing.release()

        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(None)

    def lend(self) -> float:
        """On the loop's thread: let a draw go ahead. Return the seconds for which it has waited."""
        if (since := self._wanted_since) is None:
            return 0.0
        waited = time.monotonic() - since
        with generators.keyed(int.from_bytes(os.urandom(8))):
            if self._own is not None:
                generators.restore(self._own)
            self._lent.set()
            try:
                end, seen = time.monotonic() + _LONGEST_LOAN, -1
                while (self._wanted_since or seen != self._draws) and time.monotonic() < end:
                    seen = self._draws
                    time.sleep(_QUIET)
            finally:
                self._lent.clear()
            if self._drawing.acquire(timeout=_LONGEST_DRAW):
                self._drawing.release()
            else:
                self._breached()
            self._own = generators.save()
        return waited

    def _borrow(self) -> bool:
        self._wanted_since = time.monotonic()
        while is_lent := self._lent.wait(_LONGEST_WAIT):
            self._drawing.acquire()
            if self._lent.is_set():
                break
            self._drawing.release()
        else:
            self._breached()
        self._wanted_since, self._draws = None, self._draws + 1
        return is_lent


def _names_numpys_generator(frame: FrameType) -> bool:
    """NumPy's functions raise no event for a profiler, so all code that names them counts."""
    code = frame.f_code
    if code.co_name == "<module>":  # it mostly just imports them, and holds an import lock
        return False
    names = {*code.co_names, *code.co_freevars}
    if "random" in names and not names.isdisjoint(("np", "numpy")):
        return True
    values: Iterator[Any] = map(frame.f_globals.get, code.co_names)
    method: Any = type(np.random.rand)
    return any(v is np.random or (type(v) is method and v.__self__ is _NUMPY) for v in values)
