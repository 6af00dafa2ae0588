"""New run folders from old ones: a replay from the start, or a fork from a step."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from paceline.store import arrays, checkpoints, journal, media_log, metrics, provenance
from paceline.store.checkpoints import Checkpoint, aliases
from paceline.store.files import sync
from paceline.store.folder import Folder, PathLike
from paceline.store.journal import Entry
from paceline.store.steering import events
from paceline.store.steering.events import Forked, Reopened, Replayed, ValueChange
from paceline.store.steering.offline import StoredRun

_ATTEMPTS = 50  # a live run can replace or prune a checkpoint between its listing and its opening


class _Changed(Exception):
    """The source has saved meanwhile."""


def replay(source: PathLike, target: PathLike) -> None:
    """Give `target` the changes of `source` and no checkpoint."""
    _retried(source, target, None, until=None)


def fork(source: PathLike, target: PathLike, step: int) -> int:
    """Give `target` the run of `source` up to `step`. Return the step that it will start from."""
    return _retried(source, target, step, until=step)


def copy_for_rerun(source: PathLike, target: PathLike, step: int) -> int:
    """A fork from the newest checkpoint up to `step`, or else a replay, with all later changes."""
    has_one = any(each.step <= step for each in checkpoints.listed(Folder.at(source)))
    return _retried(source, target, step if has_one else None, until=None)


def _retried(source: PathLike, target: PathLike, step: int | None, until: int | None) -> int:
    for _ in range(_ATTEMPTS):
        with suppress(_Changed):
            return _branch(Folder.at(source), Folder.at(target), step, until)
    raise RuntimeError(f"{source} saves too often to be forked; pause it first")


def _branch(source: Folder, target: Folder, step: int | None, until: int | None) -> int:
    """Start from a checkpoint up to `step`, if given, and keep the changes before `until`."""
    source.read_manifest()
    if target.path.exists() and (not target.path.is_dir() or any(target.path.iterdir())):
        raise FileExistsError(f"{target.path} is not empty; choose a new folder")
    with _drafted(target) as draft:
        start = None if step is None else _copy_until(source, draft, step)
        manifest, history = source.read_manifest(), events.parsed(journal.read(source.journal))
        # The plan is the one that the checkpoint was trained under.
        order = start.order if start else (-1, 0)
        reopenings = [each for each in history if isinstance(each, Reopened)]
        later = [each for each in reopenings if (each.step, each.serial) > order]
        changes = [e.as_entry() for e in history if isinstance(e, ValueChange) and e.lasts]
        entries = [*changes, *events.fold(history).skips]
        if until is not None:
            entries = [e for e in entries if e["step"] < until] + _saved_at(until, entries, draft)
        entries += [each.as_entry() for each in reopenings if each not in later]
        own = (Replayed if step is None else Forked)(
            step=step or 0,
            parent=Path(os.path.relpath(source.path, target.path)).as_posix(),
            reopened_at=[each.step for each in later] or None,
        )
        journal.Journal(draft.journal).commit(*entries, own.as_entry())
        _copy_arrays(source, draft, entries)
        earlier = source.config.with_stem(f"config-before-step-{later[0].step}") if later else None
        if (config := earlier if earlier and earlier.exists() else source.config).exists():
            shutil.copyfile(config, draft.config)
        if source.hyperparameters.exists() and config != earlier:
            shutil.copyfile(source.hyperparameters, draft.hyperparameters)
        if later:
            manifest |= {"layout": None} | later[0].before
        draft.write_manifest({key: value for key, value in manifest.items() if key != "id"})
        StoredRun(draft).report()
    return start.step if start else 0


def _saved_at(step: int, entries: list[Entry], fork: Folder) -> list[Entry]:
    """What was replanned at the fork's very step and is in its checkpoint, so cannot be undone."""
    path = checkpoints.path_for(fork, step)
    saved = next((each for each in checkpoints.changes_in(path) if each["step"] == step), {})
    replans = (each for each in entries if (each["event"], each["step"]) == ("replan", step))
    kept = ((e, {k: v for k, v in e["values"].items() if saved.get(k) == v}) for e in replans)
    return [entry | {"values": values} for entry, values in kept if values]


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
    media_log.copy(source, target, start.step)
    provenance.copy(source, target, start.step)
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
