"""One sink's thread, and the rows that wait for it.

What waits is bounded: a sink that is far behind gets its rows from the run's metrics instead. Only
the loop's thread reads those, since it is the one that truncates them.
"""

import contextvars
import os
import re
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from paceline.run.reporting.generator_guard import GeneratorGuard
from paceline.store.folder import Folder
from paceline.store.metrics import Row
from paceline.store.shown import Shown, load
from paceline.store.shown import read as read_shown
from paceline.timeline.not_exact import NotExact, Warnings

Read = Callable[[int], Iterator[list[Row]]]  # the run's rows from a step on, in chunks

_BATCH = 5000  # rows in one write, and in one read of the metrics
_MOST_ROWS = 50_000
_MOST_SHOWN = 64 * 2**20  # bytes
_REST = 30.0  # seconds before a tracker that has failed is tried again
_PATIENCE, _PATIENCE_PER_ROW = 60.0, 0.1  # seconds after which a call counts as hanging
_LONGEST_IMPORT = 10.0


@dataclass
class RunInfo:
    """What paceline's own sinks know of their run. They have two private methods more.

    `_attach(run, start)` comes before the first write, after a rewind and after a failure: the
    steps from `start` on are to come. It returns the last step that the tracker holds, or None,
    and is sent the rows from there on. `_show(item)` takes a text or an image. A sink whose client
    may draw from a global random generator says so with the attribute `_may_draw`.
    """

    id: str = field(default_factory=lambda: os.urandom(8).hex())
    folder: Folder | None = None
    config: dict[str, Any] = field(default_factory=dict)
    status: str = "running"
    warn: Callable[[str, str, type[Warning]], None] = field(default_factory=lambda: Warnings().once)

    @property
    def name(self) -> str | None:
        return self.folder.last_path.name if self.folder else None


