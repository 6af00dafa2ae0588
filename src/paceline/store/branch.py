"""New run folders from old ones: a replay from the start, or a fork from a step."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from paceline.store import checkpoints, journal, metrics
from paceline.store.folder import Folder, PathLike


def replay(source: PathLike, target: PathLike) -> None:
    """Give `target` the settings of `source` and no checkpoint."""
    _branch(Folder.at(source), Folder.at(target), None)


def fork(source: PathLike, target: PathLike, step: int) -> int:
    """Give `target` the run of `source` up to `step`. Return the step that it will start from."""
    return _branch(Folder.at(source), Folder.at(target), step)


def _branch(source: Folder, target: Folder, step: int | None) -> int:
    manifest = source.read_manifest()
    if target.path.exists() and (not target.path.is_dir() or any(target.path.iterdir())):
        raise FileExistsError(f"{target.path} is not empty; choose a new folder")
    # Built aside, for half a fork would pass for a run of its own.
    draft = Folder(target.path.with_name(f".{target.path.name}.{os.urandom(4).hex()}.partial"))
    draft.path.mkdir(parents=True)
    try:
        start = 0 if step is None else _copy_until(source, draft, step)
        entries = filter(journal.is_setting, journal.read(source.journal))
        written = journal.Journal(draft.journal)
        written.extend([entry for entry in entries if step is None or entry["step"] < step])
        parent = Path(os.path.relpath(source.path, target.path)).as_posix()
        written.add(step or 0, "replay" if step is None else "fork", parent=parent)
        if source.config.exists():
            shutil.copyfile(source.config, draft.config)
        draft.write_manifest(manifest)
        draft.path.replace(target.path)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    return start


def _copy_until(source: Folder, target: Folder, step: int) -> int:
    saved = checkpoints.listed(source)
    found = checkpoints.newest_valid(each for each in saved if each.step <= step)
    if found is None:
        steps = ", ".join(str(at) for at in sorted({each.step for each in saved})) or "none"
        raise ValueError(
            f"{source.path} has no checkpoint at or before step {step} (it has: {steps}); "
            "`paceline replay` starts again from step 0"
        )
    checkpoint, index = found
    checkpoints.duplicate(checkpoint.path, checkpoints.path_for(target, checkpoint.step), index)
    for named in (each for each in saved if each.name and each.step <= checkpoint.step):
        with suppress(ValueError):  # it is corrupt, and the fork does not depend on it
            copy = checkpoints.path_for(target, named.step, named.name)
            checkpoints.duplicate(named.path, copy, checkpoints.verify(named.path))
    _copy_metrics(source, target, checkpoint.step)
    return checkpoint.step


def _copy_metrics(source: Folder, target: Folder, stop: int) -> None:
    from paceline.store.metrics_log import MetricsLog  # here, so that commands need no NumPy

    log = MetricsLog(target, 0)
    for rows in metrics.read(source.metrics):
        log.append([row for row in rows if row["step"] < stop])
