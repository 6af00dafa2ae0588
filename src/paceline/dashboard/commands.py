"""The page's commands. Each waits in a thread of its own, so it outlasts the page that sent it."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

from pydantic import BaseModel, Field

from paceline.dashboard.run_view import RunView
from paceline.dashboard.texts import Verbatim, from_text
from paceline.store.control import Control

TIMEOUT = 60  # seconds for which a command waits for the step to end
_KEPT = 100  # answered commands
_MOST_WAITING = 32
_QUICK_ANSWER = 0.15  # seconds; most are answered by then, which spares the page a flicker


class Command(BaseModel):
    """`samples` and `preview` only ask. `rewind` also skips a step."""

    command: Literal[
        "pause", "resume", "stop", "snapshot", "set", "replan", "preview", "samples", "rewind"
    ]
    widget: str = ""  # the part of the page that shows its answer
    name: str | None = None  # of a snapshot
    replace: bool = False  # whether that may take the place of one of its name
    step: int = Field(default=0, ge=0)
    checkpoint: int = Field(default=0, ge=0)  # the step of the one that `rewind` must go to
    revision: Any = None  # of the plan that `replan` was previewed on
    values: dict[str, str | None] = {}  # as they were typed

    def send(self, control: Control) -> dict[str, Any]:
        match self.command:
            case "samples":
                return control._samples(self.step)
            case "preview":
                return control._preview(**self._changes())
            case "replan":
                step = control._replan(self._changes(), self.revision)
            case "set":
                knobs = control.status().knobs
                values = {k: from_text(v, knobs.get(k, 0.0)) for k, v in self.values.items()}
                step = control.set(**values)
            case "snapshot":
                step = control.snapshot(self.name)
            case "rewind":
                step = control.rewind(self.checkpoint, exact=True, skip_steps=[self.step])
            case plain:
                step = getattr(control, plain)()
        return {"step": step}

    def _changes(self) -> dict[str, Any]:
        return {k: from_text(v, 0.0 if "." in k else 0) for k, v in self.values.items()}


@dataclass(eq=False)
class Sent:
    """Its `outcome` has a `state`, and then an `answer` or a `message`."""

    id: int
    run: str
    command: Command
    control: Control
    outcome: dict[str, Any] = field(default_factory=lambda: {"state": "waiting"})
    ended: threading.Event = field(default_factory=threading.Event)

    def as_data(self) -> dict[str, Any]:
        run = Verbatim(self.run)
        return {"id": self.id, "run": run, **self.command.model_dump(), **self.outcome}


class Commands:
    """Those that are "waiting", and the last few that are "done" or "refused"."""

    def __init__(self) -> None:
        self._sent: list[Sent] = []
        self._ids = count(time.time_ns() // 1000)  # a page may outlast the server
        self._lock = threading.Lock()
        self._is_closed = False

    def listed(self) -> list[dict[str, Any]]:
        """Those that the page shows: all that wait, and the last of each widget."""
        sent = [each.as_data() for each in self._sent if each.command.widget]
        last = {(each["run"], each["widget"]): each for each in sent}
        return [e for e in sent if e["state"] == "waiting" or last[e["run"], e["widget"]] is e]

    def find(self, id: int) -> Sent:
        for sent in self._sent:
            if sent.id == id:
                return sent
        raise FileNotFoundError("the dashboard's server has no record of this command")

    def send(self, name: str, run: RunView, command: Command) -> Sent:
        """A page's command is not sent twice in a row while the first still waits."""
        with self._lock:
            waiting = self._waiting()
            own = [sent for sent in waiting if sent.run == name and sent.command.widget]
            if own and own[-1].command == command:
                return own[-1]
            if self._is_closed:
                raise RuntimeError("the dashboard's server is ending, so nothing was sent")
            if len(waiting) >= _MOST_WAITING:
                raise RuntimeError(f"{len(waiting)} commands are waiting already; cancel some")
            sent = Sent(next(self._ids), name, command, Control(run.control.path, TIMEOUT))
            old = [each for each in self._sent if each.ended.is_set()][:-_KEPT]
            self._sent = [*(each for each in self._sent if each not in old), sent]
        threading.Thread(target=self._carry_out, args=(sent, run), daemon=True).start()
        sent.ended.wait(_QUICK_ANSWER)
        return sent

    def cancel(self, id: int) -> None:
        sent = self.find(id)
        sent.control._cancel()
        sent.ended.wait(_QUICK_ANSWER)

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
                sent.outcome = {"state": "refused", "message": f"{text}, and is carrying it out"}
                sent.ended.set()
        return bool(waiting)

    def _waiting(self) -> list[Sent]:
        return [sent for sent in self._sent if not sent.ended.is_set()]

    def _carry_out(self, sent: Sent, run: RunView) -> None:
        outcome: dict[str, Any]
        try:
            outcome = {"state": "done", "answer": sent.command.send(sent.control)}
        except Exception as error:
            if isinstance(error, InterruptedError) and self._is_closed:
                error = InterruptedError(f"{error}, as the dashboard's server was ended")
            outcome = {"state": "refused", "message": str(error)}
        with suppress(OSError, ValueError):
            outcome |= run.progress()
        sent.outcome = outcome
        sent.ended.set()
