"""What a run's metrics say of where it went wrong, before any of it is made again."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from statistics import median

from paceline.rerun.debug.task import Spike
from paceline.store.metrics import Row

_FEWEST, _MOST = 5, 20  # losses that say what is usual


def is_loss(name: str) -> bool:
    return re.search("loss(?![a-z])", name.lower()) is not None


class History:
    """The logged values, by name."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._columns: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for row in rows:
            for name in row.keys() - {"step", "epoch"}:
                self._columns[name].append((row["step"], row[name]))
        self.names = sorted(self._columns)
        losses = list(filter(is_loss, self.names))
        # A batch's own loss goes up and down more than a validation's or a running mean.
        self.loss = "loss" if "loss" in losses else max(losses, key=self._roughness, default=None)
        ending_badly = [n for n in self.names if not math.isfinite(self._columns[n][-1][1])]
        self.telling = losses or ending_badly or self.names  # whether the training is healthy
        self._losses = [each for each in self._columns[self.loss or ""] if math.isfinite(each[1])]

    def _roughness(self, name: str) -> tuple[float, int]:
        """How much its slope changes in all, leaving out rare jumps, and how often it is logged."""
        values = [value for _, value in self._columns[name] if math.isfinite(value)]
        bends = [abs(b - a) for a, b in pairwise(b - a for a, b in pairwise(values))]
        return median(bends or [0]) * len(bends), len(self._columns[name])

    def not_finite(self, names: Sequence[str]) -> dict[int, list[str]]:
        """By step. A value that starts so and is finite later, as `best_loss`, was only unset."""
        found = defaultdict(list)
        for name in names:
            column = self._columns[name]
            unset = len(list(takewhile(lambda each: not math.isfinite(each[1]), column)))
            for step, value in column[0 if name == self.loss else unset % len(column) :]:
                if not math.isfinite(value):
                    found[step].append(name)
        return dict(sorted(found.items()))

    def last_healthy(self, before: int) -> int:
        """The last step before this one that logged a finite loss, or else 0."""
        return max((step for step, _ in self._losses if step < before), default=0)

    def spikes(self) -> Iterator[Spike]:
        """Each loss that lies above the last 20 by more than twice their spread."""
        usual: deque[float] = deque(maxlen=_MOST)
        in_a_row = 0
        for step, loss in self._losses:
            if len(usual) >= _FEWEST and loss > (highest := max(usual)):
                spread = max(highest - min(usual), abs(highest) / 4)
                if loss > highest + 2 * spread and in_a_row < _MOST:  # or it is the new level
                    in_a_row += 1
                    yield Spike(step=step, loss=loss, highest=highest, spread=spread)
                    continue
            in_a_row = 0
            usual.append(loss)

    def ceiling(self, before: int) -> float | None:
        """Ten times the run's first loss: above that it has diverged, whatever the batch."""
        first = [abs(loss) for step, loss in self._losses[:1] if step < before]
        return 10 * max(*first, 1.0) if first else None

    def diverged_at(self, before: int) -> int | None:
        """The step since which the loss has been above the ceiling, if it is so before this one."""
        ceiling = self.ceiling(before) or math.inf
        earlier = (each for each in reversed(self._losses) if each[0] < before)
        return min((step for step, _ in takewhile(lambda e: e[1] > ceiling, earlier)), default=None)
