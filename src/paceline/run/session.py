"""One process's stretch of a run: loading it, and all that happens between two steps.

Between steps the ranks must take every branch together. So whatever one rank knows alone (a
signal, a command, its clock) is first gathered, and only then acted on.
"""

import signal
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paceline.data.plan import Plan
from paceline.data.stream import StreamFeed
from paceline.run import script
from paceline.run import state as states
from paceline.run.clock import Clock
from paceline.run.log import Log, combine
from paceline.run.progress import Forecast, Progress
from paceline.run.ranks import Ranks
from paceline.run.records import Records, Sink, Start
from paceline.run.saver import Saver
from paceline.run.settings import Settings
from paceline.run.signals import SNAPSHOT, Signals
from paceline.run.wrappers import settle_buckets
from paceline.store.checkpoints import check_name
from paceline.store.control import LIVE
from paceline.store.folder import Folder
from paceline.store.journal import Agenda, merge
from paceline.timeline.fingerprint import difference

_LOOK = 0.04  # seconds between looks for commands
_REPORT = 0.4  # seconds between writes of the metrics and the status


class Request(NamedTuple):
    """Something to do between steps. `by` is "loop", "outside" or "signal"."""

    command: str
    arguments: dict[str, Any]
    by: str = "loop"
    letter: str | None = None  # of a command from outside, which waits for an answer


@dataclass
class _Duties:
    """What the requests at one step add up to."""

    names: list[str | None] = field(default_factory=list)  # to save under; None is the step's own
    snapshot: bool = False  # whether the step's own is kept for good
    letters: list[str] = field(default_factory=list)  # to answer when that is on disk


