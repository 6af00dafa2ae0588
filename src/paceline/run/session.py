"""One process's part of a run: opening it, and closing it."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from paceline.data import advice
from paceline.distributed.ranks import Ranks
from paceline.followers.mirror.mirror import Identity
from paceline.run import opening, trained
from paceline.run.between_steps import BetweenSteps
from paceline.run.checkpointer import Checkpointer
from paceline.run.followers import Followers
from paceline.run.provenance import Provenance, optimizers_of
from paceline.run.reporting.log import Log
from paceline.run.reporting.metrics_writer import MetricsWriter
from paceline.run.reporting.reporter import Reporter
from paceline.run.reruns import Rerun
from paceline.run.run_folder import RunFolder
from paceline.run.run_state import RunState
from paceline.run.steering.questions import questions
from paceline.run.steering.requests import RequestQueue
from paceline.store import configs
from paceline.store.commands import CommandDir
from paceline.store.configs import Config
from paceline.store.folder import Folder
from paceline.store.steering.events import Interrupt, Reopened, Started
from paceline.store.steering.held import Start
from paceline.timeline.describe import outline
from paceline.timeline.fingerprint import difference
from paceline.timeline.not_exact import NotExact
from paceline.timeline.stored import layout_of


@dataclass(frozen=True)
class Options:
    """Those of `Run`'s arguments that opening it needs."""

    folder: Folder | None
    followers: Followers
    config: Config
    keep: int | None
    reopen: bool
    if_exists: str
    progress: bool
    device: torch.device | None
    rerun: Rerun | None  # if `verify` or `debug` has started this process


