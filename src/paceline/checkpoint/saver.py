"""Asynchronous checkpointing: a thread writes a copy of the state, one checkpoint at a time."""

import json
import shutil
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist

from paceline.checkpoint import dtensors, rank_files
from paceline.checkpoint.copies import Copier
from paceline.checkpoint.state import encode
from paceline.distributed.ranks import Ranks
from paceline.run.reporting.writer import FolderWriter
from paceline.store import arrays, checkpoints
from paceline.store.checkpoints.writer import Name, make_staging, staging_for
from paceline.store.files import retried, sync
from paceline.store.folder import Folder
from paceline.timeline.changes import Change


@dataclass(frozen=True)
class _Save:
    folder: Folder
    files: dict[str, Any]
    shards: dict[str, Any] | None  # None unless some rank has any
    group: Any  # None if rank 0 writes it all
    index: dict[str, Any]
    names: list[Name]
    then: Callable[[], None]

    def target(self) -> Path:
        return checkpoints.path_for(self.folder, self.index["step"], self.names[0])


class Saver:
    """Rank 0 copies and writes its state, and the others their shards and whatever differs."""

    def __init__(self, writer: FolderWriter, ranks: Ranks, keep: int | None) -> None:
        self.folder, self._writer, self._ranks, self._keep = writer.folder, writer, ranks, keep
        self._copier = Copier()
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._group: Any = None
        self.saved: int | None = None  # the newest step that is safely on disk
        _savers.add(self)

    def save(
        self,
        state: Mapping[str, Any],
        index: dict[str, Any],
        changes: list[Change],
        names: list[Name],
        then: Callable[[], None],
    ) -> None:
        """Start to save under each name, None being the step's own. A collective."""
        assert self.folder is not None
        self.join()
        self.check()
        ranks, folder = self._ranks, self.folder
        entries, shards = dtensors.taken_out(encode(state), ranks)
        entries, division = rank_files.divide(entries, state, ranks)
        index, files = index | division, {}
        if entries or ranks.rank == 0:
            files[rank_files.file_of(ranks.rank)] = self._copier.copy(entries)
        is_sharded = any(ranks.gather(bool(shards)))
        if ranks.size > 1:
            # The saving threads need a group of their own, or their collectives would mix with
            # those of the loop.
            self._group = self._group or ranks.new_group()
        group = self._group if is_sharded or "differing" in division else None
        if group is not None:
            path = ranks.first(lambda: folder.path)  # only rank 0 can follow a folder that moves
            folder = Folder(path) if ranks.rank else folder
        if ranks.rank == 0:
            index = index | self._writer.flush()  # no checkpoint may be ahead of its metrics
            files |= {checkpoints.CHANGES: {"changes": list(changes)}} if changes else {}
            with self._writer.tolerating("the folder of arrays"):
                self._prune_arrays(folder, changes)
        work = _Save(folder, files, shards if is_sharded else None, group, index, names, then)
        self._thread = threading.Thread(target=self._write, args=[work], name="paceline-saver")
        self._thread.start()

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def join(self) -> None:
        """Wait for the save that is under way, and leave its failure for the run to raise."""
        if self._thread is not None and self._thread.is_alive():
            self._thread.join()

    def close(self) -> None:
        """Free the copy, once no save is under way."""
        self.join()
        self._copier = Copier()
        self._group = None

    def _prune_arrays(self, folder: Folder, changes: list[Change]) -> None:
        """On the loop's thread, as that is where new ones are written."""
        unused = arrays.others(folder, [*arrays.names(changes), *self._writer.journal_arrays])
        assert self._writer.checkpoints is not None
        for path in self._writer.checkpoints.paths() if unused else ():
            unused -= set(arrays.names(checkpoints.changes_in(path)))
        for name in unused:
            (folder.arrays / name).unlink()

    def _write(self, save: _Save) -> None:
        try:
            if save.files or save.group is not None:
                _write_files(save)
            if (written := self._writer.checkpoints) is None:
                return
            retried(lambda: sync(save.folder.metrics))
            retried(lambda: sync(save.folder.path))
            written.publish(save.index, save.names)
            self.saved = save.index["step"]
            save.then()
            with self._writer.tolerating("an old checkpoint", at_once=True):
                retried(lambda: written.prune(self._keep))
            self._writer.wake_mirror()
        except BaseException as error:
            with suppress(OSError):
                shutil.rmtree(staging_for(target := save.target()), ignore_errors=True)
                if isinstance(error, OSError) and error.errno:
                    error.filename = str(target)
                error.add_note(f"while saving {target}; the earlier checkpoints are kept")
            self._failure = error
        finally:
            if self._group is not None:
                # Or `load` on another rank could find the checkpoint before this one. If a rank is
                # gone, the loop will hear of it.
                with suppress(RuntimeError):
                    dist.all_reduce(torch.zeros(1, device="cpu"), group=self._group)


_savers: WeakSet[Saver] = WeakSet()


def wait_for_saves(folder: Folder) -> None:
    """Wait for whatever this process is saving into a folder."""
    for saver in list(_savers):
        if saver.folder is not None and saver.folder.last_path.resolve() == folder.path.resolve():
            saver.join()


def _write_files(save: _Save) -> None:
    """This rank's. It returns when those of all ranks are on disk, and raises any rank's error."""
    failure: Exception | None = None
    try:
        retried(lambda: make_staging(save.target()))
        for name, value in save.files.items():
            retried(partial(_write_file, save, name, value))
    except Exception as error:
        failure = error
        if isinstance(error, FileNotFoundError) and save.group is not None:
            error.add_note("the run's folder must be on a file system that all ranks share")
    failures = [failure]
    if save.group is not None:
        failures *= save.group.size()
        dist.all_gather_object(failures, failure, group=save.group)
    for each in filter(None, [failure, *failures]):
        raise each
    if save.shards is not None:
        from paceline.checkpoint.shards import save as save_shards

        save_shards(save.shards, staging_for(save.target()), save.group)


def _write_file(save: _Save, name: str, value: Any) -> None:
    """All of it again after an error: a failed fsync can leave any part unwritten."""
    path = staging_for(save.target()) / name
    try:
        with open(path, "wb") as file:
            if name == checkpoints.CHANGES:
                file.write(json.dumps(value).encode())
            else:
                torch.save(value, file)
    except RuntimeError as error:
        # torch answers a full disk with "unexpected pos", raised while handling the real error.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    sync(path)
