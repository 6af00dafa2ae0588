"""One process's part of a run: opening it, closing it, and all that happens between two steps.

Between steps the ranks must take every branch together. So whatever one rank knows alone (a
signal, a command, its clock) is first gathered, and only then acted on.
"""

import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from paceline.run.checkpoint.saver import Saver
from paceline.run.distributed.ranks import Ranks
from paceline.run.distributed.wrappers import settle_buckets
from paceline.run.reporting.log import Log, combine
from paceline.run.reporting.reporter import Reporter
from paceline.run.reporting.writer import FolderWriter, Sink, Start
from paceline.run.run_state import RunState
from paceline.run.steering.requests import Request, RequestQueue
from paceline.store.folder import Folder
from paceline.store.journal import PendingSettings
from paceline.store.metrics import Row, extend
from paceline.timeline.fingerprint import difference

_POLL = 0.04  # seconds between polls for commands
_REPORT = 0.4  # seconds between writes of the metrics and the status


class Session:
    """The mutable side of a `Run`, from entering it to leaving it."""

    def __init__(
        self, folder: Folder | None, current: RunState, log: Log, sinks: Sequence[Sink]
    ) -> None:
        self._folder, self._current, self._log = folder, current, log
        self._life = current.lifecycle
        self._requests = RequestQueue(current.settings)
        self._writer = FolderWriter(folder, sinks)
        self._next_poll = self._next_report = 0.0

    def open(
        self, stack: ExitStack, ranks: Ranks, *, keep: int | None, reopen: bool, progress: bool
    ) -> None:
        """Lock the folder, and go to its newest checkpoint that is not corrupt."""
        current, writer, self._ranks = self._current, self._writer, ranks
        stack.enter_context(self._requests.signals)
        stack.callback(current.settings.close)
        current.user.enter(saves=self._folder is not None)
        fingerprints = ranks.gather(current.feed.fingerprint())
        for rank, theirs in enumerate(fingerprints[1:], 1):
            if change := difference(fingerprints[0], theirs):
                raise ValueError(f"the plans of rank 0 and rank {rank} differ: {change}")
        start = ranks.first(
            lambda: writer.open(current.feed, fingerprints[0], stack, reopen=reopen)
        )
        settle_buckets(current.state)
        self._saver = Saver(self._folder, ranks, keep)
        self.restore(start, reopen=reopen)
        self._requests.commands = writer.commands
        if current.at_end:
            self._life.finish()
        elif start.index.get("stopped") and not reopen:
            self._life.stop(start.index["reason"], by_loop=True)
        self._life.mark_saved()

        self._reporter = Reporter(current, writer, speaks=ranks.rank == 0, progress=progress)
        stack.callback(self._reporter.close)
        if not self._life.live:
            longer = " with a longer plan" * current.at_end
            self._reporter.say(f"{current}; reopen=True{longer} lets it go on")
        else:
            writer.note(current.next_step, "start", ranks=ranks.size)
            if start.checkpoint is not None:
                self._reporter.say(f"resuming at step {current.next_step} from {start.checkpoint}")
        current.clock.resume()
        self._report()

    def restore(self, start: Start, *, reopen: bool = False) -> None:
        """Put the user's state, the run's own and the metrics at a checkpoint. A collective."""
        current = self._current
        if start.checkpoint is not None:
            current.load(start.checkpoint, start.index, self._ranks, reopen=reopen)
        current.pending = PendingSettings(start.entries, current.next_step)
        self._saver.saved = start.index.get("step")
        self._ranks.first(lambda: self._writer.begin(current.next_step))

    def request(self, request: Request, *, now: bool) -> None:
        """Have something done when the step is finished or, between steps, `now`."""
        self._requests.add(request)
        if now:
            self.attend()
            self._saver.wait()

    def finish_step(self, *, save: bool) -> None:
        """Count the step, and attend to whatever has come up. Mostly, nothing has."""
        current = self._current
        current.next_step += 1
        now = time.monotonic()
        if now >= self._next_poll:
            self._poll(now)
        urgent = now >= self._next_report or self._requests.has_any()
        seconds = now - current.clock.origin
        if self._ranks.size > 1:  # the one message of a plain step
            table = self._ranks.table(urgent, seconds)
            urgent, seconds = any(flag for flag, _ in table), table[0][1]
        current.clock.advance(seconds, current.next_step)
        if urgent or save or current.next_step == current.feed.timeline.total_steps:
            self.attend(save=save)

    def attend(self, *, save: bool = False) -> None:
        """Write the log, carry out requests, save, and stay for as long as a pause lasts."""
        current, life = self._current, self._life
        if current.at_end:
            life.finish()
        changed = True
        while True:
            self._poll(time.monotonic())
            requests = self._gather()
            done = [request for request in requests if self._carry_out(request)]
            snapshots = [request for request in done if request.command == "snapshot"]
            self._save(snapshots, checkpoint=save or life.needs_saving)
            if life.needs_saving:
                self._end()
            elif changed or requests:
                self._report()
            self._requests.answer([r for r in done if r not in snapshots], step=current.next_step)
            if life.status != "paused":
                return
            # Ranks poll together, so that none sits in a collective until it times out.
            time.sleep(_POLL)
            current.clock.resume()
            save = changed = False

    def close(self, error: BaseException | None, *, mid_step: bool) -> None:
        """Save if the state is sound. After an error other ranks may be gone, so ask none."""
        try:
            if error is None and not mid_step:
                self._life.interrupt("the loop was left early")
                self.attend()
            elif self._ranks.size == 1:
                self._writer.write(combine([self._log.take()]))
            self._saver.wait()
            self._writer.export()
        except Exception as late:
            if error is None:
                error = late
                raise
            error.add_note(f"Closing the run failed too: {late}")
        finally:
            self._saver.close()
            if not self._life.saved:
                self._abandon(error)
            self._report()

    def ending_signal(self) -> int | None:
        """The signal that has asked the process to end, even if it came after the last step."""
        late = (r.arguments["signal"] for r in self._requests.take() if r.command == "interrupt")
        return self._life.signal or next(late, None)

    def history(self, *, with_unwritten: bool) -> list[Row]:
        """The rows logged so far. Those of several ranks exist only once they are written."""
        rows = self._writer.rows()
        if with_unwritten and self._ranks.size == 1:
            self._log.fetch()
            extend(rows, [dict(row) for row, _ in self._log.rows])
        return rows

    def _poll(self, now: float) -> None:
        self._next_poll = now + _POLL
        self._saver.check()
        self._requests.poll()

    def _gather(self) -> list[Request]:
        """Write every rank's rows, and return every rank's requests, each once."""
        gathered = self._ranks.gather((self._requests.take(), self._log.take()))
        if self._ranks.rank == 0 or self._folder is None:
            self._writer.write(combine([rows for _, rows in gathered]))
        requests: list[Request] = []
        for theirs, _ in gathered:
            requests += [request for request in theirs if request not in requests]
        return requests

    def _carry_out(self, request: Request) -> bool:
        """Do it, except for saving. False means that it came too late, and was refused."""
        current, life, (command, arguments, by, _) = self._current, self._life, request
        details: dict[str, Any] | None = None  # for the journal
        if command == "interrupt":
            life.signalled(arguments["signal"])
        elif command == "stop":
            life.stop(arguments.get("reason"), by_loop=by == "loop")
        elif command == "snapshot":
            details = arguments
        elif command == "set" and by == "loop":
            before = dict(current.settings.values)
            current.settings.apply(arguments)
            details = None if before == current.settings.values else {"values": arguments}
        elif not life.live:
            self._requests.answer([request], refused=f"the run is {life.status}")
            return False
        elif command == "set":
            current.pending.add(current.next_step, arguments)
            details = {"values": arguments}
        elif life.pause() if command == "pause" else life.resume():
            self._reporter.say(f"{command}d at step {current.next_step}")
            details = {}
        if details is not None:
            self._writer.note(current.next_step, command, by=by, **details)
        return True

    def _save(self, snapshots: list[Request], *, checkpoint: bool) -> None:
        """Save the step's `checkpoint` and these snapshots. Answer once they are on disk."""
        names = [request.arguments["name"] for request in snapshots]
        if checkpoint or names:
            step = self._current.next_step
            self._saver.save(
                self._current.state,
                self._current.index(self._ranks) | {"snapshot": None in names},
                list(dict.fromkeys([None] * checkpoint + names)),
                then=lambda: self._requests.answer(snapshots, step=step),
            )

    def _end(self) -> None:
        self._saver.wait()
        self._life.mark_saved()
        self._note_ending()
        self._report()
        self._reporter.close()
        if self._life.status != "finished":
            self._reporter.say(str(self._current))
        self._writer.export()
        self._ranks.gather(None)  # no rank goes on, perhaps to load it, until all is on disk

    def _abandon(self, error: BaseException | None) -> None:
        self._life.abandon(error)
        self._reporter.close()
        if error is None:
            self._reporter.say(str(self._current))
        with suppress(OSError):  # it must not hide the error that ended the run
            self._note_ending()

    def _note_ending(self) -> None:
        self._writer.note(self._current.next_step, self._life.status, reason=self._life.reason)

    def _report(self) -> None:
        self._next_report = float("inf") if self._ranks.rank else time.monotonic() + _REPORT
        self._reporter.report(self._saver.saved)
