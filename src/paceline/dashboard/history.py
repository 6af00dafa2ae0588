"""A run's metrics as curves in memory, kept up to date by reading only what is new."""

import threading

from paceline.dashboard.curve import Curve
from paceline.store.control import Control


class History:
    """An in-memory cache of one run's metrics, at 16 bytes for each logged value."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._lock = threading.Lock()  # two pages that open a run at once share one reading
        self._started: float | None = None
        self._curves: dict[str, Curve] = {}

    @property
    def size(self) -> int:
        """How many values it holds."""
        return sum(len(curve.steps) for curve in self._curves.values())

    def curves(self) -> dict[str, Curve]:
        """Every metric as it now stands, in the order of first logging."""
        with self._lock:
            # Asked before the rows are read, so that a rewind meanwhile is noticed the next time.
            started = self._control.status().started
            if started is None or started != self._started:
                self._started, self._curves = started, {}
            self._read_new_rows()
            return self._curves

    def _read_new_rows(self) -> None:
        """The last row is read again, because the run may have added to it."""
        since = max((int(curve.steps[-1]) for curve in self._curves.values()), default=0)
        curves = dict(self._curves)  # another thread may still be drawing the old ones
        for name, column in self._control.columns(since).items():
            known = [curves[name].before(since)] if name in curves else []
            curves[name] = Curve.joined([*known, Curve(*column)])
        self._curves = curves
