"""Whose turn it is in a mixture. Changing anything here changes the order of stored runs."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from paceline.timeline.checks import Indices

_BLOCK = 256
_MOST_KEPT = 256  # counts at the starts of blocks. One lookup needs at most 110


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
        self._latest = -1, np.empty(0, np.int64)  # a block's number, and its first turns

    def turns(self, start: int, stop: int) -> Indices:
        """The source of each position from `start` up to `stop`."""
        numbers = range(start // _BLOCK, (stop - 1) // _BLOCK + 1)
        blocks = [self._block(n, min(stop - n * _BLOCK, _BLOCK)) for n in numbers]
        return np.concatenate(blocks)[start % _BLOCK :]

    def counts(self, position: int) -> Indices:
        """How many turns each source has had before this position."""
        number, rest = divmod(position, _BLOCK)
        inside = np.bincount(self._block(number, rest), minlength=len(self._shares))
        return self._before(number) + inside

    def followed_by(self, shares: Sequence[float], position: int) -> "Interleave":
        """The sequence that takes over here. It makes up for this one's rounding."""
        return Interleave(shares, self._due(position) - self.counts(position))

    def _due(self, position: int) -> NDArray[np.float64]:
        return self._owed + self._shares * position

    def _block(self, number: int, length: int) -> Indices:
        known, turns = self._latest
        if known == number and length <= len(turns):
            return turns[:length]
        wanted = _BLOCK if known == number else length
        left = (self._before(number + 1) - self._before(number)).tolist()
        behind = np.where(left, self._due(number * _BLOCK) - self._before(number), -np.inf)
        shares, chosen = self._shares, []
        for _ in range(wanted):
            behind += shares
            chosen.append(source := int(behind.argmax()))
            left[source] -= 1
            behind[source] -= 1 if left[source] else np.inf
        self._latest = number, np.array(chosen, np.int64)
        return self._latest[1][:length]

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
        missing = total - int(counts.sum())
        sign, bound = (1, most) if missing > 0 else (-1, least)
        for _ in range(abs(missing)):
            counts[np.where(counts == bound, -np.inf, sign * (due - counts)).argmax()] += sign
        if len(self._settled) >= _MOST_KEPT:
            self._settled = dict(list(self._settled.items())[_MOST_KEPT // 2 :])
        self._settled[number] = counts
        return counts
