"""The figure of `paceline compare --plot`."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from paceline.store.extras import missing_extra
from paceline.store.text import printable

Curve = tuple[Any, Any]  # steps and values


def save(path: Path, metric: str, lines: Sequence[tuple[str, Sequence[Curve]]]) -> None:
    """Draw the mean of each line's curves, in a band of one standard deviation."""
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ModuleNotFoundError:
        raise RuntimeError(missing_extra("--plot", "plot")) from None

    with rc_context({"text.parse_math": False}):  # a name with dollar signs stays text
        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel="step", ylabel=printable(metric))
        handles, names = [], []
        for name, curves in lines:
            if not curves:
                continue
            steps, values = _on_shared_steps(curves)
            if not len(steps):
                continue
            mean = values.mean(0)
            (line,) = axes.plot(steps, mean, marker="o" if len(steps) == 1 else None)
            if len(curves) > 1:
                std = values.std(0, ddof=1)
                axes.fill_between(steps, mean - std, mean + std, fc=line.get_color(), alpha=0.2)
                name += f" (mean ± std of {len(curves)})"
            handles.append(line)
            names.append(printable(name.strip()))
        axes.legend(handles, names, frameon=False)
        figure.savefig(path, dpi=200)


def _on_shared_steps(curves: Sequence[Curve]) -> Curve:
    """Folds of different sizes validate at different steps, so each curve is interpolated."""
    steps = reduce(np.union1d, (own for own, _ in curves))
    first, last = max(own[0] for own, _ in curves), min(own[-1] for own, _ in curves)
    steps = steps[(first <= steps) & (steps <= last)]
    return steps, np.array([np.interp(steps, *curve) for curve in curves])
