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

    def last(self) -> dict[str, Any]:
        return {"step": int(self.steps[-1]), "value": float(self.values[-1])}

    def finite(self) -> Self:
        is_finite = np.isfinite(self.values)
        return self if is_finite.all() else self[is_finite]

    def drawn(self, view: View) -> dict[str, Any]:
        """Three series, each of `steps` and `values`, and the `latest` point.

        `extremes` has each bucket's lowest and highest point, so that no spike is lost. `regular`
        has its last point, smoothed: being chosen whatever its value, that can be compared between
        runs. `not_finite` has its first NaN or infinity.
        """
        finite = self.finite()
        start, stop = finite.steps.searchsorted([view.first, view.last + 1])
        # One more point on each side carries the line to the chart's edges.
        start = max(start - 1, 0)
        seen = finite[start : stop + 1]
        regular = start + _bucket_ends(seen.steps, view.bucket)
        broken = self[~np.isfinite(self.values)]
        broken = broken[(view.first <= broken.steps) & (broken.steps <= view.last)]
        latest = self.last()
        if np.isfinite(latest["value"]):
            latest = finite.smoothed(np.array([len(finite.steps) - 1]), view.smooth).last()
        return {
            "extremes": seen[seen._extremes(view.bucket)]._series(),
            "regular": finite.smoothed(regular, view.smooth)._series(),
            "not_finite": broken[_bucket_starts(broken.steps, view.bucket)]._series(),
            "latest": latest,
        }

    def smoothed(self, at: Indices, window: int) -> Self:
        """The points of these indices, each as the mean over the `window` steps that end there.

        Each window is summed separately: a cumulative sum loses all precision after one 1e30.
        """
        if window == 1 or not at.size:
            return self[at]
        starts = self.steps.searchsorted(self.steps[at] - window + 1)
        bounds = np.column_stack([starts, at + 1]).ravel() - starts[0]
        # Divided first, so that no sum overflows.
        shares = np.append(self.values[starts[0] : at[-1] + 1] / window, 0.0)
        means = np.add.reduceat(shares, bounds)[::2] * (window / (at + 1 - starts))
        return type(self)(self.steps[at], means)

    def _series(self) -> dict[str, Any]:
        return {"steps": self.steps, "values": self.values}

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


def _bucket_starts(steps: Indices, bucket: int) -> Indices:
    return np.flatnonzero(np.diff(steps // bucket, prepend=-1))


def _bucket_ends(steps: Indices, bucket: int) -> Indices:
    return np.flatnonzero(np.diff(steps // bucket, append=-1))
