"""All that the page shows of one run. Its files are read once, and then only where they grow."""

import threading
from dataclasses import asdict, replace
from itertools import product
from math import ceil, floor
from pathlib import Path
from typing import Any

from paceline.dashboard import axis
from paceline.dashboard.axis import Axis, NoAxis, Recorded
from paceline.dashboard.caches import MediaCache, MetricsCache
from paceline.dashboard.curve import View
from paceline.dashboard.entries import Entries, for_page
from paceline.dashboard.tail import Tail
from paceline.dashboard.texts import as_text, kind_of
from paceline.store import arrays, checkpoints, comparing, journal
from paceline.store.control import Control
from paceline.store.folder import Folder
from paceline.store.steering.offline import StoredRun

_MOST_ENTRIES = 500  # in the journal's panel


class RunView:
    """Its methods may be called from several threads."""

    def __init__(self, path: Path) -> None:
        self.control, self.folder = Control(path), Folder(path)
        self.metrics, self.media = MetricsCache(self.control), MediaCache(self.control)
        self._lock = threading.Lock()
        log = self.folder.journal
        self._entries = Tail(log, Entries, lambda to, lines: to.add(journal.parse(lines, log)))
        self._recorded = Tail(self.folder.times, Recorded, Recorded.add)

    def details(self) -> dict[str, Any]:
        """How it stands. The page asks for the rest when the stamps in here have changed."""
        folder, status = self.folder, self.control.status()
        stamps = {
            "journal": stamp(folder.journal, folder.manifest),
            "media": f"{stamp(folder.media_index)} {status.started}",
            "debug": stamp(folder.debug),
            "provenance": stamp(folder.provenance),
            "curves": f"{stamp(folder.metrics, folder.journal, folder.manifest)} "
            f"{status.started} {status.next_step}",
        }
        settings = {key: as_text(value) for key, value in status.settings.items()}
        ahead = [for_page(each) if each["event"] == "set" else each for each in status.ahead]
        as_texts = {"settings": settings, "ahead": ahead, "knobs": None}
        with self._lock:
            entries = self._entries.read()
            return {
                "status": asdict(status) | as_texts,
                "knobs": [[k, kind_of(v), as_text(v)] for k, v in status.knobs.items()],
                "last_set": entries.last_set(status.next_step),
                "last_status_change": entries.last_status_change,
                "is_complete": comparing.is_complete(status),
                "origin": entries.origin,
                "stamps": stamps,
            }

    def journal(self, revision: str, known: int) -> dict[str, Any]:
        """The plan, marks for the journal, and its entries after those `known` at `revision`."""
        outline, status = self.control.epochs(), self.control.status()
        with self._lock:
            entries = self._entries.read()
            first = max(known * (revision == entries.revision), len(entries.all) - _MOST_ENTRIES)
            return {
                "epochs": outline,
                "revision": entries.revision,
                "count": len(entries.all),
                "entries": [for_page(entry) for entry in entries.all[first:]],
                "marks": entries.marks(0, max(status.total_steps or 0, entries.furthest)),
            }

    def progress(self) -> dict[str, Any]:
        """By this the page tells whether the run has moved on since it answered a command."""
        with self._lock:
            entries = len(self._entries.read().all)
        return {"entries": entries, "started": self.control.status().started}

    def row(self, step: int) -> list[tuple[str, str]]:
        """What was logged at a step, as text that reads back as the very same numbers."""
        values = ((name, curve.at(step)) for name, curve in self.metrics.curves().items())
        return [(name, str(as_text(value))) for name, value in values if value is not None]

    def why_not_skip(self, step: int) -> str | None:
        """Why a rewind could not skip this step, even with a checkpoint from before it."""
        stored = StoredRun(self.folder)
        try:
            stored.check_skip({"steps": [[step, step + 1]]})
        except ValueError as error:
            return f"It cannot be skipped: {error}."
        if stored.skips().has_step(step):
            return "This step is skipped already, so other samples take the place of its own."
        return None if self.has_run(step) else "This step has not run yet."

    def has_run(self, step: int) -> bool:
        """A step that failed counts, and so does one that was logged after the last report."""
        status = self.control.status()
        is_logged = any(curve.steps[-1] >= step for curve in self.metrics.curves().values())
        return is_logged or step < status.next_step + (status.status == "failed")

    def went_back(self, step: int, since: float) -> bool:
        """Whether a rewind or a start after this Unix time was to this step, or an earlier one."""
        with self._lock:
            entries = [e for e in self._entries.read().all if e["event"] in ("start", "rewind")]
        return any(e["time"] > since and e["to" if "to" in e else "step"] <= step for e in entries)

    def curves(self, x: str, low: float, high: float | None, view: View) -> dict[str, Any]:
        """The points to draw from `low` on the axis `x` up to `high`, or to the run's end."""
        curves, reached = self.metrics.curves(), self.control.status().next_step
        end = max([reached - 1, 0, *(int(curve.steps[-1]) for curve in curves.values())])
        along = self.axis(x)
        first = along.step_at(low)
        last = max(end + 1 if high is None else along.step_at(high), first)
        view = replace(view, first=max(floor(first), 0), last=max(ceil(last), 0))
        with self._lock:
            marks = self._entries.read().marks(view.first, view.last)
        drawn: list[dict[str, Any]] = [{"name": n, **c.drawn(view)} for n, c in curves.items()]
        if x != "steps":
            for curve, kind in product(drawn, ("extremes", "regular", "not_finite")):
                curve[kind]["x"] = along.of(curve[kind]["steps"])
            for mark in marks:  # an entry lies between two steps
                mark["x"] = float(along.of(mark["step"] - 1))
        return {
            "curves": drawn,
            "marks": marks,
            "end": end + 1 if x == "steps" else float(along.of(end)),
            "steps": [view.first, view.last],
            "notice": along.notice,
        }

    def axis(self, x: str) -> Axis:
        if x == "steps":
            return axis.STEPS
        with self._lock:
            try:
                recorded = self._recorded.read()
            except (ValueError, KeyError, TypeError):
                raise NoAxis("has a corrupt times.jsonl; delete that file") from None
            if x == "time":
                status = self.control.status()
                return axis.time_axis(recorded, status.next_step, status.seconds)
            manifest = self.folder.read_manifest()
            samples = axis.sample_axis(manifest, self._changed_sizes(), recorded)
        return samples if x == "samples" else axis.epoch_axis(manifest["epochs"], samples)

    def _changed_sizes(self) -> list[tuple[int, Any]]:
        """The newest checkpoint has the changes before it, which a fork's journal may lack."""
        newest = checkpoints.listed(self.folder)[:1]
        changes = checkpoints.changes_in(newest[0].path) if newest else []
        sizes = [(each["step"], each["batch_size"]) for each in changes if "batch_size" in each]
        sizes += self._entries.read().sizes_after(newest[0].step if newest else -1)
        return [(step, arrays.loaded(self.folder, size)) for step, size in sizes]


def stamp(*paths: Path) -> str:
    """A short text that changes whenever one of these files does."""
    facts = []
    for path in paths:
        try:
            found = path.lstat()
        except OSError:
            facts.append((0, 0, 0))
        else:
            facts.append((found.st_ino, found.st_size, found.st_mtime_ns))
    return f"{hash(tuple(facts)):x}"
