"""The run: the user's own loop over a plan, saved, resumed and steered between its steps."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from paceline.data.feed import Feed
from paceline.data.plan import Plan, feed_of
from paceline.data.workers.pool import TIMEOUT, Pool
from paceline.run.checkpoint import state as states
from paceline.run.checkpoint.user_state import UserState
from paceline.run.distributed.batches import RankBatch, RankBatcher, Weigh
from paceline.run.distributed.device import Device
from paceline.run.distributed.ranks import Ranks
from paceline.run.evaluate import Score, evaluate
from paceline.run.reporting.log import Log, combine
from paceline.run.reporting.writer import Sink
from paceline.run.rules import Rule, RuleInput, TimeLimit, memory_key
from paceline.run.run_state import RunState
from paceline.run.session import Session
from paceline.run.steering.requests import Request
from paceline.run.steering.signals import exit_for
from paceline.run.step import Step, StepContext
from paceline.run.trial import Trial
from paceline.store.checkpoints import check_name
from paceline.store.folder import Folder, PathLike
from paceline.timeline.checks import integer
from paceline.timeline.intervals import Interval
from paceline.timeline.keys import key, onward
from paceline.timeline.not_exact import Warnings

T = TypeVar("T")


class Run:
    """A training loop over a plan that can be killed at any moment, and resumes when run again.

    A step is finished when the loop asks for the next one. Checkpoints and commands happen there.

    Args:
        path: The folder for checkpoints, metrics and the journal. With None, nothing is saved.
        plan: Which samples every step holds.
        state: All that the loop carries from step to step, by name: anything with `state_dict`
            and `load_state_dict`, or plain dicts. A resume loads into these very objects.
        checkpoint: How often to save, as an interval such as "10 min", "epoch" or "500 steps".
            The run also saves when it ends, and on preemption (SIGTERM) or Ctrl-C.
        keep: How many checkpoints to keep, or None for all. Snapshots are always kept.
        workers: The number of processes that prefetch batches, as DataLoader's `num_workers`.
        device: Where to move each batch. On CUDA it goes through pinned memory.
        microbatch_size: For gradient accumulation: the most samples in one of `step.microbatches`.
        weigh: A function that says how much a batch counts, such as its number of tokens. It sets
            the weights of ranks and microbatches. By default, a batch counts its samples.
        reopen: Let a run go on that has stopped itself, or that now has a longer plan.
        sinks: Objects with a method `write(rows)` that get a copy of the metrics.
        progress: False turns the progress bar off.
        worker_timeout: How many seconds to wait for a worker's batch before raising an error.
        rebuild: For a state that grows in the loop, as by a wider head or a new parameter group.
            `rebuild(step)` is called just before a checkpoint is loaded, and must grow the objects,
            or add to the state, as the loop had done after so many steps.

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
        rebuild: Callable[[int], object] | None = None,
    ) -> None:
        self._trial = Trial.from_environment()
        if self._trial is not None:  # `paceline verify` leaves the script's own outputs alone
            (path, workers), sinks = self._trial.options(path, workers), ()
        states.check(state)
        for sink in sinks:
            if not hasattr(sink, "write"):
                raise TypeError(f"the sink {sink!r} needs a method write(rows)")
        self._folder = None if path is None else Folder.at(path)
        self._current, self._log = RunState(plan, UserState(state, rebuild)), Log()
        self._session = Session(self._folder, self._current, self._log, sinks)
        self._checkpoint = None if checkpoint is None else Interval.parse(checkpoint)
        self._keep = None if keep is None else integer("keep", keep)
        self._pool = Pool(integer("workers", workers, least=0), worker_timeout)
        self._device = Device(device, state)
        if microbatch_size is not None:
            microbatch_size = integer("microbatch_size", microbatch_size)
        self._microbatch_size, self._weigh = microbatch_size, weigh
        self._reopen, self._progress = reopen, progress is not False
        self._warnings = Warnings()
        self._stack: ExitStack | None = None
        self._thread: threading.Thread | None = None  # that entered it
        self._batches: Iterator[RankBatch] | None = None
        self._step: Step | None = None  # that is not finished yet
        self._unseen: dict[str, bool] = {}  # whether each rule's metric has still to be logged

    @property
    def path(self) -> Path | None:
        """The run's folder."""
        return None if self._folder is None else self._folder.path

    @property
    def plan(self) -> Plan:
        """The plan that it follows."""
        return self._current.plan

    @property
    def state(self) -> dict[str, Any]:
        """The live state: whatever is in it when a step is finished gets saved and steered."""
        return self._current.state

    @property
    def next_step(self) -> int:
        """How many steps are finished."""
        return self._current.next_step

    @property
    def status(self) -> str:
        """One of "running", "paused", "finished", "stopped", "interrupted" and "failed"."""
        return self._current.lifecycle.status

    def __enter__(self) -> Self:
        if self._thread is not None:
            raise RuntimeError("a Run can be entered only once; make a new one to go on")
        self._thread = threading.current_thread()
        with ExitStack() as stack:
            self._ranks = Ranks()
            stack.callback(self._ranks.close)
            options: Any = {"keep": self._keep, "reopen": self._reopen, "progress": self._progress}
            self._session.open(stack, self._ranks, **options)
            stack.enter_context(self._pool)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        stack = self._entered()
        self._batches = self._stack = None
        with stack:
            self._session.close(error, mid_step=self._step is not None)
        if self._trial is not None:
            self._trial.leave(self, error)
        if error is not None:
            return
        for metric in (metric for metric, unseen in self._unseen.items() if unseen):
            if self.status == "finished":
                warnings.warn(f"a rule watched {metric!r}, which was never logged", stacklevel=2)
        if (number := self._session.ending_signal()) is not None:
            raise exit_for(number)

    def __iter__(self) -> Iterator[Step]:
        return self._watched(self._steps(-1))

    def take(self, n: int) -> Iterator[Step]:
        """Iterate over the next `n` steps only, finishing the last. It can be called again."""
        return self._watched(self._steps(integer("n", n, least=0)))

    def _watched(self, steps: Iterator[Step]) -> Iterator[Step]:
        return steps if self._trial is None else self._trial.watch(self, steps)

    def _steps(self, count: int) -> Iterator[Step]:
        self._entered()
        if self._step is not None:
            raise RuntimeError(
                f"step {self._step.index} was left unfinished, by a break or an inner loop; "
                "use run.take(n) to train in stretches"
            )
        session, current = self._session, self._current
        device, checkpoint = self._device, self._checkpoint
        context, life = (
            StepContext(current.feed, device, current.clock, self.state),
            current.lifecycle,
        )
        keys = onward(key(self.plan.seed, "step", self._ranks.rank), current.next_step)
        session.attend()
        while count and life.status == "running":
            if self._batches is None:
                batcher = self._batcher(
                    current.feed, self._pool, self._microbatch_size, self._weigh
                )
                self._batches = batcher.batches(current.feed.specs(current.next_step))
            try:
                step = self._step = Step(context, next(self._batches))
            except BaseException:
                self._batches = None  # if the caller carries on, the step is tried again
                raise
            # Settings from outside apply here, after the loop's own, live and on a resume alike.
            if current.pending.ahead and step.index in current.pending.ahead:
                current.settings.apply(current.pending.ahead.pop(step.index))
            device.seed(next(keys))
            yield step
            if current.settings.used:
                self._log_rates()
            self._step = None
            session.finish_step(save=checkpoint is not None and step.due(checkpoint))
            count -= 1
        session.attend()

    def log(self, /, **values: Any) -> None:
        """Add numbers or 0-d tensors to this step's row or, between steps, to the last step's."""
        if (step := self._step) is not None:
            self._log.add(step.index, step.epoch, step.weight, values)
            return
        self._entered()
        index = max(self.next_step - 1, 0)
        self._log.add(index, self._current.feed.timeline.locate(index)[0], 1.0, values)

    def history(self) -> list[dict[str, Any]]:
        """The rows logged so far, from before a restart too."""
        return self._session.history(with_unwritten=self._stack is not None)

    def rates(self) -> dict[str, float]:
        """The learning rates that `optimizer.step()` would use now, with what was `set`."""
        return self._current.settings.rates()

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

        The state's modules are in eval mode meanwhile. Every rank must call it. `epoch` picks
        one of a plan with several, and `grad=True` keeps gradients enabled.

        >>> with Run(None, Plan(torch.arange(9), batch_size=3), {}) as run:
        ...     run.evaluate(lambda x: {"mean": x.mean()}, Plan(torch.arange(5.0), batch_size=4))
        {'mean': 2.0}
        """
        if self._thread is None:
            self._entered()
        feed = feed_of(plan)
        if weigh is None and self._weigh is not None:
            self._warnings.once(
                "weigh",
                f"at step {self.next_step}, the evaluation is a mean over samples, though the run "
                "has weigh= and trains on a mean over what that counts, such as tokens; pass "
                "weigh= to run.evaluate or fit too (for samples, a function that counts those)",
            )
        in_place = feed.reader.only_gathers or self._stack is None  # quicker than any worker
        batcher = self._batcher(feed, Pool(0, TIMEOUT) if in_place else self._pool, None, weigh)
        return evaluate(fn, feed, batcher, self._device, epoch, grad=grad)

    def check(self, *rules: Rule) -> None:
        """Apply stop rules to what this step has logged so far. Every rank must call it."""
        if (step := self._step) is None:
            raise RuntimeError("run.check looks at a step's values; call it inside the loop")
        ranks, current = self._ranks, self._current
        row = self._log.row(step.index)
        watched = {rule.metric for rule in rules if not isinstance(rule, TimeLimit)}
        if not watched.isdisjoint(row):
            self._log.fetch()
        if watched and ranks.size > 1:
            own = {name: value for name, value in row.items() if name in watched}
            if any(count for count, _ in ranks.table(len(own), 0)):  # on most steps, none
                (row,) = combine(ranks.gather([({"step": step.index, **own}, step.weight)]))
        for rule in rules:
            value = current.clock.seconds if isinstance(rule, TimeLimit) else row.get(rule.metric)
            name = memory_key(rule)
            if value is not None:
                memory = current.rules.setdefault(name, {})
                rule._apply(RuleInput(self, step.index, step.epoch, value, memory))
            if not isinstance(rule, TimeLimit):
                self._unseen[rule.metric] = name not in current.rules

    def knob(self, name: str, default: T) -> T:
        """The current value of a setting of your own, which `set` can change from outside."""
        return self._current.settings.knob(name, default)  # type: ignore[no-any-return]

    def pause(self) -> None:
        """Hold the run when this step is finished, until it is resumed or stopped from outside."""
        if self.path is None:
            raise ValueError("a run without a folder cannot be paused, for nothing could resume it")
        self._request("pause")

    def stop(self, reason: str | None = None) -> None:
        """Save and end the run when this step is finished. Only `reopen=True` lets it go on."""
        self._request("stop", reason=reason and str(reason))

    def snapshot(self, name: str | None = None) -> None:
        """Save, when this step is finished, a checkpoint that `keep` never prunes."""
        check_name(name)
        self._request("snapshot", name=name)

    def set(self, /, **values: Any) -> None:
        """Change `lr`, `lr_scale`, `weight_decay` or knobs from the next step on.

        Pass None to remove the override.
        """
        self._request("set", **self._current.settings.checked(values))

    def _request(self, command: str, /, **arguments: Any) -> None:
        self._entered()
        between_steps = self._step is None and threading.current_thread() is self._thread
        self._session.request(Request(command, arguments), now=between_steps)

    def _batcher(
        self, feed: Feed, pool: Pool, size: int | None, weigh: Weigh | None
    ) -> RankBatcher:
        allocate = self._device.allocate
        return RankBatcher(feed.reader, pool, self._ranks, self.state, size, weigh, allocate)

    def _log_rates(self) -> None:
        """An overridden rate is seen only inside `optimizer.step()`, so the run logs it itself."""
        settings = self._current.settings
        row = self._log.row(self.next_step)
        for name, rate in settings.used.items():
            self.log(**{name if row.get(name, rate) == rate else f"{name}_used": rate})
        settings.used.clear()
        settings.undo()

    def _entered(self) -> ExitStack:
        if self._stack is None:
            raise RuntimeError("use the run inside its `with` block: with Run(...) as run")
        return self._stack
