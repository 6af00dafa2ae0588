"""Whose turn it is in a mixture. Changing anything here changes the order of stored runs."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from paceline.timeline.checks import Indices

_BLOCK = 256
_MOST_KEPT = 256  # counts at the starts of blocks. One lookup needs at most 110
# Many blocks take little longer than one, so 8 times the turns that are asked for are added.
_AHEAD, _MOST_AHEAD = 8, 2**18  # turns x sources
# How far a turn puts a source ahead, by the turns that it had left. Its last puts it out.
_COST = np.where(np.arange(_BLOCK + 1) == 1, np.inf, 1)


class Interleave:
    """An endless sequence of sources in fixed shares, which can be read at any position.

    Each turn goes to the source that is furthest behind its share. So that a far position needs no
    walk, the counts at the start of every block are settled first, by halving: for blocks 1, 2, 4,
    8 and so on, and then for the block midway between two that are settled.
    """

    def __init__(self, shares: Sequence[float], owed: NDArray[np.float64] | None = None) -> None:
        self._shares = np.array(shares, np.float64)
        self._owed = np.zeros(len(shares)) if owed is None else owed  # from earlier shares
        self._settled: dict[int, Indices] = {}
        self._latest = 0, np.empty(0, np.int64)  # a position, and the turns from there on

    def turns(self, start: int, stop: int) -> Indices:
        """The source of each position from `start` up to `stop`."""
        first, known = self._latest
        if not first <= start <= stop <= first + len(known):
            first = start - start % _BLOCK
            ahead = min(_AHEAD * (stop - start), _MOST_AHEAD // len(self._shares))
            known = self._worked_out(first // _BLOCK, stop - first + ahead)
            self._latest = first, known
        return known[start - first : stop - first]

    def counts(self, position: int) -> Indices:
        """How many turns each source has had before this position."""
        number, rest = divmod(position, _BLOCK)
        first, known = self._latest
        start = position - rest - first
        if start < 0 or len(inside := known[start : start + rest]) < rest:
            inside = self._worked_out(number, rest)
        return self._before(number) + np.bincount(inside, minlength=len(self._shares))

    def followed_by(self, shares: Sequence[float], position: int) -> "Interleave":
        """The sequence that takes over here. It makes up for this one's rounding."""
        return Interleave(shares, self._due(position) - self.counts(position))

    def _due(self, position: int | Indices) -> NDArray[np.float64]:
        return self._owed + self._shares * position

    def _worked_out(self, first: int, length: int) -> Indices:
        """At least so many turns from the start of a block on. All blocks advance side by side."""
        numbers = first + np.arange(length // _BLOCK + 2)
        before = np.array([self._before(number) for number in numbers.tolist()])
        left = np.diff(before, axis=0)  # a row for each block, and a column for each source
        behind = np.where(left, self._due(numbers[:-1, None] * _BLOCK) - before[:-1], -np.inf)
        shares = np.tile(self._shares, (len(left), 1))
        rows, left, flat = np.arange(0, left.size, len(self._shares)), left.ravel(), behind.ravel()
        turns = np.empty((min(length, _BLOCK), len(rows)), np.int64)
        for turn in turns:
            behind += shares
            chosen = rows + behind.argmax(1, turn)
            had = left[chosen]
            left[chosen] = had - 1
            flat[chosen] -= _COST[had]
        return turns.T.ravel()

    def _before(self, number: int) -> Indices:
        """The counts at a block's start: the nearest to the shares that its neighbours allow."""
        if not number:
            return np.zeros(len(self._shares), np.int64)
        if (counts := self._settled.get(number)) is not None:
            return counts
        total, reach = number * _BLOCK, number & -number
        if reach == number:
            least, most = self._before(number // 2), np.where(self._shares, total, 0)
        else:
            least, most = self._before(number - reach), self._before(number + reach)
        due = self._due(total)
        counts = np.minimum(np.maximum(np.rint(due).astype(np.int64), least), most)
        missing = total - sum(counts.tolist())
        sign, bound = (1, most) if missing > 0 else (-1, least)
        for _ in range(abs(missing)):
            counts[np.where(counts == bound, -np.inf, sign * (due - counts)).argmax()] += sign
        if len(self._settled) >= _MOST_KEPT:
            self._settled = dict(list(self._settled.items())[_MOST_KEPT // 2 :])
        self._settled[number] = counts
        return counts
