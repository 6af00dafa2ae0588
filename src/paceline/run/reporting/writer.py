"""What rank 0 writes besides checkpoints: the lock, manifest, journal, metrics and status."""

import platform
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from paceline.data.feed import Feed
from paceline.store import checkpoints, journal, metrics
from paceline.store.commands import CommandDir
from paceline.store.files import read_json, write_json
from paceline.store.folder import Folder
from paceline.store.lock import Lock
from paceline.store.metrics import Row
from paceline.store.metrics_log import MetricsLog
from paceline.store.version import __version__
from paceline.timeline.describe import outline
from paceline.timeline.fingerprint import Fingerprint, PlanChanged, difference, is_longer


class Sink(Protocol):
    """Anything that wants a copy of the metrics. A `close` method is called if there is one."""

    def write(self, rows: list[dict[str, Any]]) -> None:
        """Take rows in the order of their steps. One for an earlier step again replaces it."""


@dataclass(frozen=True)
class Start:
    """Where a run goes on from."""

    checkpoint: Path | None = None
    index: dict[str, Any] = field(default_factory=dict)
    entries: Sequence[journal.Entry] = ()


class FolderWriter:
    """With no folder, it keeps the metrics in memory and nothing else."""

    def __init__(self, folder: Folder | None, sinks: Sequence[Sink]) -> None:
        self._folder, self._given_sinks = folder, list(sinks)
        self._sinks: list[Sink] = []  # they are opened with the folder, so on rank 0 alone
        self._rows: list[Row] = []
        self._resumed: checkpoints.Checkpoint | None = None
        self._longer: dict[str, Any] | None = None  # the manifest, if the plan has grown
        self._holder: dict[str, Any] = {}
        self._journal: journal.Journal | None = None
        self._metrics: MetricsLog | None = None
        self._failed_sinks: set[int] = set()
        self.commands: CommandDir | None = None
        self.latest: dict[str, float] = {}

    def open(
        self, feed: Feed, fingerprint: Fingerprint, stack: ExitStack, *, reopen: bool
    ) -> Start:
        """Lock the folder and find the checkpoint to go on from. A refusal changes nothing."""
        folder, self._sinks = self._folder, self._given_sinks
        for sink in self._sinks:
            stack.callback(getattr(sink, "close", lambda: None))
        if folder is None:
            return Start()
        if not folder.is_vacant():
            folder.read_manifest()
        folder.path.mkdir(parents=True, exist_ok=True)
        lock = Lock(folder)
        stack.callback(lock.release)
        self._holder = {**lock.holder, "started": time.time()}
        described = {"plan": fingerprint, "epochs": outline(feed.timeline)}
        if folder.is_vacant():
            folder.write_manifest(described | {"versions": _versions()})
        old = folder.read_manifest()
        found = checkpoints.newest_valid(checkpoints.listed(folder))
        self._resumed, index = found or (None, {})
        report = read_json(folder.status)
        if found is None and report.get("checkpoint") is not None:
            raise FileNotFoundError(
                f"{folder.path} was saved at step {report['checkpoint']}, but its checkpoints are "
                "gone; put them back, or use a new folder to start from step 0"
            )
        _check_plan(old["plan"], fingerprint, feed, index, reopen=reopen)
        if old | described != old:
            self._longer = old | described
        if index and index["step"] == report.get("next_step"):
            self.latest = report.get("metrics", {})
        return Start(found[0].path if found else None, index, journal.read(folder.journal))

    def begin(self, step: int) -> None:
        """The state is loaded, so the run will start: truncate the metrics from `step` on."""
        if (folder := self._folder) is None:
            return
        if self._longer is not None:
            folder.write_manifest(self._longer)
        checkpoints.tidy(folder, self._resumed)
        self._journal = journal.Journal(folder.journal)
        self._metrics = MetricsLog(folder, step)
        self.commands = CommandDir(folder.commands, self._holder["token"])

    def note(self, step: int, event: str, **details: Any) -> None:
        if self._journal is not None:
            self._journal.add(step, event, **details)

    def write(self, rows: list[Row]) -> None:
        if self._metrics is not None:
            rows = self._metrics.append(rows)
        elif self._folder is None:
            rows = metrics.extend(self._rows, rows)
        if not rows:
            return
        for row in rows:
            self.latest.update(row)
        del self.latest["step"], self.latest["epoch"]
        for sink in self._sinks:
            try:
                sink.write([dict(row) for row in rows])
            except Exception as error:  # a tracker that is down must not cost the run
                if id(sink) not in self._failed_sinks:
                    warnings.warn(f"{sink!r} failed, and may miss rows: {error!r}", stacklevel=1)
                self._failed_sinks.add(id(sink))

    def rows(self) -> list[Row]:
        if self._folder is None:
            return [dict(row) for row in self._rows]
        return list(chain.from_iterable(metrics.read(self._folder.metrics)))

    def report(self, report: dict[str, Any]) -> None:
        if self._folder is not None and self._metrics is not None:
            with suppress(OSError):  # it is only for display, and the next one replaces it
                write_json(self._folder.status, {**report, **self._holder, "updated": time.time()})

    def export(self) -> None:
        if self._metrics is not None:
            self._metrics.export()


def _check_plan(
    old: Fingerprint, new: Fingerprint, feed: Feed, index: dict[str, Any], *, reopen: bool
) -> None:
    if (change := difference(old, new)) is None:
        return
    remedy = "restore the plan, or use a new folder"
    if is_longer(old, new):
        timeline = feed.timeline
        step, samples, epochs = (index.get(key, 0) for key in ("step", "samples", "epochs"))
        finished = difference(old, new, epochs)
        if not finished and timeline.exact and timeline.samples_before(step) != samples:
            finished = f"step {step - 1} is finished, and would now hold other samples"
        if reopen and not finished:
            return
        change, remedy = (
            finished or change,
            remedy if finished else "pass reopen=True to go on longer",
        )
    raise PlanChanged(f"the plan is not the one that this run was started with: {change}; {remedy}")


def _versions() -> dict[str, str]:
    return {
        "paceline": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
    }
