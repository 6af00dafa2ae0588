"""One process's part of a run: opening it, closing it, and all that happens between two steps.

Between steps the ranks must take every branch together. So whatever one rank knows alone (a
signal, a command, its clock) is first sent to all, and acted on only when they meet.
"""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from paceline.distributed.loop_code import may_make_requests
from paceline.distributed.meetings import Meetings
from paceline.distributed.ranks import Ranks
from paceline.run import opening
from paceline.run.checkpointer import Checkpointer
from paceline.run.reporting.log import Log, Logged, combine, first_shown
from paceline.run.reporting.reporter import Reporter
from paceline.run.reporting.writer import FolderWriter
from paceline.run.run_state import RunState
from paceline.run.steering.requests import Request, RequestQueue, merged
from paceline.run.steering.steerer import CHANGES, Steerer
from paceline.store.metrics import Row, extend
from paceline.timeline.describe import outline
from paceline.timeline.fingerprint import difference, format_of
from paceline.timeline.not_exact import Warnings

_POLL = 0.04  # seconds between polls for commands
_REPORT = 0.4  # seconds between writes of the metrics and the status


class Session:
    """The mutable side of a `Run`, from entering it to leaving it."""

    def __init__(self, current: RunState, log: Log, writer: FolderWriter) -> None:
        self._current, self._life, self._log, self._writer = current, current.lifecycle, log, writer
        self._requests = RequestQueue(current.settings)
        self._next_poll = self._next_report = 0.0
        self._in_step_with_all = -1  # the last step in which the ranks have waited for each other
        self._always_waits = False
        self._asked: list[Request] = []  # in this step, by the loop or a rule
        self._warnings = Warnings()

    def open(
        self,
        stack: ExitStack,
        ranks: Ranks,
        *,
        keep: int | None,
        reopen: bool,
        if_exists: str,
        progress: bool,
    ) -> None:
        """Lock the folder, and go to its newest checkpoint that is not corrupt."""
        current, writer, self._ranks = self._current, self._writer, ranks
        stack.enter_context(self._requests.signals)
        stack.callback(current.settings.close)
        writers = range(1 if writer.folder else ranks.size)
        self._meetings = Meetings(ranks, writers, self._log.take, self._write)
        stack.callback(self._meetings.close)
        current.user.enter(saves=writer.folder is not None)
        plan, *others = ranks.gather(current.feed.fingerprint())
        for rank, theirs in enumerate(others, 1):
            if change := difference(plan, theirs):
                raise ValueError(f"the plans of rank 0 and rank {rank} differ: {change}")
        manifest = {
            "format": format_of(plan),
            "plan": plan,
            "epochs": outline(current.feed.timeline),
        }
        accept = partial(opening.under_plan, new=plan, plans=current.plans, reopen=reopen)
        aside = ranks.first(lambda: opening.make_room(writer.folder, writer.mirror, if_exists))
        start = ranks.first(lambda: writer.open(stack, manifest, accept))
        self._reporter = Reporter(current, writer, speaks=ranks.rank == 0, progress=progress)
        stack.callback(self._reporter.close)
        say = self._reporter.say
        if aside is not None:
            say(f"starting anew; the old run is now in {aside}")
        self._checkpointer = Checkpointer(current, writer, ranks, keep, say)
        self._steerer = Steerer(current, writer, ranks, self._checkpointer, self._requests, say)
        self._checkpointer.restore(start, reopen=reopen)
        self._requests.commands = writer.commands
        if start.new_plan:
            self._checkpointer.adopt(manifest)
        if current.at_end and current.next_step not in current.pending_changes.ahead:
            self._life.finish()
        elif start.index.get("stopped") and not reopen:
            self._life.stop(start.index["reason"], by_loop=True)
        self._life.mark_saved()
        if self._life.live:
            ranks.first(writer.flush)  # which refuses a folder that is read-only
            writer.note(current.next_step, "start", ranks=ranks.size)
        ranks.first(lambda: writer.record_config(start, live=self._life.live, reopen=reopen))
        self._reporter.opened(start)
        writer.wake_mirror()
        current.clock.resume()
        self._report()

    def request(self, request: Request, *, now: bool) -> None:
        """Have something done when the step is finished or, between steps, `now`."""
        if request.command == "rewind":
            self._checkpointer.check_has(request.arguments["step"])
        self._requests.add(request)
        self._asked.append(request)
        if now:
            self.attend()
            self._checkpointer.wait()

    def finish_step(self, *, save: bool) -> None:
        """Count the step, and attend to whatever has come up. Mostly, nothing has."""
        current = self._current
        step = current.next_step = current.next_step + 1
        now = time.monotonic()
        if now >= self._next_poll:
            self._poll(now)
        timeline, urgent = current.plans.feed.timeline, self._requests.has_any()
        due = step == timeline.total_steps or step in current.pending_changes.ahead
        if self._ranks.size == 1:
            current.clock.advance(now - current.clock.origin, step)
            if save or due or urgent or now >= self._next_report:
                self.attend(save=save)
            return
        # A rule decides alike on every rank.
        due = due or save or any(request.by == "rule" for request in self._asked)
        waits = self._always_waits or self._in_step_with_all == step - 1
        waits = waits or timeline.ends_epoch(step - 1)
        if self._meetings.follows(step, current.clock, now, due=due, waits=waits, urgent=urgent):
            self.attend(save=save)
            return
        if self._asked:
            self._warnings.once(
                "late",
                f"run.{self._asked[0].command} was called in step {step - 1} by code that the loop "
                "does not show, so the ranks follow it some steps later, and not on the same step "
                "after a resume; pass the run to that code as an argument, in the loop",
            )
        if now >= self._next_report:
            self._report()

    def attend(self, *, save: bool = False) -> None:
        """Write the log, carry out requests, save, and stay for as long as a pause lasts."""
        current, life = self._current, self._life
        while True:
            self._poll(time.monotonic())
            self._meetings.begin()
            self._asked.clear()
            gathered = self._ranks.gather((self._requests.take(), self._log.take()))
            if self._ranks.rank == 0 or self._writer.folder is None:
                self._write([logged for _, logged in gathered])
            requests = merged([theirs for theirs, _ in gathered])
            loads = current.loads
            done = self._steerer.carry_out(requests)
            save = (save and current.loads == loads) or any(r.command == "save" for r in done)
            snapshots = [request for request in done if request.command == "snapshot"]
            self._checkpointer.save(
                [request.arguments["name"] for request in snapshots],
                checkpoint=save or life.needs_saving,
                then=partial(self._requests.answer, snapshots, step=current.next_step),
            )
            if life.needs_saving:
                self._end()
            elif any(map(_is_news, requests)) or save or time.monotonic() >= self._next_report:
                self._report()
            self._requests.answer([r for r in done if r not in snapshots], step=current.next_step)
            if life.status != "paused":
                return
            # Ranks poll together, so that none sits in a collective until it times out.
            time.sleep(_POLL)
            current.clock.resume()
            save = False

    def shared(self, values: Row, weight: float) -> Row:
        """Some of this step's logged values, combined over the ranks."""
        ranks = self._ranks
        self.note_collective()
        if ranks.size > 1 and any(count for (count,) in ranks.post(len(values)).wait()):
            row = {"step": self._current.next_step, **values}
            own = Logged([(row, weight)], self._log.sums, [])
            (values,) = combine(ranks.gather(own), ranks.replica_of)
        return values

    def note_collective(self) -> None:
        """All ranks wait for each other in this step, so they can do so at its end at no cost."""
        self._in_step_with_all = self._current.next_step

    def start_loop(self, run: object) -> None:
        """Find out whether the ranks must wait for each other after every step.

        They do in a run that version 0.1 began, as they always did there.
        """
        if self._ranks.size > 1:
            is_old = self._writer.began_with().startswith("0.1.")
            waits = is_old or may_make_requests(run, sys._getframe(1))
            self._always_waits = any(self._ranks.gather(waits))
        self.report()

    def report(self) -> None:
        """Bring the status up to date, as when the loop starts or is left."""
        self._next_report = 0.0
        self.attend()

    def is_needed(self, *, by_commands: bool) -> bool:
        """Whether a loop that waits for data must attend to a signal or, if so asked, a command."""
        if by_commands:
            self._poll(time.monotonic())
        return self._requests.has_any() if by_commands else self._requests.signals.has_ending()

    def close(
        self, error: BaseException | None, *, mid_step: bool, agreed: bool, then: Callable[[], None]
    ) -> None:
        """Save if no step is half done. After an error, only if all ranks have `agreed` on it.

        `then` is called after a clean ending.
        """
        current, life = self._current, self._life
        is_sound = not mid_step and self._checkpointer.can_save and (error is None or agreed)
        try:
            if is_sound and (
                error is None or current.next_step != (self._checkpointer.started or 0)
            ):
                life.leave(error)
                self.attend()
            elif self._ranks.size == 1:  # other ranks may be gone
                self._write([self._log.take()])
            self._checkpointer.wait()
            if is_sound and error is None:
                then()
        except Exception as late:
            if error is None:
                error = late
                raise
            error.add_note(f"Closing the run failed too: {late}")
        finally:
            self._checkpointer.close()
            with suppress(OSError):  # it must not hide the error that ended the run
                if not life.saved:
                    self._abandon(error)
                self._writer.finish()
                self._report()
            if self._writer.mirror is not None and self._writer.checkpoints is not None:
                self._writer.mirror.close()
                with suppress(OSError):
                    self._report()

    def ending_signal(self) -> int | None:
        """The signal that has asked the process to end, even if it came after the last step."""
        late = (r.arguments["signal"] for r in self._requests.take() if r.command == "interrupt")
        return self._life.signal or next(late, None)

    def history(self, *, with_unwritten: bool) -> list[Row]:
        """The rows logged so far. Those of several ranks exist only once they are written."""
        rows = self._writer.rows()
        if with_unwritten and self._ranks.size == 1:
            self._log.fetch()
            extend(rows, [dict(row) for row, _ in self._log.rows])
        return rows

    @property
    def last_save(self) -> int | None:
        """The step of the newest checkpoint, which may still be on its way to the disk."""
        return self._checkpointer.started

    def _write(self, by_rank: list[Logged]) -> None:
        self._writer.write(combine(by_rank, self._ranks.replica_of))
        if self._ranks.rank == 0 and (items := first_shown(by_rank)):
            self._writer.show(items)

    def _poll(self, now: float) -> None:
        self._next_poll = now + _POLL
        self._checkpointer.check()
        if self._requests.commands is not None:
            with self._writer.tolerating("the folder of commands"):
                self._requests.poll()

    def _end(self) -> None:
        self._checkpointer.wait()
        self._life.mark_saved()
        self._note_ending()
        self._report()
        self._reporter.close()
        only_evaluated = self._writer.folder is None and not self._current.next_step
        if self._life.status != "finished" and not only_evaluated:
            self._reporter.say(str(self._current))
        self._writer.finish()
        self._ranks.gather(None)  # no rank goes on, perhaps to load it, until all is on disk

    def _abandon(self, error: BaseException | None) -> None:
        self._life.abandon(error)
        self._reporter.close()
        if error is None:
            self._reporter.say(str(self._current))
        self._note_ending()

    def _note_ending(self) -> None:
        self._writer.note(self._current.next_step, self._life.status, reason=self._life.reason)

    def _report(self) -> None:
        self._next_report = time.monotonic() + _REPORT
        self._reporter.report(self._checkpointer.saved)


def _is_news(request: Request) -> bool:
    """A loop may change its plan on every step, and a report would take longer than that."""
    return request.by != "loop" or request.command not in CHANGES
