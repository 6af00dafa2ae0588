"""All that happens between two steps: the log, commands, saving, pausing and ending.

The ranks must take every branch here together. So each step ends with one small exchange, in which
every rank tells the others what it alone knows: its log, its clock, and whether a request waits.
"""

import math
import shlex
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from paceline.distributed.ranks import Ranks
from paceline.run.checkpointer import Checkpointer
from paceline.run.reporting.log import Log, Logged, combine, first_media
from paceline.run.reporting.metrics_writer import MetricsWriter
from paceline.run.reporting.reporter import Reporter
from paceline.run.reruns import Rerun
from paceline.run.run_folder import RunFolder
from paceline.run.run_state import RunState
from paceline.run.steering.requests import RequestQueue, merged
from paceline.run.steering.steerer import Steerer
from paceline.store.files import retried
from paceline.store.metrics import Row
from paceline.store.steering import events
from paceline.store.steering.events import Snapshot

_POLL = 0.1  # seconds between polls for commands
_REPORT = 0.5  # seconds between writes of the metrics and the status


class _Message(NamedTuple):
    """From each rank to all, at the end of a step."""

    seconds: float  # of training; rank 0's count
    is_urgent: bool  # whether a request waits, a report is due, or a logged value is not finite
    logged: Logged | None
    logs_on_device: bool


