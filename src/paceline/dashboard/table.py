"""The table of runs. A run that has ended is read once, and again only if its files change."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

from paceline.dashboard.catalog import Catalog
from paceline.dashboard.run_view import stamp
from paceline.dashboard.texts import Verbatim, config_text
from paceline.store import comparing, configs
from paceline.store.comparing import Group, Result
from paceline.store.direction import higher_is_better
from paceline.store.folder import Folder
from paceline.store.restarting import is_moved_aside
from paceline.store.steering.lifecycle import LIVE
from paceline.store.text import natural

_PATIENCE = 0.7  # seconds of reading metrics, after which the page gets the ranking so far
_FACTS = ("status", "next_step", "total_steps", "seconds", "not_finite_since")


@dataclass(frozen=True)
class _Scores:
    """Of one metric in one run."""

    best: dict[bool, tuple[float, int] | None]  # the value and its step, by whether it is highest
    last: float


@dataclass
class _Row:
    stamp: str
    brief: dict[str, Any]
    result: Result
    is_replaced: bool = False  # by a restart, so that `paceline compare` leaves it out
    metrics: list[str] = field(default_factory=list)
    scores: dict[str, _Scores] | None = None  # by metric, once they have been asked for

    def scored(self, metric: str, highest: bool | None) -> Result:
        own = (self.scores or {}).get(metric)
        best, step = (own and highest is not None and own.best[highest]) or (None, None)
        return replace(self.result, best=best, step=step)


class Table:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._rows: dict[str, _Row] = {}

    def overview(self) -> dict[str, Any]:
        """A short status of each run, the `keys` in which their configs differ, and the others."""
        rows = self._rows = {name: self._row(name) for name in self._catalog.names()}
        flats = {name: row.result.config for name, row in rows.items()}
        counted = [flats[name] for name, row in rows.items() if not row.is_replaced]
        keys = _keys(configs.differing(counted))
        shared = next(filter(None, counted), {})
        return {
            "folder": self._catalog.root.name,
            "keys": keys,
            "shared": [(key, _cell(shared, key)) for key in shared if key not in keys],
            "metrics": self._metrics(),
            "runs": [
                {"name": Verbatim(name), **row.brief, "is_replaced": row.is_replaced}
                | {"config": [_cell(flats[name], key) for key in keys]}
                for name, row in rows.items()
            ],
        }

    def ranking(self, metric: str, highest: bool | None, over: list[str]) -> dict[str, Any]:
        """The runs, and their groups, as `paceline compare` gives them. With `more`, ask again."""
        if not self._rows:
            self.overview()
        if metric not in (metrics := self._metrics()):
            metric = comparing.default_metric(metrics) or next(iter(metrics), "")
        highest = higher_is_better(metric) if highest is None else highest
        rows = {name: row for name, row in self._rows.items() if not row.is_replaced}
        more = not self._read_scores([row for row in rows.values() if metric in row.metrics])
        results = [row.scored(metric, highest) for row in rows.values()]
        lasts = {n: own.last for n, row in rows.items() if (own := (row.scores or {}).get(metric))}
        runs = [
            {"name": Verbatim(r.name), "best": r.best, "step": r.step, "last": lasts[r.name]}
            for r in comparing.ranked(results, bool(highest))
            if r.name in lasts
        ]
        found = {"metric": metric, "highest": highest, "runs": runs, "more": more, "notes": []}
        if metric and highest is None:
            note = f"The name {metric!r} does not say which is best; choose lowest or highest."
            return found | {"notes": [note]}
        return found | (self._groups(results, over, bool(highest)) if over and not more else {})

    def _groups(self, results: list[Result], over: list[str], highest: bool) -> dict[str, Any]:
        try:
            groups = comparing.grouped(results, over, highest)
        except ValueError as error:
            return {"notes": [str(error)]}
        notes = [note for group in groups for note in group.notes]
        groups = [g for g in groups if any(run.config for run in g.runs + g.left_out)]
        keys = _keys([group.config for group in groups])
        rows = [self._group(group, keys) for group in groups]
        return {"groups": {"keys": keys, "runs": rows}, "notes": notes}

    def _group(self, group: Group, keys: list[str]) -> dict[str, Any]:
        """It has what the page needs of a run, so that it is listed and drawn like one."""
        cells = [_cell(group.config, key) for key in keys]
        pairs = [f"{key}={cell}" for key, cell in zip(keys, cells, strict=True) if cell is not None]
        label = " ".join(pairs) or ("the others" if keys else "all runs")
        left_out = f", {len(group.left_out)} left out" * bool(group.left_out)
        return {
            "name": label,
            "label": label,
            "status": f"{group.n}{left_out}",
            "stamp": hash(tuple(self._rows[run.name].stamp for run in group.runs)) % 2**32,
            "config": cells,
            "members": [Verbatim(run.name) for run in group.runs],
            "mean": group.mean,
            "std": group.std,
        }

    def _metrics(self) -> list[str]:
        counted = (row for row in self._rows.values() if not row.is_replaced)
        return list({name: None for row in counted for name in row.metrics})

    def _row(self, name: str) -> _Row:
        folder = Folder(self._catalog.root / name)
        logs = stamp(folder.manifest, folder.journal, folder.metrics, folder.media_index)
        logs += stamp(folder.debug)
        now = logs + stamp(folder.status, folder.lock, folder.checkpoints, folder.snapshots)
        row = self._rows.get(name)
        if row and row.stamp == now and row.result.status not in (*LIVE, "unreadable"):
            return row
        try:
            run = self._catalog.open(name)
            config = configs.flat(self._catalog.config_of(run))
            result = replace(comparing.read(folder.path, name), config=config)
            status = run.control.status()
            # A fork that has not started has metrics, and no report of them.
            metrics = list(run.metrics.curves() if status.status == "new" else status.metrics)
        except Exception:  # it must not hide the others; opening it says what is wrong
            return _Row(now, {"status": "unreadable", "stamp": now}, Result(name, "unreadable", {}))
        brief = {fact: getattr(status, fact) for fact in _FACTS}
        # A paused run keeps writing the same status, which is no news.
        files = logs if status.status in LIVE else now
        brief["stamp"] = f"{files} {status.status} {status.next_step}"
        return _Row(now, brief, result, name != "." and is_moved_aside(folder.path), metrics)

    def _read_scores(self, rows: list[_Row]) -> bool:
        """Say whether there was time for all."""
        deadline = time.monotonic() + _PATIENCE
        # Live runs come first, or a long log that is read anew would keep them from ever showing.
        for row in sorted(rows, key=lambda row: row.result.status not in LIVE):
            if row.scores is None and (row.result.status in LIVE or time.monotonic() < deadline):
                row.scores = self._scores(row.result.name)
        return all(row.scores is not None for row in rows)

    def _scores(self, name: str) -> dict[str, _Scores]:
        try:
            curves = self._catalog.open(name).metrics.curves()
        except (OSError, ValueError):
            return {}
        self._catalog.trim()
        return {
            metric: _Scores(
                {high: comparing.best(curve.steps, curve.values, high) for high in (False, True)},
                float(curve.values[-1]),
            )
            for metric, curve in curves.items()
        }


def _keys(flats: list[configs.Config]) -> list[str]:
    return sorted({key for flat in flats for key in flat}, key=natural)


def _cell(config: configs.Config, key: str) -> str | None:
    return config_text(config[key]) if key in config else None
