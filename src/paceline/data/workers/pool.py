"""Worker processes that prefetch batches for the loop, in order."""

import multiprocessing
import pickle
import signal
import sys
import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from multiprocessing.util import Finalize
from typing import Any, Self
from weakref import WeakKeyDictionary

from paceline.data.collate import Allocate
from paceline.data.reader import Reader
from paceline.data.spec import BatchSpec, Slice
from paceline.data.workers.transport import Slot, dumps, unpack
from paceline.data.workers.worker import PARENTS_SIGNALS, serve

TIMEOUT = 600.0  # seconds that the loop waits for one batch, by default

_PREFETCH = 2  # steps that each worker makes ahead, as DataLoader's prefetch_factor
_SLOTS = 0 if sys.platform == "win32" else 8  # for each worker; one takes memory only once used
_MOST_DEATHS = 3
_MOST_SENT = 64 * 2**20  # forked workers get larger data sooner by being forked again


class WorkerTraceback(Exception):
    """Carries the traceback of an error in a worker, as the cause of that error in the parent."""


@dataclass(eq=False)
class _Task:
    reader: Reader
    specs: list[BatchSpec]
    worker: "_Worker"
    slot: int | None
    deaths: int = 0
    batches: list[Any] | None = None
    error: BaseException | None = None

    def __str__(self) -> str:
        return "; ".join(map(str, self.specs))


