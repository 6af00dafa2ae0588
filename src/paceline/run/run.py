"""The run: the user's own loop over a plan, saved, resumed and steered between its steps."""

import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NoReturn, Self, TypeVar

import torch

from paceline.checkpoint import state as states
from paceline.checkpoint.user_state import UserState
from paceline.data import advice, generators
from paceline.data.plan.feed import Feed
from paceline.data.plan.plan import Plan, feed_of, plan_of
from paceline.data.read.workers.main_guard import check_main_guard
from paceline.data.read.workers.pool import TIMEOUT, Pool
from paceline.data.spec import BatchSpec
from paceline.distributed.batches import RankBatcher, Weigh
from paceline.distributed.data_group import members_of
from paceline.distributed.device import Device
from paceline.distributed.ranks import Ranks
from paceline.run import reruns
from paceline.run.data_checks import DataChecks, check_stream_is_not_in
from paceline.run.evaluate import Pass, Score, chosen_epoch, evaluate, evaluating, passes
from paceline.run.fetching import Fetcher
from paceline.run.followers import Followers, Sink
from paceline.run.plan_history import PlanHistory
from paceline.run.predict import predict
from paceline.run.reporting import notebook
from paceline.run.reporting.log import Log
from paceline.run.reporting.media import encoded
from paceline.run.reporting.metrics_writer import stored_rows
from paceline.run.rule_checker import RuleChecker
from paceline.run.rules import Rule
from paceline.run.run_state import RunState
from paceline.run.session import Options, Session
from paceline.run.signals import exit_for
from paceline.run.step import Step
from paceline.store import configs, skipping
from paceline.store.folder import Folder, PathLike
from paceline.store.media_log import Media
from paceline.store.metrics import Row, extend
from paceline.store.steering import events
from paceline.store.steering.events import Command, Pause, Replan, Rewind, Set, Skip, Snapshot, Stop
from paceline.store.steering.lifecycle import is_failure
from paceline.timeline.checks import ENDLESS, flag, function, integer, real
from paceline.timeline.intervals import Interval, interval_for
from paceline.timeline.not_exact import NotExact

T = TypeVar("T")

