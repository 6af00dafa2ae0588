"""What runs inside a worker process."""

import ctypes
import gc
import multiprocessing
import os
import pickle
import platform
import signal
import threading
import traceback
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from threadpoolctl import threadpool_limits
from torch.utils.data import get_worker_info

from paceline.data.read.reader import Reader
from paceline.data.read.workers.open_files import reopen
from paceline.data.read.workers.transport import Packer, PickledData, Slot, dumps
from paceline.timeline.keys import key
from paceline.torch_private import WorkerInfo, default_collate_fn_map, set_worker_info

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h

# Schedulers signal the whole process group. The parent needs its workers until it has saved.
PARENTS_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
    if hasattr(signal, name)
]


class Setup(NamedTuple):
    """What a worker is given as it starts."""

    id: int
    workers: int
    slots: list[Slot]
    readers: dict[int, Any]  # if it is forked; otherwise they follow as pickles
    shared: dict[int, list[Any]]  # what each of those pickles refers to
    offsets: dict[int, int]  # of the open files that it inherits


class Failure(NamedTuple):
    """An error on its way to the parent."""

    pickled: bytes
    traceback: str
    attributes: dict[str, Any]  # which an error with a `__reduce__` of its own would lose


def serve(connection: Connection, setup: Setup) -> None:
    """Make batches until the parent ends. Each task gets one answer, after a first "started"."""
    gc.freeze()  # the parent's garbage may hold CUDA events or files, which only it may free
    gc.enable()
    _leave_signals_to_parent()
    reopen(setup.offsets)
    messages: SimpleQueue[Any] = SimpleQueue()
    dropped: set[int] = set()
    threading.Thread(target=_listen, args=(connection, messages, dropped), daemon=True).start()
    torch.set_num_threads(1)
    threadpool_limits(1)
    _keep_freed_memory()
    _collate_in_private_memory()
    connection.send(("started", None))

    readers = setup.readers
    while True:
        kind, message = messages.get()
        if kind == "readers":
            readers = {
                name: readers.get(name) or PickledData(pickled, setup.shared.get(name, []))
                for name, pickled in message.items()
            }
        elif message[0] in dropped:
            connection.send(("dropped", None))
        else:
            connection.send(_answer(readers, setup, *message[1:]))


def _leave_signals_to_parent() -> None:
    """Do nothing on them. With SIG_IGN, the subprocesses of a transform would ignore them too."""
    caught = [number for number in PARENTS_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    signal.set_wakeup_fd(-1)
    for number in caught:
        signal.signal(number, lambda *_: None)
    if hasattr(signal, "pthread_sigmask"):
        for number in caught:
            signal.siginterrupt(number, False)
        os.register_at_fork(
            after_in_child=lambda: [signal.signal(number, signal.SIG_DFL) for number in caught]
        )
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PARENTS_SIGNALS)


def _keep_freed_memory() -> None:
    """glibc would hand each batch's memory back to the system, and fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**29)


def _collate_in_private_memory() -> None:
    """Where `get_worker_info` answers, torch's default_collate would stack into /dev/shm."""
    stack = default_collate_fn_map[torch.Tensor]

    def privately(*args: Any, **kwargs: Any) -> Any:
        info = get_worker_info()
        set_worker_info(None)
        try:
            return stack(*args, **kwargs)
        finally:
            set_worker_info(info)

    default_collate_fn_map[torch.Tensor] = privately


def _answer(
    readers: dict[int, Any], setup: Setup, name: int, slot: int | None, pickled: bytes
) -> tuple[str, Any]:
    try:
        if isinstance(readers[name], PickledData):
            readers[name] = readers[name].load()
        reader, specs = readers[name], pickle.loads(pickled)
        _set_worker_info(reader, setup, specs[0].epoch)
        packer = Packer(None if slot is None else setup.slots[slot])
        return "made", packer.pack([reader.read(spec, packer.allocate) for spec in specs])
    except Exception as error:
        kept = {k: v for k, v in vars(error).items() if k in ("paceline_index", "__notes__")}
        return "failed", Failure(_portable(error), traceback.format_exc(), kept)


def _set_worker_info(reader: Reader, setup: Setup, epoch: int) -> None:
    """For `torch.utils.data.get_worker_info`. A stream is not split among workers, so has none."""
    set_worker_info(None)
    if (dataset := reader.dataset(epoch)) is not None:
        seed = key(reader.seed, "worker") % 2**62 + setup.id
        set_worker_info(
            WorkerInfo(id=setup.id, num_workers=setup.workers, seed=seed, dataset=dataset)
        )


def _portable(error: Exception) -> bytes:
    """The error as a pickle, or a stand-in with its words if it cannot be rebuilt from one."""
    try:
        pickled = Packer(None).pack(error)[0]
        pickle.loads(pickled)
    except Exception:
        return dumps(RuntimeError("".join(traceback.format_exception_only(error)).strip()))
    return pickled


def _listen(connection: Connection, messages: SimpleQueue[Any], dropped: set[int]) -> None:
    """Keep the parent's pipe drained, so that both never wait to write, and end when it does."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    # Processes forked after this one hold the parent's pipes open, hence the look at its id.
    is_child = os.getppid() == parent.pid  # and not a forkserver's
    try:
        while not is_child or os.getppid() == parent.pid:
            ready = wait([connection, parent.sentinel], timeout=0.25)
            if parent.sentinel in ready:
                break
            if ready:
                kind, message = connection.recv()
                if kind == "dropped":  # it overtakes the tasks that it names
                    dropped.intersection_update(message)
                    dropped.update(message)
                else:
                    messages.put((kind, message))
    finally:
        os._exit(0)
