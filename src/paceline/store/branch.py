"""New run folders from old ones: a replay from the start, or a fork from a step."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from paceline.store import arrays, checkpoints, journal, metrics, shown
from paceline.store.checkpoints import Checkpoint, aliases
from paceline.store.files import sync
from paceline.store.folder import Folder, PathLike
from paceline.store.journal import Entry

_ATTEMPTS = 50  # a live run can replace or prune a checkpoint between its listing and its opening


class _Changed(Exception):
    """The source has saved meanwhile."""


def replay(source: PathLike, target: PathLike) -> None:
    """Give `target` the changes of `source` and no checkpoint."""
    _branch(Folder.at(source), Folder.at(target), None)


def fork(source: PathLike, target: PathLike, step: int) -> int:
    """Give `target` the run of `source` up to `step`. Return the step that it will start from."""
    for _ in range(_ATTEMPTS):
        try:
            return _branch(Folder.at(source), Folder.at(target), step)
        except _Changed:
            continue
    raise RuntimeError(f"{source} saves too often to be forked; pause it first")


def _branch(source: Folder, target: Folder, step: int | None) -> int:
    source.read_manifest()
    if target.path.exists() and (not target.path.is_dir() or any(target.path.iterdir())):
        raise FileExistsError(f"{target.path} is not empty; choose a new folder")
    with _drafted(target) as draft:
        start = None if step is None else _copy_until(source, draft, step)
        manifest, history = source.read_manifest(), journal.read(source.journal)
        journal.check_known(history, source.journal)
        # The plan is the one that the checkpoint was trained under.
        order = start.order if start else (-1, 0)
        reopenings = [each for each in history if each["event"] == "reopen"]
        ahead = [each for each in reopenings if (each["step"], each["serial"]) > order]
        changes = list(filter(journal.applies_again, history))
        entries = [e for e in changes + journal.skips(history) if step is None or e["step"] < step]
        entries += [each for each in reopenings if each not in ahead]
        details: dict[str, Any] = {
            "parent": Path(os.path.relpath(source.path, target.path)).as_posix()
        }
        if ahead:
            manifest |= ahead[0]["before"]
            details["reopened_at"] = [each["step"] for each in ahead]
        own = journal.entry(step or 0, "replay" if step is None else "fork", **details)
        journal.Journal(draft.journal).commit(*entries, own)
        _copy_arrays(source, draft, entries)
        earlier = (
            source.config.with_stem(f"config-before-step-{ahead[0]['step']}") if ahead else None
        )
        if (config := earlier if earlier and earlier.exists() else source.config).exists():
            shutil.copyfile(config, draft.config)
        if source.hyperparameters.exists() and config != earlier:
            shutil.copyfile(source.hyperparameters, draft.hyperparameters)
        draft.write_manifest({key: value for key, value in manifest.items() if key != "id"})
    return start.step if start else 0


@contextmanager
def _drafted(target: Folder) -> Iterator[Folder]:
    """A folder that is built aside, for half a fork would pass for a run of its own."""
    draft = Folder(target.path.with_name(f".{target.path.name}.{os.urandom(4).hex()}.partial"))
    draft.path.mkdir(parents=True)
    try:
        yield draft
        draft.path.replace(target.path)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)


def _copy_until(source: Folder, target: Folder, step: int) -> Checkpoint:
    """Copy the newest checkpoint up to `step`, with the snapshots and metrics of its time."""
    before = checkpoints.listed(source)
    try:
        start, _ = checkpoints.at_or_before(source, step)
    except (ValueError, FileNotFoundError):
        if before == checkpoints.listed(source):
            raise
        raise _Changed from None
    # An open file outlasts its name, so all are opened before the slow copying begins.
    with ExitStack() as stack:
        current = checkpoints.listed(source)
        earlier = [*checkpoints.replaced(source), *checkpoints.superseded(source)]  # as they move
        named = checkpoints.newest_first([*current, *earlier])
        wanted = {
            each.name: each for each in reversed(named) if each.name and each.order <= start.order
        }
        opened = {name: _opened(each, stack) for name, each in [*wanted.items(), (None, start)]}
        # While the start is still there, so is every snapshot of its time, unless one was moving.
        if {(c.name, c.order) for c in current} != {
            (c.name, c.order) for c in checkpoints.listed(source)
        }:
            raise _Changed
        for name, files in opened.items():
            _copy(files, checkpoints.path_for(target, start.step, name), is_needed=name is None)
    _copy_arrays(source, target, checkpoints.changes_in(checkpoints.path_for(target, start.step)))
    aliases.link(target)
    _copy_metrics(source, target, start.step)
    if source.times.exists():  # the fork's own first line will cancel those beyond its start
        shutil.copyfile(source.times, target.times)
    shown.copy(source, target, start.step)
    return start


def _opened(checkpoint: Checkpoint, stack: ExitStack) -> dict[str, IO[bytes]]:
    try:
        paths = [path for path in checkpoint.path.iterdir() if path.name != checkpoints.DAMAGED]
        files: dict[str, IO[bytes]] = {p.name: stack.enter_context(open(p, "rb")) for p in paths}  # noqa: SIM115
    except FileNotFoundError:
        raise _Changed from None
    if checkpoints.described(checkpoint.path, checkpoint.name).serial != checkpoint.serial:
        raise _Changed
    return files


def _copy(files: dict[str, IO[bytes]], target: Path, *, is_needed: bool) -> None:
    target.mkdir(parents=True)
    for name, file in files.items():
        with open(target / name, "wb") as copy:
            shutil.copyfileobj(file, copy, 2**22)
        sync(target / name)
    try:
        checkpoints.verify(target)
    except ValueError as fault:
        if is_needed:
            raise _Changed from None
        warnings.warn(f"the fork lacks the snapshot {target.name!r}: {fault}", stacklevel=1)
        shutil.rmtree(target)


def _copy_arrays(source: Folder, target: Folder, entries: list[Entry]) -> None:
    for name in set(arrays.names(entries)):
        target.arrays.mkdir(exist_ok=True)
        shutil.copyfile(source.arrays / name, target.arrays / name)


def _copy_metrics(source: Folder, target: Folder, stop: int) -> None:
    from paceline.store.metrics.log import MetricsLog  # here, so that commands need no NumPy

    log = MetricsLog(target, 0)
    for rows in metrics.read(source.metrics):
        log.append([row for row in rows if row["step"] < stop])
        if rows and rows[-1]["step"] >= stop:
            return
