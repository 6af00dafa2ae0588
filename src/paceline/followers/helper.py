"""The run's end of the helper process, in which its followers work.

The run sends its news and the helper answers with each follower's progress, in turns and as
pickles. Threads do the waiting, so the loop is never held up by a helper that hangs.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from paceline.followers.task import Follower, News, Progress
from paceline.store.secrets import masked

READY = b"paceline's helper is ready\n"

# All in seconds.
_TURN, _LAST_TURNS = 0.25, 0.01
_RESTART = 1.0  # at least, from one start to the next
_EXIT = 5.0


class CannotStart(OSError):
    """The helper process has failed before it could take up its work."""


class Helper:
    """Runs copies of `followers`, and keeps the `progress` of the originals up to date.

    `temporary` is a folder that the helper deletes if the run is killed.
    """

    def __init__(
        self, followers: list[Follower], news: Callable[[], News], temporary: Path | None
    ) -> None:
        self._followers, self._news, self._temporary = followers, news, temporary
        self._directory = os.getcwd()
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        self._environment.pop("WANDB_SERVICE", None)  # or it would use the script's own client
        self._output: deque[str] = deque(maxlen=1000)
        self._wake = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        self._threads: list[threading.Thread] = []
        self._started, self._has_answered = 0.0, False

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def poll(self) -> None:
        """Print what it has printed, and start it if it is not running."""
        self._print()
        if process := self._process:
            # What it started, as W&B's client, holds its output open until that has ended too.
            if process.poll() is None or any(thread.is_alive() for thread in self._threads):
                return
            if process.returncode > 0 and not self._has_answered:
                raise CannotStart(f"it ended with status {process.returncode}")
            if time.monotonic() < self._started + _RESTART:
                return
        if unfinished := [each for each in self._followers if not each.progress.is_done]:
            self._start(unfinished)

    def wake(self) -> None:
        """Send the news now."""
        self._wake.set()

    def close(self) -> None:
        """End it, at once if a follower has not finished."""
        if process := self._process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT if all(each.progress.is_done for each in self._followers) else 0)
            process.kill()
            process.wait()
            self.wake()
            for thread in self._threads:
                thread.join(_EXIT)
            self._process = None
            self._print()

    def _start(self, followers: list[Follower]) -> None:
        work = pickle.dumps((followers, masked(sys.argv), self._temporary))
        try:
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", "paceline.followers"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=self._directory,
                env=self._environment,
                start_new_session=True,  # Ctrl-C is for the run, which still needs its helper
            )
        except OSError as error:
            raise CannotStart(str(error)) from error
        self._started, self._has_answered = time.monotonic(), False
        self._threads = [
            threading.Thread(
                target=self._talk,
                args=(process.stdin, process.stdout, work, followers),
                daemon=True,
            ),
            threading.Thread(target=self._listen, args=(process.stderr,), daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def _talk(self, to: IO[bytes], back: IO[bytes], work: bytes, followers: list[Follower]) -> None:
        with suppress(OSError, EOFError, pickle.UnpicklingError), to, back:  # it has died
            to.write(work)
            to.flush()
            any(line.endswith(READY) for line in back)  # Python's start may have printed something
            while not all(follower.progress.is_done for follower in followers):
                self._wake.clear()
                pickle.dump(news := self._news(), to)
                to.flush()
                answer: list[Progress] = pickle.load(back)
                self._has_answered = True
                for follower, progress in zip(followers, answer, strict=True):
                    follower.progress = progress
                self._wake.wait(_LAST_TURNS if news.ending else _TURN)
            pickle.dump(None, to)

    def _listen(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                self._output.append(line.decode(errors="replace"))

    def _print(self) -> None:
        while self._output:
            print(masked(self._output.popleft()), end="", file=sys.stderr)