class _Worker:
    """A place in the pool. Its slots and tasks outlive any one process."""

    def __init__(self) -> None:
        self.slots = [Slot() for _ in range(_SLOTS)]
        self.free = list(range(_SLOTS))
        self.tasks: deque[_Task] = deque()
        self.process: Any = None
        self.connection: Any = None

    def start(self, readers: dict[int, Any]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        process = multiprocessing.Process(
            target=serve, args=(theirs, readers, self.slots), name="paceline-worker", daemon=True
        )
        with _signals_held(), theirs:
            process.start()
        self.process = process
        # At exit, multiprocessing would send SIGTERM, which workers ignore, and wait for ever.
        self.stop = Finalize(self, _end, args=(process, self.connection), exitpriority=10)

    def send(self, kind: str, message: Any) -> None:
        with suppress(OSError):  # a dead worker is noticed, and replaced, when its answer is due
            self.connection.send((kind, message))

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
    if not _forks():
        resource_tracker.ensure_running()  # starting it later would lift the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, PARENTS_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _forks() -> bool:
    return multiprocessing.get_start_method() == "fork"


class Pool:
    """Serves any number of plans. Workers start at first use; with none, it reads in place."""

    def __init__(self, workers: int, timeout: float) -> None:
        self.size, self._timeout = workers, timeout
        self._workers: list[_Worker] = []
        self._names: WeakKeyDictionary[Reader, int] = WeakKeyDictionary()
        self._numbers = count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers. Using the pool again starts new ones."""
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.stop()
            worker.tasks.clear()
        self._names.clear()

    def read(
        self, reader: Reader, slices: Iterator[Slice], allocate: Allocate | None = None
    ) -> Iterator[tuple[Slice, list[Any]]]:
        """Each slice with its microbatches, in order. `allocate` serves those read in place."""
        if not self.size or reader.on_device:
            return ((s, [reader.read(spec, allocate) for spec in s.microbatches]) for s in slices)
        return self._prefetch(reader, slices)

    def _prefetch(
        self, reader: Reader, slices: Iterator[Slice]
    ) -> Iterator[tuple[Slice, list[Any]]]:
        queue: deque[tuple[Slice, _Task]] = deque()
        failure: Exception | None = None
        while True:
            try:
                while failure is None and len(queue) <= _PREFETCH * self.size:
                    own = next(slices)
                    queue.append((own, self._submit(reader, own.microbatches)))
            except Exception as error:  # it belongs to a later step, so it waits for its turn
                failure = error
            if queue:
                own, task = queue.popleft()
                yield own, self._result(task)
            elif failure is None or isinstance(failure, StopIteration):
                return
            else:
                raise failure

    def _submit(self, reader: Reader, specs: list[BatchSpec]) -> _Task:
        if reader not in self._names:
            self._introduce(reader)
        worker = min(self._workers, key=lambda worker: len(worker.tasks))
        task = _Task(reader, specs, worker, worker.free.pop() if worker.free else None)
        self._send(task)
        worker.tasks.append(task)
        return task

    def _send(self, task: _Task) -> None:
        task.worker.send("task", (self._names[task.reader], task.slot, dumps(task.specs)))

    def _introduce(self, reader: Reader) -> None:
        """Give the workers a plan's data, and let them forget the plans that are gone."""
        name = next(self._numbers)
        if not self._workers:
            self._names[reader] = name
            readers = self._readers()
            for _ in range(self.size):
                worker = _Worker()
                worker.start(readers)
                self._workers.append(worker)
            return
        pickled = None
        with suppress(Exception if _forks() else ()):  # type: ignore[arg-type]
            pickled = _pickled(reader)
        message = dict.fromkeys(self._names.values()) | {name: pickled}
        self._names[reader] = name
        for worker in self._workers:
            if pickled is None or (_forks() and len(pickled) > _MOST_SENT):
                self._restart(worker)
            else:
                worker.send("readers", message)

    def _readers(self) -> dict[int, Any]:
        return {n: reader if _forks() else _pickled(reader) for reader, n in self._names.items()}

    def _restart(self, worker: _Worker) -> None:
        worker.stop()
        worker.start(self._readers())
        for task in worker.tasks:
            self._send(task)

    def _result(self, task: _Task) -> list[Any]:
        waited = 0.0
        while task.batches is None:
            if task.error is not None:
                raise task.error
            if waited > self._timeout:
                raise TimeoutError(
                    f"a worker timed out after {self._timeout:g} s on {task}; "
                    "if it is only slow, raise worker_timeout"
                )
            started = time.monotonic()
            ready = wait([w.connection for w in self._workers if w.tasks], timeout=0.5)
            # A process that was suspended (Ctrl-Z) must not count that time against its workers.
            waited += min(time.monotonic() - started, 1.0)
            for worker in self._workers:
                if worker.connection in ready:
                    self._receive(worker)
                elif not ready and worker.tasks and not worker.process.is_alive():
                    self._replace(worker)
        batches, task.batches = task.batches, None
        return batches

    def _receive(self, worker: _Worker) -> None:
        try:
            made, answer = worker.connection.recv()
        except (EOFError, OSError):
            self._replace(worker)
            return
        task = worker.tasks.popleft()
        release = partial(worker.release, task.slot)
        if made:
            slot = None if task.slot is None else worker.slots[task.slot]
            # A user who keeps batches keeps their slots. Before those run out, hand out copies.
            task.batches = unpack(answer, slot, release, copy=len(worker.free) < _PREFETCH)
        else:
            release()
            error = task.error = pickle.loads(answer[0])
            error.__cause__ = WorkerTraceback(f"\n\n{answer[1]}")

    def _replace(self, worker: _Worker) -> None:
        worker.process.join(1)
        code, task = worker.process.exitcode, worker.tasks[0]
        how = f"exit status {code}" if (code or 0) >= 0 else f"signal {signal.Signals(-code).name}"
        task.deaths += 1
        if task.deaths < _MOST_DEATHS:
            warnings.warn(f"a worker died ({how}); a new one makes {task} again", stacklevel=1)
        else:
            worker.release(worker.tasks.popleft().slot)
            task.error = RuntimeError(
                f"a worker died {task.deaths} times ({how}) on {task}; "
                "run with workers=0 to see why"
            )
        self._restart(worker)


def _pickled(reader: Reader) -> bytes:
    try:
        return dumps(reader)
    except Exception as error:
        error.add_note("Workers that are not forked need data, transform and collate to pickle.")
        raise
