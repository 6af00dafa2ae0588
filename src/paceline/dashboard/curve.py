"""One metric over the steps, and the few of its points that a chart needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Values = NDArray[np.float64]


@dataclass(frozen=True)
class View:
    """Steps `first` to `last`, both included, on a chart that is `width` pixels wide."""

    first: int
    last: int
    width: int
    smooth: int = 1  # steps in the mean

    @property
    def bucket(self) -> int:
        """Steps drawn as one. It is a power of two, so a growing chart keeps its points."""
        return 1 << ((self.last - self.first) // self.width).bit_length()


@dataclass(frozen=True)
class Curve:
    """The `values` that were logged at `steps`, which ascend."""

    steps: Indices
    values: Values

    @classmethod
    def joined(cls, pieces: Sequence[Self]) -> Self:
        steps, values = [piece.steps for piece in pieces], [piece.values for piece in pieces]
        return cls(np.concatenate(steps), np.concatenate(values))

    def __getitem__(self, which: slice | NDArray[Any]) -> Self:
        return type(self)(self.steps[which], self.values[which])

    def before(self, step: int) -> Self:
        return self[: self.steps.searchsorted(step)]

    def at(self, step: int) -> float | None:
        found = self[self.steps.searchsorted(step) : self.steps.searchsorted(step, "right")]
        return float(found.values[0]) if found.steps.size else None

    def scores(self) -> dict[str, Any]:
        """Its last point, and its first lowest and highest. Those two are finite, or None."""
        finite = self[np.isfinite(self.values)]
        ends = {"min": np.argmin, "max": np.argmax}
        return {"last": self._point(-1)} | {
            name: finite._point(find(finite.values)) if finite.steps.size else None
            for name, find in ends.items()
        }

    def drawn(self, view: View) -> dict[str, Any]:
        """Each bucket's lowest and highest point, so that no spike is lost, and its first NaN."""
        is_finite = np.isfinite(self.values)
        finite = self if is_finite.all() else self[is_finite]
        start, stop = finite.steps.searchsorted([view.first, view.last + 1])
        # One more point on each side carries the line to the chart's edges.
        start, stop = max(start - 1, 0), stop + 1
        kept = start + finite[start:stop]._extremes(view.bucket)
        broken = self[~is_finite]
        broken = broken[(view.first <= broken.steps) & (broken.steps <= view.last)]
        broken = broken[_bucket_starts(broken.steps, view.bucket)]
        return {
            "steps": finite.steps[kept].tolist(),
            "values": finite.values[kept].tolist(),
            "means": finite._means(kept, view.smooth).tolist() if view.smooth > 1 else None,
            "not_finite": broken.steps.tolist(),
            "not_finite_values": broken.values.tolist(),
            "latest": self._point(-1),
        }

    def _point(self, place: Any) -> dict[str, Any]:
        return {"step": int(self.steps[place]), "value": float(self.values[place])}

    def _extremes(self, bucket: int) -> Indices:
        starts = _bucket_starts(self.steps, bucket)
        if len(starts) == len(self.steps):
            return starts
        sizes = np.diff(starts, append=len(self.steps))
        kept = [np.array([0, len(self.steps) - 1])]
        for extreme in (np.minimum, np.maximum):
            found = np.flatnonzero(
                self.values == extreme.reduceat(self.values, starts).repeat(sizes)
            )
            kept.append(found[found.searchsorted(starts)])
        return np.unique(np.concatenate(kept))

    def _means(self, at: Indices, window: int) -> Values:
        """The mean over the `window` steps that end at each of these points.

        Each window is summed separately: a cumulative sum loses all precision after one 1e30.
        """
        starts = self.steps.searchsorted(self.steps[at] - window + 1)
        bounds = np.column_stack([starts, at + 1]).ravel()
        shares = np.append(self.values / window, 0.0)  # divided first, so no sum overflows
        means: Values = np.add.reduceat(shares, bounds)[::2] * (window / (at + 1 - starts))
        return means


def _bucket_starts(steps: Indices, bucket: int) -> Indices:
    return np.flatnonzero(np.diff(steps // bucket, prepend=-1))
