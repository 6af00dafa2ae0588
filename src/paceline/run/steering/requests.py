"""What this rank has been asked to do: by its loop, by a signal or from outside."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from paceline.run.steering.settings import Settings
from paceline.run.steering.signals import SNAPSHOT, Signals
from paceline.store import skipping
from paceline.store.checkpoints import check_name
from paceline.store.commands import CommandDir
from paceline.timeline import changes
from paceline.timeline.checks import integer


class Request(NamedTuple):
    """Something to do between steps.

    `by` is "loop", "rule", "signal", "outside", "error" (for `skip_errors`) or "rewind" (for what
    the loop asks along with a rewind, which it will not ask again).
    """

    command: str
    arguments: dict[str, Any]
    by: str = "loop"
    id: str | None = None  # of a command from outside, whose sender waits for an answer


class RequestQueue:
    """Only rank 0 of a run with a folder gets `commands` from outside."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._waiting: list[Request] = []
        self.signals = Signals()
        self.commands: CommandDir | None = None

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def has_any(self) -> bool:
        return bool(self._waiting or self.signals.received)

    def poll(self) -> None:
        """Take in the commands from outside that are valid, and refuse the others."""
        while self.commands is not None and (taken := self.commands.take()):
            id, command, given = taken
            request = Request(command, given, "outside", id)
            try:
                self.add(request._replace(arguments=self._checked(command, given)))
            except (ValueError, TypeError, LookupError, OverflowError) as error:
                self.answer([request], refused=str(error))

    def take(self) -> list[Request]:
        """All that waits. Another thread or a handler may add more meanwhile."""
        requests = [self._waiting.pop(0) for _ in range(len(self._waiting))]
        for number in self.signals.take():
            if number == SNAPSHOT:
                requests.append(Request("snapshot", {"name": None}, "signal"))
            else:
                requests.append(Request("interrupt", {"signal": number}, "signal"))
        return requests

    def answer(self, requests: Iterable[Request], **answer: Any) -> None:
        """Answer those that came from outside."""
        for request in requests:
            if request.id and self.commands:
                self.commands.answer(request.id, **answer)

    def _checked(self, command: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if command == "set":
            return self._settings.checked(arguments)
        if command == "snapshot":
            check_name(arguments.get("name"))
            return {"name": arguments.get("name")}
        if command in ("replan", "preview"):
            return changes.checked(arguments)
        if command == "skip":
            return skipping.as_data(
                [range(*s) for s in arguments.get("steps", ())], arguments.get("samples", ())
            )
        if command == "rewind":
            step = arguments.get("step")
            return {"step": None if step is None else integer("step", step, least=0)}
        if command == "samples":
            return {"step": integer("step", arguments.get("step"), least=0)}
        if command not in ("pause", "resume", "stop"):
            raise ValueError(f"{command!r} is not a command")
        return {}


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