class Session:
    """Making one locks the folder, and goes to its newest checkpoint that is not corrupt."""

    def __init__(
        self, stack: ExitStack, current: RunState, log: Log, ranks: Ranks, options: Options
    ) -> None:
        self._current, self._ranks, self._options = current, ranks, options
        self.requests = RequestQueue()
        stack.enter_context(self.requests.signals)
        stack.callback(current.settings.close)
        current.user.enter(saves=options.folder is not None)
        self.files = files = RunFolder(options.folder, ranks, options.followers)
        plan = self._agreed_plan()
        aside = ranks.first(lambda: opening.make_room(files, options.if_exists))
        start = ranks.first(lambda: self._open_folder(stack, plan))

        self.metrics = MetricsWriter(files)
        self._reporter = reporter = Reporter(
            current, files, self.metrics, speaks=ranks.rank == 0, progress=options.progress
        )
        stack.callback(reporter.close)
        self.checkpointer = Checkpointer(
            current, files, self.metrics, ranks, options.keep, reporter.say
        )
        parts = self.requests, files, self.metrics, reporter, self.checkpointer
        self.between = BetweenSteps(current, log, ranks, *parts, options.rerun)
        if aside is not None:
            self._say_restarted(aside)

        provenance = None
        if files.is_writable:  # the first weights are those before any checkpoint is loaded
            made = current.state, current.feed, options.device, ranks.size
            provenance = Provenance(*made, is_new=start.checkpoint is None)
        self.checkpointer.restore(start, reopen=options.reopen)
        if start.new_plan:
            self._adopt(plan)
        self._end_if_over(start)
        ranks.first(lambda: self._begin(start, plan))
        self._say_where_it_starts(start)
        ranks.first(lambda: self._record(provenance))
        self._provenance = provenance if current.lifecycle.live else None
        current.clock.resume()
        self.between.write_report()

    def _agreed_plan(self) -> dict[str, Any]:
        """What the manifest says of the script's plan, which all ranks must have."""
        feed = self._current.feed
        plan, *others = self._ranks.gather(feed.fingerprint())
        for rank, theirs in enumerate(others, 1):
            if change := difference(plan, theirs):
                raise ValueError(f"the plans of rank 0 and rank {rank} differ: {change}")
        return {"plan": plan, "epochs": outline(feed.timeline), "layout": layout_of(feed.timeline)}

    def _open_folder(self, stack: ExitStack, plan: dict[str, Any]) -> Start:
        """A refusal changes nothing."""
        current, options = self._current, self._options
        if options.folder is None:
            stack.callback(self._close_followers)
            return Start()
        opening.lock(self.files, stack)
        stack.callback(self._close_followers)  # they read the folder, so before it is unlocked
        if not self.files.read_only:
            identity = Identity(options.config, optimizers_of(current.state))
            options.followers.restore(plan["plan"], None if options.reopen else identity)
        new = plan | {"settable": asdict(current.settings.settable())}
        start, old = opening.read(self.files, new)
        return opening.under_plan(start, old, plan["plan"], current.plans, reopen=options.reopen)

    def _adopt(self, plan: dict[str, Any]) -> None:
        """Go on under the script's new plan. A checkpoint with the new schedule comes first."""
        checkpointer, held = self.checkpointer, self.files.held
        if checkpointer.started is not None:
            checkpointer.want()
            checkpointer.save()
            checkpointer.wait()

        def note() -> None:
            self.files.check()
            assert held is not None
            before = {key: held.manifest[key] for key in plan}
            change = difference(before["plan"], plan["plan"]) or ""
            step, serial = self._current.next_step, checkpointer.serial
            held.commit([Reopened(step=step, change=change, serial=serial, before=before)])
            held.amend(**plan)

        self._ranks.first(note)

    def _end_if_over(self, start: Start) -> None:
        current, life = self._current, self._current.lifecycle
        if current.at_end and current.steering.changes_due(current.next_step) is current.steering:
            life.finish()
        elif start.index["stopped"] and not self._options.reopen:
            life.stop(start.index["reason"], by_loop=True)
        life.mark_saved()

    def _begin(self, start: Start, plan: dict[str, Any]) -> None:
        """On rank 0, once the state is loaded."""
        current, files, options = self._current, self.files, self._options
        if is_live := current.lifecycle.live:
            files.check()
        config = opening.config_on_record(
            files, options.config, current.next_step, live=is_live, reopen=options.reopen
        )
        if files.held is not None and files.lock is not None:
            folder = files.held.folder
            files.held.amend(layout=plan["layout"])
            self.requests.questions = questions(current)
            self.requests.commands = CommandDir(
                folder.following(folder.commands), str(files.lock.holder["token"])
            )
        if is_live:
            files.note([Started(step=current.next_step, ranks=self._ranks.size)])
        self.checkpointer.config = config
        if not files.read_only:
            options.followers.begin(current.next_step, config)

    def _record(self, provenance: Provenance | None) -> None:
        current, folder = self._current, self.files.folder
        if provenance is not None and folder is not None:
            with self.files.tolerating("the provenance", at_once=True):
                say = self._reporter.say
                provenance.record(folder, current.next_step, say, live=current.lifecycle.live)

    def _say_restarted(self, aside: Path) -> None:
        assert self.files.folder is not None
        names = trained.unchanged_since(self._current.state, self.files.folder.last_path)
        how = "starting at step 0, with the old run's weights" if names else "starting anew"
        self._reporter.say(f"{how}; the old run is now in {aside}")
        if names:
            warnings.warn(
                f"the weights of state[{names[0]!r}] are the old run's, as it trained them, so "
                "this run does not start from scratch; make the model and its optimizer again, in "
                "the same cell as the Run",
                NotExact,
                stacklevel=4,
            )

    def _say_where_it_starts(self, start: Start) -> None:
        current, folder = self._current, self.files.folder
        if not current.lifecycle.live:
            self._reporter.close()
            longer = " with a longer plan" * current.at_end
            restart, reopen = 'if_exists="restart"', "reopen=True"
            if folder is not None and configs.saved_by_train(folder):
                restart, reopen = "--restart", "run.reopen=true"  # it is `paceline train`'s
            self._reporter.say(
                f"this run has already {current}, so there is nothing to train; "
                f"{restart} starts it anew, and {reopen}{longer} lets it go on"
            )
        elif start.path is not None:
            self._reporter.say(f"resuming at step {current.next_step} from {start.path}")
        elif line := advice.on_seed(current.feed.seed):
            self._reporter.say(line)
        if (since := current.not_finite_since) is not None:
            self._reporter.say(
                f"the weights are not finite since step {since}{self.between.debug_hint()}"
            )

    def close(
        self, error: BaseException | None, *, mid_step: bool, agreed: bool, then: Callable[[], None]
    ) -> None:
        """Save if no step is half done. After an error, only if all ranks have `agreed` on it.

        `then` is called after a clean ending.
        """
        current, life, checkpointer = self._current, self._current.lifecycle, self.checkpointer
        is_sound = not mid_step and checkpointer.can_save and (error is None or agreed)
        try:
            if is_sound and (error is None or current.next_step != (checkpointer.started or 0)):
                life.leave(error)
                self.between.handle()
            else:
                self.between.keep_own_log()
            checkpointer.wait()
            if is_sound and error is None:
                then()
        except Exception as late:
            if error is None:
                error = late
                raise
            error.add_note(f"Closing the run failed too: {late}")
        finally:
            checkpointer.close()
            self._reporter.close()
            with suppress(OSError):  # it must not hide the error that ended the run
                if not life.saved:
                    self._abandon(error)
                self.between.finish_files()
                self.between.write_report()
            if self._provenance and self.files.folder and self.files.is_writable:
                with suppress(OSError):
                    self._provenance.complete(self.files.folder)
            self._close_followers()
            with suppress(OSError):
                self.between.write_report()
            if self.files.folder is not None and current.next_step:
                with suppress(RuntimeError):  # the device may have failed
                    trained.note(current.state, self.files.folder.last_path)

    def ending_signal(self) -> int | None:
        """The signal that has asked the process to end, even if it came after the last step."""
        late = (c.signal for c in self.requests.take().outside if isinstance(c, Interrupt))
        return self._current.lifecycle.signal or next(late, None)

    def say_how_to_debug(self) -> None:
        """A step has failed, in the loop or as its batch was read."""
        if hint := self.between.debug_hint():
            self._reporter.say(f"failed at step {self._current.next_step}{hint}")

    def _abandon(self, error: BaseException | None) -> None:
        current = self._current
        current.lifecycle.abandon(error)
        if error is None:
            self._reporter.say(str(current))
        self.between.note_ending()

    def _close_followers(self) -> None:
        life = self._current.lifecycle
        self._options.followers.close(life.status, hurry=life.signal is not None)
