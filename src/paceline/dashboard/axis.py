"""What a chart's x axis can count in place of steps: samples, epochs or seconds of training.

A row of the metrics is drawn at the count that the run had reached when its step was finished.
"""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from math import inf, nextafter
from operator import itemgetter
from typing import Any

import numpy as np
from pydantic_core import from_json

from paceline.dashboard.curve import Indices, Values
from paceline.timeline.changes import sizes_of
from paceline.timeline.segments import ByStep

Knots = list[tuple[float, float]]  # so many finished steps, and the count by then
Outline = list[dict[str, Any]]


class NoAxis(ValueError):
    """Why a run cannot be drawn by an axis, in words that follow the run's name."""


@dataclass(frozen=True)
class Axis:
    """The `counts` after so many finished `steps`. Between two of those, they rise evenly."""

    steps: Values
    counts: Values
    notice: str = ""  # what is only estimated

    def of(self, steps: Any) -> Values:
        """Where the rows of these steps are drawn."""
        counts: Values = np.interp(np.asarray(steps, float) + 1, self.steps, self.counts)
        return counts

    def step_at(self, counts: Any) -> Any:
        """The reverse of `of`, so it may lie between two steps."""
        return np.interp(counts, self.counts, self.steps) - 1


STEPS = Axis(np.array([0.0, 2.0**53]), np.array([-1.0, 2.0**53 - 1]))


class Recorded:
    """The lines of times.jsonl that hold."""

    def __init__(self) -> None:
        self.seconds: Knots = []
        self.samples: Knots = []
        self.since: int | None = None  # the step from which there is a record

    def add(self, lines: bytes) -> None:
        for line in from_json(b"[" + lines.rstrip().replace(b"\n", b",") + b"]"):
            if "samples" in line:
                self.samples.append((line["step"], line["samples"]))
            else:
                self._add_time(line["step"], line["seconds"])

    def _add_time(self, step: int, seconds: float) -> None:
        self.since = step if self.since is None else min(self.since, step)
        if self.seconds and step <= self.seconds[-1][0]:
            # The time of an abandoned stretch stays spent, and lies between two steps.
            _cut(self.seconds, step, most=seconds)
            self.seconds.append((nextafter(step, inf), seconds))
        else:
            self.seconds.append((step, seconds))
        if self.samples and step < self.samples[-1][0]:
            _cut(self.samples, step)


def _cut(knots: Knots, step: int, most: float = inf) -> None:
    """End the line at this step."""
    index = bisect_right(knots, step, key=itemgetter(0))
    steps, counts = np.array([(0.0, 0.0), *knots[max(index - 1, 0) : index + 1]]).T
    count = min(float(np.interp(step, steps, counts)), most)
    knots[index:] = []
    knots[index - (index > 0 and knots[-1][0] == step) :] = [(step, count)]


def time_axis(recorded: Recorded, step: int, seconds: float) -> Axis:
    """`step` and `seconds` are those of the run's last report."""
    if recorded.since is None and step and not seconds:
        raise NoAxis("has no record of its time")
    knots = [(0.0, 0.0), *recorded.seconds]
    steps, counts = np.array([*knots, (step, seconds)] if step > knots[-1][0] else knots).T
    since = step if recorded.since is None else recorded.since
    notice = f"has no record of its time before step {since:,}, so that is spread evenly"
    return Axis(steps, np.maximum.accumulate(counts), notice if since else "")


def sample_axis(manifest: dict[str, Any], changed: list[tuple[int, Any]], own: Recorded) -> Axis:
    """`changed` has each step at which `replan` gave a batch size, with that size."""
    outline = manifest["epochs"]
    if not outline and own.since != 0:
        raise NoAxis("has a plan of unknown length, whose samples were not recorded")
    steps, counts = _planned(outline, _Sizes(manifest["plan"], changed)) if outline else ([0], [0])
    recorded = np.array(own.samples).reshape(-1, 2).T
    steps, first = np.unique(np.append(recorded[0], steps), return_index=True)
    is_estimated = own.since != 0 and any(row["batch_size"] is None for row in outline)
    notice = "has batches whose sizes were not recorded, so it is exact only at its epochs' ends"
    return Axis(steps, np.append(recorded[1], counts)[first], notice if is_estimated else "")


def epoch_axis(outline: Outline, samples: Axis) -> Axis:
    """A part of an epoch is that share of its samples."""
    if not outline:
        raise NoAxis("has a plan of unknown length, so its epochs cannot be measured")
    ends = np.cumsum([0.0, *_by_epoch(outline, "samples")])
    ends[-1] = ends[-2] + outline[-1].get("cut_from", outline[-1]["samples"])
    return Axis(
        samples.steps, np.interp(samples.counts, ends, np.arange(len(ends))), samples.notice
    )


class _Sizes:
    """The batch size of a full step: the script's, or the last that `replan` gave."""

    def __init__(self, fingerprint: dict[str, Any], changed: list[tuple[int, Any]]) -> None:
        self._ends = list(accumulate(row["epochs"] for row in fingerprint["by_epoch"]))
        self._own = [sizes_of(row["batch_size"]) for row in fingerprint["by_epoch"]]
        self._changed = [(at, sizes_of(size)) for at, size in sorted(changed, key=itemgetter(0))]

    def changes(self) -> Indices:
        """Every step at which it may change."""
        tables = [*self._own, *(size for _, size in self._changed)]
        steps = [step for table in tables if isinstance(table, ByStep) for step in table.steps]
        return np.array([*steps, *(step for step, _ in self._changed)], np.int64)

    def at(self, step: int, epoch: int) -> int:
        size = self._own[min(bisect_right(self._ends, epoch), len(self._own) - 1)]
        if index := bisect_right(self._changed, step, key=itemgetter(0)):
            size = self._changed[index - 1][1]
        return int(size.at(step)[0] if isinstance(size, ByStep) else size or 0)


def _planned(outline: Outline, sizes: _Sizes) -> tuple[Any, Any]:
    """Knots at each epoch's start, at its last step, which may be short, and at each change."""
    starts = np.cumsum([0, *_by_epoch(outline, "steps")])
    before = np.cumsum([0, *_by_epoch(outline, "samples")])
    last_size = _by_epoch(outline, "batch_size")
    steps = np.unique(np.concatenate([starts[:-1], starts[1:] - 1, sizes.changes()]))
    steps = steps[steps < starts[-1]]
    epochs = starts.searchsorted(steps, "right") - 1
    size = last_size[epochs]
    # The outline has only an epoch's last size, which holds from its last knot but one at latest.
    is_early = steps < starts[epochs + 1] - 1
    for index in np.flatnonzero(is_early & np.isin(epochs, _epochs_of(sizes.changes(), starts))):
        size[index] = sizes.at(int(steps[index]), int(epochs[index]))
    sums = np.cumsum([0, *(np.diff(steps) * size[:-1])])
    counts = before[epochs] + sums - sums[steps.searchsorted(starts[epochs])]
    is_known = (last_size[epochs] > 0) | (steps == starts[epochs])
    return np.append(steps[is_known], starts[-1]), np.append(counts[is_known], before[-1])


def _epochs_of(steps: Indices, starts: Indices) -> Indices:
    """The epochs that have one of these steps after their first."""
    return starts.searchsorted(steps[~np.isin(steps, starts)], "right") - 1


def _by_epoch(outline: Outline, field: str) -> Indices:
    return np.repeat([row[field] or 0 for row in outline], [row["epochs"] for row in outline])
