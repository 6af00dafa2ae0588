"""The one writer of a run's metrics: metrics.jsonl, its cache of columns, and metrics.csv."""

from paceline.store import metrics
from paceline.store.folder import Folder
from paceline.store.metrics import Row, columns, spreadsheet


class MetricsLog:
    """Keeps the three in agreement. Opening it truncates the metrics from step `start` on."""

    def __init__(self, folder: Folder, start: int) -> None:
        self._folder = folder
        # The copies go first, so that a kill in between leaves none ahead of the log.
        self._cache = columns.Cache(folder, start)
        spreadsheet.forget_from(folder.csv, start)
        self._writer = metrics.Writer(folder.following(folder.metrics), start)
        self._csv_is_stale = True

    @property
    def last_step(self) -> int | None:
        """Of the last row."""
        return self._writer.last_step

    def append(self, rows: list[Row]) -> list[Row]:
        """Write rows, and return them as written: one for the last step again is merged into it."""
        rows = self._writer.append(rows)
        self._cache.add(rows)
        self._csv_is_stale |= bool(rows)
        return rows

    def export(self) -> None:
        """Bring metrics.csv up to date."""
        if self._csv_is_stale:
            spreadsheet.refresh(self._folder.metrics, self._folder.csv)
            self._csv_is_stale = False
