"""Where two starts of a script differ."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from paceline.rerun.records import Line, Record, changed, logged

Kind = Literal["start", "indices", "batch", "state", "logged", "ending", "variable"]

_ORDER = get_args(Kind)  # within a step


@dataclass(frozen=True)
class Difference:
    """One value that is not the same. None stands for a value that a start lacks."""

    step: int
    rank: int
    kind: Kind
    name: str = ""
    expected: str | None = None
    found: str | None = None


def differences(expected: list[Record], found: list[Record], stop: int) -> list[Difference]:
    """All of them in the first `stop` steps, the earliest first, and variables last of all."""
    pairs = enumerate(zip(expected, found, strict=True))
    keyed = [each for rank, pair in pairs for each in _of_rank(rank, *pair, stop)]
    keyed.sort(key=lambda e: (e[1].kind == "variable", e[0], _ORDER.index(e[1].kind)))
    return [each for _, each in keyed]


def stretch_ends(record: Record) -> set[int]:
    """The steps after which a `run.take` ended, and the script went on."""
    return {step for steps in record.values("stretch_ends") for step in steps}


def _of_rank(rank: int, one: Record, other: Record, stop: int) -> Iterator[tuple[int, Difference]]:
    """Each with the number of steps that came before it, repeated ones included."""
    for values in changed(one.start["state"], other.start["state"]):
        yield 0, Difference(0, rank, "start", *values)
    between = stretch_ends(one) | stretch_ends(other)
    # What comes before a resumed run's first stretch is logged into the row before the resume.
    overwritten = {step - 1 for step in other.starts} if between else set()
    last_visits = dict(one.steps.keys())  # whose rows are the ones kept
    rows, their_rows = logged(one.end["rows"]), logged(other.end["rows"])
    before: Line = {}
    for order, ((step, visit), line) in enumerate(one.steps.items()):
        if (theirs := other.steps.get((step, visit))) is None:
            continue
        for kind in ("indices", "batch"):
            if line[kind] != theirs[kind]:
                yield order, Difference(step, rank, kind)
        for values in changed(line["state"], theirs["state"]):
            yield order, Difference(step, rank, "state", *values)
        if visit == last_visits[step] and step not in overwritten:
            for values in changed(rows.get(step, {}), their_rows.get(step, {})):
                # After a resume, stretches end at other steps, and what follows them moves too.
                if step not in between or None not in values:
                    yield order, Difference(step, rank, "logged", *values)
        for name in _drifting(before, line["tensors"], theirs["tensors"]):
            yield order, Difference(step, rank, "variable", name)
        before = line["tensors"]
    step = min(one.end["next_step"], other.end["next_step"], stop)
    endings = _status_at(step, one, stop), _status_at(step, other, stop)
    if endings[0] != endings[1]:
        yield len(one.steps), Difference(step - 1, rank, "ending", "", *endings)


def _drifting(before: Line, after: Line, theirs: Line) -> Iterator[str]:
    """The variables whose tensors a step changes, and leaves with other values in the two starts.

    So it is with an average of the weights. It is not so with a copy that is made afresh when it
    is needed, nor with a cache, which would differ in size.
    """
    for name, (shapes, values) in after.items():
        their_shapes, their_values = theirs.get(name, (None, None))
        if before.get(name) != after[name] and shapes == their_shapes and values != their_values:
            yield name


def _status_at(step: int, record: Record, stop: int) -> str:
    """How the run stood after so many steps. Leaving the loop at the very end is not seen."""
    status: str = record.end["status"] if record.end["next_step"] == step else "running"
    return "running" if status == "left" and step == stop else status
