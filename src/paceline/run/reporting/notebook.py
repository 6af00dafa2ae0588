"""A run as a notebook shows it: how it stands, and a small chart of each metric."""

import math
from collections import defaultdict
from html import escape

import numpy as np

from paceline.store.metrics import Row

_MOST_CHARTS = 12
_WIDTH, _HEIGHT = 240, 70  # of a curve, in pixels


def as_html(headline: str, rows: list[Row]) -> str:
    """It has no script and no colour of its own but the line's, so it suits any theme."""
    points = defaultdict(list)
    for row in rows:
        for name in row:
            if name not in ("step", "epoch"):
                points[name].append((row["step"], row[name]))
    charts = [_chart(name, np.array(points[name], float)) for name in list(points)[:_MOST_CHARTS]]
    more = f"<p>and {len(points) - len(charts)} more</p>" * (len(points) > len(charts))
    layout = "display:flex;flex-wrap:wrap;gap:8px 24px"
    return f'<p><b>{escape(headline)}</b></p><div style="{layout}">{"".join(charts)}</div>{more}'


def _chart(name: str, points: np.ndarray) -> str:
    last, finite = points[-1, 1], points[np.isfinite(points[:, 1])]
    caption = f"<div>{escape(name)} <b>{last:.4g}</b></div>"
    if len(finite) < 2:
        return f"<div>{caption}</div>"
    # A long curve is drawn by the mean of each pixel's steps.
    parts = np.array_split(finite, min(len(finite), _WIDTH))
    steps, values = np.array([part.mean(0) for part in parts]).T
    low, high = values.min(), values.max()
    x = (steps - steps[0]) / (steps[-1] - steps[0]) * _WIDTH
    y = (high - values) / (high - low) if 0 < high - low < math.inf else np.full(len(x), 0.5)
    line = " ".join(f"{a:.1f},{2 + b * (_HEIGHT - 4):.1f}" for a, b in zip(x, y, strict=True))
    labels = (
        (_WIDTH + 4, 10, "start", f"{high:.3g}"),
        (_WIDTH + 4, _HEIGHT, "start", f"{low:.3g}"),
        (0, _HEIGHT + 14, "start", f"step {finite[0, 0]:,.0f}"),
        (_WIDTH, _HEIGHT + 14, "end", f"{finite[-1, 0]:,.0f}"),
    )
    texts = "".join(
        f'<text x="{a}" y="{b}" text-anchor="{at}">{t}</text>' for a, b, at, t in labels
    )
    return (
        f'<div>{caption}<svg width="{_WIDTH + 60}" height="{_HEIGHT + 18}" role="img">'
        f'<polyline points="{line}" fill="none" stroke="#3b82f6" stroke-width="1.5"/>'
        f'<g font-size="11" fill="currentColor" opacity="0.7">{texts}</g></svg></div>'
    )