class Session:
    """The mutable side of a `Run`, from entering it to leaving it."""

    def __init__(
        self, folder: Folder | None, plan: Plan, state: dict[str, Any], sinks: Sequence[Sink]
    ) -> None:
        self.folder, self.plan, self.state = folder, plan, state
        self.next_step = 0
        self.status = "running"
        self.reason: str | None = None
        self.signal: int | None = None  # that ended the run
        self.requests: list[Request] = []
        self.memory: dict[str, Any] = {}  # of the stop rules
        self.log = Log()
        self.clock = Clock()
        self.settings = Settings(state)
        self.signals = Signals()
        self.records = Records(folder, sinks)
        self._agenda = Agenda()
        self._saver: Saver | None = None
        self._for_good = False  # whether the loop itself has stopped the run
        self._unsaved = False
        self._saved: tuple[int, bool] | None = None
        self._next_look = self._next_report = 0.0

    def open(self, stack: ExitStack, *, keep: int | None, reopen: bool, progress: bool) -> None:
        """Lock the folder and load its newest whole checkpoint."""
        stack.enter_context(self.signals)
        self.ranks = ranks = Ranks()
        stack.callback(ranks.close)
        stack.callback(self.settings.close)
        fingerprint = self.plan._fingerprint()
        fingerprints = ranks.gather(fingerprint)
        for rank, theirs in enumerate(fingerprints):
            if change := difference(fingerprints[0], theirs):
                raise ValueError(f"the plans of rank 0 and rank {rank} differ: {change}")
        start = ranks.first(lambda: self.records.open(self.plan, fingerprint, stack, reopen=reopen))
        settle_buckets(self.state)
        self._script = script.hyperparameters(self.state)
        if start.index is not None:
            self._load(start, start.index, reopen=reopen)
        self._agenda = Agenda(start.entries, self.next_step)
        if self.folder is not None:
            self._saver = Saver(self.folder, ranks, keep)
            self._saver.saved = start.index["step"] if start.index else None
        self._forecast = Forecast(self.plan._timeline)
        self._total = None
        with suppress(ValueError):  # a stream of unknown length
            self._total = self.plan.total_steps
        ranks.first(lambda: self.records.begin(self.next_step))
        self.progress = Progress(
            shown=progress and not ranks.rank and self.status in LIVE, total=self._total
        )
        stack.callback(self.progress.close)
        if self.status in LIVE:
            self.records.note(self.next_step, "start", ranks=ranks.size)
            if start.index is not None:
                self.say(f"resuming at step {self.next_step} from {start.checkpoint}")
        else:
            self.say(f"{self._ending()}; reopen=True lets it go on")
        self.clock.resume()
        self._report(show=False)

    def _load(self, start: Start, index: dict[str, Any], *, reopen: bool) -> None:
        assert start.checkpoint is not None
        if absent := [name for name in index["entries"] if name not in self.state]:
            raise KeyError(
                f"{start.checkpoint} holds {absent[0]!r}, which the state lacks; "
                "put it in the state before entering the run"
            )
        same_ranks = index["ranks"] == self.ranks.size
        if not same_ranks and any(name.startswith("rank-") for name in index["files"]):
            warnings.warn(
                f"the state differed among the {index['ranks']} ranks that saved it; "
                "every rank now goes on with that of rank 0",
                stacklevel=1,
            )
        saved = states.read(start.checkpoint, self.state, rank=self.ranks.rank if same_ranks else 0)
        lengthened = script.keep_lengths(self.state, saved) if reopen else []
        states.restore(self.state, saved)
        for scheduler in lengthened:
            script.catch_up(scheduler)
        if self.ranks.rank == 0 and self.folder is not None:
            loaded = script.hyperparameters(self.state)
            script.warn_of_edits(self._script, index["script"], loaded, self.folder.path)
        self._script = index["script"]
        self.next_step, self.memory = index["step"], index["rules"]
        self.clock = Clock(index["clock"])
        self.settings.knobs = index["knobs"]
        self.settings.apply(index["settings"])
        if isinstance(self.plan._feed, StreamFeed):
            self.plan._feed.recall(index["stream"])
        self._saved = index["step"], index["stopped"]
        if self.next_step == self.plan._timeline.total_steps:
            self.status = "finished"
        elif index["stopped"] and not reopen:
            self.status, self.reason, self._for_good = "stopped", index["reason"], True

    def say(self, text: str) -> None:
        if self.ranks.rank == 0:
            self.progress.say(text)

    def start_step(self) -> None:
        """Settings from outside apply here, after the loop's own, live and on a resume alike."""
        if self._agenda.ahead and (values := self._agenda.ahead.pop(self.next_step, None)):
            self.settings.apply(values)

    def finish_step(self, *, save: bool) -> None:
        """Count the step, and attend to whatever has come up. Mostly, nothing has."""
        self.next_step += 1
        now = time.monotonic()
        if now >= self._next_look:
            self._look(now)
        urgent = bool(self.requests or self.signals.received) or now >= self._next_report
        seconds = now - self.clock.origin
        if self.ranks.size > 1:
            urgent, seconds = self.ranks.agree(urgent, seconds)
        self.clock.advance(seconds, self.next_step)
        if urgent or save or self.next_step == self.plan._feed.timeline.total_steps:
            self.attend(save=save)

    def attend(self, *, save: bool = False) -> None:
        """Write the log, carry out requests, save, and stay for as long as a pause lasts."""
        was_live = self.status in LIVE
        if was_live and self.next_step == self.plan._timeline.total_steps:
            self.status = "finished"
        duties = _Duties([None] if save else [])
        while True:
            self._look(time.monotonic())
            requests = self._gather()
            letters = [self._carry_out(request, duties) for request in requests]
            ended = was_live and self.status not in LIVE
            self._unsaved = ended  # until `_end` has seen the last checkpoint on disk
            if ended and self._saved != (self.next_step, self._for_good):
                duties.names.append(None)
            self._save(duties)
            if ended:
                self._end()
            elif requests or self.status != "paused":
                self._report()
            self._answer([letter for letter in letters if letter], step=self.next_step)
            if self.status != "paused":
                return
            # Ranks poll together, so that none sits in a collective until it times out.
            time.sleep(_LOOK)
            self.clock.resume()
            duties = _Duties()

    def wait(self) -> None:
        """Until the save under way is on disk."""
        if self._saver is not None:
            self._saver.wait()

    def close(self, error: BaseException | None, *, mid_step: bool) -> None:
        """Save if the state is sound. After an error, other ranks may be gone: no collectives."""
        try:
            if error is None and not mid_step:
                if self.status in LIVE:
                    self.requests.append(Request("leave", {}))
                self.attend()
            elif self.ranks.size == 1:
                with suppress(Exception):  # it must not hide the error that ended the run
                    self.records.write(combine([self.log.take()]))
            if self._saver is not None:
                self._saver.close()
        except BaseException as late:
            if error is not None:
                error.add_note(f"Closing the run failed too: {late!r}")
            else:
                error = late
                raise
        finally:
            if self.status in LIVE or self._unsaved:
                self._abandon(error)
            with suppress(OSError if error else ()):  # type: ignore[arg-type]
                self.records.export()
                self._report(show=False)

    def _abandon(self, error: BaseException | None) -> None:
        self.status = "failed" if isinstance(error, Exception) else "interrupted"
        self.reason = "the loop was left in mid-step; run.stop() ends it with a save"
        if error is not None:
            self.reason = f"{type(error).__name__}: {error}".removesuffix(": ")
        self.progress.close()
        if error is None:
            self.say(self._ending())
        with suppress(OSError):
            self.records.note(self.next_step, self.status, reason=self.reason)

    def _look(self, now: float) -> None:
        self._next_look = now + _LOOK
        if self._saver is not None:
            self._saver.check()
        if self.records.mailbox is None:
            return
        for letter, command, arguments in self.records.mailbox.take():
            try:
                self.requests.append(
                    Request(command, self._checked(command, arguments), "outside", letter)
                )
            except (ValueError, OverflowError) as error:
                self._answer([letter], refused=str(error))

    def _checked(self, command: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if command == "set":
            return self.settings.checked(arguments)
        if command == "snapshot":
            check_name(arguments.get("name"))
            return {"name": arguments.get("name")}
        if command not in ("pause", "resume", "stop"):
            raise ValueError(f"{command!r} is not a command")
        return {}

    def _gather(self) -> list[Request]:
        """Write every rank's rows, and return every rank's requests, each once."""
        own = [self.requests.pop(0) for _ in range(len(self.requests))]
        for number in self.signals.take():
            if number == SNAPSHOT:
                own.append(Request("snapshot", {"name": None}, "signal"))
            else:
                own.append(Request("interrupt", {"signal": number}, "signal"))
        gathered = self.ranks.gather((own, self.log.take()))
        if self.ranks.rank == 0 or self.folder is None:
            self.records.write(combine([rows for _, rows in gathered]))
        requests: list[Request] = []
        for theirs, _ in gathered:
            requests += [request for request in theirs if request not in requests]
        return requests

    def _carry_out(self, request: Request, duties: _Duties) -> str | None:
        """Do what can be done at once, and return the letter if it can now be answered."""
        command, arguments, by, letter = request
        if command == "snapshot":
            duties.names.append(arguments["name"])
            duties.snapshot |= arguments["name"] is None
            duties.letters += [letter] if letter else []
            letter = None
        elif command == "interrupt":
            self.signal = self.signal or arguments["signal"]
            if self.status in LIVE:
                self.status, self.reason = "interrupted", signal.Signals(arguments["signal"]).name
            return None
        elif command == "leave":
            if self.status in LIVE:
                self.status, self.reason = "interrupted", "the loop was left between steps"
            return None
        elif command == "stop":
            if self.status != "finished" and not self._for_good:
                self.status, self._for_good = "stopped", by == "loop"
                self.reason = arguments.get("reason") or (
                    "by its own loop" if by == "loop" else "from outside"
                )
            return letter
        elif command == "set" and by == "loop":
            before = dict(self.settings.values)
            self.settings.apply(arguments)
            if before == self.settings.values:
                return None
        elif self.status not in LIVE:
            self._answer([letter] if letter else [], refused=f"the run is {self.status}")
            return None
        elif command == "set":
            self._agenda.add(self.next_step, arguments)
        elif self.status == (status := "paused" if command == "pause" else "running"):
            return letter
        else:
            self.status = status
            self.say(f"{'paused' if command == 'pause' else 'resumed'} at step {self.next_step}")
        details = {"values": arguments} if command == "set" else arguments
        self.records.note(self.next_step, command, by=by, **details)
        return letter

    def _answer(self, letters: list[str], **answer: Any) -> None:
        if self.records.mailbox is not None:
            for letter in letters:
                self.records.mailbox.answer(letter, **answer)

    def _save(self, duties: _Duties) -> None:
        if self._saver is None or not duties.names:
            return
        step, timeline, feed = self.next_step, self.plan._timeline, self.plan._feed
        last = timeline.epochs[timeline.locate(max(step - 1, 0))[0]]
        spills = last.position(step - last.first_step) > last.size
        index = {
            "step": step,
            "samples": timeline.samples_before(step),
            "epochs": timeline.locate(step - 1)[0] + 1 + spills if step else 0,
            "stopped": self._for_good,
            "reason": self.reason,
            "snapshot": duties.snapshot,
            "ranks": self.ranks.size,
            "entries": list(self.state),
            "settings": dict(self.settings.values),
            "knobs": dict(self.settings.knobs),
            "rules": deepcopy(self.memory),
            "clock": self.clock.saved(),
            "script": self._script,
            "stream": feed.findings(step) if isinstance(feed, StreamFeed) else [],
        }
        names = list(dict.fromkeys(duties.names))
        self._saver.save(self.state, index, names, lambda: self._answer(duties.letters, step=step))
        if None in names:
            self._saved = step, self._for_good

    def _end(self) -> None:
        self.wait()
        self._unsaved = False
        self.records.note(self.next_step, self.status, reason=self.reason)
        self._report()
        self.progress.close()
        if self.status != "finished":
            self.say(self._ending())
        self.records.export()
        self.ranks.gather(None)  # no rank goes on, perhaps to load it, until all is on disk

    def _ending(self) -> str:
        return f"{self.status} at step {self.next_step}" + (
            f" ({self.reason})" if self.reason else ""
        )

    def _report(self, *, show: bool = True) -> None:
        self._next_report = float("inf") if self.ranks.rank else time.monotonic() + _REPORT
        if self.ranks.rank:
            return
        pending = self._agenda.ahead.get(self.next_step, {})
        settings = dict(self.settings.values)
        merge(settings, pending)
        report = {
            "status": self.status,
            "next_step": self.next_step,
            "total_steps": self._total,
            "epoch": self.plan._timeline.locate(self.next_step)[0],
            "reason": self.reason,
            "checkpoint": self._saver and self._saver.saved,
            "seconds": self.clock.seconds,
            "seconds_left": self._forecast.observe(self.next_step, self.clock.seconds)
            if show
            else None,
            "metrics": self.records.latest,
            "rates": self.settings.rates(pending),
            "settings": {key: value for key, value in settings.items() if value is not None},
            "knobs": self.settings.knobs,
            "optimizers": {n: len(o.param_groups) for n, o in self.settings.optimizers().items()},
        }
        self.records.report(report)
        if show:
            self.progress.show(report, last=self.status not in LIVE)
