"""The order of sources that run on across epochs: those of a Mix, and the later ones of a Zip.

A position here counts the samples that steps have really held. So what `drop_last` or
`max_steps_per_epoch` cuts from an epoch is not lost: it comes next.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cache, partial
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, Self

import numpy as np

from paceline.timeline import weights
from paceline.timeline.checks import Indices
from paceline.timeline.interleave import Interleave
from paceline.timeline.keys import key
from paceline.timeline.samplers import Draw
from paceline.timeline.timeline import Timeline

Drawn = Callable[[int], int]  # how many samples a source has given before a step


class Passes:
    """One source, again and again, in a new order for each pass."""

    def __init__(self, path: str, first: int, size: int, sampler: Any, seed: int) -> None:
        self.path, self.size, self._first = path, size, first
        self._sampler, self._seed = sampler, seed
        self._latest: tuple[int, Draw] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}

    def following(self, timeline: Timeline, drawn: Drawn, start: int) -> Self:
        return self

    def of_steps(self, step: int, cuts: list[int]) -> Indices:
        """The indices of the steps from `step` on, which start and end at these positions."""
        return self.between(cuts[0], cuts[-1])

    def between(self, start: int, stop: int) -> Indices:
        size, pieces = self.size, []
        for number in range(start // size, (stop - 1) // size + 1):
            low, high = max(start - number * size, 0), min(stop - number * size, size)
            pieces.append(self._draw(number).between(low, high))
        return np.concatenate(pieces) + self._first

    def steps_of(self, indices: Indices, drawn: Drawn, steps: int) -> Iterator[int]:
        """Those of the first so many steps that hold any of these indices."""
        own = indices[(indices >= self._first) & (indices < self._first + self.size)] - self._first
        drawn = cache(drawn)
        for start in range(0, drawn(steps), self.size) if len(own) else ():
            found = self._draw(start // self.size).find(own, drawn(steps) - start)
            for position in (start + found).tolist():
                yield bisect_right(range(steps), position, key=drawn) - 1

    def totals(self, step: int, samples: int) -> Iterator[tuple[str, int, int]]:
        """Each source's path, its size, and its part of the `samples` before this step."""
        yield self.path, self.size, samples

    def _draw(self, number: int) -> Draw:
        if self._latest is None or self._latest[0] != number:
            own = key(self._seed, f"pass over {self.path}", number)
            self._latest = number, self._sampler._draw(self.size, own)
        return self._latest[1]


class _Phase(NamedTuple):
    """A stretch of steps with the same shares."""

    step: int
    start: int  # its first turn
    before: Indices  # how many turns each source has had by then
    shares: dict[str, float]
    interleave: Interleave


class Turns:
    """Whose turn it is among some sources, under weights that change from step to step."""

    def __init__(self, tables: weights.Tables) -> None:
        self._tables = tables
        self._phases: list[_Phase] = []

    def following(self, timeline: Timeline, turns_before: Drawn, start: int) -> Self:
        """The turns under a timeline that equals the last one before step `start`."""
        turns, kept = copy(self), bisect_left(self._phases, start, key=attrgetter("step"))
        turns._phases = phases = self._phases[:kept]
        for step, shares in weights.shares_from(
            self._tables, timeline, start, timeline.total_steps
        ):
            values = list(shares.values())
            if not phases:
                none = np.zeros(len(values), np.int64)
                phases.append(_Phase(0, 0, none, shares, Interleave(values)))
            elif shares != (last := phases[-1]).shares:
                turn = turns_before(step)
                interleave = last.interleave.followed_by(values, turn - last.start)
                phases.append(_Phase(step, turn, turns.counts(turn), shares, interleave))
        return turns

    def counts(self, turn: int) -> Indices:
        """How many turns each source has had before this one."""
        phase = self._phases[bisect_right(self._phases, turn, key=attrgetter("start")) - 1]
        return phase.before + phase.interleave.counts(turn - phase.start)

    def between(self, start: int, stop: int) -> Indices:
        """The source of each turn from `start` up to `stop`."""
        phases, pieces = self._phases, []
        while start < stop:
            place = bisect_right(phases, start, key=attrgetter("start"))
            phase = phases[place - 1]
            end = min(stop, phases[place].start) if place < len(phases) else stop
            pieces.append(phase.interleave.turns(start - phase.start, end - phase.start))
            start = end
        return np.concatenate(pieces)


