"""The script's side of `debug`: it goes to the step in question, and has the loop make it again."""

import math
import pdb
import traceback
import zlib
from bdb import BdbQuit
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, cast

from paceline.checkpoint.copies import StateCopy
from paceline.data.plan.plan import feed_of
from paceline.distributed.wrappers import named_modules_in, named_parameters_in
from paceline.rerun.debug import tensors
from paceline.rerun.debug.attempts import Attempts
from paceline.rerun.debug.debugger import stop_in_loop
from paceline.rerun.debug.samples import Samples
from paceline.rerun.debug.search import Search, Steps, Verdict, result
from paceline.rerun.debug.task import FOLDER, LEFT, ROUNDING, Outcome, Task, is_bad, outcome_of
from paceline.rerun.debug.tracing import origin_of
from paceline.rerun.recorder import CutShort, Recorder, error_text, exit_now
from paceline.run.reruns import Options
from paceline.run.run import Run
from paceline.run.step import Step
from paceline.store import branch
from paceline.store.debug_reports import BATCH, Origin
from paceline.store.folder import Folder
from paceline.store.scratch import MOVED, Instructions
from paceline.timeline.checks import ENDLESS

_MOST_PREVIEWS = 16


class DebugRecorder(Recorder):
    """The run that is debugged goes on in its scratch copy, and any other in a copy of its own."""

    def __init__(self, given: Instructions) -> None:
        super().__init__(given)
        self._task = cast(Task, given.task)
        self._copy = Path(given.runs, FOLDER)
        self._attempts: Attempts | None = None  # at the step that was watched last
        self._if_exists = "resume"  # the script's own
        self._has_found = False  # a step that goes wrong

    def options(self, given: Options) -> Options:
        if given.path is None:
            return given
        own = given.path.expanduser().resolve()
        has_run, folder = Folder(own).manifest.exists(), self._copy
        # A script that names its folder by the time of day cannot ask for the same one again.
        if own != Path(self._task["run"]) and (has_run or self._recorded):
            folder = folder.with_name(str(zlib.crc32(bytes(own))))
            if has_run and not (self._recorded or folder.exists()):
                branch.copy_for_rerun(own, folder, ENDLESS)  # an earlier fold is not trained again
        else:
            self._if_exists = given.if_exists
        return Options(MOVED.setdefault(own, folder), given.workers, "resume")

    def described(self) -> dict[str, Any]:
        return {"if_exists": self._if_exists}

    def wants(self, run: Run) -> bool:
        if run.path not in (None, self._copy) and self._recorded is None:
            own = next(own for own, folder in MOVED.items() if folder == run.path)
            print(f"paceline: this command trains {own}, and not {self._task['run']}")
            if run.status == "running":
                exit_now(1)
        return run.path == self._copy

    def record(self, steps: Iterator[Step], loop: FrameType) -> Iterator[Step]:
        run, task = self.run, self._task
        while (step := self._next(steps)) is not None:
            if step.index > task["last"]:
                self._end()
            self.note_progress(f"at step {step.index}; the last to make is {task['last']}")
            if task["pdb"] is not None:
                if (step.index, self.rank) == (task["first"], task["pdb"]):
                    stop_in_loop(loop)
                yield step
            elif self._has_found or step.index < task["first"] - 1:
                yield step
            elif step.index < task["first"]:
                with self._measured(step):
                    yield step
            else:
                yield from self._watched(step)
            if step.index + 1 == task["save_at"]:
                run.snapshot()
        # After a `run.take`, the script may yet add to the last step's row.
        is_done = self._has_found or task["pdb"] is not None
        if run.status != "running" or (is_done and run.next_step > task["last"]):
            self._end()

    def left(self, error: BaseException | None) -> None:
        is_attempt = self._attempts and self._attempts.note_ending(error)
        if not is_attempt and (error is None or self.run.next_step > self._task["last"]):
            self._end()
        if error is not None:
            self.write(error=f"{error_text(error)}, at step {self.run.next_step}")
        if isinstance(error, Exception) and not isinstance(error, BdbQuit):
            traceback.print_exception(error)
            if self._task["pdb"] == self.rank:
                pdb.post_mortem(error.__traceback__)
        self.access.close(error or RuntimeError())
        exit_now(1)

    def _next(self, steps: Iterator[Step]) -> Step | None:
        try:
            return next(steps, None)
        except Exception:
            if self._has_found or self.run.next_step > self._task["last"]:
                self._end()
            if self.run.next_step >= self._task["first"] and self._task["pdb"] is None:
                self._examine_reading(Samples(feed_of(self.run.plan), self.run.next_step))
            raise

    @contextmanager
    def _measured(self, step: Step) -> Iterator[Step]:
        """With a record of the norms of its gradients."""
        state = self.run.state
        scale = tensors.loss_scale(state)
        with tensors.gradients(state, tensors.norm) as norms:
            try:
                yield step
            finally:
                names = [name for name in named_parameters_in(state) if name in norms]
                self.write(at=step.index, gradients={name: norms[name] / scale for name in names})

    def _watched(self, step: Step) -> Iterator[Step]:
        """The step and, if it goes wrong or is the one in question, all further attempts at it."""
        is_first, self._attempts = self._attempts is None, None  # one copy of the state is enough
        attempts = self._attempts = Attempts(self, self._task, step.index)
        if is_first and (spoilt := self._spoilt(attempts.spoilt)):
            self.write(at=step.index, spoilt=spoilt)
            self._has_found = True
            yield step
            return
        real = yield from attempts.first(self._measured(step))
        spike = self._task["spike"]
        if is_bad(real) or step.index == (spike["step"] if spike else self._task["last"]):
            after = StateCopy(self.run.state)
            yield from self._examined(attempts, real)
            after.restore()
            self._has_found = is_bad(real)
            if real["error"]:
                self._end()

    def _spoilt(self, not_finite: dict[str, str]) -> str | None:
        """A tensor that an earlier step has spoilt. -inf, or inf in a buffer, may be a mask."""
        modules = named_modules_in(self.run.state)
        buffers = {name for at, each in modules for name, _ in each.named_buffers(at, False)}
        own = [n for n, v in not_finite.items() if v == "NaN" or (v == "inf" and n not in buffers)]
        return next((name for names in self.access.ranks.gather(own) for name in names), None)

    def _examined(self, attempts: Attempts, real: Outcome) -> Iterator[Step]:
        samples, attempt = attempts.samples, attempts.again
        spike = None if is_bad(real) else self._task["spike"]
        try:
            attempts.before.restore()
        except Exception:
            self._write_finding(
                samples, real, None, Verdict("grown" if is_bad(real) or spike else "none")
            )
            return
        traced = yield from attempt([], 0, True)
        # Tracing runs compiled code eagerly, and the fault may lie in just what was compiled.
        is_alike = _is_alike(real, traced)
        origin = traced["origin"] if is_alike and is_bad(real) else None
        attempts.before.restore()
        if gradient := self._accumulated(origin):
            self.write(at=attempts.index, spoilt=gradient, is_accumulated=True)
            return
        only_leaves = real["error"] == LEFT and not (real["not_finite"] or origin)
        if only_leaves or not (is_bad(real) or spike):
            verdict = Verdict("none")
        elif not is_alike and not _is_alike(real, (yield from attempt([], 0, False))):
            verdict = Verdict("unsteady")
        else:
            known = origin, spike, self._task["ceiling"], attempts.is_fatal
            search = Search(samples.all, attempt, samples.has_draw, *known)
            verdict = yield from search.verdict()
        attempts.before.restore()
        self._write_finding(samples, real, origin, verdict)

    def _accumulated(self, origin: Origin | None) -> str | None:
        """A gradient that was not finite before the step, if the step has only applied it."""
        if origin is None or origin["made"] or origin["phase"] not in ("backward", "update"):
            return None
        names = tensors.not_finite(self.run.state, gradients=True)
        return self._spoilt({name: "NaN" for name in names if name.endswith(" (gradient)")})

    def _examine_reading(self, samples: Samples) -> None:
        """If the step's batch cannot be read, find the samples without the loop, and end."""

        def attempt(replaced: Sequence[int], draw: int, _: bool) -> Steps[Outcome]:
            yield from ()
            try:
                samples.read(samples.replacing(replaced, draw))
            except Exception as error:
                return outcome_of(error_text(error), origin_of(error, "batch", self.rank))
            return outcome_of(None)

        if (real := result(attempt([], 0, False)))["error"]:
            search = Search(samples.all, attempt, samples.has_draw, real["origin"], None, None)
            self._write_finding(samples, real, real["origin"], result(search.verdict()))
            self._end()

    def _write_finding(
        self, samples: Samples, real: Outcome, origin: Origin | None, verdict: Verdict
    ) -> None:
        if self.rank:
            return
        folder = Path(self.given.records, f"step-{samples.spec.step}")
        folder.mkdir(exist_ok=True)
        samples.save(folder / BATCH)
        shown = [*verdict.samples, *verdict.partners][:_MOST_PREVIEWS]
        finding = {
            "step": samples.spec.step,
            "outcome": real,
            "others_fail": verdict.others_fail,
            "batch_size": len(samples.spec.items),
            "is_stream": samples.is_stream,
            "largest_weight": tensors.largest_weight(self.run.state),
            "files": str(folder),
            "report": {
                "origin": origin,
                "blame": verdict.blame,
                "samples": verdict.samples,
                "partners": verdict.partners,
                "previews": [samples.preview(sample, folder) for sample in shown],
            },
        }
        self.write(finding=finding)

    def _end(self) -> NoReturn:
        status = self.run.status
        self.access.close(CutShort())
        self.finish(status, next_step=self.run.next_step)


def _is_alike(real: Outcome, other: Outcome) -> bool:
    """Whether the step goes wrong in both or, if in neither, has the same loss."""
    if is_bad(real) or is_bad(other):
        return is_bad(real) == is_bad(other) and bool(real["error"]) == bool(other["error"])
    return math.isclose(real["loss"] or 0, other["loss"] or 0, rel_tol=ROUNDING)
