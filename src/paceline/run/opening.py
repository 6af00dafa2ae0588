"""Opening a run's folder: whether it may be used, and whether the script's plan may go on there."""

import errno
import os
import platform
import warnings
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paceline.run.plan_history import PlanHistory
from paceline.run.run_folder import RunFolder
from paceline.store import configs, journal, migrate, provenance, restarting
from paceline.store.configs import Config
from paceline.store.files import retried, write_json
from paceline.store.lock import Lock
from paceline.store.steering import events
from paceline.store.steering.events import Forked, Started
from paceline.store.steering.held import HeldFolder, Start, start_of
from paceline.store.version import __version__
from paceline.timeline import weights
from paceline.timeline.changes import BOUNDS, check_fits
from paceline.timeline.fingerprint import Fingerprint, PlanChanged, difference
from paceline.timeline.not_exact import NotExact
from paceline.timeline.reopening import first_altered

_CHANGED = "the plan is not the one that this run has had"
_RESTART = 'if_exists="restart"'
_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")


def make_room(files: RunFolder, if_exists: str) -> Path | None:
    """Unless the run is to resume, refuse an old one or move it aside. Say where it is now."""
    if (folder := files.folder) is None or if_exists == "resume":
        return None
    if files.followers.mirror_has_run():
        raise FileExistsError(
            f'the mirror holds a run, and if_exists="{if_exists}" neither resumes nor deletes it; '
            "give the mirror a new URL, or resume the run"
        )
    if folder.is_vacant():
        return None
    folder.read_manifest()  # only a run may be moved
    if if_exists == "error":
        raise FileExistsError(
            f'{folder.path} holds a run already, and if_exists is "error"; use another folder, '
            f'or pass if_exists="resume" or {_RESTART}'
        )
    if requeued := [name for name in _RESTART_COUNTS if os.environ.get(name, "0") != "0"]:
        warnings.warn(
            f"this job was started again by its launcher ({requeued[0]}), but {_RESTART} takes it "
            "back to step 0; leave that out (or --restart), so that it survives preemption",
            NotExact,
            stacklevel=1,
        )
    return restarting.move_aside(folder.path)


def lock(files: RunFolder, stack: ExitStack) -> None:
    """Lock a folder that is vacant or holds a run, or else note that it is read-only."""
    folder = files.folder
    assert folder is not None
    if not folder.is_vacant():
        folder.read_manifest()
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        files.lock = Lock(folder)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS) or folder.is_vacant():
            raise
        error.add_note("A folder that is read-only can only load a run that has ended.")
        files.read_only = error
    else:
        stack.callback(files.lock.release)


def read(files: RunFolder, manifest: dict[str, Any]) -> tuple[Start, Fingerprint]:
    """Where the run goes on from, and the plan that it has had. A new run gets this manifest."""
    folder = files.folder
    assert folder is not None
    if files.read_only:
        history = events.parsed(journal.read(folder.journal))
        return start_of(folder, history), folder.read_manifest()["plan"]
    if folder.is_vacant():
        versions = {
            "paceline": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
        }
        folder.write_manifest({"id": os.urandom(8).hex(), **manifest, "versions": versions})
    files.held = HeldFolder(folder)
    return files.held.start(), files.held.manifest["plan"]


def config_on_record(
    files: RunFolder, config: Config, step: int, *, live: bool, reopen: bool
) -> Config:
    """Keep the config that the run began with, unless the user has said that it changes."""
    if (folder := files.folder) is None:
        return config
    old = configs.read(folder)
    known = old if provenance.read(folder) else migrate.hyperparameters(old, config)
    changes = configs.changes(known, config) if step else ""
    history = files.held.history if files.held else []
    starts = [event for event in history if isinstance(event, Forked | Started)]
    is_new_fork = bool(starts) and isinstance(starts[-1], Forked)
    adopts = bool(config) and live and (reopen or is_new_fork or not changes)
    if adopts and config != old:
        retried(lambda: write_json(folder.hyperparameters, config, durable=True))
    if changes:
        warnings.warn(_other_config(changes, step, live, adopts), NotExact, stacklevel=1)
    return config if adopts else old or config


def _other_config(changes: str, step: int, live: bool, adopted: bool) -> str:
    """The warning for a script whose hyperparameters are not those of its folder."""
    effect = "the run has ended, so nothing is trained with it"
    if live:
        kept = "records the new config" if adopted else "keeps the first config, until reopen=True"
        effect = (
            f"the run goes on from step {step} with the checkpoint's weights, learning rate and "
            f"schedule (run.set changes the rate), and the folder {kept}"
        )
    return (
        f"the config differs from the run's own in {changes}; {effect}. To train the new config "
        f"from the start, use another folder, or {_RESTART}"
    )


def under_plan(
    start: Start, old: Fingerprint, new: Fingerprint, plans: PlanHistory, *, reopen: bool
) -> Start:
    """`start`, if the script's plan is the one that the run has had, or may take its place."""
    if (change := difference(old, new)) is None:
        return start
    step, learned = start.index["step"], start.index["stream"]
    steering = replace(start.steering, skips=())
    try:
        timeline = plans.restored(steering, learned).timeline
    except ValueError as error:
        raise PlanChanged(
            f"{_CHANGED}: {change}; the run's own changes do not fit it: {error}"
        ) from None
    if any("end" in each for each in steering.changes):  # the script's new end wins over that
        limits = plans.first.timeline.limits
        end: dict[str, Any] = {u: getattr(limits, u) for u in BOUNDS if getattr(limits, u)}
        try:
            check_fits(timeline, {"step": step, "end": end})
        except ValueError as error:
            raise PlanChanged(f"{_CHANGED}: {change}; {error}") from None
        steering = steering.with_change(step, {"end": end})
        timeline = plans.restored(steering, learned).timeline
    altered = first_altered(old, new, timeline, step, start.index["samples"])
    if altered is not None or not reopen:
        remedy = "no finished step would change, so reopen=True lets the run go on with it"
        if altered is not None:
            change = difference(old, new, timeline.epochs_touched(altered + 1)) or change
            remedy = (
                f"step {altered} is finished, and would change; use a new folder for this plan, "
                f"or {_RESTART}"
            )
        raise PlanChanged(f"{_CHANGED}: {change}; {remedy}")
    replanned = {key for each in steering.changes for key in each} - {"step", "end"}
    for key in (k for k in sorted(replanned) if _values(old, k) != _values(new, k)):
        warnings.warn(
            f"from step {step} the script's plan differs in {key}, but what replan gave "
            f"stays in force; to change it, call run.replan({key.partition('.')[0]}=...)",
            NotExact,
            stacklevel=1,
        )
    return replace(start, steering=replace(steering, skips=start.steering.skips), new_plan=True)


def _values(fingerprint: Fingerprint, key: str) -> set[str]:
    """What the script gave for the key of a change."""
    if key.startswith(weights.PREFIX):
        path = key.removeprefix(weights.PREFIX)
        mixes = fingerprint.get("weights", {}).values()
        table = next((weights.table_of(mix[path]) for mix in mixes if path in mix), None)
        rows = zip(table.steps, table.values, strict=True) if table else ()
        return {str(next(same)) for _, same in groupby(rows, key=itemgetter(1))}
    return {str(row.get(key, fingerprint.get(key))) for row in fingerprint["by_epoch"]}
