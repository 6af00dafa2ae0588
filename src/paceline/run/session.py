"""One process's part of a run: opening it, closing it, and all that happens between two steps.

Between steps the ranks must take every branch together. So whatever one rank knows alone (a
signal, a command, its clock) is first gathered, and only then acted on.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from paceline.run import opening, rules
from paceline.run.checkpoint.saver import Saver
from paceline.run.distributed.ranks import Ranks
from paceline.run.distributed.wrappers import settle_buckets
from paceline.run.reporting.log import Log, combine
from paceline.run.reporting.reporter import Reporter
from paceline.run.reporting.writer import FolderWriter
from paceline.run.run_state import RunState, Start
from paceline.run.steering.requests import Request, RequestQueue
from paceline.run.steering.steerer import CHANGES, Steerer, merged, origin
from paceline.store import journal
from paceline.store.metrics import Row, extend
from paceline.timeline.describe import outline
from paceline.timeline.fingerprint import difference, format_of

_POLL = 0.04  # seconds between polls for commands
_REPORT = 0.4  # seconds between writes of the metrics and the status


class Session:
    """The mutable side of a `Run`, from entering it to leaving it."""

    def __init__(self, current: RunState, log: Log, writer: FolderWriter) -> None:
        self._current, self._life, self._log, self._writer = current, current.lifecycle, log, writer
        self._requests = RequestQueue(current.settings)
        self._next_poll = self._next_report = 0.0
        self._can_save = True  # until saving or loading has failed

    def open(
        self, stack: ExitStack, ranks: Ranks, *, keep: int | None, reopen: bool, progress: bool
    ) -> None:
        """Lock the folder, and go to its newest checkpoint that is not corrupt."""
        current, writer, self._ranks = self._current, self._writer, ranks
        stack.enter_context(self._requests.signals)
        stack.callback(current.settings.close)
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
        start = ranks.first(lambda: writer.open(stack, manifest, accept))
        self._saver = Saver(writer, ranks, keep)
        self._reporter = Reporter(current, writer, speaks=ranks.rank == 0, progress=progress)
        stack.callback(self._reporter.close)
        self._steerer = Steerer(current, writer, ranks, self._reporter.say)
        self.restore(start, reopen=reopen)
        self._requests.commands = writer.commands
        if start.new_plan:
            self._adopt(manifest, start)
        if current.at_end and current.next_step not in current.pending_changes.ahead:
            self._life.finish()
        elif start.index.get("stopped") and not reopen:
            self._life.stop(start.index["reason"], by_loop=True)
        self._life.mark_saved()
        if self._life.live:
            ranks.first(writer.flush)  # which refuses a folder that is read-only
            writer.note(current.next_step, "start", ranks=ranks.size)
        self._reporter.opened(start)
        writer.wake_mirror()
        current.clock.resume()
        self._report()

    def restore(self, start: Start, *, reopen: bool = False) -> None:
        """Put the user's state, the run's own and the metrics at a checkpoint. A collective."""
        current, writer = self._current, self._writer
        current.load(start, self._ranks, reopen=reopen)
        settle_buckets(current.state)
        self._saver.saved = self._saver.started = start.index.get("step")
        self._ranks.first(lambda: writer.begin(start))
        # A rule that remembers a best value without its snapshot would never take another.
        for name in self._ranks.first(
            lambda: rules.lacking_snapshots(current.rules, writer.checkpoints)
        ):
            del current.rules[name]
            self._reporter.say(
                f"the snapshot of {name} is not in the folder, so the next value counts as the best"
            )

    def _adopt(self, manifest: dict[str, Any], start: Start) -> None:
        """Go on under the script's new plan. The checkpoint comes first, with the new schedule."""
        writer, step = self._writer, self._current.next_step
        if start.checkpoint is not None:
            self._save([], checkpoint=True)
            self._saver.wait()

        def note() -> None:
            assert writer.checkpoints is not None
            old = writer.manifest("format", "plan", "epochs")
            details = {
                "change": difference(old["plan"], manifest["plan"]),
                "serial": writer.checkpoints.serial,
            }
            before = writer.manifest("plan", "epochs")
            writer.commit(journal.entry(step, "reopen", **details, before=before))
            writer.amend_manifest(**manifest | {"format": max(old["format"], manifest["format"])})

        self._ranks.first(note)

    def request(self, request: Request, *, now: bool) -> None:
        """Have something done when the step is finished or, between steps, `now`."""
        if request.command == "rewind":
            self._saver.check_has(request.arguments["step"])
        self._requests.add(request)
        if now:
            self.attend()
            self._wait_for_save()

    def finish_step(self, *, save: bool) -> None:
        """Count the step, and attend to whatever has come up. Mostly, nothing has."""
        current = self._current
        step = current.next_step = current.next_step + 1
        now = time.monotonic()
        if now >= self._next_poll:
            self._poll(now)
        urgent = now >= self._next_report or self._requests.has_any()
        seconds = now - current.clock.origin
        if self._ranks.size > 1:  # the one message of a plain step
            table = self._ranks.table(urgent, seconds)
            urgent, seconds = any(flag for flag, _ in table), table[0][1]
        current.clock.advance(seconds, step)
        ends_plan = step == current.plans.feed.timeline.total_steps
        if urgent or save or ends_plan or step in current.pending_changes.ahead:
            self.attend(save=save)

    def attend(self, *, save: bool = False) -> None:
        """Write the log, carry out requests, save, and stay for as long as a pause lasts."""
        current, life = self._current, self._life
        while True:
            self._poll(time.monotonic())
            gathered = self._ranks.gather((self._requests.take(), self._log.take()))
            if self._ranks.rank == 0 or self._writer.folder is None:
                self._writer.write(combine([rows for _, rows in gathered]))
            requests = merged([theirs for theirs, _ in gathered])
            loads = current.loads
            done = self._carry_out(requests)
            save = (save and current.loads == loads) or any(r.command == "save" for r in done)
            snapshots = [request for request in done if request.command == "snapshot"]
            self._save(snapshots, checkpoint=save or life.needs_saving)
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

    def report(self) -> None:
        """Bring the status up to date, as when the loop starts or is left."""
        self._next_report = 0.0 if self._ranks.rank == 0 else self._next_report
        self.attend()

    def is_asked_to_end(self) -> bool:
        """Whether a signal or a command waits that ends the run. For a loop that waits for data."""
        self._poll(time.monotonic())
        return self._requests.has_ending()

    def close(
        self, error: BaseException | None, *, mid_step: bool, agreed: bool, then: Callable[[], None]
    ) -> None:
        """Save if no step is half done. After an error, only if all ranks have `agreed` on it.

        `then` is called after a clean ending.
        """
        current, life = self._current, self._life
        is_sound = not mid_step and self._can_save and (error is None or agreed)
        try:
            if is_sound and (error is None or current.next_step != (self._saver.started or 0)):
                life.leave(error)
                self.attend()
            elif self._ranks.size == 1:  # other ranks may be gone
                self._writer.write(combine([self._log.take()]))
            self._wait_for_save()
            if is_sound and error is None:
                then()
        except Exception as late:
            if error is None:
                error = late
                raise
            error.add_note(f"Closing the run failed too: {late}")
        finally:
            self._saver.close()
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
        return self._saver.started

    def _poll(self, now: float) -> None:
        self._next_poll = now + _POLL
        with self._saving():
            self._saver.check()
        if self._requests.commands is not None:
            with self._writer.tolerating("the folder of commands"):
                self._requests.poll()

    def _carry_out(self, requests: list[Request]) -> list[Request]:
        """All but the saving. The plan changes first, for that may put off its end."""
        current, life = self._current, self._life
        done: list[Request] = []
        if rewinds := [request for request in requests if request.command == "rewind"]:
            with self._saving():  # a state that is being left behind must not be saved
                requests, done = self._rewind(rewinds, requests)
        changes = [request for request in requests if request.command in CHANGES]
        done += self._each([request for request in changes if request.by == "loop"])
        if life.live:
            self._steerer.apply_pending()
        done += self._each([request for request in changes if request.by != "loop"])
        if current.at_end:
            life.finish()
        return done + self._each([r for r in requests if r.command not in CHANGES])

    def _each(self, requests: list[Request]) -> list[Request]:
        """Carry these out, and return those that were not refused."""
        done = []
        for request in requests:
            with self._refusing(request):
                self._steerer.carry_out(request)
                done.append(request)
        return done

    @contextmanager
    def _refusing(self, request: Request) -> Iterator[None]:
        """Refuse a command from outside if the block fails, and let training go on."""
        try:
            yield
        except Exception as error:
            if request.by != "outside" or not self._can_save or isinstance(error, Warning):
                raise
            self._requests.answer([request], refused=str(error))

    def _rewind(
        self, rewinds: list[Request], requests: list[Request]
    ) -> tuple[list[Request], list[Request]]:
        """Go back as far as any of these asks. Return the requests that remain, and those done."""
        current = self._current
        step = current.next_step
        request = min(
            rewinds, key=lambda each: (each.arguments["step"] is None, each.arguments["step"])
        )
        latest = step if request.arguments["step"] is None else min(request.arguments["step"], step)
        done = self._each([each for each in requests if each.command == "skip"])
        requests = [each for each in requests if each.command not in ("skip", "rewind")]
        possible = False
        for each in rewinds:
            with self._refusing(each):
                if not self._life.live:
                    raise ValueError(f"the run is {self._life.status}")
                self._wait_for_save()
                self._ranks.first(partial(self._saver.check_valid, latest))
                possible = True
        if not possible:
            return requests, done
        # A snapshot that the loop takes along with a rewind is of the state that it leaves.
        own = [r for r in requests if (r.command, r.by) == ("snapshot", "loop")]
        self._save(self._each(own), checkpoint=False)
        self._wait_for_save()
        details = origin(request) | {k: v for k, v in request.arguments.items() if k == "spike"}
        target = min(latest, step - 1) if own else latest
        self.restore(self._ranks.first(lambda: self._writer.rewind(step, target, **details)))
        current.schedules.follow(current.feed.timeline, current.next_step)
        self._reporter.say(f"rewound from step {step} to step {current.next_step}")
        # What the abandoned step asked for goes with it, unless it asked for the rewind too.
        holds = ("outside", "signal", "loop") if request.by == "loop" else ("outside", "signal")
        requests = [each for each in requests if each.by in holds and each not in own]
        again = [
            r._replace(by="rewind") if r.by == "loop" and r.command in ("set", "replan") else r
            for r in requests
        ]
        return again, done + rewinds

    def _save(self, snapshots: list[Request], *, checkpoint: bool) -> None:
        """Save the step's `checkpoint` and these snapshots. Answer once they are on disk."""
        names = [request.arguments["name"] for request in snapshots]
        if (checkpoint or names) and self._writer.folder is not None:
            current = self._current
            answer = partial(self._requests.answer, snapshots, step=current.next_step)
            with self._saving():
                rules.check_weights(current.rules, current.state, self._ranks, current.next_step)
                index = current.index(self._ranks) | {"snapshot": None in names}
                targets = list(dict.fromkeys([None] * checkpoint + names))
                self._saver.save(current.state, index, current.plans.changes, targets, then=answer)

    def _wait_for_save(self) -> None:
        with self._saving():
            self._saver.wait()

    @contextmanager
    def _saving(self) -> Iterator[None]:
        """After an error in the block, nothing more is saved."""
        try:
            yield
        except BaseException:
            self._can_save = False
            raise

    def _end(self) -> None:
        self._wait_for_save()
        self._life.mark_saved()
        self._note_ending()
        self._report()
        self._reporter.close()
        if self._life.status != "finished":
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
        self._next_report = float("inf") if self._ranks.rank else time.monotonic() + _REPORT
        self._reporter.report(self._saver.saved)


def _is_news(request: Request) -> bool:
    """A loop may change its plan on every step, and a report would take longer than that."""
    return request.by != "loop" or request.command not in CHANGES