class SinkThread:
    """Its public methods are for the loop's thread."""

    def __init__(self, sink: Any, run: RunInfo, read: Read, *, threaded: bool) -> None:
        self.sink, self._run, self._read, self._threaded = sink, run, read, threaded
        self._name = repr(sink)[:200]
        self.is_tracker = hasattr(type(sink), "_attach") and hasattr(type(sink), "_show")
        self._is_ours = type(sink).__module__.startswith("paceline.")  # and not a subclass
        self.is_closed = False
        self._changed = threading.Condition()  # guards all that follows
        self._rows: deque[Row] = deque()
        self._shown: deque[Shown] = deque()
        self._missed: deque[dict[str, Any]] = deque()  # shown earlier, and now only in the folder
        self._unread: int | None = None  # the rows from this step on are only in the metrics
        self._attach_at: int | None = None
        self._writing: list[Row] = []
        self._busy_since: float | None = None
        self._retry_at = 0.0
        self._is_closing = False
        self._guard = GeneratorGuard(self._warn_of_draw)
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=[self._work],
            name="paceline-sink",
            daemon=True,
        )

    @property
    def first_waiting(self) -> int | None:
        """The earliest step whose row has still to arrive."""
        with self._changed:
            steps = [row["step"] for row in (*self._writing[:1], *self._rows)]
            return min(steps + [self._unread] * (self._unread is not None), default=None)

    @property
    def is_idle(self) -> bool:
        with self._changed:
            return not (self._rows or self._writing or self._unread is not None)

    @property
    def hangs(self) -> bool:
        with self._changed:
            patience = _PATIENCE + _PATIENCE_PER_ROW * len(self._writing)
            return self._busy_since is not None and time.monotonic() > self._busy_since + patience

    def begin(self, step: int, lacks: int | None) -> None:
        """The run goes on from `step`. An earlier process did not send the rows from `lacks` on."""
        with self._changed:
            if (unread := _least(self._unread, lacks)) is not None:
                self._unread = min(unread, step)
            self._shown = deque(item for item in self._shown if item.step < step)
            if self.is_tracker:
                self._attach_at = _least(self._attach_at, step)

    def put(self, rows: list[Row], shown: list[Shown]) -> None:
        with self._changed:
            if rows and self._unread is None and len(self._rows) < _MOST_ROWS:
                self._rows += rows
            elif rows:
                if self._unread is None:
                    self._warn("behind", f"is {len(self._rows)} rows behind; training goes on")
                self._unread = _least(self._unread, rows[0]["step"])
            if shown and self.is_tracker:
                if sum(len(item.value) for item in self._shown) < _MOST_SHOWN:
                    self._shown += shown
                else:
                    self._warn("shown", f"is behind, and misses what step {shown[0].step} shows")

    def tend(self) -> None:
        """Give the thread what it is waiting for. It starts only once there is something to do."""
        self._refill()
        if not self._threaded:
            while call := self._next_call():
                self._make(call)
                self._refill()
        elif self._thread.ident is not None:
            with self._changed:
                self._changed.notify()
            waited = self._guard.lend()  # for the loop, which is no fault of the sink
            with self._changed:
                self._busy_since = self._busy_since and self._busy_since + waited
        elif self._rows or self._shown or self._is_closing:
            self._thread.start()
        if self.hangs and not self._is_closing:
            self._warn("hangs", "has not answered for over a minute; training goes on")

    def close(self) -> None:
        """Have the sink closed once it has everything."""
        with self._changed:
            self._is_closing, self._retry_at = True, 0.0

    def abandon(self) -> None:
        """Make no more calls. One that is under way cannot be stopped."""
        with self._changed:
            self.is_closed = True
            self._changed.notify()
        step = self.first_waiting
        missing = "was not closed" if step is None else f"may miss rows from step {step} on"
        remedy = "; start the run again to send them" * bool(self._run.folder and step is not None)
        self._warn("abandoned", f"did not finish in time, and {missing}{remedy}")

    def _refill(self) -> None:
        with self._changed:
            if self._unread is None or self._attach_at is not None or len(self._rows) >= _BATCH:
                return
            try:
                for rows in self._read(self._unread):
                    self._rows += rows
                    self._unread = rows[-1]["step"] + 1 if rows else self._unread
                    if len(self._rows) >= _BATCH:
                        return
            except OSError as error:
                if not self._is_closing:
                    return
                self._warn("failed", f"may miss rows, as the metrics cannot be read: {error}")
            self._unread = None

    def _work(self) -> None:
        while self._threaded and not self.is_closed:
            with self._changed:
                if (call := self._next_call()) is None:
                    self._changed.wait()
                    continue
            may_draw = not self._is_ours or getattr(self.sink, "_may_draw", False)
            with self._guard.watching() if may_draw else nullcontext():
                self._make(call)

    def _next_call(self) -> Callable[[], None] | None:
        """Rows, texts and images go in the order of their steps, as W&B needs them."""
        with self._changed:
            rows, missed, shown = self._rows, self._missed, self._shown
            if self.is_closed or time.monotonic() < self._retry_at:
                return None
            if self._attach_at is not None:
                return self._attach
            until = missed[0]["step"] if missed else shown[0].step if shown else sys.maxsize
            if rows and rows[0]["step"] <= until:
                batch = self._writing = [rows.popleft()]
                while rows and batch[-1]["step"] < rows[0]["step"] <= until and len(batch) < _BATCH:
                    batch.append(rows.popleft())
                return lambda: self.sink.write([dict(row) for row in batch])
            if not rows and self._unread is not None:
                return None
            if missed and (folder := self._run.folder):
                entry = missed.popleft()
                return lambda: self.sink._show(load(folder, entry))
            if shown:
                return partial(self.sink._show, shown.popleft())
            return self._close if self._is_closing else None

    def _make(self, call: Callable[[], None]) -> None:
        with self._changed:
            self._busy_since = time.monotonic()
        try:
            call()
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and not self._threaded:
                raise
            self._fail(error, call)
        else:
            if call == self._close:
                self.is_closed = True
        finally:
            with self._changed:
                self._writing, self._busy_since = [], None

    def _attach(self) -> None:
        with self._changed:
            start, self._attach_at = self._attach_at or 0, None
            self._writing = [{"step": start}]  # so that it does not pass for idle
        held = self.sink._attach(self._run, start)
        earlier = read_shown(self._run.folder) if self._run.folder else []
        with self._changed:
            first = 0 if held is None else held + 1
            stop = min(start, self._shown[0].step) if self._shown else start
            self._missed = deque(entry for entry in earlier if first <= entry["step"] < stop)
            self._rows.clear()
            self._unread = max(min(held or 0, start - 1), 0)  # the last row can still gain values

    def _close(self) -> None:
        if hasattr(self.sink, "close"):
            self.sink.close()

    def _fail(self, error: BaseException, call: Callable[[], None]) -> None:
        text = "".join(traceback.format_exception_only(error)).strip()
        with self._changed:
            # As a connection of sqlite3 does, which works only on the thread that made it.
            if self._threaded and not self.is_tracker and re.search(r"\bthread\b", text):
                self._rows.extendleft(reversed(self._writing))
                self._threaded = False
                return
            if not (self.is_tracker and self._writing):
                lost = "a text or an image" if self.is_tracker and call != self._close else "rows"
                self._warn(lost, f"failed, and may miss {lost}: {text}")
                self.is_closed |= call == self._close
            elif self._is_closing:
                remedy = "; start the run again to send them" * bool(self._run.folder)
                self._warn("abandoned", f"failed, and may miss rows{remedy}: {text}")
                self._rows.clear()
                self._missed.clear()
                self._shown.clear()
                self._unread = self._attach_at = None
            else:
                self._warn("failed", f"failed, and will be tried again: {text}")
                self._attach_at = _least(self._attach_at, self._writing[0]["step"])
                self._retry_at = time.monotonic() + _REST

    def _warn(self, cause: str, text: str, category: type[Warning] = UserWarning) -> None:
        self._run.warn(f"{id(self)} {cause}", f"{self._name} {text}", category)

    def _warn_of_draw(self) -> None:
        self._warn(
            "draws",
            "may have drawn from a global random generator during a step; give it a generator of "
            "its own, or the attribute threaded = False",
            NotExact,
        )


def _least(*steps: int | None) -> int | None:
    return min((step for step in steps if step is not None), default=None)


def _wait_for_imports() -> None:
    """A worker that is forked while a sink imports a module would hang at importing that too."""
    sinks = {thread.ident for thread in threading.enumerate() if thread.name == "paceline-sink"}
    sinks.discard(threading.get_ident())
    end = time.monotonic() + _LONGEST_IMPORT
    while sinks and time.monotonic() < end:
        tops = (frame for ident, frame in sys._current_frames().items() if ident in sinks)
        frames = (frame for top in tops for frame, _ in traceback.walk_stack(top))
        if not any(frame.f_code.co_name == "_find_and_load" for frame in frames):
            return
        time.sleep(0.005)


with suppress(AttributeError):  # Windows does not fork
    os.register_at_fork(before=_wait_for_imports)
