"""A run's status, and every way in which it can change.

running <-> paused
   |          |
   +----------+--> finished, stopped, interrupted or failed --> (saved)
   |
   +--> failed or interrupted, if the block is left with the ending unsaved
"""

import signal

from paceline.store.secrets import masked

LIVE = ("running", "paused")
LEFT_IN_MID_STEP = "the loop was left in mid-step, unsaved; to save, use run.stop() and no break"


class Lifecycle:
    """The only owner of the status. Each method is a transition, and does nothing out of turn."""

    def __init__(self) -> None:
        self._status = "running"
        self.reason: str | None = None  # why it ended
        self.stopped_itself = False  # if so, it stays stopped when it is started again
        self.saved = False  # whether it has ended, with all of it on disk
        self.signal: int | None = None  # the first that asked it to end

    @property
    def status(self) -> str:
        return self._status

    @property
    def live(self) -> bool:
        return self._status in LIVE

    @property
    def needs_saving(self) -> bool:
        """Whether it has ended, and that is not on disk yet."""
        return not (self.live or self.saved)

    def pause(self) -> None:
        if self.live:
            self._status = "paused"

    def resume(self) -> None:
        if self.live:
            self._status = "running"

    def finish(self) -> None:
        """The plan has no step left."""
        if self.live:
            self._status = "finished"

    def stop(self, reason: str | None, *, by_loop: bool) -> None:
        """A stop wins over an interruption at the same step, and the loop's own over any other."""
        if not (self._status in ("finished", "failed") or self.stopped_itself or self.saved):
            self._status, self.stopped_itself = "stopped", by_loop
            self.reason = masked(reason) or ("by its own loop" if by_loop else "from outside")

    def leave(self, error: BaseException | None) -> None:
        """The block is left between two steps, so the run can still be saved."""
        if self.live:
            self._status = "failed" if is_failure(error) else "interrupted"
            self.reason = _described(error) if error else "the loop was left early"

    def signalled(self, number: int) -> None:
        """Preemption or Ctrl-C. The process must exit, even if the run has ended already."""
        self.signal = self.signal or number
        if self.live:
            self._status, self.reason = "interrupted", signal.Signals(number).name

    def mark_saved(self) -> None:
        """The ending is on disk, and so final."""
        self.saved = not self.live

    def abandon(self, error: BaseException | None) -> None:
        """The block is left, and the ending could not be saved."""
        self._status = "failed" if is_failure(error) else "interrupted"
        self.reason = LEFT_IN_MID_STEP
        if error is not None:
            self.reason = _described(error)


def is_failure(error: BaseException | None) -> bool:
    """An exception, or `sys.exit` with a message or an error status. A signal's lie above 128."""
    if isinstance(error, SystemExit):
        return 0 != error.code <= 128 if isinstance(error.code, int) else error.code is not None
    return isinstance(error, Exception)


def _described(error: BaseException) -> str:
    return masked(f"{type(error).__name__}: {error}".removesuffix(": "))
