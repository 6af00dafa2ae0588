"""Whether another plan can take over a run: it can if every finished step stays as it was."""

from bisect import bisect_left, bisect_right
from dataclasses import replace
from itertools import accumulate
from typing import Any

from paceline.timeline import weights
from paceline.timeline.changes import sizes_of
from paceline.timeline.fingerprint import SETTINGS, Fingerprint, rewritten
from paceline.timeline.segments import Shape
from paceline.timeline.timeline import Timeline


def first_altered(
    old: Fingerprint, new: Fingerprint, timeline: Timeline, steps: int, samples: int
) -> int | None:
    """The first of a run's finished `steps`, which held so many `samples`, that would differ.

    `old` and `new` are of the script's plans, and `timeline` is the new one with the run's changes.
    """
    if not steps:
        return None
    if any(old[name] != new[name] for name in SETTINGS if name not in ("drop_last", "span_epochs")):
        return 0
    # A Mix may have gained sources at its end, if their weights have been 0 so far.
    sources = old.get("sources", [])
    if sources != new.get("sources", [])[: len(sources) or None]:
        return 0
    altered = [timeline.total_steps] * (timeline.total_steps < steps)
    steps = min(steps, timeline.total_steps)
    altered += _weighted_differently(old, new, timeline, steps)
    names = ("sampler",) if "" in old.get("weights", ()) else ("data size", "sampler")
    before, now = _Rows(old), _Rows(new)
    for epoch in sorted(
        n for n in {0, *before.ends, *now.ends} if n < timeline.epochs_touched(steps)
    ):
        rows = before.at(epoch), now.at(epoch)
        differs = all(rows) and any(rows[0][name] != rows[1][name] for name in names)
        if differs or rewritten(*rows) is not None:
            steps = bisect_left(
                range(steps), epoch + 1, key=lambda s: timeline.epochs_touched(s + 1)
            )
            altered.append(steps)
            break
    if steps:
        altered += _cut_differently(
            _unbounded(timeline, old, steps), _unbounded(timeline, new, steps)
        )
    if not altered and timeline.samples_before(steps) != samples:
        return steps - 1  # the old plan's end cut it short
    return min(altered, default=None)


def _weighted_differently(
    old: Fingerprint, new: Fingerprint, timeline: Timeline, steps: int
) -> list[int]:
    """For each Mix, the first of these steps at which its sources would have other shares."""
    found = []
    for mix, data in old.get("weights", {}).items():
        given = (data, new["weights"].get(mix, data))
        tables = [{path: weights.table_of(each) for path, each in own.items()} for own in given]
        before, now = (dict(weights.shares_from(own, timeline, 0, steps)) for own in tables)
        was, it_is = before[0], now[0]
        for step in sorted({*before, *now}):
            was, it_is = before.get(step, was), now.get(step, it_is)
            if any(was.get(path, 0) != share for path, share in it_is.items()):
                found.append(step)
                break
    return found


class _Rows:
    """A fingerprint's row for each epoch."""

    def __init__(self, fingerprint: Fingerprint) -> None:
        self._rows: list[dict[str, Any]] = [*fingerprint["by_epoch"], {}]
        self.ends = list(accumulate(row["epochs"] for row in fingerprint["by_epoch"]))

    def at(self, epoch: int) -> dict[str, Any]:
        return dict(self._rows[bisect_right(self.ends, epoch)])


def _unbounded(timeline: Timeline, fingerprint: Fingerprint, steps: int) -> Timeline:
    """The first steps of the timeline, cut into batches as the fingerprint says."""
    rows = _Rows(fingerprint)

    def shape_of(epoch: int) -> Shape:
        shape = timeline.shape_of(min(epoch, timeline.epochs_touched(steps) - 1))
        size = timeline.size_of(min(epoch, timeline.epochs_touched(steps) - 1))
        if row := rows.at(epoch):
            sizes = None if shape.bounds is not None else sizes_of(row["batch_size"])
            shape = shape._replace(batch_size=sizes, max_steps=row["max_steps_per_epoch"])
        return shape._replace(size=size, steady=False)

    ends = {name: fingerprint[name] for name in ("drop_last", "span_epochs")}
    limits = replace(timeline.limits, epochs=None, steps=steps, samples=None, **ends)
    changed = [
        s._replace(shape_of=shape_of, limits=limits) for s in timeline.settings if s.step < steps
    ]
    return Timeline(shape_of, limits).amended(changed)


def _cut_differently(old: Timeline, new: Timeline) -> list[int]:
    """Two timelines can only part where a segment of either starts or ends."""
    edges = {
        step
        for segment in (*old.segments, *new.segments)
        for step in (segment.first_step, segment.first_step + segment.steps - 1)
    }
    return [
        step
        for step in edges
        if (old.locate(step), old.positions(step)) != (new.locate(step), new.positions(step))
    ]
