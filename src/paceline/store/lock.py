"""One process at a time in a run folder. The system frees the lock when its holder dies."""

import json
import os
import socket
import sys
import time
import warnings
from contextlib import suppress
from typing import IO, Any
from weakref import WeakSet

from paceline.store.files import UNSUPPORTED, read_json
from paceline.store.folder import Folder

_PATIENCE = 1.0  # seconds; someone who only looks at the lock holds it for an instant

if sys.platform == "win32":
    import msvcrt

    def _try_lock(file: IO[bytes], *, shared: bool) -> bool:
        file.seek(2**20)  # a locked byte cannot be read, so lock one beyond the text
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True
else:
    import fcntl

    def _try_lock(file: IO[bytes], *, shared: bool) -> bool:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


class Lock:
    """Holds a folder from its making until `release`."""

    def __init__(self, folder: Folder, *, takes_commands: bool = True) -> None:
        self._file = open(folder.lock, "a+b", buffering=0)  # noqa: SIM115
        deadline = time.monotonic() + _PATIENCE
        while not _is_free(self._file, folder, shared=False):
            if time.monotonic() > deadline:
                self._file.close()
                raise RuntimeError(_refusal(folder))
            time.sleep(0.01)
        _held.add(self)
        self._folder = folder
        folder.hold()
        # Process ids recur, so commands are addressed to a token instead.
        self.holder = {
            "pid": os.getpid(),
            "host": socket.gethostname(),
            "token": os.urandom(8).hex() if takes_commands else None,
        }
        try:
            self._file.truncate(0)
            self._file.write(json.dumps(self.holder).encode())
        except OSError:
            self.release()
            raise

    def release(self) -> None:
        if not self._file.closed:
            with self._file, suppress(OSError):
                self._file.truncate(0)
            self._folder.release()


def holder(folder: Folder) -> dict[str, Any] | None:
    """Who holds the folder, or None if no live process does."""
    try:
        with open(folder.lock, "rb") as file:
            return None if _is_free(file, folder, shared=True) else read_json(folder.lock)
    except FileNotFoundError:
        return None


def _is_free(file: IO[bytes], folder: Folder, *, shared: bool) -> bool:
    """Take the lock if nobody has it. Without flock, go by whom the file names."""
    try:
        return _try_lock(file, shared=shared)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    who = read_json(folder.lock)
    if who.get("host") == socket.gethostname():
        is_free = not _is_alive(who["pid"])
    else:  # a requeued job must be able to start, and a login node to steer
        is_free = not (who and shared)
    if is_free and not shared:
        warnings.warn(
            f"the file system of {folder.path} has no flock, so a second run from another machine "
            "is not kept out, and from there a killed run looks alive; on Lustre, mount with flock",
            stacklevel=1,
        )
    return is_free


def _is_alive(pid: int) -> bool:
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
