"""Carrying out requests, between two steps and on all ranks alike."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from paceline.distributed.ranks import Ranks
from paceline.run.checkpointer import Checkpointer
from paceline.run.reporting.writer import FolderWriter
from paceline.run.run_state import RunState
from paceline.run.steering.questions import QUESTIONS
from paceline.run.steering.requests import Request, RequestQueue
from paceline.store import journal
from paceline.store.folder import FolderGone
from paceline.timeline.changes import Change
from paceline.timeline.not_exact import NotExact

CHANGES = ("replan", "skip")  # of the plan


class Steerer:
    """A command from outside that fails is refused, and changes nothing. The loop's own raises."""

    def __init__(
        self,
        current: RunState,
        writer: FolderWriter,
        ranks: Ranks,
        checkpointer: Checkpointer,
        queue: RequestQueue,
        say: Callable[[str], None],
    ) -> None:
        self._current, self._life, self._writer = current, current.lifecycle, writer
        self._ranks, self._checkpointer, self._queue, self._say = ranks, checkpointer, queue, say

    def carry_out(self, requests: list[Request]) -> list[Request]:
        """Do all but the saving, and return the requests that were not refused."""
        requests = self._without_questions(requests)
        done: list[Request] = []
        if any(request.command == "rewind" for request in requests):
            with self._checkpointer.guarded():  # a state that is being left must not be saved
                requests, done = self._rewind(requests)
        # The plan changes first, for that may put off its end.
        changes = [request for request in requests if request.command in CHANGES]
        done += self._each([request for request in changes if request.by == "loop"])
        if self._life.live:
            self._apply_pending()
        done += self._each([request for request in changes if request.by != "loop"])
        if self._current.at_end:
            self._life.finish()
        return done + self._each([r for r in requests if r.command not in CHANGES])

    def _without_questions(self, requests: list[Request]) -> list[Request]:
        """Answer the questions, and return the other requests."""
        for request in (request for request in requests if request.command in QUESTIONS):
            with self._refusing(request):
                found = QUESTIONS[request.command](self._current, request.arguments)
                self._queue.answer([request], step=self._current.next_step, found=found)
        return [request for request in requests if request.command not in QUESTIONS]

    def _each(self, requests: list[Request]) -> list[Request]:
        done = []
        for request in requests:
            with self._refusing(request):
                self._one(request)
                done.append(request)
        return done

    @contextmanager
    def _refusing(self, request: Request) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_fatal = not self._checkpointer.can_save or isinstance(error, Warning | FolderGone)
            if request.by != "outside" or is_fatal:
                raise
            self._queue.answer([request], refused=str(error))

    def _rewind(self, requests: list[Request]) -> tuple[list[Request], list[Request]]:
        """Go back as far as any request asks. Return those that remain, and those that are done."""
        step, rewinds = self._current.next_step, {}
        done = self._each([request for request in requests if request.command == "skip"])
        for request in (request for request in requests if request.command == "rewind"):
            with self._refusing(request):
                if not self._life.live:
                    raise ValueError(f"the run is {self._life.status}")
                wanted = request.arguments["step"]
                self._checkpointer.check_can_rewind(
                    latest := min(step, step if wanted is None else wanted)
                )
                rewinds[latest] = request
                done.append(request)
        requests = [request for request in requests if request.command not in ("skip", "rewind")]
        if not rewinds:
            return requests, done
        latest, request = min(rewinds.items())
        # A snapshot that the loop takes along with a rewind is of the state that it leaves.
        own = self._each([r for r in requests if (r.command, r.by) == ("snapshot", "loop")])
        self._checkpointer.save([each.arguments["name"] for each in own], checkpoint=False)
        details = origin(request) | {k: v for k, v in request.arguments.items() if k == "spike"}
        self._checkpointer.rewind(min(latest, step - bool(own)), details)
        # What the abandoned step asked for goes with it, unless it asked for the rewind too.
        holds = ("outside", "signal", "loop") if request.by == "loop" else ("outside", "signal")
        return [
            r._replace(by="rewind") if r.by == "loop" and r.command in ("set", "replan") else r
            for r in requests
            if r.by in holds and r not in own
        ], done

    def _one(self, request: Request) -> None:
        current, life, (command, arguments, by, _) = self._current, self._life, request
        if command == "interrupt":
            life.signalled(arguments["signal"])
        elif command == "stop":
            life.stop(arguments.get("reason"), by_loop=by != "outside")
        elif command == "snapshot":
            self._note(request, **arguments)
        elif command == "set" and by == "loop":
            before = dict(current.settings.values)
            current.settings.apply(arguments)
            if before != current.settings.values:
                self._note(request, values=arguments)
        elif not life.live:
            if by == "outside":
                raise ValueError(f"the run is {life.status}")
        elif command == "set":
            self._commit(request, values=arguments)
            current.pending_settings.add(current.next_step, arguments)
        elif command == "replan":
            self._replan(request)
        elif command == "skip":
            self._skip(request)
        elif command in ("pause", "resume") and getattr(life, command)():
            self._say(f"{command}d at step {current.next_step}")
            self._note(request)

    def _apply_pending(self) -> None:
        """Make the change that the journal has for this step, as after a resume or in a replay."""
        step = self._current.next_step
        if values := self._current.pending_changes.ahead.pop(step, None):
            change = {"step": step, **values}
            try:
                self._check(change)
            except ValueError as error:
                text = f"the journal's change at step {step} is left out, as it cannot be made now"
                warnings.warn(f"{text}: {error}", NotExact, stacklevel=1)
            else:
                self._change(change)

    def _check(self, change: Change) -> None:
        """Raise a ValueError if the plan, or a scheduler, cannot take this change."""
        self._current.schedules.check(self._current.plans.with_change(change).timeline)

    def _replan(self, request: Request) -> None:
        step = self._current.next_step
        self._check({"step": step, **request.arguments})
        values = self._ranks.first(lambda: self._writer.stored(request.arguments))
        if request.by == "loop":
            self._note(request, values=values)
        else:
            self._commit(request, values=values)
            self._current.pending_changes.add(step, values)
            del self._current.pending_changes.ahead[step]
        self._change({"step": step, **values})

    def _change(self, change: Change) -> None:
        current, step = self._current, change["step"]
        before = current.feed.timeline
        # A loop that keeps giving samplers is not wrong to go on doing so in its last epoch.
        is_first_sampler = "sampler" in change and not current.plans.has_sampler
        current.plans.change(change)
        after = current.feed.timeline
        current.schedules.follow(after, step)
        if not 0 < step < after.total_steps:
            return
        if after.ends_epoch(step - 1) and not before.ends_epoch(step - 1):
            text = (
                f"no full batch of the new size is left in the epoch at step {step}, so with "
                "drop_last it has ended, and step.ends_epoch was not true on its last step"
            )
        elif is_first_sampler and after.epochs_touched(step) == after.epochs and after.exact:
            text = f"the sampler given at step {step} has no effect, as no epoch starts after it"
        else:
            return
        warnings.warn(text, NotExact, stacklevel=1)

    def _skip(self, request: Request) -> None:
        current, arguments = self._current, dict(request.arguments)
        details = {"error": arguments.pop("error")} if request.by == "error" else {}
        current.feed.check_skip({"step": current.next_step, **arguments})
        values = self._ranks.first(lambda: self._writer.stored(arguments))
        self._commit(request, **values, **details)
        current.plans.skip({"step": current.next_step, **values})
        if (
            request.by == "loop"
            and (first := arguments.get("steps", [[current.next_step]])[0][0]) < current.next_step
        ):
            current.late_skip = None if current.feed.skips.has_step(first) else first
        current.skipped_errors += request.by == "error"

    def _note(self, request: Request, **details: Any) -> None:
        by = "loop" if request.by == "rule" else request.by
        self._writer.note(self._current.next_step, request.command, by=by, **details)

    def _commit(self, request: Request, **details: Any) -> None:
        entry = journal.entry(
            self._current.next_step, request.command, **origin(request), **details
        )
        self._ranks.first(lambda: self._writer.commit(entry))


def origin(request: Request) -> dict[str, Any]:
    """Who asked, for the journal. By its `id`, a sender finds its command even after a kill."""
    if request.by in ("rule", "rewind"):
        return {"by": "loop"} | ({"again": True} if request.by == "rewind" else {})
    return {"by": request.by} | ({"id": request.id} if request.id else {})
