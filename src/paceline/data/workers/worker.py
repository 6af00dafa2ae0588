"""What runs inside a worker process."""

import ctypes
import multiprocessing
import os
import pickle
import platform
import signal
import threading
import traceback
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from paceline.data.reader import Reader
from paceline.data.workers.transport import Packer, Slot, dumps

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h

# Schedulers signal the whole process group. The parent needs its workers until it has saved.
PARENTS_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
    if hasattr(signal, name)
]


def serve(connection: Connection, readers: dict[int, Reader | bytes], slots: list[Slot]) -> None:
    """Make batches until the parent ends. `readers` come as pickles, unless by fork."""
    for number in PARENTS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PARENTS_SIGNALS)
    messages: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(connection, messages, os.getppid()), daemon=True).start()
    torch.set_num_threads(1)
    threadpool_limits(1)
    _keep_freed_memory()

    while True:
        kind, message = pickle.loads(messages.get())
        if kind == "readers":
            readers = {name: readers.get(name, given) for name, given in message.items()}
        else:
            connection.send(_answer(readers, slots, *message))


def _keep_freed_memory() -> None:
    """glibc would hand each batch's memory back to the system, and fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**29)


def _answer(
    readers: dict[int, Any], slots: list[Slot], name: int, slot: int | None, specs: bytes
) -> tuple[bool, Any]:
    try:
        if isinstance(readers[name], bytes):
            readers[name] = pickle.loads(readers[name])
        packer = Packer(None if slot is None else slots[slot])
        return True, packer.pack(
            [readers[name].read(spec, packer.allocate) for spec in pickle.loads(specs)]
        )
    except Exception as error:
        return False, (_portable(error), traceback.format_exc())


def _portable(error: Exception) -> bytes:
    """The error as a pickle, or a stand-in with its words if it cannot be rebuilt from one."""
    try:
        pickled = Packer(None).pack(error)[0]
        pickle.loads(pickled)
    except Exception:
        return dumps(RuntimeError("".join(traceback.format_exception_only(error)).strip()))
    return pickled


def _listen(connection: Connection, messages: SimpleQueue[bytes], parent: int) -> None:
    """Keep the parent's pipe drained, so that both never wait to write, and end when it does."""
    process = multiprocessing.parent_process()
    assert process is not None
    try:
        # Processes forked after this one hold the parent's pipes open, hence the look at its id.
        while os.getppid() == parent:
            ready = wait([connection, process.sentinel], timeout=0.25)
            if process.sentinel in ready:
                break
            if ready:
                messages.put(connection.recv_bytes())
    finally:
        os._exit(0)
