"""Carrying out requests, between two steps and on all ranks alike."""

import json
import warnings
from collections.abc import Callable
from typing import Any

from paceline.run.distributed.ranks import Ranks
from paceline.run.reporting.writer import FolderWriter
from paceline.run.run_state import RunState
from paceline.run.steering.requests import Request
from paceline.store import journal
from paceline.timeline.changes import Change
from paceline.timeline.not_exact import NotExact

CHANGES = ("replan", "skip")  # of the plan


class Steerer:
    """A ValueError or an OSError from `carry_out` is a refusal, and nothing has changed."""

    def __init__(
        self, current: RunState, writer: FolderWriter, ranks: Ranks, say: Callable[[str], None]
    ) -> None:
        self._current, self._life = current, current.lifecycle
        self._writer, self._ranks, self._say = writer, ranks, say

    def carry_out(self, request: Request) -> None:
        """Do it, unless it is a matter of saving or loading."""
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

    def apply_pending(self) -> None:
        """Make the change that the journal has for this step, as after a resume or in a replay."""
        step = self._current.next_step
        if values := self._current.pending_changes.ahead.pop(step, None):
            change = {"step": step, **values}
            try:
                self.check(change)
            except ValueError as error:
                text = f"the journal's change at step {step} is left out, as it cannot be made now"
                warnings.warn(f"{text}: {error}", NotExact, stacklevel=1)
            else:
                self._change(change)

    def check(self, change: Change) -> None:
        """Raise a ValueError if the plan, or a scheduler, cannot take this change."""
        self._current.schedules.check(self._current.plans.with_change(change).timeline)

    def _replan(self, request: Request) -> None:
        step = self._current.next_step
        self.check({"step": step, **request.arguments})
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


def merged(by_rank: list[list[Request]]) -> list[Request]:
    """Every rank's requests, each once. Ranks that change the plan must agree on how."""
    if len(by_rank) == 1:
        return by_rank[0]
    requests: list[Request] = []
    seen: set[str] = set()
    changes: dict[tuple[str, ...], int] = {}  # the first rank that asked for these
    for rank, theirs in enumerate(by_rank):
        texts = [json.dumps(r, default=lambda array: array.tolist()) for r in theirs]
        pairs = list(zip(theirs, texts, strict=True))
        requests += [request for request, text in pairs if text not in seen]
        seen.update(texts)
        if own := tuple(text for r, text in pairs if (r.command, r.by) == ("replan", "loop")):
            changes.setdefault(own, rank)
    if len(changes) > 1:
        first, second, *_ = changes.values()
        raise ValueError(
            f"ranks {first} and {second} called run.replan with different arguments; make them "
            "equal with all_reduce or all_gather, or call it on one rank only"
        )
    return requests
