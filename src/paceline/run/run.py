"""The run: the user's own loop over a plan, saved, resumed and steered between its steps."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from paceline.data.plan import Plan
from paceline.data.workers.pool import TIMEOUT, Pool
from paceline.run.checkpoint import state as states
from paceline.run.distributed.batches import RankBatch, RankBatcher, Weigh
from paceline.run.distributed.device import Device
from paceline.run.evaluate import Score, evaluate
from paceline.run.reporting.log import combine
from paceline.run.reporting.writer import Sink
from paceline.run.rules import Rule, RuleInput, TimeLimit, memory_key
from paceline.run.run_state import RunState
from paceline.run.session import Session
from paceline.run.steering.requests import Request
from paceline.run.steering.signals import SNAPSHOT, exit_for
from paceline.run.step import Step, StepContext
from paceline.store.checkpoints import check_name
from paceline.store.folder import Folder, PathLike
from paceline.store.metrics import extend
from paceline.timeline.checks import integer
from paceline.timeline.intervals import Interval
from paceline.timeline.keys import key, onward

T = TypeVar("T")


class Run:
    """A loop over a plan that can be killed at any moment, and goes on when started again.

    `state` maps names to anything with `state_dict` and `load_state_dict`, or to plain dicts. A
    step is finished when the loop asks for the next one; checkpoints and commands happen there.

    >>> plan = Plan(torch.arange(10), batch_size=2)
    >>> with Run("runs/first", plan, {"totals": {"seen": 0}}) as run:
    ...     for step in run.take(3):
    ...         run.state["totals"]["seen"] += len(step.batch)
    >>> with Run("runs/first", plan, {"totals": {"seen": 0}}) as run:
    ...     run.next_step, run.state["totals"]
    (3, {'seen': 6})
    """

    def __init__(
        self,
        path: PathLike | None,
        plan: Plan,
        state: dict[str, Any],
        *,
        checkpoint: Interval | str | None = "10 min",
        keep: int | None = 3,
        workers: int = 0,
        device: torch.device | str | int | None = None,
        microbatch_size: int | None = None,
        weigh: Weigh | None = None,
        reopen: bool = False,
        sinks: Sequence[Sink] = (),
        progress: bool | None = None,
        worker_timeout: float = TIMEOUT,
    ) -> None:
        states.check(state)
        for sink in sinks:
            if not hasattr(sink, "write"):
                raise TypeError(f"the sink {sink!r} needs a method write(rows)")
        folder = None if path is None else Folder.at(path)
        self._mark = RunState(_a_plan(plan), state)
        self._session = Session(folder, self._mark, sinks)
        self._checkpoint = None if checkpoint is None else Interval.parse(checkpoint)
        self._keep = None if keep is None else integer("keep", keep)
        self._pool = Pool(integer("workers", workers, least=0), worker_timeout)
        self._device = Device(device, state)
        if microbatch_size is not None:
            microbatch_size = integer("microbatch_size", microbatch_size)
        self._microbatch_size, self._weigh = microbatch_size, weigh
        self._reopen, self._progress = reopen, progress is not False
        self._stack: ExitStack | None = None
        self._thread: threading.Thread | None = None  # that entered it
        self._shares: Iterator[RankBatch] | None = None
        self._step: Step | None = None  # in hand
        self._unseen: dict[str, bool] = {}  # whether each rule's metric has still to be logged

    @property
    def path(self) -> Path | None:
        """The run's folder."""
        return None if self._session.folder is None else self._session.folder.path

    @property
    def plan(self) -> Plan:
        """The plan that it follows."""
        return self._mark.plan

    @property
    def state(self) -> dict[str, Any]:
        """The live state: whatever is in it when a step is finished gets saved and steered."""
        return self._mark.state

    @property
    def next_step(self) -> int:
        """How many steps are finished."""
        return self._mark.next_step

    @property
    def status(self) -> str:
        """One of "running", "paused", "finished", "stopped", "interrupted" and "failed"."""
        return self._mark.status

    def __enter__(self) -> Self:
        if self._thread is not None:
            raise RuntimeError("a Run can be entered only once; make a new one to go on")
        self._thread = threading.current_thread()
        session = self._session
        with ExitStack() as stack:
            session.open(stack, keep=self._keep, reopen=self._reopen, progress=self._progress)
            stack.enter_context(self._pool)
            self._stack = stack.pop_all()
        self._dealer = RankBatcher(
            self.plan,
            self._pool,
            session.ranks,
            self.state,
            self._microbatch_size,
            self._weigh,
            self._device.allocate,
        )
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        session, stack = self._session, self._entered()
        self._shares = self._stack = None
        with stack:
            session.close(error, mid_step=self._step is not None)
        if error is not None:
            return
        for metric in (metric for metric, unseen in self._unseen.items() if unseen):
            if self.status == "finished":
                warnings.warn(f"a rule watched {metric!r}, which was never logged", stacklevel=2)
        for number in [session.signal, *session.inbox.signals.take()]:
            if number not in (None, SNAPSHOT):
                raise exit_for(number)

    def __iter__(self) -> Iterator[Step]:
        return self._steps(-1)

    def take(self, n: int) -> Iterator[Step]:
        """Iterate over the next `n` steps only, finishing the last. It can be called again."""
        return self._steps(integer("n", n, least=0))

    def _steps(self, count: int) -> Iterator[Step]:
        self._entered()
        if self._step is not None:
            raise RuntimeError(
                f"step {self._step.index} was left unfinished, by a break or an inner loop; "
                "use run.take(n) to train in stretches"
            )
        session, mark = self._session, self._mark
        device, checkpoint = self._device, self._checkpoint
        scene = StepContext(self.plan, device, mark.clock, self.state)
        keys = onward(key(self.plan.seed, "step", session.ranks.rank), mark.next_step)
        session.attend()
        while count and mark.status == "running":
            if self._shares is None:
                self._shares = self._dealer.shares(self.plan._jobs(start=mark.next_step))
            try:
                step = self._step = Step(scene, next(self._shares))
            except BaseException:
                self._shares = None  # if the caller carries on, the step is tried again
                raise
            # Settings from outside apply here, after the loop's own, live and on a resume alike.
            if mark.agenda.ahead and step.index in mark.agenda.ahead:
                mark.settings.apply(mark.agenda.ahead.pop(step.index))
            device.seed(next(keys))
            yield step
            if mark.settings.used:
                self._log_rates()
            self._step = None
            session.finish_step(save=checkpoint is not None and step.due(checkpoint))
            count -= 1
        session.attend()

    def log(self, /, **values: Any) -> None:
        """Add numbers or 0-d tensors to this step's row or, between steps, to the last step's."""
        step, session = self._step, self._session
        if step is not None:
            session.log.add(step.index, step.epoch, step.weight, values)
            return
        self._entered()
        index = max(self.next_step - 1, 0)
        session.log.add(index, self.plan._timeline.locate(index)[0], 1.0, values)

    def history(self) -> list[dict[str, Any]]:
        """The rows logged so far, from before a restart too."""
        session = self._session
        rows = session.records.rows()
        if self._stack is not None and session.ranks.size == 1:
            session.log.fetch()
            extend(rows, [dict(row) for row, _ in session.log.rows])
        return rows

    def rates(self) -> dict[str, float]:
        """The learning rates that `optimizer.step()` would use now, with what was `set`."""
        return self._mark.settings.rates()

    def evaluate(
        self,
        fn: Score,
        plan: Plan,
        *,
        epoch: int | None = None,
        weigh: Weigh | None = None,
        grad: bool = False,
    ) -> dict[str, float]:
        """The exact mean, over samples (or `weigh`) and ranks, of the batch means that `fn` gives.

        The state's modules are in eval mode meanwhile. Every rank must call it.

        >>> with Run(None, Plan(torch.arange(9), batch_size=3), {}) as run:
        ...     run.evaluate(lambda x: {"mean": x.mean()}, Plan(torch.arange(5.0), batch_size=4))
        {'mean': 2.0}
        """
        if self._thread is None:
            self._entered()
        dealer = replace(self._dealer, plan=_a_plan(plan), microbatch_size=None, weigh=weigh)
        if plan._reader.only_gathers or self._stack is None:
            dealer = replace(dealer, pool=Pool(0, TIMEOUT))  # not worth sending to the workers
        return evaluate(fn, dealer, self._device, epoch, grad=grad)

    def check(self, *rules: Rule) -> None:
        """Apply stop rules to what this step has logged so far. Every rank must call it."""
        step, session, mark = self._step, self._session, self._mark
        if step is None:
            raise RuntimeError("run.check judges a step's values; call it inside the loop")
        row = session.log.row(step.index)
        watched = {rule.metric for rule in rules if not isinstance(rule, TimeLimit)}
        if not watched.isdisjoint(row):
            session.log.fetch()
        if watched and session.ranks.size > 1:
            own = {name: value for name, value in row.items() if name in watched}
            if any(count for count, _ in session.ranks.table(len(own), 0)):  # on most steps, none
                (row,) = combine(session.ranks.gather([({"step": step.index, **own}, step.weight)]))
        for rule in rules:
            value = mark.clock.seconds if isinstance(rule, TimeLimit) else row.get(rule.metric)
            name = memory_key(rule)
            if value is not None:
                memory = mark.rules.setdefault(name, {})
                rule._judge(RuleInput(self, step.index, step.epoch, value, memory))
            if not isinstance(rule, TimeLimit):
                self._unseen[rule.metric] = name not in mark.rules

    def knob(self, name: str, default: T) -> T:
        """The current value of a setting of your own, which `set` can change from outside."""
        return self._mark.settings.knob(name, default)  # type: ignore[no-any-return]

    def pause(self) -> None:
        """Hold the run when this step is finished, until it is resumed or stopped from outside."""
        if self.path is None:
            raise ValueError("a run without a folder cannot be paused, for nothing could resume it")
        self._request("pause")

    def stop(self, reason: str | None = None) -> None:
        """Save and end the run for good when this step is finished."""
        self._request("stop", reason=reason and str(reason))

    def snapshot(self, name: str | None = None) -> None:
        """Save, when this step is finished, a checkpoint that `keep` never prunes."""
        check_name(name)
        self._request("snapshot", name=name)

    def set(self, /, **values: Any) -> None:
        """Change `lr`, `lr_scale`, `weight_decay` or knobs from the next step on. None lifts."""
        self._request("set", **self._mark.settings.checked(values))

    def _request(self, command: str, /, **arguments: Any) -> None:
        self._entered()
        self._session.inbox.requests.append(Request(command, arguments))
        if self._step is None and threading.current_thread() is self._thread:
            self._session.attend()
            self._session.saver.wait()

    def _log_rates(self) -> None:
        """An overridden rate is seen only inside `optimizer.step()`, so the run logs it itself."""
        settings = self._mark.settings
        row = self._session.log.row(self.next_step)
        for name, rate in settings.used.items():
            self.log(**{name if row.get(name, rate) == rate else f"{name}_used": rate})
        settings.used.clear()
        settings.undo()

    def _entered(self) -> ExitStack:
        if self._stack is None:
            raise RuntimeError("use the run inside its `with` block: with Run(...) as run")
        return self._stack


def _a_plan(plan: Any) -> Plan:
    if not isinstance(plan, Plan):
        raise TypeError(f"plan is a {type(plan).__name__}; make one with Plan(data, batch_size=32)")
    return plan
