"""Worker processes that prefetch batches for the loop, in order."""

import pickle
import signal
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from multiprocessing.connection import wait
from typing import Any, Self
from weakref import WeakKeyDictionary

from paceline.data.collate import Allocate
from paceline.data.read.reader import Reader
from paceline.data.read.workers.main_guard import ADVICE
from paceline.data.read.workers.open_files import offsets_of_open_files
from paceline.data.read.workers.process import Task, Worker, forks
from paceline.data.read.workers.staleness import Summary
from paceline.data.read.workers.transport import PickledData, unpack
from paceline.data.read.workers.worker import Setup
from paceline.data.spec import BatchSpec, Slice

TIMEOUT = 600.0  # seconds that the loop waits for one batch, by default

_PREFETCH = 2  # steps that each worker makes ahead, as DataLoader's prefetch_factor
_POLL = 0.1  # seconds
_MOST_DEATHS = 3
_MOST_SENT = 64 * 2**20  # forked workers get larger data sooner by being forked again


class WorkerTraceback(Exception):
    """Carries the traceback of an error in a worker, as the cause of that error in the parent."""


@dataclass
class _Copy:
    """The workers' copy of a reader."""

    number: int
    summary: Summary  # of the data, when it was copied
    batches_made: int  # in this process, by then
    last: tuple[int, int] | None = None  # the epoch and the step that were last asked for
    change: str | None = None  # for which it has taken the place of an earlier copy


