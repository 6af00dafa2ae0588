"""Skipped steps and samples. Others take their place, so that every count stays the same."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np

from paceline.timeline.checks import Indices
from paceline.timeline.keys import mix
from paceline.timeline.samplers import Draw

Skip = dict[str, Any]  # `steps` as [start, stop] pairs, `samples`, and the `step` where it starts
Wish = Callable[[Indices], Any]  # which of these candidates would do, as a mask

_TRIES = 32  # random draws for one substitute, before the epoch is searched in order
_BLOCK = 8192


def _none() -> Indices:
    return np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Skips:
    """All the skips of a plan."""

    steps: tuple[tuple[int, int], ...] = ()  # (start, stop), sorted and disjoint
    samples: Indices = field(default_factory=_none)  # sorted
    since: Indices = field(default_factory=_none)  # the step from which each of those is skipped

    def __bool__(self) -> bool:
        return bool(self.steps or len(self.samples))

    def adding(self, skips: list[Skip]) -> "Skips":
        """With these too. None of them changes a step before its own."""
        spans = [
            (max(int(start), skip["step"]), int(stop))
            for skip in skips
            for start, stop in skip.get("steps", ())
            if stop > skip["step"]
        ]
        steps: list[tuple[int, int]] = []
        for start, stop in sorted([*self.steps, *spans]):
            if steps and start <= steps[-1][1]:
                start, stop = steps[-1][0], max(stop, steps.pop()[1])
            steps.append((start, stop))
        listing = [skip for skip in skips if "samples" in skip]
        samples = np.concatenate([self.samples, *(skip["samples"] for skip in listing)])
        since = np.concatenate([self.since, *([s["step"]] * len(s["samples"]) for s in listing)])
        earliest_first = np.argsort(since, kind="stable")
        samples, first = np.unique(samples[earliest_first], return_index=True)
        return Skips(tuple(steps), samples, since[earliest_first][first])

    @property
    def step_count(self) -> int:
        return sum(stop - start for start, stop in self.steps)

    def has_step(self, step: int) -> bool:
        place = bisect_right(self.steps, step, key=itemgetter(0))
        return place > 0 and step < self.steps[place - 1][1]

    def has_samples(self, indices: Indices, step: int) -> Any:
        """Which of these dataset indices are skipped at this step, as a mask."""
        if not len(self.samples):
            return np.zeros(indices.shape, bool)
        places = np.minimum(self.samples.searchsorted(indices), len(self.samples) - 1)
        return (self.samples[places] == indices) & (self.since[places] <= step)


def substitute(draw: Draw, key: int, wishes: list[Wish]) -> int | None:
    """A keyed draw from an epoch's samples. It meets the first wish, a mask, that any can meet."""
    for wish in wishes:
        for candidates in _candidates(draw, key):
            if (fitting := candidates[wish(candidates)]).size:
                return int(fitting[mix(key, len(fitting)) % len(fitting)])
    return None


def _candidates(draw: Draw, key: int) -> Iterator[Indices]:
    for attempt in range(_TRIES):
        position = mix(key, attempt) % draw.samples
        yield draw.between(position, position + 1)
    for start in range(0, draw.samples, _BLOCK):
        yield draw.between(start, min(start + _BLOCK, draw.samples))
