"""Skipped steps and samples. Others take their place, so that every step keeps its number."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from paceline.timeline.checks import ENDLESS, Indices
from paceline.timeline.keys import mix
from paceline.timeline.samplers import Draw

Skip = dict[str, Any]  # `steps` as [start, stop] pairs, `samples`, and the `step` where it starts
Wish = Callable[[Indices], Any]  # which of these candidates would do, as a mask

Span = tuple[int, int]  # a start and a stop

_MOST_AVOIDED = 16
_TRIES = 32  # random draws for one substitute, before the epoch is searched in order
_BLOCK = 8192


def _none() -> Indices:
    return np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Skips:
    """All the skips of a plan."""

    steps: tuple[Span, ...] = ()  # sorted and disjoint
    samples: Indices = field(default_factory=_none)  # sorted
    since: Indices = field(default_factory=_none)  # the step from which each of those is skipped
    # For a step whose substitutes were bad as well: how often they have been drawn again.
    redraws: Mapping[int, int] = field(default_factory=dict)
    # The first step of a skip with `keep_batches`. Before it, batch samplers get substitutes too.
    keeps_batches_from: int = ENDLESS
    named: tuple[tuple[int, Span], ...] = ()  # the steps of such skips, each with its own step

    def __bool__(self) -> bool:
        return bool(self.steps or len(self.samples))

    def adding(self, skips: list[Skip]) -> "Skips":
        """With these too. None of them changes a step before its own."""
        steps, redraws = list(self.steps), dict(self.redraws)
        for skip in skips:
            for start, stop in skip.get("steps", ()):
                if (start := max(int(start), skip["step"])) < stop:
                    _insert(steps, start, int(stop))
                    if "draw" in skip:
                        redraws[start] = max(skip["draw"], redraws.get(start, 0))
        samples, since = self.samples, self.since
        if listing := [skip for skip in skips if "samples" in skip]:
            samples = np.concatenate([samples, *(skip["samples"] for skip in listing)])
            since = np.concatenate([since, *([s["step"]] * len(s["samples"]) for s in listing)])
            earliest_first = np.argsort(since, kind="stable")
            samples, first = np.unique(samples[earliest_first], return_index=True)
            since = since[earliest_first][first]
        keeping = [skip for skip in skips if skip.get("keep_batches")]
        keeps_from = min([self.keeps_batches_from, *(skip["step"] for skip in keeping)])
        named = [(skip["step"], tuple(span)) for skip in keeping for span in skip.get("steps", ())]
        return Skips(tuple(steps), samples, since, redraws, keeps_from, (*self.named, *named))

    @cached_property
    def step_count(self) -> int:
        return sum(stop - start for start, stop in self.steps)

    def before(self, step: int) -> tuple[Span, ...]:
        """The last few runs of skipped steps before this one."""
        place = bisect_left(self.steps, step, key=itemgetter(0))
        spans = self.steps[max(place - _MOST_AVOIDED, 0) : place]
        return tuple((start, min(stop, step)) for start, stop in spans)

    def known_at(self, step: int) -> list[Span]:
        """The steps that were known to be bad when this one was made."""
        return [span for since, span in self.named if since <= step]

    def has_step(self, step: int) -> bool:
        place = bisect_right(self.steps, step, key=itemgetter(0))
        return place > 0 and step < self.steps[place - 1][1]

    def has_samples(self, indices: Indices, step: int) -> Any:
        """Which of these dataset indices are skipped at this step, as a mask."""
        if not len(self.samples):
            return np.zeros(indices.shape, bool)
        places = np.minimum(self.samples.searchsorted(indices), len(self.samples) - 1)
        return (self.samples[places] == indices) & (self.since[places] <= step)


def _insert(spans: list[Span], start: int, stop: int) -> None:
    """Merge it with those that it touches."""
    low, high = (
        bisect_left(spans, start, key=itemgetter(1)),
        bisect_right(spans, stop, key=itemgetter(0)),
    )
    if low < high:
        start, stop = min(start, spans[low][0]), max(stop, spans[high - 1][1])
    spans[low:high] = [(start, stop)]


def among(indices: Indices, others: Indices) -> Any:
    """`np.isin`, which is slow for the usual single candidate."""
    return np.array([indices[0] in others]) if len(indices) == 1 else np.isin(indices, others)


def substitute(
    draw: Draw, key: int, wishes: list[Wish], avoided: Sequence[Span] = ()
) -> int | None:
    """A keyed draw from an epoch's samples, if possible from none of the `avoided` positions.

    It meets the first wish that any sample can meet.
    """
    for wish in wishes:
        for candidates in _candidates(draw, key, avoided):
            if (fitting := candidates[wish(candidates)]).size:
                return int(fitting[mix(key, len(fitting)) % len(fitting)])
    return None


def _candidates(draw: Draw, key: int, avoided: Sequence[Span]) -> Iterator[Indices]:
    for attempt in range(_TRIES):
        position = mix(key, attempt) % draw.samples
        if not any(start <= position < stop for start, stop in avoided):
            yield draw.between(position, position + 1)
    for start in range(0, draw.samples, _BLOCK):
        yield draw.between(start, min(start + _BLOCK, draw.samples))