class Pool:
    """Serves any number of plans. Workers start at first use; with none, it reads in place."""

    def __init__(self, workers: int, timeout: float) -> None:
        self.size, self._timeout = workers, timeout
        self._workers: list[Worker] = []
        self._copies: WeakKeyDictionary[Reader, _Copy] = WeakKeyDictionary()
        self._numbers = count()
        self._has_dropped = False  # tasks that the workers have not been told to skip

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
        self._copies.clear()

    def read(
        self,
        reader: Reader,
        slices: Iterator[Slice],
        allocate: Allocate | None = None,
        while_waiting: Callable[[], object] | None = None,
    ) -> Iterator[tuple[Slice, list[Any]]]:
        """Each slice with its microbatches, in order. The iterator may be dropped at any point.

        `allocate` serves those that are read in place. `while_waiting` is called ten times a
        second while a worker keeps the loop waiting, and may raise to end the iterator.
        """
        if self.size and not reader.on_device:
            return self._prefetch(reader, slices, while_waiting)
        return ((s, [reader.read(spec, allocate) for spec in s.microbatches]) for s in slices)

    def change_in(self, reader: Reader) -> str | None:
        """What the workers' copy was last renewed for, such as "dataset.level", if that is sure."""
        return copy.change if (copy := self._copies.get(reader)) else None

    def reload(self, reader: Reader) -> None:
        """Make all later batches from the data as it is now. It calls `reader.reload`."""
        reader.reload()
        if reader in self._copies:
            self._renew(reader)

    def _renew(self, reader: Reader) -> None:
        del self._copies[reader]
        self._drop([task for w in self._workers for task in w.tasks if task.reader is reader])
        self._introduce(reader, restart=forks())  # a pickle would leave out what classes hold

    def _is_renewed_for(self, reader: Reader, spec: BatchSpec) -> bool:
        """In a new epoch, or on going back, give the workers the data again if it has changed."""
        copy = self._copies[reader]
        last, copy.last = copy.last, (spec.epoch, spec.step)
        if last is None or (spec.epoch == last[0] and spec.step > last[1]):
            return False
        if (now := Summary(**reader.parts)).is_same_as(copy.summary):
            return False
        self._renew(reader)
        if spec.epoch > last[0]:
            # Reading, and set_epoch, may change a dataset's attributes as well as the loop may.
            is_unread = copy.batches_made == Reader.batches_made and reader.has_fixed_size
            self._copies[reader].change = now.changed_since(copy.summary, depth=is_unread)
        return True

    def _prefetch(
        self, reader: Reader, slices: Iterator[Slice], while_waiting: Callable[[], object] | None
    ) -> Iterator[tuple[Slice, list[Any]]]:
        queue: deque[tuple[Slice, Task]] = deque()
        failure: Exception | None = None
        try:
            while True:
                copy = self._copies.get(reader)
                if queue and (copy is None or queue[0][1].copy != copy.number):  # it was reloaded
                    queue = deque((own, self._submit(reader, own.microbatches)) for own, _ in queue)
                try:
                    while failure is None and len(queue) <= _PREFETCH * self.size:
                        own = next(slices)
                        queue.append((own, self._submit(reader, own.microbatches)))
                except Exception as error:  # it belongs to a later step, so it waits for its turn
                    failure = error
                if not queue:
                    break
                if self._is_renewed_for(reader, queue[0][0].global_batch):
                    continue
                self._wait_for(queue[0][1], while_waiting)
                yield _taken(*queue.popleft())
        finally:
            self._drop([task for _, task in queue])
        if failure is not None and not isinstance(failure, StopIteration):
            raise failure

    def _drop(self, tasks: list[Task]) -> None:
        """It sends nothing, for the garbage collector may call it in the middle of a message."""
        for task in tasks:
            task.is_dropped = self._has_dropped = True
            task.batches = None

    def _submit(self, reader: Reader, specs: list[BatchSpec]) -> Task:
        if self._has_dropped:
            self._has_dropped = False
            for worker in self._workers:
                worker.send("dropped", [task.number for task in worker.tasks if task.is_dropped])
        if reader not in self._copies:
            self._introduce(reader, restart=not self._workers)
        worker = min(self._workers, key=lambda worker: len(worker.tasks))
        task = Task(next(self._numbers), reader, self._copies[reader].number, specs)
        task.slot = worker.free.pop() if worker.free else None
        worker.send_task(task)
        worker.tasks.append(task)
        return task

    def _introduce(self, reader: Reader, *, restart: bool) -> None:
        """Give the workers a plan's data, and let them forget the plans that are gone."""
        data = None
        if not restart:
            with suppress(Exception if forks() else ()):  # type: ignore[arg-type]
                data = _pickled(reader)
        number = next(self._numbers)
        self._copies[reader] = _Copy(number, Summary(**reader.parts), Reader.batches_made)
        if data is None or data.shared or (forks() and len(data.pickled) > _MOST_SENT):
            self._workers = self._workers or [Worker() for _ in range(self.size)]
            try:
                self._restart(self._workers)
            except BaseException:
                self.close()
                raise
            return
        kept = dict.fromkeys(copy.number for copy in self._copies.values())
        for worker in self._workers:
            worker.send("readers", kept | {number: data.pickled})

    def _restart(self, workers: list[Worker]) -> None:
        """Give these workers new processes, which take over the tasks that are still wanted."""
        readers = {copy.number: reader for reader, copy in self._copies.items()}
        forked = readers if forks() else {}
        # Pickles follow by pipe: `start` would wait for ever to hand them to a process that dies.
        sent = {} if forks() else {n: _pickled(reader) for n, reader in readers.items()}
        shared = {number: data.shared for number, data in sent.items()}
        offsets = offsets_of_open_files(forked.values()) if forked else {}
        for worker in workers:
            worker.stop()
            place = self._workers.index(worker)
            worker.start(Setup(place, self.size, worker.slots, forked, shared, offsets))
        for worker in workers:
            if sent:
                worker.send("readers", {number: data.pickled for number, data in sent.items()})
            for task in list(worker.tasks):
                if task.is_dropped:
                    worker.tasks.remove(task)
                    worker.release(task.slot)
                else:
                    worker.send_task(task)

    def _wait_for(self, task: Task, while_waiting: Callable[[], object] | None) -> None:
        waited = polled = 0.0
        while task.batches is None and task.error is None:
            if waited > self._timeout:
                raise TimeoutError(
                    f"a worker timed out after {self._timeout:g} s on {task}; "
                    "if it is only slow, raise worker_timeout"
                )
            if while_waiting is not None and waited >= polled + _POLL:
                polled = waited
                while_waiting()
            started = time.monotonic()
            ready = wait([w.connection for w in self._workers if w.tasks], timeout=_POLL)
            # A process that was suspended (Ctrl-Z) must not count that time against its workers.
            waited += min(time.monotonic() - started, 1.0)
            for worker in self._workers:
                if worker.connection in ready:
                    self._receive(worker)
                elif not ready and worker.tasks and not worker.process.is_alive():
                    self._replace(worker)

    def _receive(self, worker: Worker) -> None:
        try:
            kind, answer = worker.connection.recv()
        except (EOFError, OSError):
            self._replace(worker)
            return
        if kind == "started":
            worker.has_started = True
            return
        task = worker.tasks.popleft()
        release = partial(worker.release, task.slot)
        if task.is_dropped:
            release()
        elif kind == "made":
            slot = None if task.slot is None else worker.slots[task.slot]
            # A user who keeps batches keeps their slots. Before those run out, hand out copies.
            task.batches = unpack(answer, slot, release, copy=len(worker.free) < _PREFETCH)
        else:
            release()
            error = task.error = pickle.loads(answer.pickled)
            vars(error).update(answer.attributes)
            error.__cause__ = WorkerTraceback(f"\n\n{answer.traceback}")

    def _replace(self, worker: Worker) -> None:
        worker.process.join(1)
        code, task = worker.process.exitcode or 0, worker.tasks[0]
        how = f"exit status {code}" if code >= 0 else f"signal {signal.Signals(-code).name}"
        if code > 0 and not (worker.has_started or forks()):
            self.close()
            raise RuntimeError(f"a worker died as it started ({how}); its error is above. {ADVICE}")
        task.deaths += 1
        if task.deaths >= _MOST_DEATHS:
            worker.release(worker.tasks.popleft().slot)
            task.error = RuntimeError(
                f"a worker died {task.deaths} times ({how}) on {task}; "
                "run with workers=0 to see why"
            )
        elif not task.is_dropped:
            warnings.warn(f"a worker died ({how}); a new one makes {task} again", stacklevel=1)
        self._restart([worker])


def _taken(own: Slice, task: Task) -> tuple[Slice, list[Any]]:
    if task.error is not None:
        raise task.error
    return own, task.batches or []


def _pickled(reader: Reader) -> PickledData:
    try:
        return PickledData.of(reader)
    except Exception as error:
        error.add_note("Workers that are not forked need data, transform and collate to pickle.")
        raise
