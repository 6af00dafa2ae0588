"""A timeline as a table, with a row for each run of equal epochs."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, TypeVar

from paceline.timeline.counts import Epoch, Timeline
from paceline.timeline.intervals import Interval

T = TypeVar("T")

_MOST_ROWS = 40
_MOST_TERMS = 8
_MOST_FIRINGS = 4


def fold(values: Iterable[T]) -> list[tuple[range, T]]:
    """Each run of equal values once, with the places that it covers."""
    runs, start = [], 0
    for value, group in groupby(values):
        stop = start + sum(1 for _ in group)
        runs.append((range(start, stop), value))
        start = stop
    return runs


def outline(timeline: Timeline) -> list[dict[str, Any]]:
    """The epochs as plain data, for programs that draw the plan without loading it."""
    if timeline.provisional:
        return []
    rows = fold((e.steps, e.samples, e.batch_size or None) for e in timeline.epochs)
    return [
        {"epochs": len(epochs), "steps": steps, "samples": samples, "batch_size": batch_size}
        for epochs, (steps, samples, batch_size) in rows
    ]


def describe(timeline: Timeline, intervals: Mapping[str, Interval]) -> str:
    """A headline and a table. Firings are listed by their step in the epoch."""
    if timeline.provisional:
        bounds = {"epochs": timeline.limits.epochs, "steps": timeline.limits.steps}
        most = " or ".join(f"{count:,} {unit}" for unit, count in bounds.items() if count)
        lines = [f"a stream of unknown length: {most}"]
        return "\n".join(lines + [f"{name}: {interval}" for name, interval in intervals.items()])

    counted = {name: each for name, each in intervals.items() if each._unit != "seconds"}
    columns = [_firings_by_epoch(interval, timeline) for interval in counted.values()]
    rows = fold(
        (f"{epoch.samples:,}", _batch_size(epoch), f"{epoch.steps:,}", *firings)
        for epoch, *firings in zip(timeline.epochs, *columns, strict=True)
    )
    table = [["epoch", "samples", "batch size", "steps", "step numbers"]]
    table[0] += [f"{name} ({interval})" for name, interval in counted.items()]
    for epochs, cells in rows if len(rows) <= _MOST_ROWS else rows[: _MOST_ROWS - 1] + rows[-1:]:
        first, last = timeline.epochs[epochs[0]], timeline.epochs[epochs[-1]]
        steps = _span(first.first_step, last.first_step + last.steps - 1)
        table.append([_span(epochs[0], epochs[-1]), *cells[:3], steps, *cells[3:]])
    if len(rows) > _MOST_ROWS:
        table.insert(-1, ["..."] * len(table[0]))

    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [_headline(timeline), *("  ".join(map(str.rjust, row, widths)) for row in table)]
    if counted:
        lines.append("Intervals are listed by their step within the epoch, from 0.")
    lines += [f"{name}: every {each}" for name, each in intervals.items() if name not in counted]
    return "\n".join(lines)


def _headline(timeline: Timeline) -> str:
    sizes = [epoch.size for epoch in timeline.epochs]
    terms = []
    for epochs, steps in fold(epoch.steps for epoch in timeline.epochs):
        terms += (
            [f"{steps:,}"] * len(epochs) if len(epochs) < 4 else [f"{len(epochs):,} x {steps:,}"]
        )
    sums = f"{' + '.join(terms)} = " if len(sizes) > 1 and len(terms) <= _MOST_TERMS else ""
    unit = "step" if timeline.total_steps == 1 else "steps"
    return f"{_span(min(sizes), max(sizes))} samples: {sums}{timeline.total_steps:,} {unit}"


def _batch_size(epoch: Epoch) -> str:
    if epoch.bounds is None:
        return f"{epoch.batch_size:,}"
    return f"~{epoch.samples / epoch.steps:,.0f}"


def _firings_by_epoch(interval: Interval, timeline: Timeline) -> list[str]:
    return [_firings(interval, timeline, epoch) for epoch in timeline.epochs]


def _firings(interval: Interval, timeline: Timeline, epoch: Epoch) -> str:
    """The first few and the last, so that an epoch of a billion steps is as quick as any."""
    stop = epoch.first_step + epoch.steps
    last = interval._previous(stop, timeline)
    shown: list[str] = []
    step = epoch.first_step
    while step <= last and len(shown) < _MOST_FIRINGS:
        step = interval._reaching(interval._passed(step, timeline) + 1, timeline, step, stop)
        shown.append(str(step - epoch.first_step))
        step += 1
    if step <= last:
        shown[-1:] = ["...", str(last - epoch.first_step)]
    return " ".join(shown) or "-"


def _span(low: int, high: int) -> str:
    return f"{low:,}" if low == high else f"{low:,}-{high:,}"
