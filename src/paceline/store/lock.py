"""One process at a time in a run folder.

The system frees an `flock` when its holder dies. But some file systems have none, and on others,
such as GPFS, it holds only within one machine. So the holder also writes its name into the file and
touches it every second, and a fresh name from another machine counts as a lock.
"""

import json
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import IO, Any
from weakref import WeakSet

from paceline.store.files import read_json
from paceline.store.folder import Folder

_PATIENCE = 1.0  # seconds; someone who only looks at the lock holds it for an instant
_HEARTBEAT = 1.0  # seconds between two touches
_STALE = 20.0  # seconds without one, after which the holder counts as dead

if sys.platform == "win32":
    import msvcrt

    def _flock(file: IO[bytes], *, shared: bool) -> None:
        file.seek(2**20)  # a locked byte cannot be read, so lock one beyond the text
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except PermissionError:
            raise BlockingIOError from None
else:
    import fcntl

    def _flock(file: IO[bytes], *, shared: bool) -> None:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


class Lock:
    """Holds a folder from its making until `release`."""

    def __init__(self, folder: Folder, *, takes_commands: bool = True) -> None:
        self._folder, self._released = folder, threading.Event()
        self._file = open(folder.lock, "a+b", buffering=0)  # noqa: SIM115
        # Process ids recur, so commands are addressed to a token instead.
        self.holder = {
            "pid": os.getpid(),
            "host": socket.gethostname(),
            "token": os.urandom(8).hex() if takes_commands else None,
        }
        try:
            self._wait_until_free()
            self._file.truncate(0)
            self._file.write(json.dumps(self.holder).encode())
        except BaseException:
            self._file.close()
            raise
        _held.add(self)
        folder.hold()
        # On a thread, since one step may take minutes.
        self._heart = threading.Thread(target=self._beat, name="paceline-heartbeat", daemon=True)
        self._heart.start()

    def check(self) -> None:
        """Raise if another machine has taken this process for dead, and entered the folder."""
        if who := self._successor():
            raise RuntimeError(
                f"process {who['pid']} on {who['host']} has taken over {self._folder.path}, as "
                f"happens when a run is suspended for over {_STALE:g} s; this process must end"
            )

    def release(self) -> None:
        if not self._file.closed:
            self._released.set()
            self._heart.join()
            with self._file, suppress(OSError):
                if not self._successor():
                    self._file.truncate(0)
            self._folder.release()

    def _successor(self) -> dict[str, Any] | None:
        who = read_json(self._folder.lock)
        return who if who and any(who.get(k) != self.holder[k] for k in ("pid", "host")) else None

    def _beat(self) -> None:
        while not self._released.wait(_HEARTBEAT):
            with suppress(OSError):
                os.utime(self._folder.lock)

    def _wait_until_free(self) -> None:
        """Refuse a live holder. One on another machine is watched until it beats, or is stale."""
        folder, start = self._folder, time.monotonic()
        while (is_locked := _is_locked(self._file, folder, shared=False)) and (
            time.monotonic() < start + _PATIENCE
        ):
            time.sleep(0.01)
        touched = _touched(folder)
        # The two clocks may disagree, so a few heartbeats are waited for even if it looks stale.
        patience = min(max(touched + _STALE - time.time(), 3 * _HEARTBEAT), _STALE)
        while not is_locked and _is_elsewhere(folder) and time.monotonic() < start + patience:
            time.sleep(_HEARTBEAT / 10)
            is_locked = _touched(folder) != touched and _is_elsewhere(folder)
        if is_locked:
            raise RuntimeError(_refusal(folder))


def holder(folder: Folder) -> dict[str, Any] | None:
    """Who holds the folder, or None if no live process does."""
    try:
        with open(folder.lock, "rb") as file:
            is_locked = _is_locked(file, folder, shared=True)
        if is_locked or (_is_elsewhere(folder) and _is_fresh(folder)):
            return read_json(folder.lock)
    except FileNotFoundError:
        pass
    return None


def _is_locked(file: IO[bytes], folder: Folder, *, shared: bool) -> bool:
    """Take the `flock` if nobody has it. With none, go by the process that the file names."""
    try:
        _flock(file, shared=shared)
    except BlockingIOError:
        return True
    except OSError:
        who = read_json(folder.lock)
        return (
            who.get("host") == socket.gethostname() and _is_alive(who["pid"]) and _is_fresh(folder)
        )
    return False


def _is_elsewhere(folder: Folder) -> bool:
    return read_json(folder.lock).get("host") not in (None, socket.gethostname())


def _is_fresh(folder: Folder) -> bool:
    return time.time() < _touched(folder) + _STALE


def _touched(folder: Folder) -> float:
    with open(folder.lock, "rb") as file:  # NFS would answer a bare `stat` from its cache
        return os.fstat(file.fileno()).st_mtime


def _is_alive(pid: int) -> bool:
    if sys.platform == "win32":  # where `os.kill` is no question
        return True
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _refusal(folder: Folder) -> str:
    who = read_json(folder.lock)
    ranks = int(os.environ.get("WORLD_SIZE", 1)) > 1
    return f"{folder.path} is locked by process {who.get('pid')} on {who.get('host')}; " + (
        "ranks that share a run must call torch.distributed.init_process_group first"
        if ranks
        else "stop that run with `paceline stop`, or use another folder"
    )


def _let_go() -> None:
    """A forked child shares its parent's locks, and would keep a dead run looking alive."""
    for lock in _held:
        lock._file.close()


_held: WeakSet[Lock] = WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_let_go)
