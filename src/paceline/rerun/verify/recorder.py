"""The script's side of `verify`: it records each step, and saves and exits where it is told to."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from paceline.checkpoint.state import encode
from paceline.data.digest import digest
from paceline.distributed.wrappers import local
from paceline.rerun import observe
from paceline.rerun.recorder import CutShort, Recorder, error_text
from paceline.rerun.verify.task import Task
from paceline.rerun.verify.variables import clues, tensors, variables
from paceline.run.reruns import Options
from paceline.run.run import Run
from paceline.run.step import Step
from paceline.store.scratch import MOVED, Instructions


class VerifyRecorder(Recorder):
    """All the Runs of the process go to scratch folders. The first to be iterated is recorded."""

    step_seconds = 0.1  # so that intervals in time fire alike in every start

    def __init__(self, given: Instructions) -> None:
        super().__init__(given)
        self._task = Task(**given.task)
        self._options: dict[Path | None, dict[str, Any]] = {}  # the script's own, by folder
        self._stretch_ends: list[int] = []  # the last step of each `run.take`

    def options(self, given: Options) -> Options:
        own = given.path and given.path.expanduser().resolve()
        is_inner = self._recorded is not None
        if is_inner and own is None:
            return given
        # Runs within the loop cannot go by their order, since a resume leaves the first ones out.
        name = f"inner-{zlib.crc32(bytes(own or b''))}" if is_inner else str(len(self._options))
        folder = Path(self.given.runs, name)
        if own is not None:
            folder = MOVED.setdefault(own, folder)
        workers = (0 if given.workers else 2) if self._task.other_workers else given.workers
        self._options[folder] = given._asdict() | {"path": own and str(own)}
        return Options(folder, workers, "resume")

    def described(self) -> dict[str, Any]:
        first_epoch = None
        with suppress(ValueError):  # a stream's length may be unknown
            first_epoch = self.run.plan.steps_in_epoch(0)
        return self._options[self.run.path] | {"first_epoch": first_epoch, "state": self._state()}

    def record(self, steps: Iterator[Step], loop: FrameType) -> Iterator[Step]:
        run, stop = self.run, self._task.stop
        first = run.next_step
        if (own := next(observe.users_frames(loop), None)) is not None:
            self.write(place=f"{Path(own.f_code.co_filename).name}:{own.f_lineno}")
        for step in steps:
            if step.index >= stop:
                self._end(run.status)
            self.note_progress(f"step {step.index} of {stop}")
            seen: dict[str, Any] = {
                "batch": digest([part for part, _ in step.microbatches]),
                "indices": digest(getattr(step, "indices", None)),
            }
            if step.index in (first, *self._task.resumes):
                seen["variables"] = clues(variables(loop, run.state))
            with _gradient_events(run.state) as events:
                yield step
            seen |= {"state": self._state(), "tensors": tensors(variables(loop, run.state))}
            self.write(step=step.index, epoch=step.epoch, gradients=sorted(events), **seen)
            if step.index + 1 == stop:
                run.snapshot()
        if run.status != "running" or run.next_step >= stop:
            self._end(run.status)
        self._stretch_ends.append(run.next_step - 1)

    def left(self, error: BaseException | None) -> None:
        if isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code):
            self.write(error=error_text(error))
        else:
            self._end("left")

    def _end(self, status: str) -> NoReturn:
        self.access.close(CutShort())
        self.finish(
            status,
            next_step=self.run.next_step,
            stretch_ends=self._stretch_ends,
            rows=self.run.history() if self.rank == 0 else [],
            rereads=self._task.reread and _rereads_differ(self.run),
            timers=self.access.timers(),
        )

    def _state(self) -> dict[str, str]:
        """By place, such as `state['model']['0.weight']`."""
        return {
            "state" + "".join(f"[{key!r}]" for key in keys): observe.checksum(value)
            for keys, value in observe.leaves(encode(self.run.state))
            if not _is_of_a_space(keys)
        }


def _is_of_a_space(keys: observe.Keys) -> bool:
    """Gymnasium seeds its spaces from entropy. If a script draws from one, other values show it."""
    return "_np_random" in keys and any(str(key).endswith("_space") for key in keys)


@contextmanager
def _gradient_events(state: Mapping[str, Any]) -> Iterator[set[str]]:
    """It gets "used" at an update, and "carried" if `backward` adds to an earlier step's gradient.

    A gradient that is left proves nothing, since the loop may begin with `zero_grad`. So this
    looks at each when the step's first `backward` reaches it.
    """
    found: set[str] = set()
    seen: set[int] = set()

    def look(parameter: torch.Tensor, _: torch.Tensor) -> None:
        left = None if id(parameter) in seen else parameter.grad
        if left is not None and local(left).any():
            found.add("carried")
        seen.add(id(parameter))

    groups = [g for o in state.values() for g in getattr(o, "param_groups", ())]
    with ExitStack() as hooks:
        hooks.enter_context(register_optimizer_step_post_hook(lambda *_: found.add("used")))
        for parameter in (p for group in groups for p in group["params"]):
            if parameter.requires_grad and parameter.grad is not None:
                hooks.enter_context(parameter.register_hook(partial(look, parameter)))
        yield found


def _rereads_differ(run: Run) -> bool:
    """Whether the code that makes a batch keeps a state of its own, such as a generator."""
    with suppress(Exception):  # a stream need not be readable again
        steps = {0, run.next_step // 2, run.next_step - 1}
        return any(digest(run.plan.batch(s)) != digest(run.plan.batch(s)) for s in steps)
    return False
