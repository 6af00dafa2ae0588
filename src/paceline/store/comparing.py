"""Ranking runs by the best value of a metric."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from paceline.store import configs
from paceline.store.configs import Config
from paceline.store.control import Control
from paceline.store.text import natural


@dataclass(frozen=True)
class Result:
    """One run's row. `best` and `step` are None if it has no value of the metric."""

    name: str
    status: str
    best: float | None
    step: int | None
    config: Config  # only the keys in which the runs differ
    path: str
    logged: list[str] = field(default_factory=list)  # the names of its metrics
    error: str | None = None  # why it cannot be read


def ranked(paths: Sequence[Path], metric: str, *, highest: bool) -> list[Result]:
    """Best first. A name is the path from the folder that holds all these runs."""
    absolute = [os.path.abspath(path) for path in paths]
    root = os.path.commonpath([os.path.dirname(path) for path in absolute])
    results = [
        _result(path, Path(whole).relative_to(root).as_posix(), metric, highest)
        for path, whole in zip(paths, absolute, strict=True)
    ]
    differing = configs.differing([each.config for each in results])
    results = [replace(r, config=config) for r, config in zip(results, differing, strict=True)]
    sign = -1 if highest else 1
    return sorted(results, key=lambda r: (r.best is None, sign * (r.best or 0), natural(r.name)))


def _result(path: Path, name: str, metric: str, highest: bool) -> Result:
    try:
        control = Control(path)
        status, columns, config = control.status().status, control.columns(), control.config()
    except (OSError, ValueError) as error:
        return Result(name, "unreadable", None, None, {}, str(path), error=str(error))
    best = step = None
    if metric in columns and not np.isnan(values := columns[metric][1]).all():
        best = float(np.nanmax(values) if highest else np.nanmin(values))
        step = int(columns[metric][0][np.argmax(values == best)])
    return Result(name, status, best, step, config, str(path), list(columns))
