"""Where two trials differ, and which of those differences are only measurements of time."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from paceline.cli.verify.records import Record

Kind = Literal["start", "indices", "batch", "state", "logged", "ending"]

_ORDER = get_args(Kind)  # within a step
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_MEASURED = re.compile(
    r"times?|timer|timings?|(time)?stamp|(wall|run|up)time|(wall)?clock|wall|date|elapsed|duration"
    r"|latency|eta|dt|ms|s|secs?|seconds?|minutes?|hours?|started|speed|throughput|[fistq]ps|mfu"
    r"|t?flops|mem|memory|rss|pid"
)
_SMALL = re.compile(r"-?\d\d?(\.\d+)?(e-\d+)?")  # unlike the reading of a clock
_COMPUTED = re.compile(r"loss(es)?|acc|accuracy|error|perplexity|reward|score")


@dataclass(frozen=True)
class Difference:
    """One value that is not the same. None stands for a value that a trial lacks."""

    step: int
    rank: int
    kind: Kind
    name: str = ""
    expected: str | None = None
    found: str | None = None


def differences(expected: list[Record], found: list[Record], stop: int) -> list[Difference]:
    """All of them in the first `stop` steps, the earliest first."""
    pairs = enumerate(zip(expected, found, strict=True))
    keyed = [each for rank, pair in pairs for each in _of_rank(rank, *pair, stop)]
    return [each for _, each in sorted(keyed, key=lambda e: (e[0], _ORDER.index(e[1].kind)))]


def _of_rank(rank: int, one: Record, other: Record, stop: int) -> Iterator[tuple[int, Difference]]:
    """Each with the number of steps that came before it, repeated ones included."""
    for values in changed(one.start["state"], other.start["state"]):
        yield 0, Difference(0, rank, "start", *values)
    between = one.stretch_ends | other.stretch_ends
    # What comes before a resumed run's first stretch is logged into the row before the resume.
    overwritten = {step - 1 for step in other.starts} if between else set()
    last_visits = dict(one.steps.keys())  # whose rows are the ones kept
    for order, ((step, visit), line) in enumerate(one.steps.items()):
        if (theirs := other.steps.get((step, visit))) is None:
            continue
        for kind in ("indices", "batch"):
            if line[kind] != theirs[kind]:
                yield order, Difference(step, rank, kind)
        for values in changed(line["state"], theirs["state"]):
            yield order, Difference(step, rank, "state", *values)
        if visit == last_visits[step] and step not in overwritten:
            for values in changed(one.rows.get(step, {}), other.rows.get(step, {})):
                # After a resume, stretches end at other steps, and what follows them moves too.
                if step not in between or None not in values:
                    yield order, Difference(step, rank, "logged", *values)
    step = min(one.end["next_step"], other.end["next_step"], stop)
    endings = _status_at(step, one, stop), _status_at(step, other, stop)
    if endings[0] != endings[1]:
        yield len(one.steps), Difference(step - 1, rank, "ending", "", *endings)


def _status_at(step: int, record: Record, stop: int) -> str:
    """How the run stood after so many steps. Leaving the loop at the very end is not seen."""
    status: str = record.end["status"] if record.end["next_step"] == step else "running"
    return "running" if status == "left" and step == stop else status


def changed(
    one: Mapping[str, str], other: Mapping[str, str]
) -> Iterator[tuple[str, str | None, str | None]]:
    for name in {**one, **other}:
        if one.get(name) != other.get(name):
            yield name, one.get(name), other.get(name)


class Measurements:
    """Tells times, speeds and the like from the results of training.

    There are three signs, and it takes two: the value differs between two identical runs, its
    name says so, and the script imports a clock. A time that feeds training is still found, by
    the weights.
    """

    def __init__(self, unbroken: Record, between_identical_runs: list[Difference]) -> None:
        self._unbroken = unbroken
        self._varying = {_family(each.name) for each in between_identical_runs}
        self._logged = {name for row in unbroken.rows.values() for name in row}
        self.excused: dict[str, None] = {}  # in order

    def without(self, found: list[Difference]) -> list[Difference]:
        """The differences that count."""
        counted = []
        for each in found:
            if self._is_one(each):
                self.excused[_family(each.name)] = None
            else:
                counted.append(each)
        return counted

    def _is_one(self, each: Difference) -> bool:
        if each.kind not in ("start", "state", "logged"):
            return False
        if each.name.startswith(tuple(self._unbroken.start["trained"])):
            return False
        words = _words(each.name)
        named = any(map(_MEASURED.fullmatch, words))
        clock: bool = self._unbroken.end["clock"]
        varies = _family(each.name) in self._varying
        if each.kind == "logged" and None in (each.expected, each.found):
            # A clock may decide when any value is logged.
            return (varies or each.name not in self._logged) + named + clock >= 2
        if any((value or "").startswith("#") for value in (each.expected, each.found)):
            return named and varies  # a tensor or an array is seldom a time
        if named:
            return varies or clock
        # With no name to go by, only weights that stay the same can vouch for it.
        is_result = _COMPUTED.fullmatch("".join(words[-1:])) or not self._unbroken.start["trained"]
        is_drawn = each.kind == "start" and _SMALL.fullmatch(each.expected or "")
        return varies and clock and not (is_result or is_drawn)


def _words(name: str) -> list[str]:
    """Those of a logged name, or of the last key in a place that is text."""
    *_, last = name, *re.findall(r"\['(.*?)'\]", name)
    return [word.lower() for word in _WORD.findall(last)]


def _family(name: str) -> str:
    """The items of a list count as one value."""
    return re.sub(r"\[\d+\]", "[...]", name, count=1)
