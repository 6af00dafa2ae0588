"""The table of runs. A run that has ended is read once, and again only if its files change."""

import time
from dataclasses import dataclass
from typing import Any

from paceline.dashboard.catalog import Catalog
from paceline.dashboard.texts import config_text
from paceline.dashboard.watched import stamp
from paceline.store.configs import differing
from paceline.store.control import LIVE
from paceline.store.folder import Folder
from paceline.store.text import natural

_PATIENCE = 0.7  # seconds of reading metrics, after which the page gets the scores so far
_FACTS = ("status", "next_step", "total_steps", "seconds")


@dataclass
class _Row:
    stamp: str
    brief: dict[str, Any]
    config: dict[str, Any]
    metrics: list[str]
    scores: dict[str, dict[str, Any]] | None = None  # by metric, once they have been asked for


class Table:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._rows: dict[str, _Row] = {}

    def overview(self) -> dict[str, Any]:
        """A short status of each run, and the keys in which their configs differ."""
        rows = self._rows = {name: self._row(name) for name in self._catalog.names()}
        configured = {name: row.config for name, row in rows.items() if row.config}
        own = dict(zip(configured, differing(list(configured.values())), strict=True))
        keys = sorted({key for config in own.values() for key in config}, key=natural)
        return {
            "folder": self._catalog.root.name,
            "keys": keys,
            "metrics": list({metric: None for row in rows.values() for metric in row.metrics}),
            "runs": [
                row.brief | {"config": [_cell(own.get(name, {}), key) for key in keys]}
                for name, row in rows.items()
            ],
        }

    def scores(self, metric: str) -> dict[str, Any]:
        """Each run's last, lowest and highest value. If there are `more`, ask again."""
        deadline, found = time.monotonic() + _PATIENCE, []
        if not self._rows:
            self.overview()
        rows = [(name, row) for name, row in self._rows.items() if metric in row.metrics]
        # Live runs come first, or a long log that is read anew would keep them from ever showing.
        for name, row in sorted(rows, key=lambda each: each[1].brief["status"] not in LIVE):
            is_live = row.brief["status"] in LIVE
            if row.scores is None and (is_live or time.monotonic() < deadline):
                row.scores = self._scores(name)
            if row.scores and metric in row.scores:
                found.append({"name": name, **row.scores[metric]})
        return {"runs": found, "more": any(row.scores is None for _, row in rows)}

    def _row(self, name: str) -> _Row:
        folder = Folder(self._catalog.root / name)
        logs = stamp(folder.manifest, folder.journal, folder.metrics, folder.shown_index)
        now = logs + stamp(folder.status, folder.lock, folder.checkpoints, folder.snapshots)
        row = self._rows.get(name)
        if row and row.stamp == now and row.brief["status"] not in (*LIVE, "unreadable"):
            return row
        try:
            run = self._catalog.open(name)
            status, config = run.control.status(), self._catalog.config_of(run)
            # A fork that has not started has metrics, and no report of them.
            metrics = list(run.history.curves() if status.status == "new" else status.metrics)
        except Exception:  # it must not hide the others; opening it says what is wrong
            return _Row(now, {"name": name, "status": "unreadable", "stamp": now}, {}, [])
        brief = {"name": name} | {fact: getattr(status, fact) for fact in _FACTS}
        # A paused run keeps writing the same status, which is no news.
        news = f"{logs if status.status in LIVE else now} {status.status} {status.next_step}"
        return _Row(now, brief | {"stamp": news}, config, metrics)

    def _scores(self, name: str) -> dict[str, dict[str, Any]]:
        try:
            curves = self._catalog.open(name).history.curves()
        except (OSError, ValueError):
            return {}
        self._catalog.trim()
        return {metric: curve.scores() for metric, curve in curves.items()}


def _cell(config: dict[str, Any], key: str) -> str | None:
    return config_text(config[key]) if key in config else None
