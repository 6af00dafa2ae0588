"""The helper process. Each follower has a thread, so one that hangs holds up no other."""

import os
import pickle
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from paceline.followers.helper import READY
from paceline.followers.task import Follower, News, Task

_WATCH = 0.1  # seconds between looks at the run's process


def main() -> None:
    run = os.getppid()
    # A scheduler signals every process of a job. The run then saves, and that must be uploaded.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # libraries must not get at either pipe
    os.dup2(2, 1)
    followers, sys.argv, temporary = pickle.load(requests)
    threading.Thread(target=_end_with, args=(run, temporary), daemon=True).start()
    for follower in followers:
        with suppress(FileNotFoundError):
            follower.folder.hold()  # so as to follow it if it is moved
    workers = [_Worker(follower) for follower in followers]
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        answers.write(READY)
        answers.flush()
        while news := pickle.load(requests):
            for worker in workers:
                worker.tell(news)
            pickle.dump([follower.progress for follower in followers], answers)
            answers.flush()
        return
    _leave(temporary)


class _Worker:
    def __init__(self, follower: Follower) -> None:
        self._task, self._news, self._told = Task(follower), News(), threading.Event()
        threading.Thread(target=self._work, daemon=True).start()

    def tell(self, news: News) -> None:
        self._news = news
        self._told.set()

    def _work(self) -> None:
        while self._told.wait():
            self._told.clear()
            while self._task.advance(self._news):
                pass


def _end_with(run: int, temporary: Path | None) -> None:
    """The pipe from a killed run stays open if a process that it has forked lives on."""
    while os.getppid() == run:
        time.sleep(_WATCH)
    _leave(temporary)


def _leave(temporary: Path | None) -> NoReturn:
    """The run was killed, so the folder may be another process's at any moment."""
    if temporary is not None:
        shutil.rmtree(temporary, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
