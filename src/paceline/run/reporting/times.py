"""times.jsonl: how long the run had trained by some of its steps, for the dashboard's x axis.

The file is only ever appended to. A line whose step is not above an earlier one's, as after a
resume or a rewind, takes the place of all that lie beyond it.
"""

from bisect import bisect_right
from operator import attrgetter

from paceline.run.run_state import RunState
from paceline.store.folder import Folder
from paceline.store.journal import Journal

# A line is due after so many seconds, or this share of the time so far: 8,000 lines for a week.
_LEAST, _SHARE = 0.25, 0.001
_FIRST_STEP = attrgetter("first_step")


class Times:
    """Where the plan's outline cannot tell a step's samples, their count is noted too."""

    def __init__(self, folder: Folder) -> None:
        self._lines = Journal(folder.following(folder.times))
        self._loads = 0
        self._seen = self._noted = 0, 0.0  # a step, and the seconds before it

    def record(self, current: RunState) -> None:
        """What cannot be written is kept for the next call."""
        step, seconds = now = current.next_step, current.clock.seconds
        if current.loads != self._loads:
            if self._seen != self._noted:
                self._note(*self._seen)  # the end of the stretch that a rewind has left
            self._note(*now)
        elif step != self._noted[0]:
            self._count_samples(current)
            is_due = seconds - self._noted[1] >= max(_LEAST, _SHARE * seconds)
            if is_due or not current.lifecycle.live:
                self._note(*now)
        self._loads, self._seen = current.loads, now
        self._lines.flush()

    def _note(self, step: int, seconds: float) -> None:
        self._lines.note({"step": step, "seconds": round(seconds, 4)})
        self._noted = step, seconds

    def _count_samples(self, current: RunState) -> None:
        """After each run of equal batches, in a stream of unknown length or under a TokenBudget."""
        timeline, step = current.feed.timeline, self._seen[0]
        while step < current.next_step:
            whole = timeline.segments[bisect_right(timeline.segments, step, key=_FIRST_STEP) - 1]
            if timeline.exact and whole.batch_size:
                step = whole.first_step + whole.steps * whole.repeats
            else:
                step = min(timeline.equal_steps(step)[1], current.next_step)
                self._lines.note({"step": step, "samples": timeline.samples_before(step)})
