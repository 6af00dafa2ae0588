"""One step, made again and again by the user's loop, from the state that it began with."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any

from paceline.checkpoint.copies import StateCopy
from paceline.checkpoint.state import encode
from paceline.data.plan.plan import feed_of
from paceline.data.spec import BatchSpec
from paceline.rerun import observe
from paceline.rerun.debug import tensors
from paceline.rerun.debug.history import is_loss
from paceline.rerun.debug.samples import Samples
from paceline.rerun.debug.search import Steps, TooMany
from paceline.rerun.debug.task import LEFT, Outcome, Task, joined, outcome_of
from paceline.rerun.debug.tracing import Forgiving, Tracer
from paceline.rerun.recorder import Recorder, error_text
from paceline.run.step import Step
from paceline.store.metrics import Row

_MOST_ATTEMPTS = 600
_MOST_RESTARTS = 32

_Traced = tuple[str, str, str, str | None]  # a value's kind, name, checksum and summary


class Attempts:
    """Every outcome is recorded, so that the next start can go on if an error ends this one."""

    def __init__(self, recorder: Recorder, task: Task, index: int) -> None:
        self._recorder, self._task, self.index = recorder, task, index
        self._access, self._state = recorder.access, recorder.run.state
        self._known = dict(task["known"])
        self._feed = feed_of(recorder.run.plan)  # before the step can ask for changes
        self.before = StateCopy(self._state)
        self.spoilt = tensors.not_finite(self._state, task["gradients"])  # before the step
        self._scale = tensors.loss_scale(self._state)
        self._error: str | None = None  # that the step raises
        self._can_forgive = False
        # The attempt in progress: its key, all that watches it, and what it has logged.
        self._key: str | None = None
        self._stack = ExitStack()
        self._mode: Forgiving | None = None
        self._row: Row = {}

    @cached_property
    def samples(self) -> Samples:
        return Samples(self._feed, self.index)

    @property
    def is_fatal(self) -> bool:
        """Whether an attempt that goes wrong ends the process, which must then be started again."""
        return bool(self._error) and not self._can_forgive

    def first(self, step: AbstractContextManager[Step]) -> Steps[Outcome]:
        """The real step, unless that is known to raise, and so would only end the process."""
        key, outcome = f"step {self.index}", None
        if self._task["failure"] and self.index == self._task["save_at"]:
            self._error = self._task["failure"]
            outcome = yield from self.again([], 0, True)
            self.before.restore()
        if outcome is None or not outcome["error"]:
            outcome = self._known.get(key)
        if outcome is None or not outcome["error"]:
            outcome = yield from self._made(key, step, None)
        self._error = outcome["error"]
        return outcome

    def again(self, replaced: Sequence[int], draw: int, traced: bool) -> Steps[Outcome]:
        """The step with these samples replaced. With none, each draw is a new attempt."""
        key = repr((self.index, sorted(replaced), draw, traced, self._error))
        outcome = yield from self._once(key, replaced, draw, traced)
        if outcome["error"] == LEFT != self._error:  # a counter of the loop's has run out
            outcome = yield from self._once(f"{key} again", replaced, draw, traced)
        return outcome

    def _once(self, key: str, replaced: Sequence[int], draw: int, traced: bool) -> Steps[Outcome]:
        if key not in self._known:
            if len(self._known) > _MOST_ATTEMPTS or self._task["restarts"] > _MOST_RESTARTS:
                raise TooMany
            doing = "tracing it" if traced else f"with {len(replaced)} samples replaced"
            self._recorder.note_progress(f"step {self.index}, attempt {len(self._known)}, {doing}")
            self.before.restore()
            spec = self.samples.replacing(replaced, draw)
            if traced:
                tracer = Tracer(self._state, self._error, self._recorder.rank)
                yield from self._made(key, self._traced(spec, tracer, not replaced), tracer)
            else:
                mode = Forgiving(self._error) if self._can_forgive else None
                yield from self._made(key, self._access.repeat(spec), mode)
        self._can_forgive |= self._known[key]["is_forgiven"]
        return self._known[key]

    def note_ending(self, error: BaseException | None) -> bool:
        """The script is leaving its loop. Say whether that has ended an attempt."""
        if self._key is None:
            return False
        outcome = outcome_of(error_text(error) if error else LEFT)
        with suppress(Exception):  # a GPU answers nothing after a failed assertion
            self._stack.close()
            outcome |= {**self._outcome(error), "error": outcome["error"], "is_forgiven": False}
        self._recorder.write(attempt=self._key, outcome=outcome, at=self.index, ended=True)
        return True

    def _made(
        self, key: str, opened: AbstractContextManager[Step], mode: Forgiving | None
    ) -> Steps[Outcome]:
        self._key, self._mode, self._row = key, mode, {}
        self._recorder.write(begun=key, at=self.index)
        with self._stack as stack:
            step = stack.enter_context(opened if mode is None else _within(mode, opened))
            stack.callback(lambda: self._row.update(self._access.logged()))
            yield step
        self._key = None
        by_rank = self._access.ranks.gather((self._outcome(None), step.weight))
        outcome = joined([each for each, _ in by_rank])
        losses = [(each["loss"], w) for each, w in by_rank if each["loss"] is not None and w]
        if losses:
            outcome["loss"] = sum(loss * w for loss, w in losses) / sum(w for _, w in losses)
        self._recorder.write(attempt=key, outcome=outcome)
        self._known[key] = outcome
        return outcome

    def _outcome(self, error: BaseException | None) -> Outcome:
        """This rank's."""
        state, task, mode, row = self._state, self._task, self._mode, self._row
        names = task["names"]
        if tensors.loss_scale(state) < self._scale:  # a GradScaler meets infinity on purpose
            names = list(filter(is_loss, names))
        now = tensors.not_finite(state, task["gradients"]).items()
        broken = [name for name, value in now if self.spoilt.get(name) != value]
        outcome = outcome_of(mode.error if mode else None)
        outcome["is_forgiven"] = bool(outcome["error"])
        outcome["not_finite"] = [n for n in names if not math.isfinite(row.get(n, 0))] + broken
        outcome["loss"] = row.get(task["loss"] or "")
        if isinstance(mode, Tracer):
            outcome["origin"], outcome["peaks"] = mode.origin(broken, error), mode.peaks
        return outcome

    @contextmanager
    def _traced(self, spec: BatchSpec, tracer: Tracer, is_own: bool) -> Iterator[Step]:
        """With a record of checksums, by which `paceline diff` tells two runs' steps apart."""
        state, values = self._state, list[_Traced]()
        with tracer.paused():
            values += _entries("state", observe.leaves(encode(state)))
        with self._access.repeat(spec) as step, tensors.gradients(state, tracer.checksum) as sums:
            with tracer.paused():
                parts = [part for part, _ in step.microbatches]
                batch = dict(observe.leaves(parts[0] if len(parts) == 1 else parts))
                tracer.look_at_batch(batch.values())
                batch = {("indices",): getattr(step, "indices", None)} | batch
                values += _entries("batch", batch.items())
            try:
                yield step
            finally:
                values += [("output", *each, None) for each in tracer.outputs]
                values += [("gradient", *each, None) for each in sums.items()]
                with tracer.paused():
                    values += _entries("update", observe.leaves(encode(state)))
                if is_own:
                    self._recorder.write(at=self.index, trace=values)


def _entries(kind: str, leaves: Iterable[tuple[observe.Keys, Any]]) -> Iterator[_Traced]:
    for keys, value in leaves:
        is_number = isinstance(value, int | float)
        # A short text would stand for itself, and it may be a secret.
        checksum = observe.checksum([value] if isinstance(value, str) else value)
        yield kind, ".".join(map(str, keys)), checksum, repr(value) if is_number else None


@contextmanager
def _within(mode: Forgiving, opened: AbstractContextManager[Step]) -> Iterator[Step]:
    with mode.active(), opened as step:
        yield step
