"""The page's commands. Each waits in a thread of its own, so it outlasts the page that sent it."""

import threading
import time
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

from pydantic import BaseModel

from paceline.dashboard.texts import from_text
from paceline.dashboard.watched import Watched
from paceline.store.control import Control

TIMEOUT = 60  # seconds for which a command waits for the step to end
_KEPT = 100  # answered commands
_MOST_WAITING = 64


class Command(BaseModel):
    """`samples` and `preview` only ask. `redo` skips a step, and rewinds to before it."""

    command: Literal[
        "pause", "resume", "stop", "snapshot", "set", "replan", "preview", "samples", "redo"
    ]
    name: str | None = None  # of a snapshot
    replace: bool = False  # whether that may take the place of one of its name
    step: int = 0
    values: dict[str, str | None] = {}  # as they were typed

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
                step = control.set(**values)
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
class _Sent:
    id: int
    run: str
    command: Command
    control: Control
    outcome: dict[str, Any] = field(default_factory=lambda: {"state": "waiting"})
    ended: threading.Event = field(default_factory=threading.Event)

    def as_data(self) -> dict[str, Any]:
        return {"id": self.id, "run": self.run, **self.command.model_dump(), **self.outcome}


class Commands:
    """Those that wait, and the last few that are "done" or "refused"."""

    def __init__(self) -> None:
        self._sent: list[_Sent] = []
        self._ids = count(time.time_ns() // 1000)  # a page may outlast the server
        self._lock = threading.Lock()
        self._is_closed = False

    def listed(self) -> list[dict[str, Any]]:
        return [sent.as_data() for sent in self._sent]

    def stamp(self) -> str:
        """It changes whenever the list does."""
        return f"{hash(tuple((sent.id, sent.ended.is_set()) for sent in self._sent)):x}"

    def send(self, name: str, run: Watched, command: Command) -> int:
        """Return its id, or that of the same command if that is still waiting."""
        with self._lock:
            waiting = self._waiting()
            for sent in waiting:
                if (sent.run, sent.command) == (name, command):
                    return sent.id
            if self._is_closed:
                raise RuntimeError("the dashboard's server is ending, so nothing was sent")
            if len(waiting) >= _MOST_WAITING:
                raise RuntimeError(f"{len(waiting)} commands are waiting already; cancel some")
            sent = _Sent(next(self._ids), name, command, Control(run.control.path, TIMEOUT))
            old = [each for each in self._sent if each.ended.is_set()][:-_KEPT]
            self._sent = [*(each for each in self._sent if each not in old), sent]
        threading.Thread(target=self._see_through, args=(sent, run), daemon=True).start()
        sent.ended.wait(0.15)  # most are answered by then, which spares the page a flicker
        return sent.id

    def cancel(self, id: int) -> None:
        for sent in self._waiting():
            if sent.id == id:
                sent.control._cancel()
                sent.ended.wait(0.15)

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
                sent.outcome = {"state": "unknown", "message": f"{text}; see its journal"}
        return bool(waiting)

    def _waiting(self) -> list[_Sent]:
        return [sent for sent in self._sent if not sent.ended.is_set()]

    def _see_through(self, sent: _Sent, run: Watched) -> None:
        try:
            outcome = {"state": "done", "answer": sent.command.send(sent.control)}
        except Exception as error:
            why = ", as the dashboard's server was ended" * self._is_closed
            text = f"{error}{why}" if isinstance(error, InterruptedError) else str(error)
            outcome = {"state": "refused", "message": text}
        try:  # by this the page tells whether the run has moved on since
            outcome["entries"] = run.count_entries()
        finally:
            sent.outcome = outcome
            sent.ended.set()
