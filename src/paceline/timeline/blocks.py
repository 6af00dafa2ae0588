"""The order of data that is read in blocks. It is part of the folder format, as is its repr."""

from functools import cache, lru_cache

import numpy as np

from paceline.timeline.checks import Indices
from paceline.timeline.keys import digest, mix, words
from paceline.timeline.samplers import Draw
from paceline.timeline.shuffle import Permutation


class BlockShuffle:
    """Every sample once. Blocks are dealt into windows, and each window is shuffled by itself.

    With n windows, each run of n consecutive blocks gives one to every window. So a window is
    spread evenly over the data, which mixes sorted data better than a free choice of blocks does.

    Args:
        bounds: The index of each block's first sample, and then the number of samples.
        window: The most blocks in a window.
        identity: A digest of the data, by which a resume notices that it has changed.
    """

    def __init__(self, bounds: Indices, window: int, identity: str) -> None:
        self._bounds = bounds
        blocks = len(bounds) - 1
        self._windows = -(-blocks // window)
        self._text = (
            f"BlockShuffle(<{blocks} blocks, {digest(bounds)}>, windows={self._windows}, "
            f"data={identity})"
        )

    def _draw(self, population: int, key: int) -> Draw:
        if population != self._bounds[-1]:
            raise ValueError(
                f"the data has {population} samples, but its blocks hold {self._bounds[-1]}; a "
                "subclass that changes the length needs a sampler, such as sampler=Shuffle()"
            )
        layout = cache(lambda: self._layout(mix(key, 0)))

        @lru_cache(maxsize=2)
        def shuffle(window: int, size: int) -> Permutation:
            return Permutation(size, mix(key, window + 1))

        def between(start: int, stop: int) -> Indices:
            edges, ends, shifts = layout()
            parts = [np.empty(0, np.int64)]
            for window in range(edges.searchsorted(start, "right") - 1, edges.searchsorted(stop)):
                low, high = edges[window : window + 2].tolist()
                own = max(start, low) - low, min(stop, high) - low
                parts.append(low + shuffle(window, high - low).between(*own))
            places = np.concatenate(parts)
            return places + shifts[ends.searchsorted(places, "right")]

        return Draw(population, between)

    def _layout(self, key: int) -> tuple[Indices, Indices, Indices]:
        """With the blocks laid end to end by window: where windows and blocks end, and what
        turns a place in each block into an index."""
        count, windows = len(self._bounds) - 1, self._windows
        runs = -(-count // windows)
        dealt = words(key, 0, runs * windows).reshape(runs, windows).argsort(axis=1)
        dealt = (dealt + windows * np.arange(runs)[:, None]).T
        exists = dealt < count  # the last run may be short
        blocks = dealt[exists]
        ends = np.diff(self._bounds)[blocks].cumsum()
        edges = np.append(0, ends[exists.sum(axis=1).cumsum() - 1])
        return edges, ends, self._bounds[blocks + 1] - ends

    def __repr__(self) -> str:
        return self._text