def dealt(
    turns: Indices, taken: Indices, sources: Sequence[Callable[[int, int], Indices]]
) -> Indices:
    """For each turn, the next value of its source, of which so many have been `taken` before."""
    counts, values = np.bincount(turns).tolist(), np.empty(len(turns), np.int64)
    narrow = turns.astype(np.min_scalar_type(len(sources)))  # up to 16 bits get a radix sort
    values[np.argsort(narrow, kind="stable")] = np.concatenate(
        [
            between(start, start + count)
            for between, start, count in zip(sources, taken.tolist(), counts, strict=False)
            if count
        ]
    )
    return values


class Mixture:
    """Sources that take turns, sample by sample."""

    def __init__(self, tables: weights.Tables, parts: list["Passes | Mixture"]) -> None:
        self._turns, self._parts = Turns(tables), parts

    def following(self, timeline: Timeline, drawn: Drawn, start: int) -> Self:
        """The order under a timeline that equals the last one before step `start`."""
        order = copy(self)
        order._follow(timeline, drawn, start)
        order._parts = [
            part.following(timeline, partial(order._given, drawn, place), start)
            for place, part in enumerate(self._parts)
        ]
        return order

    def of_steps(self, step: int, cuts: list[int]) -> Indices:
        return self.between(cuts[0], cuts[-1])

    def between(self, start: int, stop: int) -> Indices:
        sources = [part.between for part in self._parts]
        return dealt(self._turns.between(start, stop), self._turns.counts(start), sources)

    def steps_of(self, indices: Indices, drawn: Drawn, steps: int) -> Iterator[int]:
        for place, part in enumerate(self._parts):
            yield from part.steps_of(indices, partial(self._given, drawn, place), steps)

    def totals(self, step: int, samples: int) -> Iterator[tuple[str, int, int]]:
        for part, own in zip(self._parts, self._taken(step, samples).tolist(), strict=True):
            yield from part.totals(step, own)

    def _follow(self, timeline: Timeline, drawn: Drawn, start: int) -> None:
        self._turns = self._turns.following(timeline, drawn, start)

    def _given(self, drawn: Drawn, place: int, step: int) -> int:
        return int(self._taken(step, drawn(step))[place])

    def _taken(self, step: int, samples: int) -> Indices:
        """How many of the `samples` before this step each source has given."""
        return self._turns.counts(samples)


class BatchMixture(Mixture):
    """Sources that take turns, step by step. It gives `ratio` samples for each of a step's."""

    def __init__(self, tables: weights.Tables, parts: list[Passes | Mixture], ratio: int) -> None:
        super().__init__(tables, parts)
        none = np.zeros(len(parts), np.int64)
        self._ratio = ratio
        self._timeline: Timeline  # set by `following`
        self._marks = [(0, none, none)]  # a step, and each source's turns and samples before it

    def of_steps(self, step: int, cuts: list[int]) -> Indices:
        turns = self._turns.between(step, step + len(cuts) - 1).repeat(np.diff(cuts))
        return dealt(turns, self._taken(step, cuts[0]), [part.between for part in self._parts])

    def _follow(self, timeline: Timeline, drawn: Drawn, start: int) -> None:
        super()._follow(timeline, int, start)  # a turn is a step
        self._timeline = timeline
        self._marks = self._marks[: bisect_right(self._marks, start, key=itemgetter(0))]

    def _taken(self, step: int, samples: int) -> Indices:
        # It matters which source got each short batch, so there is no formula for this.
        marks = self._marks
        at, turns, taken = marks[bisect_right(marks, step, key=itemgetter(0)) - 1]
        while at < step:
            size, until = self._timeline.equal_steps(at)
            at, earlier = min(until, step), turns
            turns = self._turns.counts(at)
            taken = taken + (turns - earlier) * (size * self._ratio)
            if at == until > marks[-1][0]:
                marks.append((at, turns, taken))
        return taken
