"""What this rank has been asked to do: by its loop, by a rule, by a signal or from outside."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from paceline.run.signals import SNAPSHOT, Signals
from paceline.store.commands import CommandDir
from paceline.store.steering.events import Command, Interrupt, Replan, Snapshot, command_named

Question = Callable[..., dict[str, Any]]


class Requests(NamedTuple):
    """The commands that wait for the end of a step, by who has asked."""

    loop: list[Command]
    rules: list[Command]
    outside: list[Command]  # signals too


class RequestQueue:
    """Only rank 0 of a run with a folder gets `commands` from outside, and `questions`."""

    def __init__(self) -> None:
        self.waiting = Requests([], [], [])
        self.signals = Signals()
        self.commands: CommandDir | None = None
        self.questions: dict[str, Question] = {}

    def has_any(self) -> bool:
        return any(self.waiting) or bool(self.signals.received)

    def poll(self) -> None:
        """Take in the commands from outside, refuse those that make no sense, answer questions."""
        while self.commands is not None and (taken := self.commands.take()):
            id, name, arguments = taken
            try:
                if name in self.questions:
                    self.commands.answer(id, **self.questions[name](**arguments))
                else:
                    command = command_named(name, arguments, "outside")
                    self.waiting.outside.append(replace(command, id=id))
            except Exception as error:  # no mistake of a sender's may end the run
                self.commands.answer(id, refused=str(error))

    def take(self) -> Requests:
        """All that waits. Another thread or a handler may add more meanwhile."""
        taken = Requests(*([each.pop(0) for _ in range(len(each))] for each in self.waiting))
        for number in self.signals.take():
            is_snapshot = number == SNAPSHOT
            taken.outside.append(Snapshot(by="signal") if is_snapshot else Interrupt(signal=number))
        return taken

    def answer(self, commands: Iterable[Command], **answer: Any) -> None:
        """Answer those whose sender waits."""
        for command in commands:
            if command.id and self.commands:
                self.commands.answer(command.id, **answer)


def merged(by_rank: list[Requests]) -> Requests:
    """Every rank's requests, each once. Ranks that change the plan must agree on how."""
    if len(by_rank) == 1:
        return by_rank[0]
    replans: dict[tuple[str, ...], int] = {}  # the first rank that asked for these
    for rank, theirs in enumerate(by_rank):
        if own := tuple(_text(each) for each in theirs.loop if isinstance(each, Replan)):
            replans.setdefault(own, rank)
    if len(replans) > 1:
        first, second, *_ = replans.values()
        raise ValueError(
            f"ranks {first} and {second} called run.replan with different arguments; make them "
            "equal with all_reduce or all_gather, or call it on one rank only"
        )
    return Requests(*map(_once, zip(*by_rank, strict=True)))


def _once(by_rank: tuple[list[Command], ...]) -> list[Command]:
    """Without those that an earlier rank has too."""
    commands: list[Command] = []
    seen: set[str] = set()
    for theirs in by_rank:
        commands += [each for each in theirs if _text(each) not in seen]
        seen.update(map(_text, theirs))
    return commands


def _text(command: Command) -> str:
    return json.dumps([type(command).__name__, vars(command)], default=_plain)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else vars(value)
