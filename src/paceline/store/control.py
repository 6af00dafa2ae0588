"""Watching and steering a run from outside, through its folder alone."""

import time
from dataclasses import dataclass, field, fields
from itertools import chain
from pathlib import Path
from typing import IO, Any

from paceline.store import checkpoints, configs, journal, lock, metrics, provenance, skipping
from paceline.store.checkpoints import aliases
from paceline.store.commands import Answer, SentCommand
from paceline.store.files import read_json
from paceline.store.folder import Folder, PathLike
from paceline.store.metrics import spreadsheet
from paceline.store.secrets import masked
from paceline.store.steering import events
from paceline.store.steering.lifecycle import LIVE
from paceline.store.steering.offline import StoredRun
from paceline.store.steering.settable import refuse_secrets

_POLL = 0.005


@dataclass(frozen=True)
class Status:
    """How a run stands.

    `status` is "running", "paused", "finished", "stopped", "interrupted" or "failed"; "dead" if its
    process was killed; or "new" if none has started in this fork or replay.
    """

    status: str
    next_step: int
    total_steps: int | None = None  # with the changes that are ahead
    epoch: int | None = None
    reason: str | None = None  # why it ended
    checkpoint: int | None = None  # the step that was saved last
    seconds: float = 0.0  # spent training, in all processes together
    seconds_left: float | None = None
    updated: float | None = None  # Unix time of the last report; a slow step makes it old
    started: float | None = None  # Unix time; when it changes, the metrics may have been rewound
    pid: int | None = None
    host: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # the latest value of each
    rates: dict[str, float] = field(default_factory=dict)  # as the next step will use them
    # What `set` has put in force. None frees one group from what is set for its optimizer.
    settings: dict[str, Any] = field(default_factory=dict)
    # The `step`, `event` and `values` of each `set` and `replan` that will apply again later.
    ahead: list[dict[str, Any]] = field(default_factory=list)
    knobs: dict[str, Any] = field(default_factory=dict)  # their defaults
    groups: dict[str, dict[str, float]] = field(default_factory=dict)  # the script's own values
    optimizers: dict[str, int] = field(default_factory=dict)  # and how many groups each has
    plan: dict[str, Any] = field(default_factory=dict)  # in force: batch size, sampler, skips
    mirror: dict[str, Any] | None = None  # how far the copy is, and what holds it up
    not_finite_since: int | None = None  # the step since which the weights are NaN or infinite


