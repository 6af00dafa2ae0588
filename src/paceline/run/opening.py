"""Where a run goes on from, and whether the script's plan may take it from there."""

import os
import warnings
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from paceline.followers.mirror import Mirror
from paceline.run.run_state import Start
from paceline.run.steering.plan_history import PlanHistory
from paceline.store import checkpoints, restarting
from paceline.store.checkpoints import CHANGES, Checkpoint, Index
from paceline.store.files import read_json
from paceline.store.folder import Folder
from paceline.store.journal import Entry
from paceline.timeline import weights
from paceline.timeline.changes import BOUNDS, check_fits
from paceline.timeline.fingerprint import Fingerprint, PlanChanged, difference
from paceline.timeline.not_exact import NotExact
from paceline.timeline.reopening import first_altered

_CHANGED = "the plan is not the one that this run has had"
_RESTART = 'if_exists="restart"'
_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")


def make_room(folder: Folder | None, mirror: Mirror | None, if_exists: str) -> Path | None:
    """Unless the run is to resume, refuse an old one or move it aside. Say where it is now."""
    if folder is None or if_exists == "resume":
        return None
    if mirror is not None and mirror.has_run():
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


def other_config(changes: str, step: int, live: bool, adopted: bool) -> str:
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


def newest(folder: Folder) -> tuple[Checkpoint, Index] | None:
    """The newest valid checkpoint. A run whose checkpoints are gone never starts afresh."""
    found = checkpoints.newest_valid(checkpoints.listed(folder))
    if found is None and (step := read_json(folder.status).get("checkpoint")) is not None:
        raise FileNotFoundError(
            f"{folder.path} was saved at step {step}, but its checkpoints are gone; put them "
            "back, or use a new folder to start from step 0"
        )
    return found


def start_at(found: tuple[Checkpoint, Index] | None, entries: list[Entry]) -> Start:
    if found is None:
        return Start(entries=entries)
    checkpoint, index = found
    changes = read_json(checkpoint.path / CHANGES)["changes"] if CHANGES in index["files"] else []
    return Start(checkpoint.path, index, changes, entries)


def under_plan(
    start: Start, old: Fingerprint, new: Fingerprint, plans: PlanHistory, *, reopen: bool
) -> Start:
    """`start`, if the script's plan is the one that the run has had, or may take its place."""
    if (change := difference(old, new)) is None:
        return start
    step, changes = start.index.get("step", 0), start.changes
    learned = start.index.get("stream", [])
    try:
        timeline = plans.restored(changes, [], learned).timeline
    except ValueError as error:
        raise PlanChanged(
            f"{_CHANGED}: {change}; the run's own changes do not fit it: {error}"
        ) from None
    if any("end" in each for each in changes):  # the script's new end wins over the moved one
        limits = plans.first.timeline.limits
        end: dict[str, Any] = {u: getattr(limits, u) for u in BOUNDS if getattr(limits, u)}
        try:
            check_fits(timeline, {"step": step, "end": end})
        except ValueError as error:
            raise PlanChanged(f"{_CHANGED}: {change}; {error}") from None
        changes = [*changes, {"step": step, "end": end}]
        timeline = plans.restored(changes, [], learned).timeline
    altered = first_altered(old, new, timeline, step, start.index.get("samples", 0))
    if altered is not None or not reopen:
        remedy = "no finished step would change, so reopen=True lets the run go on with it"
        if altered is not None:
            change = difference(old, new, timeline.epochs_touched(altered + 1)) or change
            remedy = (
                f"step {altered} is finished, and would change; use a new folder for this plan, "
                f"or {_RESTART}"
            )
        raise PlanChanged(f"{_CHANGED}: {change}; {remedy}")
    replanned = {key for each in changes for key in each} - {"step", "end"}
    for key in (k for k in sorted(replanned) if _values(old, k) != _values(new, k)):
        warnings.warn(
            f"from step {step} the script's plan differs in {key}, but what replan gave "
            f"stays in force; to change it, call run.replan({key.partition('.')[0]}=...)",
            NotExact,
            stacklevel=1,
        )
    return replace(start, changes=changes, new_plan=True)


def _values(fingerprint: Fingerprint, key: str) -> set[str]:
    """What the script gave for the key of a change."""
    if key.startswith(weights.PREFIX):
        path = key.removeprefix(weights.PREFIX)
        mixes = fingerprint.get("weights", {}).values()
        table = next((weights.table_of(mix[path]) for mix in mixes if path in mix), None)
        rows = zip(table.steps, table.values, strict=True) if table else ()
        return {str(next(same)) for _, same in groupby(rows, key=itemgetter(1))}
    return {str(row.get(key, fingerprint.get(key))) for row in fingerprint["by_epoch"]}
