"""The mean of several runs' curves, and their standard deviation."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from paceline.dashboard.axis import STEPS, Axis
from paceline.dashboard.curve import Curve, Values
from paceline.dashboard.run_view import RunView


def mean_curves(
    runs: Sequence[RunView], x: str, low: float, high: float | None, width: int, smooth: int
) -> dict[str, Any]:
    """As `RunView.curves`, for the metrics that all of these runs have logged."""
    axes, logged = [run.axis(x) for run in runs], [run.metrics.curves() for run in runs]
    curves, ends = [], [0.0]
    for name in (name for name in logged[0] if all(name in own for own in logged)):
        lines = [(own[name], axis) for own, axis in zip(logged, axes, strict=True)]
        # It ends with the shortest run, or the mean would jump where one drops out.
        first = max(float(axis.of(curve.steps[0])) for curve, axis in lines)
        last = min(float(axis.of(curve.steps[-1])) for curve, axis in lines)
        if first <= last:
            seen = np.clip([low, last if high is None else high], first, last)
            curves.append({"name": name, **_mean(lines, _points(lines, seen, width), last, smooth)})
            ends.append(last + (x == "steps"))
    notice = next((f"has a run that {axis.notice}" for axis in axes if axis.notice), "")
    return {"curves": curves, "marks": [], "end": max(ends), "steps": None, "notice": notice}


def _points(lines: list[tuple[Curve, Axis]], ends: Values, width: int) -> Values:
    """Where any of the runs has a value between these ends, thinned to about `width` points."""
    own = (axis.of(_thinned(_between(curve, axis, ends), width)) for curve, axis in lines)
    return np.union1d(_thinned(reduce(np.union1d, own), width), ends)


def _between(curve: Curve, axis: Axis, ends: Values) -> Any:
    first, last = curve.steps.searchsorted(axis.step_at(ends))
    return curve.steps[first:last]


def _thinned(items: Any, most: int) -> Any:
    return items[:: len(items) // most + 1]


def _mean(lines: list[tuple[Curve, Axis]], at: Values, last: float, smooth: int) -> dict[str, Any]:
    at = np.append(at, last)  # for the legend
    with np.errstate(invalid="ignore", over="ignore"):
        values = np.array([_values_at(curve, axis, at, smooth) for curve, axis in lines])
        means, stds = values.mean(0), values.std(0, ddof=min(len(lines) - 1, 1))
        stds[np.ptp(values, axis=0) == 0] = 0  # or rounding gives equal values a deviation
    key = "steps" if lines[0][1] is STEPS else "x"
    latest = {key.removesuffix("s"): last, "value": means[-1], "std": np.nan_to_num(stds[-1])}
    at, means, stds = at[:-1], means[:-1], stds[:-1]
    is_finite = np.isfinite(means) & np.isfinite(stds)
    return {
        "regular": {key: at[is_finite], "values": means[is_finite], "stds": stds[is_finite]},
        "not_finite": {key: at[~is_finite], "values": means[~is_finite]},
        "latest": latest,
    }


def _values_at(curve: Curve, axis: Axis, at: Values, smooth: int) -> Values:
    """Folds of different sizes validate at different steps, so a run's values are interpolated."""
    after = curve.steps.searchsorted(axis.step_at(at))
    near = np.unique(np.clip([after - 1, after], 0, len(curve.steps) - 1))
    values: Values = np.interp(at, axis.of(curve.steps[near]), curve.smoothed(near, smooth).values)
    return values