class Control:
    """Watches and steers the run in a folder, from any process that can reach its files.

    Commands wait for the run's answer, and return the step at which they took effect. They raise
    ValueError if refused, and TimeoutError after `timeout` seconds. `set`, `replan`, `skip` and
    `rewind` also work on a run that is not live, from its newest checkpoint on. The others then
    raise RuntimeError.

    Args:
        path: The run's folder.
        timeout: How many seconds a command waits for the current step to finish.

    >>> with Run("runs/seen", Plan(torch.arange(6), batch_size=2), {}) as run:
    ...     for step in run:
    ...         run.log(size=len(step.batch))
    >>> control = Control("runs/seen")
    >>> control.status().status, control.metrics(since=2)
    ('finished', [{'step': 2, 'epoch': 0, 'size': 2}])
    """

    def __init__(self, path: PathLike, timeout: float = 60) -> None:
        self._folder = Folder.at(path)
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
            raise ValueError(f"timeout is {timeout!r}; it must be a number of seconds")
        self._timeout = timeout
        self._is_cancelled = False

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._folder.path

    def pause(self) -> int:
        """Hold the run when its step is finished."""
        return self._send("pause", {})

    def resume(self) -> int:
        """Let a paused run go on."""
        return self._send("resume", {})

    def stop(self) -> int:
        """Save and end the run. Started again, it goes on."""
        return self._send("stop", {})

    def snapshot(self, name: str | None = None) -> int:
        """Save a checkpoint that is never pruned. It is on disk when this returns."""
        return self._send("snapshot", {"name": name})

    def set(self, /, **values: Any) -> int:
        """Change `lr`, `lr_scale`, `weight_decay` or knobs. Pass None to remove an override."""
        plain = {key: v.item() if hasattr(v, "item") else v for key, v in values.items()}
        refuse_secrets(plain)  # before it is written as a command
        return self._send("set", _as_json(plain))

    def replan(self, **changes: Any) -> int:
        """Change the batch size, the sampler, the end or a Mix's weights, as `Run.replan` does."""
        return self._send("replan", _as_json(changes))

    def skip(self, steps: Any = (), samples: Any = ()) -> int:
        """Give these steps other samples, and replace these dataset indices."""
        if not (given := skipping.as_data(steps, samples)):
            raise ValueError("skip was given no steps and no samples")
        return self._send("skip", given)

    def rewind(self, step: int | None = None, *, exact: bool = False, skip_steps: Any = ()) -> int:
        """Go back to the newest checkpoint at or before `step`, and return that one's step.

        With `exact`, only a checkpoint of that very step will do. `skip_steps` are skipped along
        with the rewind: either both are made, or neither.
        """
        if (step := _as_json(step)) is not None and (type(step) is not int or step < 0):
            raise ValueError(f"step is {step!r}; it must be an integer, 0 or more")
        spans = skipping.as_data(skip_steps, ()).get("steps", [])
        return self._send("rewind", {"step": step, "exact": exact, "skip_steps": spans})

    def status(self) -> Status:
        """How the run stands, as of its last report: at most half a second and one step ago."""
        return self._status_and_token()[0]

    def metrics(self, since: int = 0) -> list[dict[str, Any]]:
        """The logged rows from step `since` on."""
        self._folder.read_manifest()
        return list(chain.from_iterable(metrics.read(self._folder.metrics, since)))

    def columns(self, since: int = 0) -> dict[str, tuple[Any, Any]]:
        """The same by name, as NumPy arrays of steps and of values. It is quick on a long run."""
        from paceline.store.metrics import columns  # here, so that commands do not wait for NumPy

        self._folder.read_manifest()
        return columns.read(self._folder, since)

    def journal(self) -> list[dict[str, Any]]:
        """Every entry, with its `step`, `event` and `time`, in the order of writing."""
        self._folder.read_manifest()
        return masked(journal.read(self._folder.journal))

    def config(self) -> dict[str, Any]:
        """The hyperparameters that `Run(config=)` or `paceline train` has recorded, if any."""
        self._folder.read_manifest()
        return masked(configs.read(self._folder))

    def provenance(self) -> list[provenance.Record]:
        """What each start was made of, if it differed from the last: code, packages and so on."""
        self._folder.read_manifest()
        return provenance.read(self._folder)

    def checkpoints(self) -> list[checkpoints.Checkpoint]:
        """The checkpoints and snapshots, newest first: `step`, `name`, `snapshot` and `path`."""
        self._folder.read_manifest()
        return aliases.listed(self._folder)

    def epochs(self) -> list[dict[str, Any]]:
        """The plan, as runs of equal `epochs` with their `steps`, `samples` and `batch_size`.

        It includes the changes that are ahead.
        """
        keys = ("epochs", "steps", "samples", "batch_size")
        return [{key: row[key] for key in keys} for row in self._folder.read_manifest()["epochs"]]

    def export(self, file: IO[str]) -> None:
        """Write the metrics as CSV to a text file that was opened with newline=""."""
        self._folder.read_manifest()
        spreadsheet.write(self._folder.metrics, file)

    def _status_and_token(self) -> tuple[Status, str | None]:
        """The status, and the token of the live process if there is one."""
        total_steps = self._folder.read_manifest()["plan"]["steps"]
        # The lock is looked at on both sides of the report, as the run may start or end between.
        holder = lock.holder(self._folder)
        report = read_json(self._folder.status)
        holder = holder or lock.holder(self._folder)
        if not report:
            saved = [checkpoint.step for checkpoint in checkpoints.listed(self._folder)]
            report = {"status": "new", "next_step": max(saved, default=0)}
            report["total_steps"] = total_steps
        if holder is None and report["status"] in LIVE:
            # It may have saved, and been killed before it could say so.
            saved = [checkpoint.step for checkpoint in checkpoints.listed(self._folder)]
            report |= {"status": "dead", "checkpoint": max(saved, default=None)}
        elif holder and holder["token"] and holder["token"] != report.get("token"):
            report |= {**holder, "status": "running", "reason": None}  # it is still loading
        known = {each.name for each in fields(Status)}
        status = Status(**{name: value for name, value in masked(report).items() if name in known})
        return status, holder.get("token") if holder and status.status in LIVE else None

    def _cancel(self) -> None:
        """From another thread: withdraw this and any later command, unless the run has it."""
        self._is_cancelled = True

    def _ask(self, question: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """What a live run finds for one of the dashboard's questions, and at which `step`."""
        status, token = self._status_and_token()
        if token is None:
            raise RuntimeError(f"only a live run can answer, and this one {_gone(status)}")
        if "found" not in (answer := self._exchange(token, question, arguments)):
            raise OSError(f"the run in {self.path} cannot answer, as its disk is full")
        return {"step": answer["step"], **answer["found"]}

    def _samples(self, step: int) -> dict[str, Any]:
        return self._ask("samples", {"step": step})

    def _preview(self, /, **changes: Any) -> dict[str, Any]:
        """The plan that `replan` would give now, or the ValueError with which it is refused."""
        if self._status_and_token()[1] is None:
            return StoredRun(self._folder).preview(events.Replan.asked(**changes))
        return self._ask("preview", changes)

    def _replan(self, changes: dict[str, Any], revision: int) -> int:
        """Refused unless the plan still has the `revision` of the preview."""
        return self._send("replan", {**changes, "revision": revision})

    def _send(self, name: str, arguments: dict[str, Any]) -> int:
        """Have the live run carry out a command or, if there is none, its folder."""
        status, token = self._status_and_token()
        if token is not None:
            return int(self._exchange(token, name, arguments)["step"])
        if not events.works_offline(name):
            raise RuntimeError(f"cannot {name}: the run in {self.path} {_gone(status)}")
        try:
            return StoredRun.steer(self._folder, events.command_named(name, arguments, "outside"))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name} was refused: {error}") from None

    def _exchange(self, token: str, command: str, arguments: dict[str, Any]) -> Answer:
        sent = SentCommand(self._folder.commands, token, command, arguments, self._timeout)
        deadline = time.monotonic() + self._timeout
        try:
            while True:
                alive = (lock.holder(self._folder) or {}).get("token") == token
                if answer := sent.answer():
                    break
                if not alive:
                    return {"step": self._journalled(sent.id)}
                # Once the run has taken a command it will be carried out, so see it through.
                if (self._is_cancelled or time.monotonic() > deadline) and sent.withdraw():
                    answer = sent.answer() or {"expired": True}
                    break
                time.sleep(_POLL)
        finally:
            sent.withdraw()
        if "refused" in answer:
            raise ValueError(f"{command} was refused: {answer['refused']}")
        if "expired" in answer and self._is_cancelled:
            raise InterruptedError(f"{command} was withdrawn before the run took it")
        if "expired" in answer:
            raise TimeoutError(
                f"the run in {self.path} did not finish a step within {self._timeout:g} s; "
                f"{command} was withdrawn"
            )
        return answer

    def _journalled(self, id: str) -> int:
        """The answer of a run that ended without giving one. What it has journalled holds."""
        for entry in journal.read(self._folder.journal):
            if entry.get("id") == id:
                return int(entry["to" if "to" in entry else "step"])
        raise RuntimeError(f"the run in {self.path} did not answer: it {_gone(self.status())}")


def _as_json(value: Any) -> Any:
    """Arrays, tensors, samplers and `by_step` as plain data, without importing their modules."""
    if isinstance(value, dict):
        return {key: _as_json(part) for key, part in value.items()}
    if hasattr(value, "_as_data"):
        return _as_json(value._as_data())
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, int | float | str | list | None):
        raise TypeError(f"a {type(value).__name__} cannot be sent to a run")
    return value


def _gone(status: Status) -> str:
    if status.status in LIVE:
        return "is now run by another process"
    if status.status == "new":
        return f"has not been started yet; run its script, which starts at step {status.next_step}"
    return f"is {status.status} at step {status.next_step}, and not running"
