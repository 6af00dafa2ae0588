"""One process's stretch of a run: opening it, closing it, and all that happens between two steps.

Between steps the ranks must take every branch together. So whatever one rank knows alone (a
signal, a command, its clock) is first gathered, and only then acted on.
"""

import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from paceline.run.checkpoint.saver import Saver
from paceline.run.distributed.ranks import Ranks
from paceline.run.distributed.wrappers import settle_buckets
from paceline.run.reporting.log import Log, combine
from paceline.run.reporting.reporter import Reporter
from paceline.run.reporting.writer import FolderWriter, Sink
from paceline.run.run_state import RunState
from paceline.run.steering.requests import Request, RequestQueue
from paceline.store.folder import Folder
from paceline.store.journal import PendingSettings
from paceline.timeline.fingerprint import difference

_LOOK = 0.04  # seconds between looks for commands
_REPORT = 0.4  # seconds between writes of the metrics and the status


class Session:
    """The mutable side of a `Run`, from entering it to leaving it."""

    def __init__(self, folder: Folder | None, mark: RunState, sinks: Sequence[Sink]) -> None:
        self.folder, self.mark = folder, mark
        self.signal: int | None = None  # that ended the run
        self.log = Log()
        self.inbox = RequestQueue(mark.settings)
        self.records = FolderWriter(folder, sinks)
        self._settled = False  # whether it has ended, with all of it on disk
        self._next_look = self._next_report = 0.0

    def open(self, stack: ExitStack, *, keep: int | None, reopen: bool, progress: bool) -> None:
        """Lock the folder and load its newest whole checkpoint."""
        mark, records = self.mark, self.records
        stack.enter_context(self.inbox.signals)
        self.ranks = ranks = Ranks()
        stack.callback(ranks.close)
        stack.callback(mark.settings.close)
        fingerprints = ranks.gather(mark.plan._fingerprint())
        for rank, theirs in enumerate(fingerprints[1:], 1):
            if change := difference(fingerprints[0], theirs):
                raise ValueError(f"the plans of rank 0 and rank {rank} differ: {change}")
        start = ranks.first(lambda: records.open(mark.plan, fingerprints[0], stack, reopen=reopen))
        settle_buckets(mark.state)
        if start.checkpoint is not None:
            mark.load(start.checkpoint, start.index, ranks, reopen=reopen)
        mark.agenda = PendingSettings(start.entries, mark.next_step)
        self.saver = Saver(self.folder, ranks, keep, saved=start.index.get("step"))
        ranks.first(lambda: records.begin(mark.next_step))
        self.inbox.mailbox = records.mailbox
        self._reporter = Reporter(mark, records, speaks=ranks.rank == 0, progress=progress)
        stack.callback(self._reporter.close)
        self._settled = not mark.live
        if not mark.live:
            longer = " with a longer plan" * (mark.status == "finished")
            self._reporter.say(f"{mark}; reopen=True{longer} lets it go on")
        else:
            records.note(mark.next_step, "start", ranks=ranks.size)
            if start.checkpoint is not None:
                self._reporter.say(f"resuming at step {mark.next_step} from {start.checkpoint}")
        mark.clock.resume()
        self._report()

    def finish_step(self, *, save: bool) -> None:
        """Count the step, and attend to whatever has come up. Mostly, nothing has."""
        mark, inbox = self.mark, self.inbox
        mark.next_step += 1
        now = time.monotonic()
        if now >= self._next_look:
            self._look(now)
        urgent = bool(inbox.requests or inbox.signals.received) or now >= self._next_report
        seconds = now - mark.clock.origin
        if self.ranks.size > 1:  # the one message of a plain step
            table = self.ranks.table(urgent, seconds)
            urgent, seconds = any(flag for flag, _ in table), table[0][1]
        mark.clock.advance(seconds, mark.next_step)
        if urgent or save or mark.next_step == mark.plan._feed.timeline.total_steps:
            self.attend(save=save)

    def attend(self, *, save: bool = False) -> None:
        """Write the log, carry out requests, save, and stay for as long as a pause lasts."""
        mark = self.mark
        if mark.live and mark.next_step == mark.plan._timeline.total_steps:
            mark.status = "finished"
        changed = True
        while True:
            self._look(time.monotonic())
            requests = self._gather()
            done = [request for request in requests if self._carry_out(request)]
            ending = not (mark.live or self._settled)
            self._save([r for r in done if r.command == "snapshot"], own=save or ending)
            if ending:
                self._end()
            elif changed or requests:
                self._report()
            letters = [request.letter for request in done if request.command != "snapshot"]
            self.inbox.answer(*letters, step=mark.next_step)
            if mark.status != "paused":
                return
            # Ranks poll together, so that none sits in a collective until it times out.
            time.sleep(_LOOK)
            mark.clock.resume()
            save = changed = False

    def close(self, error: BaseException | None, *, mid_step: bool) -> None:
        """Save if the state is sound. After an error other ranks may be gone, so ask none."""
        try:
            if error is None and not mid_step:
                if self.mark.live:
                    self.mark.status, self.mark.reason = "interrupted", "the loop was left early"
                self.attend()
            elif self.ranks.size == 1:
                self.records.write(combine([self.log.take()]))
            self.saver.wait()
            self.records.export()
        except Exception as late:
            if error is None:
                error = late
                raise
            error.add_note(f"Closing the run failed too: {late}")
        finally:
            self.saver.close()
            if not self._settled:
                self._abandon(error)
            self._report()

    def _look(self, now: float) -> None:
        self._next_look = now + _LOOK
        self.saver.check()
        self.inbox.look()

    def _gather(self) -> list[Request]:
        """Write every rank's rows, and return every rank's requests, each once."""
        gathered = self.ranks.gather((self.inbox.take(), self.log.take()))
        if self.ranks.rank == 0 or self.folder is None:
            self.records.write(combine([rows for _, rows in gathered]))
        requests: list[Request] = []
        for theirs, _ in gathered:
            requests += [request for request in theirs if request not in requests]
        return requests

    def _carry_out(self, request: Request) -> bool:
        """Do it, but for saving. False means that it came too late, and was refused."""
        mark, (command, arguments, by, letter) = self.mark, request
        worth_noting = command in ("snapshot", "set")
        if command == "interrupt":
            self.signal = self.signal or arguments["signal"]
            if mark.live:
                mark.status, mark.reason = "interrupted", signal.Signals(arguments["signal"]).name
        elif command == "stop":
            if mark.status != "finished" and not (mark.for_good or self._settled):
                mark.status, mark.for_good = "stopped", by == "loop"
                default = "by its own loop" if mark.for_good else "from outside"
                mark.reason = arguments.get("reason") or default
        elif command == "set" and by == "loop":
            before = dict(mark.settings.values)
            mark.settings.apply(arguments)
            worth_noting = before != mark.settings.values
        elif command != "snapshot" and not mark.live:
            self.inbox.answer(letter, refused=f"the run is {mark.status}")
            return False
        elif command == "set":
            mark.agenda.add(mark.next_step, arguments)
        elif (command, mark.status) in (("pause", "running"), ("resume", "paused")):
            mark.status, worth_noting = "paused" if command == "pause" else "running", True
            self._reporter.say(f"{command}d at step {mark.next_step}")
        if worth_noting:
            details = {"values": arguments} if command == "set" else arguments
            self.records.note(mark.next_step, command, by=by, **details)
        return True

    def _save(self, snapshots: list[Request], *, own: bool) -> None:
        """Save the step's `own` checkpoint and these snapshots. Answer once they are on disk."""
        names = [request.arguments["name"] for request in snapshots]
        if own or names:
            step, letters = self.mark.next_step, [request.letter for request in snapshots]
            self.saver.save(
                self.mark.state,
                self.mark.index(self.ranks) | {"snapshot": None in names},
                list(dict.fromkeys([None] * own + names)),
                then=lambda: self.inbox.answer(*letters, step=step),
            )

    def _end(self) -> None:
        mark = self.mark
        self.saver.wait()
        self._settled = True
        self.records.note(mark.next_step, mark.status, reason=mark.reason)
        self._report()
        self._reporter.close()
        if mark.status != "finished":
            self._reporter.say(str(mark))
        self.records.export()
        self.ranks.gather(None)  # no rank goes on, perhaps to load it, until all is on disk

    def _abandon(self, error: BaseException | None) -> None:
        mark = self.mark
        mark.status = "failed" if isinstance(error, Exception) else "interrupted"
        self._reporter.close()
        if error is None:
            mark.reason = (
                "the loop was left in mid-step, unsaved; to save, use run.stop() and no break"
            )
            self._reporter.say(str(mark))
        else:
            mark.reason = f"{type(error).__name__}: {error}".removesuffix(": ")
        with suppress(OSError):  # it must not hide the error that ended the run
            self.records.note(mark.next_step, mark.status, reason=mark.reason)

    def _report(self) -> None:
        self._next_report = float("inf") if self.ranks.rank else time.monotonic() + _REPORT
        self._reporter.report(self.saver.saved)
