"""The next step's batch, under a plan that can change and with samples that can fail."""

import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from paceline.distributed.batches import Failure, RankBatch, RankBatcher, ReadFailed
from paceline.distributed.device import Device
from paceline.run.data_checks import DataChecks
from paceline.run.run_state import RunState
from paceline.run.session import Session
from paceline.run.step import StepContext
from paceline.store.secrets import masked
from paceline.store.steering.events import Skip
from paceline.timeline.keys import key, onward

_LONG_WAIT = 1.0  # seconds for one batch, after which commands are looked for
_LAST_WAIT = 5.0  # seconds that an ending run waits for the batch whose digest it notes


class _WaitEnded(Exception):
    """Ends a wait for a worker."""


class Fetcher:
    """It discards what was prefetched whenever the plan or the position moves."""

    def __init__(
        self,
        current: RunState,
        session: Session,
        batcher: RankBatcher,
        device: Device,
        checks: DataChecks,
        skip_errors: int,
    ) -> None:
        self._current, self._session, self._device, self._checks = current, session, device, checks
        self._batcher = replace(batcher, while_waiting=self._while_waiting)
        self._skip_errors = skip_errors
        self._batches: Iterator[RankBatch] = iter(())
        self._expected: tuple[object, int, int] | None = None  # feed, loads and step
        self._epoch = -1
        self._is_stream = batcher.reader.parts["dataset"] is None
        self._waiting = -1, 0.0  # for which step, and since when
        self._deadline: float | None = None
        self.agreed: BaseException | None = None  # an error that every rank has raised

    def next(self) -> RankBatch | None:
        """None if something has come up instead, and has been handled. A collective."""
        current = self._current
        feed, step = current.plans.feed, current.next_step
        if self._expected != (feed, current.loads, step):
            self._restart()
        self._expected = None  # if the caller carries on after an error, the step is tried again
        try:
            batch = next(self._batches)
        except ReadFailed as failed:
            failures, error = failed.failures, failed.error
        else:
            if batch.spec.epoch != self._epoch:
                self._epoch = batch.spec.epoch
                self._checks.at_epoch_start(feed, step)
            if step == self._session.checkpointer.started:
                self._checks.after_checkpoint(batch, current.loads)
            self._expected = feed, current.loads, step + 1
            return batch
        self._recover(failures, error)
        return None

    def discard(self) -> None:
        """Forget what has been prefetched."""
        self._expected, self._batches = None, iter(())

    def note_next(self) -> None:
        """The run has ended: note the digest of the batch with which a resume will start."""
        current, saved = self._current, self._session.checkpointer.started
        if self._expected is None or current.at_end or saved != current.next_step:
            return
        if self._expected != (current.plans.feed, current.loads, current.next_step):
            self._restart()
        self._deadline = time.monotonic() + _LAST_WAIT
        with suppress(Exception):  # the resume will meet it, and report it
            self._checks.after_checkpoint(next(self._batches), None)

    def _restart(self) -> None:
        current, feed = self._current, self._current.plans.feed
        self._batches = self._batcher.batches(feed.specs(current.next_step))
        self.context = StepContext(feed, self._device, current.clock, current.state)
        self.keys = onward(key(feed.seed, "step", self._batcher.ranks.replica), current.next_step)

    def _while_waiting(self) -> None:
        """A worker that hangs must not keep the run from saving, or from answering commands."""
        step, now = self._current.next_step, time.monotonic()
        if self._waiting[0] != step:
            self._waiting = step, now
        # Handling one costs what has been prefetched, which a stream must read its epoch again for.
        is_long = now - self._waiting[1] > _LONG_WAIT and not self._is_stream
        is_needed = self._session.between.is_needed
        if now > self._deadline if self._deadline else is_needed(by_commands=is_long):
            self._waiting = -1, now
            raise _WaitEnded

    def _recover(self, failures: list[Failure], error: Exception) -> None:
        """Skip the samples that could not be read, as far as allowed, or raise."""
        current = self._current
        if any(failure.kind == _WaitEnded.__name__ for failure in failures):
            self._session.between.handle()
            return
        bad = {failure.index: masked(failure.text) for failure in failures}
        if None in bad or current.steering.skipped_errors + len(bad) > self._skip_errors:
            if None not in bad:
                error.add_note(_remedy(self._skip_errors))
            self.agreed = error
            raise error
        for index, text in bad.items():
            skip = Skip.asked(samples=[index], error=text, by="error")
            self._session.requests.waiting.rules.append(skip)
            self._session.between.handle()
            if self._batcher.ranks.rank == 0:
                warnings.warn(
                    f"sample {index} could not be read at step {current.next_step} ({text}), so "
                    f"others take its place from now on; that is "
                    f"{current.steering.skipped_errors} of skip_errors={self._skip_errors}",
                    stacklevel=1,
                )


def _remedy(allowed: int) -> str:
    if allowed:
        return f"All of skip_errors={allowed} are used up; the journal lists those samples."
    return "To train on without corrupt samples, pass Run(..., skip_errors=100)."
