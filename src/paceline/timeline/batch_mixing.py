"""A Mix whose sources make their own batches, as by a `TokenBudget` or a batch sampler.

Each step is the next batch of the source whose turn it is. So the weights decide how long the
steps are, and with that where the epochs end.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from copy import copy
from typing import Any, Self

import numpy as np

from paceline.timeline import weights
from paceline.timeline.changes import Change, amended
from paceline.timeline.checks import ENDLESS, ByEpoch, Indices, integer
from paceline.timeline.keys import key
from paceline.timeline.mixing import Turns, dealt
from paceline.timeline.samplers import Draw
from paceline.timeline.segments import Limits, Shape
from paceline.timeline.timeline import Timeline


class SourceBatches:
    """One source's batches, numbered through all of its passes.

    `shape_of(number)` gives the sampler of a pass. If that makes no batches, `batch_size` cuts it.
    """

    def __init__(
        self,
        path: str,
        first: int,
        shape_of: Callable[[int], Shape],
        batch_size: int | None,
        seed: int,
    ) -> None:
        self.path, self._first, self._seed = path, first, seed
        self._shape_of, self._batch_size = shape_of, batch_size
        self._bounds: list[Indices] = []  # of the batches of each pass that has been needed
        self._starts = [0]  # the number of each one's first batch
        self._latest: tuple[int, Draw] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}

    def bounds(self, number: int) -> Indices:
        """Where the batches of this pass start and end."""
        while len(self._bounds) <= number:
            shape = self._shape_of(len(self._bounds))
            if (bounds := shape.bounds) is None:
                if self._batch_size is None:
                    raise ValueError(
                        f"source {self.path!r} has no sampler that makes batches; give it one, "
                        "or give the plan a batch_size for such sources"
                    )
                bounds = np.append(np.arange(0, shape.size or 0, self._batch_size), shape.size or 0)
            self._bounds.append(bounds)
            self._starts.append(self._starts[-1] + len(bounds) - 1)
        return self._bounds[number]

    def sizes(self, start: int, stop: int) -> Indices:
        """Those of the batches from `start` up to `stop`."""
        first, last = self._pass_of(start), self._pass_of(stop - 1)
        sizes = np.concatenate([np.diff(bounds) for bounds in self._bounds[first : last + 1]])
        return sizes[start - self._starts[first] : stop - self._starts[first]]

    def batch(self, number: int) -> Indices:
        """Its indices among all of the sources."""
        own = self._pass_of(number)
        if self._latest is None or self._latest[0] != own:
            shape = self._shape_of(own)
            self._latest = own, shape.sampler._draw(shape.population, key(self._seed, "order", own))
        place = number - self._starts[own]
        start, stop = self._bounds[own][place : place + 2].tolist()
        return self._latest[1].between(start, stop) + self._first

    def same_pass(self, number: int) -> range:
        """The batches of the pass that this one is in."""
        own = self._pass_of(number)
        return range(self._starts[own], self._starts[own + 1])

    def _pass_of(self, number: int) -> int:
        while self._starts[-1] <= number:
            self.bounds(len(self._bounds))
        return bisect_right(self._starts, number) - 1


class MixedBatches:
    """A function from the epoch to its shape. An epoch ends with the step that reaches `length`."""

    def __init__(
        self,
        tables: weights.Tables,
        sources: list[SourceBatches],
        length: int,
        max_steps: ByEpoch,
        shape: Shape,  # what all epochs have in common
    ) -> None:
        self.sources, self._length, self._max_steps, self._shape = sources, length, max_steps, shape
        # The turns come before the plan's timeline, so they follow one that only counts steps.
        self._steps = Timeline(_one_endless_epoch, Limits(epochs=1))
        self._turns = Turns(tables).following(self._steps, int, 0)
        self._epochs: list[Shape] = []

    def reweighted(self, changes: list[Change]) -> Self:
        """Under the weights of these changes."""
        own = [
            {name: v for name, v in change.items() if name.startswith(("step", weights.PREFIX))}
            for change in changes
        ]
        shapes = copy(self)
        shapes._steps = amended(self._steps, own, lambda _: _one_endless_epoch)
        shapes._turns = self._turns.following(shapes._steps, int, changes[0]["step"])
        shapes._epochs = []
        return shapes

    def __call__(self, number: int) -> Shape:
        while len(self._epochs) <= number:
            self._epochs.append(self._next_epoch())
        return self._epochs[number]

    def locate(self, start: int, stop: int) -> Iterator[tuple[SourceBatches, int]]:
        """For each of these steps, its source and the number of its batch there."""
        taken = self._turns.counts(start).tolist()
        for place in self._turns.between(start, stop).tolist():
            yield self.sources[place], taken[place]
            taken[place] += 1

    def samples_before(self, step: int) -> list[int]:
        """How many each source has given."""
        pairs = zip(self.sources, self._turns.counts(step).tolist(), strict=True)
        return [int(source.sizes(0, count).sum()) if count else 0 for source, count in pairs]

    def _next_epoch(self) -> Shape:
        number, first = len(self._epochs), self._epochs[-1].sampler.stop if self._epochs else 0
        if (cap := self._max_steps(number)) is not None:
            cap = integer(f"max_steps_per_epoch for epoch {number}", cap)
        bounds = np.zeros(1, np.int64)
        while bounds[-1] < self._length and len(bounds) <= (cap or ENDLESS):
            start = first + len(bounds) - 1
            turns = self._turns.between(start, start + len(bounds))  # twice as many each time
            sizes = dealt(turns, self._turns.counts(start), [s.sizes for s in self.sources])
            bounds = np.append(bounds, bounds[-1] + sizes.cumsum())
        bounds = bounds[: min(int(bounds.searchsorted(self._length)), cap or ENDLESS) + 1]
        sampler = _Epoch(self, first, bounds, self._length)
        return self._shape._replace(
            size=int(bounds[-1]), max_steps=cap, bounds=bounds, sampler=sampler
        )


def _one_endless_epoch(number: int) -> Shape:
    return Shape(ENDLESS // 2, 1)


class _Epoch:
    """One epoch's steps, as a sampler."""

    def __init__(self, mix: MixedBatches, first: int, bounds: Indices, length: int) -> None:
        self._mix, self._first, self._bounds, self._length = mix, first, bounds, length
        self.stop = first + len(bounds) - 1

    def _draw(self, population: int, key: int) -> Draw:
        return Draw(int(self._bounds[-1]), self._between, self._bounds)

    def _between(self, start: int, stop: int) -> Indices:
        low = int(self._bounds.searchsorted(start, "right")) - 1
        steps = self._first + low, self._first + int(self._bounds.searchsorted(stop))
        batches = [source.batch(number) for source, number in self._mix.locate(*steps)]
        return np.concatenate(batches)[start - self._bounds[low] :][: stop - start]

    def __repr__(self) -> str:
        return f"Mix(length={self._length})"
