"""A run's metrics as curves in memory, kept up to date by reading only what is new."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from operator import ior, itemgetter
from typing import Any

import numpy as np

from paceline.dashboard.curve import Curve
from paceline.store.control import Control


class History:
    """It holds 16 bytes for each logged value."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._lock = threading.Lock()  # two pages that open a run at once share one reading
        self._started: float | None = None
        self._since = 0
        self._curves: dict[str, Curve] = {}

    def curves(self) -> dict[str, Curve]:
        """Every metric as it now stands, in the order of first logging."""
        with self._lock:
            # Asked before the rows are read, so that a rewind meanwhile is noticed the next time.
            started = self._control.status().started
            if started is None or started != self._started:
                self._started, self._since, self._curves = started, 0, {}
            self._read_on()
            return self._curves

    def _read_on(self) -> None:
        """The last row is read again, for the run may have added to it."""
        since = self._since
        pieces = defaultdict(list, {name: [c.before(since)] for name, c in self._curves.items()})
        for rows in self._control.metric_chunks(since):
            for name, piece in _columns(rows):
                pieces[name].append(piece)
            since = rows[-1]["step"]
        curves = {name: Curve.joined(each) for name, each in pieces.items()}
        self._curves = {name: curve for name, curve in curves.items() if len(curve.steps)}
        self._since = since


def _columns(rows: list[dict[str, Any]]) -> Iterator[tuple[str, Curve]]:
    """Opening a long run is spent here, so a metric of every step is read with no Python loop."""
    steps = np.fromiter(map(itemgetter("step"), rows), np.int64, len(rows))
    curves = {}
    for name in rows[0].keys() - {"step", "epoch"}:
        with suppress(KeyError):
            curves[name] = Curve(steps, np.fromiter(map(itemgetter(name), rows), float, len(rows)))
    # Only a row that is longer than those metrics make it can hold another.
    longer = np.flatnonzero(np.fromiter(map(len, rows), int, len(rows)) > len(curves) + 2).tolist()
    for name in reduce(ior, (rows[place] for place in longer), dict(rows[0])):
        if name in curves:
            yield name, curves[name]
        elif name not in ("step", "epoch"):
            places = [place for place in longer if name in rows[place]]
            yield name, Curve(steps[places], np.array([rows[at][name] for at in places], float))
