"""Making an index for each file of a dataset. All ranks and cores that share a cache share the
work: each goes down the list, and takes the files that no other has taken."""

import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from tqdm import tqdm

from paceline.data.read_ahead import THREADS
from paceline.data.shards.cache import FOREVER, explained, is_whole, make

_QUIET = 2.0  # seconds of work or waiting that go without a word


def build(
    paths: Sequence[Path],
    write: Callable[[int, IO[bytes]], None],
    work: str,
    *,
    forks: bool = False,
) -> None:
    """Make the files that are missing, with progress.

    Args:
        paths: They are in one folder.
        write: It gets the number of one in `paths`, and a file to write it to.
        work: What is said to be going on.
        forks: Whether to use processes, where that is safe, in place of threads.
    """

    def is_made(number: int, timeout: float = 0) -> bool:
        path, own = paths[number], partial(write, number)
        return is_whole(path) or make(path, own, timeout, durable=True) is not None

    if not (missing := [number for number, path in enumerate(paths) if not is_whole(path)]):
        return
    with explained(folder := paths[0].parent):
        folder.mkdir(parents=True, exist_ok=True)
        processes, threads = 1, THREADS
        if forks and sys.platform == "linux":
            processes, threads = min(len(os.sched_getaffinity(0)), len(missing), THREADS), 1
        with _helped(processes - 1, is_made, missing), ThreadPoolExecutor(threads) as pool:
            tried = pool.map(is_made, missing)
            list(tqdm(tried, f"paceline: {work}", len(missing), unit="file", delay=_QUIET))
            # What another has failed at is done again here, so its error is raised here too.
            if not all(is_made(number, _QUIET) for number in missing):
                print(f"paceline: waiting for another process that is {work}", file=sys.stderr)
                list(pool.map(partial(is_made, timeout=FOREVER), missing))


@contextmanager
def _helped(count: int, do: Callable[[int], object], numbers: list[int]) -> Iterator[None]:
    """Forked processes go through these numbers during the block. They may fail in silence."""
    parent, children = os.getpid(), []
    try:
        with suppress(OSError):  # there is no memory for more
            for _ in range(count):
                children.append(os.fork() or _help(parent, do, numbers))
        yield
    finally:
        for child in children:
            with suppress(OSError):  # the program has them reaped by itself
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _help(parent: int, do: Callable[[int], object], numbers: list[int]) -> int:
    try:
        gc.freeze()  # the parent's garbage may hold CUDA's objects
        for number in numbers:
            if os.getppid() == parent:
                do(number)
    finally:
        os._exit(0)
