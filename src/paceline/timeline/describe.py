"""A timeline as a table, with a row for each run of equal epochs."""

from collections.abc import Iterable, Mapping
from html import escape
from itertools import groupby
from operator import itemgetter
from typing import Any, Self, TypeVar

from paceline.timeline.intervals import Interval
from paceline.timeline.timeline import Epoch, Timeline

T = TypeVar("T")

_MOST_ROWS = 40
_MOST_TERMS = 8
_MOST_FIRINGS = 4
_MOST_SIZES = 4


class Table(str):
    """The text of a table, which keeps its cells for `as_html`. The first row is its head."""

    rows: list[list[str]]

    @classmethod
    def of(cls, rows: list[list[str]]) -> Self:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = cls("\n".join("  ".join(map(str.rjust, row, widths)) for row in rows))
        table.rows = rows
        return table


def as_html(blocks: Iterable[str]) -> str:
    """Lines and tables for a notebook, in its own colours. The first line is the headline."""

    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    headline, *others = blocks
    parts = [f"<p><b>{escape(headline)}</b></p>"]
    for block in others:
        if isinstance(block, Table):
            head, body = row("th", block.rows[0]), "".join(row("td", r) for r in block.rows[1:])
            parts.append(f"<table><thead>{head}</thead><tbody>{body}</tbody></table>")
        else:
            parts.append(f"<p>{escape(block)}</p>")
    # Or Jupyter would typeset a name with dollar signs as a formula.
    return f'<div class="mathjax_ignore tex2jax_ignore">{"".join(parts)}</div>'


def fold(runs: Iterable[tuple[int, T]]) -> list[tuple[range, T]]:
    """From (count, value) pairs, each run of equal values once, with the places that it covers."""
    folded, start = [], 0
    for value, group in groupby(runs, key=itemgetter(1)):
        stop = start + sum(count for count, _ in group)
        folded.append((range(start, stop), value))
        start = stop
    return folded


def outline(timeline: Timeline) -> list[dict[str, Any]]:
    """The epochs as plain data, for programs that draw the plan without loading it.

    If the plan ends in mid-epoch, the last row's `cut_from` is that whole epoch's samples.
    """
    if not timeline.exact:
        return []
    rows = fold((n, (e.steps, e.samples, e.batch_sizes[-1])) for n, e in timeline.equal_epochs())
    table = [
        {"epochs": len(epochs), "steps": steps, "samples": samples, "batch_size": size or None}
        for epochs, (steps, samples, size) in rows
    ]
    if not (last := timeline.segments[-1]).ends_epoch:
        table[-1]["cut_from"] = last.size
    return table


def describe(timeline: Timeline, intervals: Mapping[str, Interval]) -> str:
    """A headline and a table. Firings are listed by their step in the epoch."""
    return "\n".join(blocks_of(timeline, intervals))


def blocks_of(timeline: Timeline, intervals: Mapping[str, Interval]) -> list[str]:
    """The lines of that description, with its `Table` as one."""
    if not timeline.exact:
        bounds = {unit: getattr(timeline.limits, unit) for unit in ("epochs", "steps", "samples")}
        most = " or ".join(f"{count:,} {unit}" for unit, count in bounds.items() if count)
        lines = [f"a stream of unknown length: {most}"]
        return lines + [f"{name}: {interval}" for name, interval in intervals.items()]

    counted = {name: each for name, each in intervals.items() if each._unit != "seconds"}
    each_epoch = ((1, timeline.epoch(number)) for number in range(timeline.epochs))
    rows = fold(
        (count, _cells(epoch, counted.values(), timeline))
        for count, epoch in (each_epoch if counted else timeline.equal_epochs())
    )
    table = [["epoch", "samples", "batch size", "steps", "step numbers"]]
    table[0] += [f"{name} ({interval})" for name, interval in counted.items()]
    for epochs, cells in rows if len(rows) <= _MOST_ROWS else rows[: _MOST_ROWS - 1] + rows[-1:]:
        first, last = timeline.epoch(epochs[0]), timeline.epoch(epochs[-1])
        steps = _span(first.first_step, last.first_step + last.steps - 1)
        table.append([_span(epochs[0], epochs[-1]), *cells[:3], steps, *cells[3:]])
    if len(rows) > _MOST_ROWS:
        table.insert(-1, ["..."] * len(table[0]))

    lines = [_headline(timeline), Table.of(table)]
    if changed := sorted({each.step for each in timeline.settings[1:]}):
        shown = [f"{step:,}" for step in changed[-_MOST_TERMS:]]
        more = f"{len(changed):,} times, last " * (len(changed) > len(shown))
        lines.append(
            f"The plan is changed {more}at step{'s' * (len(shown) > 1)} {', '.join(shown)}."
        )
    if counted:
        lines.append("Intervals are listed by their step within the epoch, from 0.")
    lines += [f"{name}: every {each}" for name, each in intervals.items() if name not in counted]
    return lines


def describe_sources(rows: list[tuple[str, int, int]]) -> list[str]:
    """A table of how often each source is passed through, from its name, size and samples."""
    total = sum(samples for *_, samples in rows)
    table = [["source", "size", "samples", "share", "passes"]]
    for name, size, samples in rows:
        passes = f"{samples / size:,.2f}" if samples >= size / 10 else f"{samples / size:.2g}"
        table.append([name, f"{size:,}", f"{samples:,}", f"{samples / total:.1%}", passes])
    return [Table.of(table)] if rows else []


def _headline(timeline: Timeline) -> str:
    sizes = [segment.size for segment in timeline.segments]
    terms = []
    for epochs, steps in fold((count, epoch.steps) for count, epoch in timeline.equal_epochs()):
        terms += (
            [f"{steps:,}"] * len(epochs) if len(epochs) < 4 else [f"{len(epochs):,} x {steps:,}"]
        )
    sums = f"{' + '.join(terms)} = " if timeline.epochs > 1 and len(terms) <= _MOST_TERMS else ""
    unit = "step" if timeline.total_steps == 1 else "steps"
    return f"{_span(min(sizes), max(sizes))} samples: {sums}{timeline.total_steps:,} {unit}"


def _cells(epoch: Epoch, intervals: Iterable[Interval], timeline: Timeline) -> tuple[str, ...]:
    sizes = [f"{n:,}" if n else f"~{epoch.samples / epoch.steps:,.0f}" for n in epoch.batch_sizes]
    if len(sizes) > _MOST_SIZES:
        sizes[1:-1] = ["..."]
    firings = (_firings(interval, timeline, epoch) for interval in intervals)
    return f"{epoch.samples:,}", " > ".join(sizes), f"{epoch.steps:,}", *firings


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
