"""One start of a script by `paceline verify`, as the run sees it."""

import json
import os
import sys
import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist

from paceline.data.digest import digest
from paceline.rerun.trial import observe
from paceline.run.clock import Clock
from paceline.run.step import Step
from paceline.store.folder import PathLike
from paceline.store.scratch import MOVED, Instructions
from paceline.timeline.not_exact import NotExact

if TYPE_CHECKING:
    from paceline.run.run import Run

_STEP_SECONDS = 0.1


class CutShort(BaseException):
    """Why the run is closed, for its journal."""


class Trial:
    """All the Runs of a process go to scratch folders. The first to be iterated is recorded, and
    the process ends with it.
    """

    def __init__(self, instructions: Instructions) -> None:
        self._instructions = instructions
        self._given: dict[Path | None, dict[str, Any]] = {}  # the script's options, by folder
        self._run: Run | None = None
        self._rank, self._ranks = 0, 1
        self._first_step = 0
        self._stretch_ends: list[int] = []  # the last step of each `run.take`

    @staticmethod
    @cache
    def from_environment() -> "Trial | None":
        """None unless `paceline verify` has started this process."""
        if (instructions := Instructions.from_environment()) is None:
            return None
        warnings.simplefilter("default", NotExact)  # the report quotes them from the output
        return Trial(instructions)

    def options(self, path: PathLike | None, workers: int) -> tuple[Path | None, int]:
        """The folder and the number of workers to use in place of the script's own."""
        own = None if path is None else Path(path).expanduser().resolve()
        if self._run is not None and own is None:
            return None, workers
        # Runs within the loop cannot go by their order, since a resume leaves the first ones out.
        name = len(self._given) if self._run is None else f"inner-{zlib.crc32(bytes(own or b''))}"
        folder = Path(self._instructions.runs, str(name))
        if own is not None:
            folder = MOVED.setdefault(own, folder)
        used = (0 if workers else 2) if self._instructions.other_workers else workers
        self._given[folder] = {"path": own and str(own), "workers": used}
        return folder, used

    def watch(self, run: "Run", steps: Iterator[Step]) -> Iterator[Step]:
        """The steps, with a record of each. When the run is over, this does not return."""
        loop, stop = observe.script_frame(sys._getframe(1)), self._instructions.stop
        if self._run is None:
            self._start(run, loop)
        if run is not self._run:
            yield from steps
            return
        for step in steps:
            if step.index >= stop:
                self._cut(run)
            _steady(step._context.clock)
            seen = {"step": step.index, "epoch": step.epoch, **observe.batch(step)}
            if loop and step.index in (self._first_step, *self._instructions.resumes):
                seen["variables"] = observe.variables(loop, run.state)
            with observe.carried_gradients(run.state) as carried:
                yield step
            self._write(**seen, carried=any(carried), state=observe.entries(run.state))
            if step.index + 1 == stop:
                run.snapshot()
        if run.status != "running" or run.next_step >= stop:
            self._cut(run)
        self._stretch_ends.append(run.next_step - 1)

    def leave(self, run: "Run", error: BaseException | None) -> None:
        """Called when the run has been closed. Unless it has failed, the process ends here."""
        if run is not self._run:
            return
        if isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code):
            self._write(error=f"{type(error).__name__}: {error}")
            return
        status = error.args[0] if isinstance(error, CutShort) else "left"
        timers = run._current.clock.saved()["timers"]
        self._write(
            status=status,
            next_step=run.next_step,
            stretch_ends=self._stretch_ends,
            rows=run.history() if self._rank == 0 else [],
            rereads=self._instructions.reread and _rereads_differ(run),
            clock=observe.script_reads_clock(),
            timers=[text for text, timer in timers.items() if timer["last"] >= 0],
            gpu=torch.cuda.is_initialized(),  # type: ignore[no-untyped-call]
        )
        _exit()

    def _start(self, run: "Run", loop: FrameType | None) -> None:
        self._run, self._first_step = run, run.next_step
        if dist.is_available() and dist.is_initialized():
            self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        if self._instructions.record(self._rank).exists():
            _exit()  # the command has gone on to a second process, which is not checked
        first_epoch = None
        with suppress(ValueError):  # a stream's length may be unknown
            first_epoch = run.plan.steps_in_epoch(0)
        self._write(
            **self._given[run.path],
            ranks=self._ranks,
            place=loop and f"{Path(loop.f_code.co_filename).name}:{loop.f_lineno}",
            first_step=run.next_step,
            first_epoch=first_epoch,
            trained=observe.trained(run.state),
            state=observe.entries(run.state),
        )

    def _cut(self, run: "Run") -> None:
        """Close the run from here. An exception would run the script's `finally` clauses."""
        run.__exit__(CutShort, CutShort(run.status), None)

    def _write(self, **line: Any) -> None:
        with self._instructions.record(self._rank).open("a") as file:
            file.write(json.dumps(line) + "\n")


def _steady(clock: Clock) -> None:
    """Make every step take as long, so that intervals in time fire alike in every trial."""

    def advance(seconds: float, step: int) -> None:
        Clock.advance(clock, step * _STEP_SECONDS, step)

    clock.advance = advance  # type: ignore[method-assign]


def _rereads_differ(run: "Run") -> bool:
    """Whether the code that makes a batch keeps a state of its own, such as a generator."""
    with suppress(Exception):  # a stream need not be readable again
        steps = {0, run.next_step // 2, run.next_step - 1}
        return any(digest(run.plan.batch(s)) != digest(run.plan.batch(s)) for s in steps)
    return False


def _exit() -> NoReturn:
    """End the process, without running any more of the script."""
    if dist.is_available() and dist.is_initialized():
        store: Any = dist.distributed_c10d._get_default_store()
        dist.barrier()  # a launcher may kill the other ranks as soon as one has gone
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        if dist.get_rank() == 0 and hasattr(store, "path"):
            # A FileStore's destructor would do this, and the next start cannot meet in a used file.
            Path(store.path).unlink(missing_ok=True)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
