"""The page's commands. Each waits in a thread of its own, so it outlasts the page that sent it."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

from pydantic import BaseModel, Field

from paceline.dashboard.texts import from_text
from paceline.dashboard.watched import Watched
from paceline.store.control import Control

TIMEOUT = 60  # seconds for which a command waits for the step to end
_KEPT = 100  # answered commands
_MOST_WAITING = 32
_MOMENT = 0.15  # seconds; most are answered by then, which spares the page a flicker


class Command(BaseModel):
    """`samples` and `preview` only ask. `redo` skips a step, and rewinds to before it."""

    command: Literal[
        "pause", "resume", "stop", "snapshot", "set", "replan", "preview", "samples", "redo"
    ]
    place: str = ""  # on the page, where its answer belongs
    name: str | None = None  # of a snapshot
    replace: bool = False  # whether that may take the place of one of its name
    step: int = Field(default=0, ge=0)
    values: dict[str, Any] = {}
    as_typed: bool = False  # whether those are text from the page's fields

    def send(self, control: Control) -> dict[str, Any]:
        match self.command:
            case "samples":
                return control._ask("samples", {"step": self.step})
            case "preview":
                return control._ask("preview", self._changes())
            case "replan":
                step = control.replan(**self._changes())
            case "set":
                knobs = control.status().knobs
                values = {k: from_text(v, knobs.get(k, 0.0)) for k, v in self.values.items()}
                step = control.set(**values if self.as_typed else self.values)
            case "snapshot":
                step = control.snapshot(self.name)
            case "redo":
                step = self._redo(control)
            case plain:
                step = getattr(control, plain)()
        return {"step": step}

    def _changes(self) -> dict[str, Any]:
        return {k: from_text(v, 0.0 if "." in k else 0) for k, v in self.values.items()}

    def _redo(self, control: Control) -> int:
        if not any(saved.step <= self.step for saved in control.checkpoints()):
            raise ValueError(f"there is no checkpoint at or before step {self.step} to rewind to")
        control.skip(steps=[self.step])  # first, or the run could get to the step again before it
        try:
            return control.rewind(self.step)
        except (OSError, ValueError, RuntimeError) as error:
            raise RuntimeError(
                f"{error}; the skip of step {self.step} is journalled, and holds after any rewind"
            ) from None


@dataclass(eq=False)
class Sent:
    """Its `outcome` has a `state`, and then an `answer` or a `message`."""

    id: int
    run: str
    command: Command
    control: Control
    outcome: dict[str, Any] = field(default_factory=lambda: {"state": "waiting"})
    error: Exception | None = None
    ended: threading.Event = field(default_factory=threading.Event)

    def as_data(self) -> dict[str, Any]:
        return {"id": self.id, "run": self.run, **self.command.model_dump(), **self.outcome}


class Commands:
    """Those that are "waiting", and the last few that are "done" or "refused"."""

    def __init__(self) -> None:
        self._sent: list[Sent] = []
        self._ids = count(time.time_ns() // 1000)  # a page may outlast the server
        self._lock = threading.Lock()
        self._is_closed = False

    def listed(self) -> list[dict[str, Any]]:
        """Those that have a place on the page: all that wait, and the last in each place."""
        placed = [sent.as_data() for sent in self._sent if sent.command.place]
        last = {(each["run"], each["place"]): each for each in placed}
        return [e for e in placed if e["state"] == "waiting" or last[e["run"], e["place"]] is e]

    def find(self, id: int) -> Sent:
        for sent in self._sent:
            if sent.id == id:
                return sent
        raise FileNotFoundError("the dashboard's server has no record of this command")

    def send(self, name: str, run: Watched, command: Command) -> Sent:
        """A page's command is not sent twice in a row while the first still waits."""
        with self._lock:
            waiting = self._waiting()
            own = [sent for sent in waiting if sent.run == name and sent.command.place]
            if own and own[-1].command == command:
                return own[-1]
            if self._is_closed:
                raise RuntimeError("the dashboard's server is ending, so nothing was sent")
            if len(waiting) >= _MOST_WAITING:
                raise RuntimeError(f"{len(waiting)} commands are waiting already; cancel some")
            sent = Sent(next(self._ids), name, command, Control(run.control.path, TIMEOUT))
            old = [each for each in self._sent if each.ended.is_set()][:-_KEPT]
            self._sent = [*(each for each in self._sent if each not in old), sent]
        threading.Thread(target=self._see_through, args=(sent, run), daemon=True).start()
        sent.ended.wait(_MOMENT)
        return sent

    def cancel(self, id: int) -> None:
        sent = self.find(id)
        sent.control._cancel()
        sent.ended.wait(_MOMENT)

    def close(self) -> bool:
        """Withdraw all that wait, so that none takes effect unseen. Say whether there were any."""
        with self._lock:
            self._is_closed, waiting = True, self._waiting()
        for sent in waiting:
            sent.control._cancel()
        deadline = time.monotonic() + 2
        for sent in waiting:
            if not sent.ended.wait(max(deadline - time.monotonic(), 0)):
                text = "the dashboard's server has ended, but the run has taken this command"
                sent.error = InterruptedError(f"{text}, and is carrying it out")
                sent.outcome = {"state": "refused", "message": str(sent.error)}
                sent.ended.set()
        return bool(waiting)

    def _waiting(self) -> list[Sent]:
        return [sent for sent in self._sent if not sent.ended.is_set()]

    def _see_through(self, sent: Sent, run: Watched) -> None:
        outcome: dict[str, Any]
        try:
            outcome = {"state": "done", "answer": sent.command.send(sent.control)}
        except Exception as error:
            if isinstance(error, InterruptedError) and self._is_closed:
                error = InterruptedError(f"{error}, as the dashboard's server was ended")
            outcome, sent.error = {"state": "refused", "message": str(error)}, error
        with suppress(OSError, ValueError):
            outcome |= run.moment()
        sent.outcome = outcome
        sent.ended.set()
