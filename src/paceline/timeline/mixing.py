"""The order of sources that run on across epochs: those of a Mix, and the later ones of a Zip.

A position here counts the samples that steps have really held. So what `drop_last` or
`max_steps_per_epoch` cuts from an epoch is not lost: it comes next.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from itertools import pairwise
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
            if self._latest is None or self._latest[0] != number:
                own = key(self._seed, f"pass over {self.path}", number)
                self._latest = number, self._sampler._draw(size, own)
            low, high = max(start - number * size, 0), min(stop - number * size, size)
            pieces.append(self._latest[1].between(low, high))
        return np.concatenate(pieces) + self._first

    def totals(self, step: int, samples: int) -> Iterator[tuple[str, int, int]]:
        """Each source's path, its size, and its part of the `samples` before this step."""
        yield self.path, self.size, samples


class _Phase(NamedTuple):
    """A stretch of steps with the same shares."""

    step: int
    start: int  # its first turn
    before: Indices  # how many turns each source has had by then
    shares: dict[str, float]
    interleave: Interleave


class Mixture:
    """Sources that take turns, sample by sample."""

    def __init__(self, tables: weights.Tables, parts: list["Passes | Mixture"]) -> None:
        self._tables, self._parts = tables, parts
        self._phases: list[_Phase] = []

    def following(self, timeline: Timeline, drawn: Drawn, start: int) -> Self:
        """The order under a timeline that equals the last one before step `start`."""
        order = self._with_phases(timeline, drawn, start)
        order._parts = [
            part.following(timeline, partial(order._given, drawn, place), start)
            for place, part in enumerate(self._parts)
        ]
        return order

    def of_steps(self, step: int, cuts: list[int]) -> Indices:
        return self.between(cuts[0], cuts[-1])

    def between(self, start: int, stop: int) -> Indices:
        return self._dealt(self._turns(start, stop), self._counts(start))

    def totals(self, step: int, samples: int) -> Iterator[tuple[str, int, int]]:
        for part, own in zip(self._parts, self._taken(step, samples).tolist(), strict=True):
            yield from part.totals(step, own)

    def _with_phases(self, timeline: Timeline, turns_before: Drawn, start: int) -> Self:
        order, kept = copy(self), bisect_left(self._phases, start, key=attrgetter("step"))
        order._phases = phases = self._phases[:kept]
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
                phases.append(_Phase(step, turn, order._counts(turn), shares, interleave))
        return order

    def _given(self, drawn: Drawn, place: int, step: int) -> int:
        return int(self._taken(step, drawn(step))[place])

    def _taken(self, step: int, samples: int) -> Indices:
        """How many of the `samples` before this step each source has given."""
        return self._counts(samples)

    def _counts(self, turn: int) -> Indices:
        phase = self._phases[bisect_right(self._phases, turn, key=attrgetter("start")) - 1]
        return phase.before + phase.interleave.counts(turn - phase.start)

    def _turns(self, start: int, stop: int) -> Indices:
        phases, pieces = self._phases, []
        while start < stop:
            place = bisect_right(phases, start, key=attrgetter("start"))
            phase = phases[place - 1]
            end = min(stop, phases[place].start) if place < len(phases) else stop
            pieces.append(phase.interleave.turns(start - phase.start, end - phase.start))
            start = end
        return np.concatenate(pieces)

    def _dealt(self, sources: Indices, taken: Indices) -> Indices:
        """For each of these places, the next sample of its source."""
        counts, indices = np.bincount(sources).tolist(), np.empty(len(sources), np.int64)
        indices[np.argsort(sources, kind="stable")] = np.concatenate(
            [
                part.between(start, start + count)
                for part, start, count in zip(self._parts, taken.tolist(), counts, strict=False)
                if count
            ]
        )
        return indices


class BatchMixture(Mixture):
    """Sources that take turns, step by step. It gives `ratio` samples for each of a step's."""

    def __init__(self, tables: weights.Tables, parts: list[Passes | Mixture], ratio: int) -> None:
        super().__init__(tables, parts)
        none = np.zeros(len(parts), np.int64)
        self._ratio = ratio
        self._timeline: Timeline  # set by `following`
        self._marks = [(0, none, none)]  # a step, and each source's turns and samples before it

    def of_steps(self, step: int, cuts: list[int]) -> Indices:
        taken, turns = self._taken(step, cuts[0]), self._turns(step, step + len(cuts) - 1)
        return self._dealt(turns.repeat([high - low for low, high in pairwise(cuts)]), taken)

    def _with_phases(self, timeline: Timeline, turns_before: Drawn, start: int) -> Self:
        order = super()._with_phases(timeline, int, start)  # a turn is a step
        order._timeline = timeline
        order._marks = self._marks[: bisect_right(self._marks, start, key=itemgetter(0))]
        return order

    def _taken(self, step: int, samples: int) -> Indices:
        # It matters which source got each short batch, so there is no formula for this.
        marks = self._marks
        at, turns, taken = marks[bisect_right(marks, step, key=itemgetter(0)) - 1]
        while at < step:
            size, until = self._timeline.equal_steps(at)
            at, earlier = min(until, step), turns
            turns = self._counts(at)
            taken = taken + (turns - earlier) * (size * self._ratio)
            if at == until > marks[-1][0]:
                marks.append((at, turns, taken))
        return taken