class BetweenSteps:
    """`finish_step`, `handle`, `report` and `shared` are collectives."""

    def __init__(
        self,
        current: RunState,
        log: Log,
        ranks: Ranks,
        requests: RequestQueue,
        files: RunFolder,
        metrics: MetricsWriter,
        reporter: Reporter,
        checkpointer: Checkpointer,
        rerun: Rerun | None,
    ) -> None:
        self._current, self._log, self._ranks, self._requests = current, log, ranks, requests
        self._files, self._metrics, self._reporter = files, metrics, reporter
        self._checkpointer, self._rerun = checkpointer, rerun
        self._steerer = Steerer(current, files, checkpointer, requests, reporter.say)
        self._next_poll = self._next_report = 0.0
        self._logs_on_device = False  # then the log waits for a report, to spare a device sync
        self._not_finite: tuple[int, str, float] | None = None  # a step, a name and its value

    def finish_step(self, *, save: bool) -> None:
        """Count the step, and handle whatever has come up. Mostly, nothing has."""
        current, now = self._current, time.monotonic()
        step = current.next_step = current.next_step + 1
        current.user.finish_step()
        if now >= self._next_poll:
            self._poll()
        is_on_device = self._log.is_on_device
        logged = None if self._logs_on_device else self._take_log()
        is_urgent = self._requests.has_any() or bool(self._not_finite) or now >= self._next_report
        seconds = now - current.clock.origin
        if self._rerun is not None and self._rerun.step_seconds is not None:
            seconds = step * self._rerun.step_seconds
        messages = self._ranks.gather(_Message(seconds, is_urgent, logged, is_on_device))
        current.clock.advance(messages[0].seconds, step)
        if logged is not None:
            self._keep([each.logged for each in messages if each.logged])
            self._logs_on_device = any(each.logs_on_device for each in messages)
        ahead = current.steering.changes_ahead
        is_due = current.at_end or (ahead and ahead[0].step == step)
        if save or is_due or any(each.is_urgent for each in messages):
            self.handle(save=save)

    def handle(self, *, save: bool = False) -> None:
        """Carry out requests, save, report, and stay for as long as a pause lasts."""
        current, life, checkpointer = self._current, self._current.lifecycle, self._checkpointer
        while True:
            self._poll()
            own = self._requests.take(), self._take_log(), self._not_finite
            requests, logs, not_finite = zip(*self._ranks.gather(own), strict=True)
            self._keep(list(logs))
            asked, loads, self._not_finite = merged(list(requests)), current.loads, None
            done = self._steerer.carry_out(asked)
            was_finite = current.not_finite_since is None
            first = min(filter(None, not_finite), default=None)
            if first and was_finite and current.loads == loads and not self._weights_are_finite():
                current.not_finite_since = first[0]
            if (save and current.loads == loads) or life.needs_saving:
                checkpointer.want()
            snapshots = [each for each in done if isinstance(each, Snapshot)]
            has_saved = checkpointer.save(
                then=partial(self._requests.answer, snapshots, step=current.next_step)
            )
            is_news = was_finite and current.not_finite_since is not None
            if is_news:
                self._say_not_finite(first)
            # A loop may change its plan on every step, and a report would take longer than that.
            is_news |= has_saved or any(each.lasts or not each.changes_plan for each in done)
            if life.needs_saving:
                self._end()
            elif is_news or time.monotonic() >= self._next_report:
                self.write_report()
            others = (each for each in done if not isinstance(each, Snapshot))
            self._requests.answer(others, step=current.next_step)
            if life.status != "paused":
                return
            # Ranks poll together, so that none sits in a collective until it times out.
            time.sleep(_POLL)
            current.clock.resume()
            save = False

    def report(self) -> None:
        """Handle what waits and bring the status up to date, as when the loop starts or is left."""
        self._next_report = 0.0
        self.handle()

    def write_report(self) -> None:
        self._next_report = time.monotonic() + _REPORT
        self._reporter.report(self._checkpointer.saved)

    def shared(self, values: Row, weight: float) -> Row:
        """Some of this step's logged values, combined over the ranks."""
        if self._ranks.size == 1:
            return values
        row = {"step": self._current.next_step, **values}
        own = Logged([(row, weight)], self._log.sums, [], self._log.weights)
        (row,) = combine(self._ranks.gather(own), self._ranks.replica_of)
        return row

    def is_needed(self, *, by_commands: bool) -> bool:
        """Whether a loop that waits for data must handle a signal or, if so asked, a command."""
        if by_commands:
            self._poll()
        return self._requests.has_any() if by_commands else self._requests.signals.has_ending()

    def keep_own_log(self) -> None:
        """The run is failing, and other ranks may be gone. Without any, no row is lost."""
        if self._ranks.size == 1:
            self._keep([self._log.take()])

    def note_ending(self) -> None:
        """Journal how the run has ended, and write what has failed so far."""
        self._files.note([events.ending(self._current.next_step, self._current.lifecycle)])
        self.finish_files()

    def finish_files(self) -> None:
        self._metrics.finish()
        self._files.note(at_once=True)
        if (commands := self._requests.commands) is not None:
            with self._files.tolerating("an answer to a command", at_once=True):
                retried(commands.flush)

    def debug_hint(self) -> str:
        """How to find out what went wrong, or nothing if there is no folder to go by."""
        if (folder := self._files.folder) is None or self._rerun is not None:
            return ""
        path = folder.last_path
        with suppress(OSError, ValueError):  # the working directory is gone, or elsewhere
            path = path.relative_to(Path.cwd())
        return f"; to find the cause: paceline debug {shlex.quote(str(path))}"

    def _take_log(self) -> Logged:
        logged = self._log.take()
        if self._not_finite is None and self._current.not_finite_since is None:
            found = (
                (row["step"], name, value)
                for row, _ in logged.rows
                for name, value in row.items()
                if type(value) is float and not math.isfinite(value)
            )
            self._not_finite = next(found, None)
        return logged

    def _keep(self, by_rank: list[Logged]) -> None:
        if self._ranks.rank == 0 or self._files.folder is None:
            self._metrics.add(combine(by_rank, self._ranks.replica_of), first_media(by_rank))

    def _weights_are_finite(self) -> bool:
        return all(self._ranks.gather(self._current.user.is_finite()))

    def _say_not_finite(self, logged: tuple[int, str, float] | None) -> None:
        since = self._current.not_finite_since
        when = f"at step {since} or before"
        if logged is not None:
            when = f"since step {since}, where {logged[1]} is {logged[2]}"
        self._reporter.say(f"the weights are not finite {when}{self.debug_hint()}")

    def _poll(self) -> None:
        self._next_poll = time.monotonic() + _POLL
        self._checkpointer.check()
        if self._requests.commands is not None:
            with self._files.tolerating("the folder of commands"):
                self._requests.poll()

    def _end(self) -> None:
        current = self._current
        self._checkpointer.wait()
        current.lifecycle.mark_saved()
        self.note_ending()
        self.write_report()
        self._reporter.close()
        only_evaluated = self._files.folder is None and not current.next_step
        if current.lifecycle.status != "finished" and not only_evaluated:
            self._reporter.say(str(current))
        self._ranks.gather(None)  # no rank goes on, perhaps to load it, until all is on disk
