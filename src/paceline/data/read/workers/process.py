"""The parent's side of one worker: starting and ending its process, and its tasks and slots."""

import gc
import multiprocessing
import signal
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import forkserver, resource_tracker
from multiprocessing.util import Finalize
from typing import Any

from paceline.data.read.reader import Reader
from paceline.data.read.workers.main_guard import ADVICE, check_main_guard
from paceline.data.read.workers.transport import Slot, dumps
from paceline.data.read.workers.worker import PARENTS_SIGNALS, Setup, serve
from paceline.data.spec import BatchSpec

_SLOTS = 0 if sys.platform == "win32" else 8  # for each worker; one takes memory only once used


@dataclass(eq=False)
class Task:
    """One step's microbatches, from when they are asked for until the loop takes them."""

    number: int
    reader: Reader
    copy: int  # which copy of the reader makes them
    specs: list[BatchSpec]
    slot: int | None = None
    deaths: int = 0
    is_dropped: bool = False
    batches: list[Any] | None = None
    error: BaseException | None = None

    def __str__(self) -> str:
        return "; ".join(map(str, self.specs))


class Worker:
    """A place in the pool. Its slots and tasks outlive any one process."""

    def __init__(self) -> None:
        self.slots = [Slot() for _ in range(_SLOTS)]
        self.free = list(range(_SLOTS))
        self.tasks: deque[Task] = deque()
        self.process: Any = None
        self.connection: Any = None
        self.has_started = False

    def start(self, setup: Setup) -> None:
        check_main_guard()
        self.connection, theirs = multiprocessing.Pipe()
        process = multiprocessing.Process(
            target=serve, args=(theirs, setup), name="paceline-worker", daemon=True
        )
        with _signals_held(), _collector_held(), theirs:
            try:
                process.start()
            except (EOFError, ConnectionError) as error:  # the forkserver has died
                raise RuntimeError(f"a worker could not be started. {ADVICE}") from error
        self.process, self.has_started = process, False
        # At exit, multiprocessing would send SIGTERM, which workers ignore, and wait for ever.
        self._stop = Finalize(self, _end, args=(process, self.connection), exitpriority=10)

    def stop(self) -> None:
        if self.process is not None:
            self._stop()

    def send(self, kind: str, message: Any) -> None:
        with suppress(OSError):  # a dead worker is noticed, and replaced, when its answer is due
            self.connection.send((kind, message))

    def send_task(self, task: Task) -> None:
        self.send("task", (task.number, task.copy, task.slot, dumps(task.specs)))

    def release(self, slot: int | None) -> None:
        if slot is not None:
            self.free.append(slot)


def _end(process: Any, connection: Any) -> None:
    process.kill()
    process.join()
    connection.close()


@contextmanager
def _signals_held() -> Iterator[None]:
    """A child inherits the mask, so no signal can end it before it has set them aside."""
    if sys.platform == "win32":
        yield
        return
    if not forks():
        resource_tracker.ensure_running()  # starting it later would lift the mask
    if multiprocessing.get_start_method() == "forkserver":
        forkserver.ensure_running()  # it would pass the mask on to the user's own processes
    before = signal.pthread_sigmask(signal.SIG_BLOCK, PARENTS_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _collector_held() -> Iterator[None]:
    """A forked child must not collect garbage before it has frozen what it inherits."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def forks() -> bool:
    return multiprocessing.get_start_method() == "fork"
