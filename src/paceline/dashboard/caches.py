"""What a run has logged and shown, in memory, kept up to date by reading only what is new."""

import threading
from typing import Any

from paceline.dashboard.curve import Curve
from paceline.store import media_log
from paceline.store.control import Control
from paceline.store.folder import Folder


class MetricsCache:
    """An in-memory cache of one run's metrics, at 16 bytes for each logged value."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._lock = threading.Lock()  # two pages that open a run at once share one reading
        self._started: float | None = None
        self._curves: dict[str, Curve] = {}
        self.size = 0  # how many values it holds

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
        self._curves, self.size = curves, sum(len(curve.steps) for curve in curves.values())


class MediaCache:
    """What `run.show` has kept: for each name, its texts or image files in the order of steps."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._lock = threading.Lock()
        self._started: float | None = None
        self._items: dict[str, list[dict[str, Any]]] = {}

    def items(self) -> dict[str, list[dict[str, Any]]]:
        with self._lock:
            started = self._control.status().started
            known = self._items if started is not None and started == self._started else {}
            since = max((own[-1]["step"] for own in known.values()), default=0)
            items = {k: own[: len(own) - (own[-1]["step"] == since)] for k, own in known.items()}
            for item in media_log.read(Folder(self._control.path), since):
                items.setdefault(item["name"], []).append(item)
            self._started, self._items = started, {k: own for k, own in items.items() if own}
            return self._items
