"""Skipping and rewinding in a run that is not live. The caller takes its lock meanwhile."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from paceline.store import arrays, checkpoints, journal, rewinding, skipping
from paceline.store.files import read_json, write_json
from paceline.store.folder import Folder
from paceline.store.journal import Entry, Journal
from paceline.store.lock import Lock


def skip(folder: Folder, given: dict[str, Any], total_steps: int | None) -> int:
    """Journal a skip at the step from which the run will go on, and return that step."""
    with _held(folder) as (_, log):
        plan = folder.read_manifest()["plan"]
        rows = plan["by_epoch"]
        is_stream = rows[0]["sampler"].startswith("Stream(")
        samples = None if is_stream else plan.get("indices") or max(r["data size"] for r in rows)
        skipping.check_bounds(given, total_steps, samples)
        found = checkpoints.newest_valid(checkpoints.listed(folder))
        step = found[0].step if found else 0
        _use_format_2(folder)
        log.commit(journal.entry(step, "skip", by="outside", **arrays.stored(folder, given)))
        return step


def rewind(folder: Folder, step: int | None, reached: int) -> int:
    """Set aside all that follows the newest checkpoint up to `step`, and return that one's step."""
    from paceline.store.metrics.log import MetricsLog  # here, so that commands need no NumPy

    with _held(folder) as (entries, log):
        target, index = checkpoints.at_or_before(folder, 2**63 if step is None else step)
        _use_format_2(folder)
        log.commit(entry := rewinding.entry(folder, entries, reached, target, by="outside"))
        rewinding.complete(folder, [entry], log)
        MetricsLog(folder, target.step).export()
        if (report := read_json(folder.status)) and target.step != report["next_step"]:
            report |= {"status": "stopped", "reason": f"rewound from step {reached}", "epoch": None}
            report |= {"next_step": target.step, "checkpoint": target.step, "started": time.time()}
            write_json(folder.status, report | {"metrics": index.get("metrics", {}), "rates": {}})
        return target.step


@contextmanager
def _held(folder: Folder) -> Iterator[tuple[list[Entry], Journal]]:
    lock = Lock(folder, takes_commands=False)
    try:
        journal.check_known(entries := journal.read(folder.journal), folder.journal)
        rewinding.complete(folder, entries, log := Journal(folder.journal))
        yield entries, log
    finally:
        lock.release()


def _use_format_2(folder: Folder) -> None:
    """The first release would ignore the entry, and train on the wrong data."""
    if (manifest := folder.read_manifest())["format"] < 2:
        folder.write_manifest(manifest | {"format": 2})
