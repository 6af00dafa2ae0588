"""A timeline as plain data, from which a folder counts its steps without the script."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from paceline.timeline.changes import Change, Load, amended, check_fits, sizes_of
from paceline.timeline.describe import fold
from paceline.timeline.segments import ByStep, Limits, Shape
from paceline.timeline.timeline import Timeline

Layout = dict[str, Any]


class _OnlyTheScriptKnows(Exception):
    """How long an epoch is."""


def layout_of(timeline: Timeline) -> Layout | None:
    """None for a stream of unknown length, and where a sampler makes its own batches."""
    if not timeline.exact or any(each.shape.bounds is not None for each in timeline.segments):
        return None
    shapes = [{"epochs": len(epochs), **row} for epochs, row in fold(_rows(timeline))]
    return {"limits": asdict(timeline.limits), "shapes": shapes}


def _rows(timeline: Timeline) -> Iterator[tuple[int, dict[str, Any]]]:
    for number in range(timeline.epochs_touched(timeline.total_steps)):
        shape = timeline.shape_of(number)
        size, cap = shape.batch_size, shape.max_steps
        row = {
            "size": int(timeline.size_of(number)),
            "batch_size": size._as_data() if isinstance(size, ByStep) else size and int(size),
            "max_steps": cap and int(cap),
            "sampler": str(shape.sampler),
            "steady": shape.steady,
        }
        yield 1, row
        if shape.steady:
            return


def timeline_of(
    layout: Layout | None, made: Iterable[Change], ahead: Iterable[Change], load: Load
) -> Timeline | None:
    """The timeline after these changes, or None if only the script can tell.

    A change that is `ahead` is left out if it does not fit, as the run will leave it out.
    """
    if layout is None:
        return None
    shapes: list[Shape] = []
    for row in layout["shapes"]:
        shape = Shape(row["size"], sizes_of(row["batch_size"]), row["max_steps"])
        shapes += [shape._replace(sampler=row["sampler"], steady=row["steady"])] * row["epochs"]

    def shape_of(epoch: int) -> Shape:
        if epoch >= len(shapes) and not shapes[-1].steady:
            raise _OnlyTheScriptKnows
        return shapes[min(epoch, len(shapes) - 1)]

    def under(sampler: dict[str, Any]) -> Callable[[int], Shape]:
        if sampler["length"] is None or sampler["kind"] == "TokenBudget":
            raise _OnlyTheScriptKnows
        return lambda n: shape_of(n)._replace(size=sampler["length"], sampler=sampler["text"])

    def changed(timeline: Timeline, changes: Iterable[Change]) -> Timeline:
        given = [c | {"sampler": under(c["sampler"])} if "sampler" in c else c for c in changes]
        return amended(timeline, given, under, load)

    try:
        timeline = changed(Timeline(shape_of, Limits(**layout["limits"])), made)
        for change in ahead:
            with suppress(ValueError):
                check_fits(timeline, change)
                timeline = changed(timeline, [change])
        return timeline
    except _OnlyTheScriptKnows:
        return None
