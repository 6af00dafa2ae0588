"""What `verify` and `debug` have in common inside the script: recording a run, and ending there."""

import json
import os
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from paceline.run.reruns import Access
from paceline.run.run import Run
from paceline.run.step import Step
from paceline.store.scratch import Instructions
from paceline.timeline.not_exact import NotExact
from paceline.torch_private import default_store

_PROGRESS = 0.1  # seconds between notes of it


class CutShort(BaseException):
    """Why the run is closed, for its journal."""


class Recorder:
    """One Run of the process is recorded, and the process ends with it."""

    step_seconds: float | None = None

    def __init__(self, given: Instructions) -> None:
        warnings.simplefilter("default", NotExact)  # a report quotes them from the output
        self.given = given
        self.rank = 0
        self._recorded: Run | None = None
        self._noted = 0.0

    def wants(self, run: Run) -> bool:
        """Whether to record this run, which is about to be iterated."""
        return True

    def record(self, steps: Iterator[Step], loop: FrameType) -> Iterator[Step]:
        """The steps for the loop in this frame. When all is done, this must not return."""
        raise NotImplementedError

    def left(self, error: BaseException | None) -> None:
        """The script is leaving the recorded run's block."""
        raise NotImplementedError

    def steps(self, run: Run, steps: Iterator[Step], access: Access) -> Iterator[Step]:
        if self._recorded is None and self.wants(run):
            self._recorded = self.run = run
            self.access, self.rank = access, access.ranks.rank
            if self.given.record(self.rank).exists():
                exit_now()  # the command has gone on to a second process, or started one again
            self.write(first_step=run.next_step, ranks=access.ranks.size, **self.described())
        yield from self.record(steps, sys._getframe(1)) if run is self._recorded else steps

    def leave(self, run: Run, error: BaseException | None) -> None:
        if run is self._recorded:
            self.left(error)

    def described(self) -> dict[str, Any]:
        """What the first line says of the run."""
        return {}

    def write(self, **line: Any) -> None:
        with self.given.record(self.rank).open("a") as file:
            file.write(json.dumps(line) + "\n")

    def note_progress(self, text: str) -> None:
        if self.rank == 0 and (now := time.monotonic()) > self._noted + _PROGRESS:
            self._noted = now
            self.given.progress.write_text(text)

    def finish(self, status: str, **line: Any) -> NoReturn:
        """Write the last line, and end. An exception would run the script's `finally` clauses."""
        self.write(status=status, gpu=torch.cuda.is_initialized(), **line)  # type: ignore[no-untyped-call]
        exit_now()


def error_text(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def exit_now(status: int = 0) -> NoReturn:
    """End the process, without running any more of the script. With status 0, all ranks do."""
    if dist.is_available() and dist.is_initialized():
        store: Any = default_store()
        if not status:
            dist.barrier()  # a launcher may kill the other ranks as soon as one has gone
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        if hasattr(store, "path") and (status or dist.get_rank() == 0):
            # A FileStore's destructor would do this, and the next start cannot meet in a used file.
            Path(store.path).unlink(missing_ok=True)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
