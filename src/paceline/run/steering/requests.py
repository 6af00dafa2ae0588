"""What this rank has been asked to do: by its loop, by a signal or from outside."""

from typing import Any, NamedTuple

from paceline.run.steering.settings import Settings
from paceline.run.steering.signals import SNAPSHOT, Signals
from paceline.store.checkpoints import check_name
from paceline.store.commands import CommandDir


class Request(NamedTuple):
    """Something to do between steps. `by` is "loop", "signal" or "outside"."""

    command: str
    arguments: dict[str, Any]
    by: str = "loop"
    letter: str | None = None  # of a command from outside, which waits for an answer


class RequestQueue:
    """Only rank 0 of a run with a folder has a mailbox."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.requests: list[Request] = []
        self.signals = Signals()
        self.mailbox: CommandDir | None = None

    def look(self) -> None:
        """Take in the commands from outside that make sense, and refuse the others."""
        for letter, command, given in self.mailbox.take() if self.mailbox else ():
            try:
                arguments = self._checked(command, given)
            except (ValueError, OverflowError) as error:
                self.answer(letter, refused=str(error))
            else:
                self.requests.append(Request(command, arguments, "outside", letter))

    def take(self) -> list[Request]:
        """All that waits. Another thread or a handler may add more meanwhile."""
        requests = [self.requests.pop(0) for _ in range(len(self.requests))]
        for number in self.signals.take():
            if number == SNAPSHOT:
                requests.append(Request("snapshot", {"name": None}, "signal"))
            else:
                requests.append(Request("interrupt", {"signal": number}, "signal"))
        return requests

    def answer(self, *letters: str | None, **answer: Any) -> None:
        for letter in letters:
            if letter and self.mailbox:
                self.mailbox.answer(letter, **answer)

    def _checked(self, command: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if command == "set":
            return self._settings.checked(arguments)
        if command == "snapshot":
            check_name(arguments.get("name"))
            return {"name": arguments.get("name")}
        if command not in ("pause", "resume", "stop"):
            raise ValueError(f"{command!r} is not a command")
        return {}