_LOADERS = ("torch.utils.data.", "lightning.pytorch.loops.fetchers")
_NOT_A_DATASET = (
    "a Run is not a dataset: a loader reads ahead, so steps would count as finished before they "
    "are trained. Iterate over it in your own loop or, for Hugging Face's Trainer, use "
    "paceline.integrations.transformers.train(trainer, path)"
)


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
        reopen: Let a run go on that has stopped itself, or under a plan that differs in none of
            the finished steps.
        sinks: Objects with a method `write(rows)` that get a copy of the metrics.
        progress: False turns the progress bar off.
        worker_timeout: How many seconds to wait for a worker's batch before raising an error.
        rebuild: For a state that grows in the loop, as by a wider head or a new parameter group.
            `rebuild(step)` is called just before a checkpoint is loaded, and must grow the objects,
            or add to the state, as the loop had done after so many steps.
        skip_errors: How many samples whose reading raises, such as corrupt files, are skipped with
            a warning. Others take their place. The next one is an error.
        mirror: An fsspec URL, such as "s3://bucket/run", to which the folder is copied in the
            background. A folder that is gone, or behind, is restored from there.
        config: Hyperparameters to record, as a dict, a dataclass or an argparse namespace, for
            `paceline compare`, the dashboard and trackers. A resume under others warns.
        if_exists: What to do if the folder has a run: "resume" it, "restart" after renaming its
            folder to NAME.old-1, or raise an "error".
        data_group: For tensor or pipeline parallelism, this rank's data-parallel process group.
            Batches are split over it, so the ranks of one replica get the same samples and seeds.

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
        skip_errors: int = 0,
        mirror: str | None = None,
        config: Any = None,
        if_exists: Literal["resume", "restart", "error"] = "resume",
        data_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        if not (isinstance(if_exists, str) and if_exists in ("resume", "restart", "error")):
            raise ValueError(
                f'if_exists is {if_exists!r}; it must be "resume", "restart" or "error"'
            )
        folder = None if path is None else Folder.at(path)
        self._rerun = rerun = reruns.current()
        if rerun is not None:  # `verify` and `debug` leave the script's own outputs alone
            own = folder.path if folder else None
            given = rerun.options(reruns.Options(own, workers, if_exists))
            folder, workers = Folder.at(given.path) if given.path else None, given.workers
            sinks, mirror, config, if_exists = (), None, None, given.if_exists  # type: ignore[assignment]
        states.check(state)
        keep = None if keep is None else integer("keep", keep)
        self._device = Device(device, state)
        self._options = Options(
            folder,
            Followers(sinks, mirror, folder, keep),
            {} if config is None else configs.as_data(config),
            keep,
            flag("reopen", reopen),
            if_exists,
            progress is None or flag("progress", progress),
            self._device.target,
            rerun,
        )
        user = UserState(state, function("rebuild", rebuild))
        self._current, self._log = RunState(PlanHistory(plan, folder), user), Log()
        self._checkpoint = None if checkpoint is None else interval_for("checkpoint", checkpoint)
        timeout = real("worker_timeout", worker_timeout, above=0)
        self._pool = Pool(integer("workers", workers, least=0), timeout)
        if microbatch_size is not None:
            microbatch_size = integer("microbatch_size", microbatch_size)
        self._microbatch_size, self._weigh = microbatch_size, function("weigh", weigh)
        self._skip_errors = integer("skip_errors", skip_errors, least=0)
        if self._skip_errors:
            feed_of(plan).check_skip({"step": ENDLESS})
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            members_of(data_group)  # several ranks hear of a bad one together, when they enter
        self._data_group = data_group
        self._stack: ExitStack | None = None
        self._thread: threading.Thread | None = None  # that entered it
        self._step: Step | None = None  # that is not finished yet
        self._draft: Feed | None = None  # with what that step has asked to change
        self._is_repeating = False  # that step, for `paceline debug`
        self._late_skip: int | None = None  # a finished step that the loop has asked to skip

    @property
    def path(self) -> Path | None:
        """The run's folder."""
        return self._options.folder.last_path if self._options.folder else None

    @property
    def plan(self) -> Plan:
        """The plan in force: the one that was given, after every `replan` and `skip`."""
        return self._current.plans.plan if self._draft is None else plan_of(self._draft)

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

    @property
    def not_finite_since(self) -> int | None:
        """The step since which the weights hold a NaN or an infinity, if they do.

        They are looked at after a step that logs such a value, and at each checkpoint.
        """
        return self._current.not_finite_since

    def __repr__(self) -> str:
        where, total = f" in {self.path}" * bool(self.path), self._current.feed.timeline.known_steps
        status = self.status if self._thread else "not entered"
        return f"<Run{where}: {status} at step {self.next_step}{f' of {total}' * bool(total)}>"

    def _repr_html_(self) -> str:
        return notebook.as_html(repr(self)[1:-1], self.history())

    def __enter__(self) -> Self:
        if self._thread is not None:
            raise RuntimeError("a Run can be entered only once; make a new one to go on")
        self._thread, current = threading.current_thread(), self._current
        check_main_guard()
        check_stream_is_not_in(self.state, current.feed)
        with ExitStack() as stack:
            # Or a random search would draw the same hyperparameters after every run.
            stack.enter_context(generators.kept())
            self._ranks = Ranks()
            stack.callback(self._ranks.close)
            self._ranks.arrange(self._data_group, self.state)
            self._session = session = Session(stack, current, self._log, self._ranks, self._options)
            stack.enter_context(self._pool)
            self._stack = stack.pop_all()
        batcher = self._batcher(current.feed, self._pool, self._microbatch_size, self._weigh)
        checks = DataChecks(batcher, session.files)
        self._fetcher = Fetcher(current, session, batcher, self._device, checks, self._skip_errors)
        self._rules = RuleChecker(
            current, self._log, session.between.shared, self._ask, has_folder=bool(self.path)
        )
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if error and self._step and (note := advice.on_error(error, self._step._parts)):
            error.add_note(note)
        if self._rerun is not None:
            self._rerun.leave(self, error)
        self._close(error)
        if error is not None:
            return
        if self.status in ("finished", "stopped"):
            self._rules.warn_of_idle_rules()
        if (number := self._session.ending_signal()) is not None:
            raise exit_for(number)

    def _close(self, error: BaseException | None) -> None:
        if (stack := self._stack) is None:
            return
        fetcher, self._stack, self._draft = self._fetcher, None, None
        agreed = self._ranks.size == 1 or error is fetcher.agreed
        with stack:
            stack.callback(fetcher.discard)
            mid_step = self._step is not None
            self._session.close(error, mid_step=mid_step, agreed=agreed, then=fetcher.note_next)
            if is_failure(error) and (mid_step or error is fetcher.agreed):
                self._session.say_how_to_debug()

    def __iter__(self) -> Iterator[Step]:
        return self._watched(self._steps(-1))

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(_NOT_A_DATASET)

    def __len__(self) -> NoReturn:
        raise TypeError(f"len(run) is run.plan.total_steps. And {_NOT_A_DATASET}")

    def __bool__(self) -> bool:
        return True

    def take(self, n: int) -> Iterator[Step]:
        """Iterate over the next `n` steps only, finishing the last. It can be called again."""
        return self._watched(self._steps(integer("n", n, least=0)))

    def _steps(self, count: int) -> Iterator[Step]:
        self._entered()
        callers = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe()))
        if any(str(each.get("__name__")).startswith(_LOADERS) for each in callers):
            raise TypeError(_NOT_A_DATASET)
        if self._step is not None:
            raise RuntimeError(
                f"step {self._step.index} was left unfinished, by a break or an inner loop; "
                "use run.take(n) to train in stretches"
            )
        between, current, fetcher = self._session.between, self._current, self._fetcher
        current.schedules.follow(current.feed.timeline, current.next_step)
        between.report()
        while count and current.lifecycle.status == "running":
            if self._late_skip is not None:
                self._warn_of_late_skip(self._late_skip)
            if (batch := fetcher.next()) is None:
                continue
            step = self._step = current.schedules.step = Step(fetcher.context, batch)
            # Settings from outside apply here, after the loop's own, live and on a resume alike.
            if current.steering.settings_ahead:
                current.follow(current.steering.settings_due(step.index), current.feed)
            self._key = next(fetcher.keys)
            self._device.seed(self._key)
            yield step
            if current.settings.used:
                self._log_rates()
            self._step = self._draft = None
            between.finish_step(save=self._checkpoint is not None and step.due(self._checkpoint))
            count -= 1
        current.user.loop_left(current.next_step)
        between.report()

    def log(self, /, **values: Any) -> None:
        """Add numbers or 0-d tensors to this step's row or, between steps, to the last.

        A name that is logged several times in a step gets the mean, or the total of `Sum`s.
        """
        if (step := self._step) is not None:
            self._log.add(step.index, step.epoch, step.weight, values)
            return
        self._entered()
        index = max(self.next_step - 1, 0)
        self._log.add(index, self._current.feed.timeline.locate(index)[0], 1.0, values)

    def show(self, /, **values: Any) -> None:
        """Keep text or images for this step, for the dashboard and trackers.

        An image is a tensor or an array, a PIL image or a matplotlib figure. A batch of images
        becomes a grid.

        >>> with Run("runs/shown", Plan(torch.rand(8, 3, 16, 16), batch_size=4), {}) as run:
        ...     for step in run:
        ...         run.show(inputs=step.batch, note=f"samples {step.indices}")
        """
        self._entered()
        index = self._step.index if self._step else max(self.next_step - 1, 0)
        self._log.media += [Media(index, name, encoded(name, v)) for name, v in values.items()]

    def history(self) -> list[dict[str, Any]]:
        """The rows logged so far, from before a restart too."""
        if self._thread is None:
            return stored_rows(self._options.folder)
        rows = self._session.metrics.rows()
        if self._stack is not None and self._ranks.size == 1:  # several combine theirs later
            self._log.fetch()
            extend(rows, [dict(row) for row, _ in self._log.rows])
        return rows

    def rates(self) -> dict[str, float]:
        """The learning rates that `optimizer.step()` would use now, with what was `set`."""
        return self._current.settings.rates(self._current.steering.settings)

    def evaluate(
        self,
        fn: Score,
        plan: Plan,
        *,
        epoch: int | None = None,
        weigh: Weigh | None = None,
        grad: bool = False,
    ) -> dict[str, float]:
        """The exact mean, over all samples and ranks, of the batch means that `fn` gives.

        The state's modules are in eval mode meanwhile, and their buffers stay as they were. Every
        rank must call it.

        Args:
            fn: A function from a batch to a dict of means. A `Sum` is added up instead, and what a
                torchmetrics metric has returned is computed over the whole set.
            plan: The batches to evaluate.
            epoch: Which epoch, if the plan has several.
            weigh: How much a batch counts, such as its tokens. By default, as in the run.
            grad: Whether to keep gradients enabled.

        >>> with Run(None, Plan(torch.arange(9), batch_size=3), {}) as run:
        ...     run.evaluate(lambda x: {"mean": x.mean()}, Plan(torch.arange(5.0), batch_size=4))
        {'mean': 2.0}
        """
        outputs = self._passes(fn, plan, epoch, function("weigh", weigh) or self._weigh)
        with evaluating(self.state, self._device, grad=flag("grad", grad)):
            return evaluate(outputs, self._ranks)

    def predict(
        self, fn: Callable[[Any], Any], plan: Plan, *, epoch: int | None = None, grad: bool = False
    ) -> Any:
        """What `fn` gives for each sample, in the order of the sampler's `indices` or the dataset.

        `fn(batch)` returns a tensor or a list with a row for each sample, or a tuple or dict of
        those. A list may hold text, or rows of different lengths. Every rank must call it, and gets
        all rows on the CPU. All else is as in `evaluate`.

        >>> with Run(None, Plan(torch.arange(9), batch_size=3), {}) as run:
        ...     run.predict(lambda x: x * x, Plan(torch.arange(5), batch_size=2))
        tensor([ 0,  1,  4,  9, 16])
        """
        outputs = self._passes(fn, plan, epoch, None)
        with evaluating(self.state, self._device, grad=flag("grad", grad)):
            return predict(outputs, feed_of(plan), self._ranks, epoch or 0)

    def _passes(
        self, fn: Any, plan: Plan, epoch: int | None, weigh: Weigh | None
    ) -> Iterator[Pass]:
        if self._thread is None:
            self._entered()
        if not callable(fn):
            raise TypeError(f"fn is {fn!r}; it must be a function of a batch")
        feed = feed_of(plan)
        in_place = feed.reader.only_gathers or self._stack is None  # quicker than any worker
        batcher = self._batcher(feed, Pool(0, TIMEOUT) if in_place else self._pool, None, weigh)
        return passes(fn, feed, chosen_epoch(feed, epoch), batcher, self._device)

    def check(self, *rules: Rule) -> None:
        """Apply stop rules to what this step has logged so far. Every rank must call it."""
        if self._stack is None or self._step is None:
            raise RuntimeError("run.check looks at a step's values; call it inside the loop")
        if not self._is_repeating:
            self._rules.check(rules, self._step)

    def knob(self, name: str, default: T) -> T:
        """The current value of a setting of your own, which `set` can change from outside."""
        return self._current.settings.knob(name, default)  # type: ignore[no-any-return]

    def pause(self) -> None:
        """Hold the run when this step is finished, until it is resumed or stopped from outside."""
        if self.path is None:
            raise ValueError("a run without a folder cannot be paused, for nothing could resume it")
        self._request(Pause())

    def stop(self, reason: str | None = None) -> None:
        """Save and end the run when this step is finished. Only `reopen=True` lets it go on."""
        self._request(Stop(reason=reason and str(reason)))

    def snapshot(self, name: str | None = None) -> None:
        """Save, when this step is finished, a checkpoint that `keep` never prunes."""
        self._request(Snapshot.asked(name))

    def set(self, /, **values: Any) -> None:
        """Change `lr`, `lr_scale`, `weight_decay` or knobs from the next step on.

        Pass None to remove the override.
        """
        self._request(Set(values=self._current.settings.settable().checked(values)))

    def replan(self, **changes: Any) -> None:
        """Change the plan from the next step on, as `Plan.replan` does. `run.plan` follows.

        It takes `batch_size`, `sampler`, `epochs`, `steps`, `samples` and a `Mix`'s `weights`. A
        change that cannot be made raises ValueError, and changes nothing.

        >>> with Run(None, Plan(torch.arange(10), batch_size=2), {}) as run:
        ...     for step in run:
        ...         if step.index == 1:
        ...             run.replan(batch_size=3)
        >>> run.plan.total_steps
        4
        """
        self._change("replan", Replan.asked(**changes))

    def skip(self, steps: Any = (), samples: Any = ()) -> None:
        """From the next step on, give these `steps` other samples, and replace these `samples`.

        Substitutes are seeded draws from the same epoch, so every count and step number stays.
        `samples` are dataset indices. A finished step is skipped only after a `rewind`.
        """
        if given := skipping.as_data(steps, samples):
            self._change("skip", Skip.asked(**given))
            if "steps" in given and not self._is_repeating:
                self._late_skip = given["steps"][0][0]

    def rewind(self, step: int | None = None) -> None:
        """When this step is finished, go back to the newest checkpoint at or before `step`.

        Later checkpoints and metrics move to the folder `abandoned`. Skips stay, and so does what
        this step has asked of `set` and `replan`.
        """
        self._following("rewind")
        rewind = Rewind(to=None if step is None else integer("step", step, least=0))
        self._session.checkpointer.check_has(rewind.to)
        self._request(rewind)

    def reload_data(self) -> None:
        """From the next step on, make batches from the data as it is now, in the workers too.

        Call it after changing the dataset or the transform. Its length must be the same. Every
        rank must call it.
        """
        self._entered()
        self._pool.reload(self._current.feed.reader)
        self._fetcher.discard()

    def _following(self, command: str) -> int:
        """The step from which a change holds."""
        self._entered()
        if not self._current.lifecycle.live:
            remedy = "give the script another plan and reopen=True"
            remedy = remedy if command == "replan" else f"use `paceline {command}`"
            raise ValueError(f"cannot {command}: the run is {self.status}; {remedy}")
        return self.next_step + (self._step is not None)

    def _change(self, name: str, command: Command) -> None:
        """Within a step, raise at once what the plan refuses, and let `run.plan` show the rest."""
        current, step = self._current, self._following(name)
        if self._step is not None:
            before = current.steering
            after = replace(command, step=step).applied(before)
            self._draft = current.plan_under(after, self._draft)
        self._request(command)

    def _request(self, command: Command) -> None:
        """Have it carried out when the step is finished or, between steps, now."""
        self._entered()
        if self._is_repeating:
            return
        self._session.requests.waiting.loop.append(command)
        if self._step is None and threading.current_thread() is self._thread:
            self._session.between.handle()
            self._session.checkpointer.wait()

    def _ask(self, name: str, /, **arguments: Any) -> None:
        """A rule's request."""
        self._session.requests.waiting.rules.append(events.command_named(name, arguments))

    def _warn_of_late_skip(self, step: int) -> None:
        self._late_skip = None
        if not self._current.feed.skips.has_step(step):
            text = f"step {step} was finished when run.skip named it, so it stays as it was trained"
            warnings.warn(f"{text}; call run.rewind({step}) as well", NotExact, stacklevel=3)

    def _watched(self, steps: Iterator[Step]) -> Iterator[Step]:
        if self._rerun is None:
            return steps
        self._entered()

        def logged() -> Row:
            self._log.fetch()
            return dict(self._log.row(self.next_step))

        def timers() -> list[str]:
            return self._current.clock.fired()

        access = reruns.Access(self._ranks, self._repeat, logged, timers, self._close)
        return self._rerun.steps(self, steps, access)

    @contextmanager
    def _repeat(self, spec: BatchSpec) -> Iterator[Step]:
        """The step in progress once more, with these samples. The run takes no note of it."""
        current, kept = self._current, (self._step, self._draft, self._log)
        batcher = self._batcher(current.feed, Pool(0, TIMEOUT), self._microbatch_size, self._weigh)
        step = Step(self._fetcher.context, next(batcher.batches(iter([spec]))))
        self._step, self._log, self._is_repeating = step, Log(), True
        self._device.seed(self._key)
        try:
            yield step
        finally:
            current.settings.undo()
            self._step, self._draft, self._log = kept
            self._is_repeating = False

    def _batcher(
        self, feed: Feed, pool: Pool, size: int | None, weigh: Weigh | None
    ) -> RankBatcher:
        allocate = self._device.allocate
        return RankBatcher(feed.reader, pool, self._ranks, self.state, size, weigh, allocate)

    def _log_rates(self) -> None:
        """An overridden rate is seen only inside `optimizer.step()`, so the run logs it itself."""
        settings = self._current.settings
        row = dict(self._log.row(self.next_step))
        for name, rate in settings.used.items():
            if row.get(name) != rate:
                self.log(**{f"{name}_used" if name in row else name: rate})
        settings.used.clear()
        settings.undo()

    def _entered(self) -> ExitStack:
        if self._stack is None:
            raise RuntimeError("use the run inside its `with` block: with Run(...) as run")
        return self._stack
