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
from paceline.store import checkpoints
from paceline.store.checkpoints import Index
from paceline.store.checkpoints.writer import CheckpointWriter, Name, make_staging, staging_for
from paceline.store.files import retried, sync
from paceline.store.folder import Folder
from paceline.timeline.changes import Change
from paceline.timeline.not_exact import Warnings


@dataclass(frozen=True)
class _Save:
    folder: Folder
    files: dict[str, Any]  # this rank's
    dtensors: dict[str, Any] | None  # None unless some rank has any
    group: Any  # None if rank 0 writes it all
    index: Index
    names: list[Name]

    def target(self) -> Path:
        return checkpoints.path_for(self.folder, self.index["step"], self.names[0])


class Saver:
    """Rank 0 copies and writes its state, and the others their DTensors and whatever differs."""

    def __init__(self, folder: Folder | None, ranks: Ranks) -> None:
        self.folder, self._ranks = folder, ranks
        self.saved: int | None = None  # the newest step that is safely on disk
        self._copier = Copier()
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._group: Any = None
        self._warnings = Warnings()
        _savers.add(self)

    def save(
        self,
        state: Mapping[str, Any],
        index: Index,
        changes: list[Change],
        names: list[Name],
        writer: CheckpointWriter | None,
        keep: int | None,
        then: Callable[[], None] = lambda: None,
    ) -> None:
        """Start to save under each name, None being the step's own. A collective.

        Only rank 0 has a `writer`. There, `then` is called on the thread once all is on disk.
        """
        assert self.folder is not None
        self.join()
        self.check()
        ranks, folder = self._ranks, self.folder
        accumulated = rank_files.index_of(index, ranks.rank)["accumulated"]
        entries, sharded = dtensors.taken_out(encode(state, accumulated), ranks)
        entries, division = rank_files.divide(entries, state, ranks)
        files = {}
        if entries or ranks.rank == 0:
            files[rank_files.file_of(ranks.rank)] = self._copier.copy(entries)
        if changes and ranks.rank == 0:
            files[checkpoints.CHANGES] = {"changes": list(changes)}
        everyone = ranks.gather((bool(sharded), bool(files and ranks.rank)))
        is_sharded, others_write = map(any, zip(*everyone, strict=True))
        if ranks.size > 1:
            # The saving threads need a group of their own, or their collectives would mix with
            # those of the loop.
            self._group = self._group or ranks.new_group()
        group = self._group if is_sharded or others_write else None
        if group is not None:
            path = ranks.first(lambda: folder.path)  # only rank 0 can follow a folder that moves
            folder = Folder(path) if ranks.rank else folder
        index = {**index, **division}
        save = _Save(folder, files, sharded if is_sharded else None, group, index, names)
        write = partial(self._write, save, writer, keep, then)
        self._thread = threading.Thread(target=write, name="paceline-saver")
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

    def _write(
        self,
        save: _Save,
        writer: CheckpointWriter | None,
        keep: int | None,
        then: Callable[[], None],
    ) -> None:
        try:
            checksums = _write_files(save) if save.files or save.group is not None else {}
            if writer is None:
                return
            retried(lambda: sync(save.folder.metrics))  # no checkpoint may be ahead of them
            retried(lambda: sync(save.folder.path))
            writer.publish(save.index | {"files": checksums}, save.names)
            self.saved = save.index["step"]
            then()
            try:
                retried(lambda: writer.prune(keep))
            except OSError as error:
                text = f"an old checkpoint of the run cannot be deleted ({error}); training goes on"
                self._warnings.once("prune", text, UserWarning)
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


def _write_files(save: _Save) -> dict[str, int]:
    """Write this rank's files. Return the checksums of all ranks' files, once they are on disk.

    Each rank reads back only what it has just written, and so has in memory.
    """

    def write_own() -> dict[str, int]:
        retried(lambda: make_staging(save.target()))
        for name, value in save.files.items():
            retried(partial(_write_file, save, name, value))
        return checksums(list(save.files))

    def checksums(names: list[str]) -> dict[str, int]:
        return retried(lambda: checkpoints.checksums(staging_for(save.target()), names))

    found = _on_all_ranks(write_own, save.group)
    if save.dtensors is not None:
        from paceline.checkpoint import dcp_files

        names = dcp_files.save(save.dtensors, staging_for(save.target()), save.group)
        found |= _on_all_ranks(lambda: checksums(names), save.group)
    return found


def _on_all_ranks(action: Callable[[], dict[str, int]], group: Any) -> dict[str, int]:
    """What it gives on all ranks together. If it fails on any, all raise."""
    if group is None:
        return action()
    own: Any
    try:
        own = action()
    except Exception as error:
        own = error
        if isinstance(error, FileNotFoundError):
            error.add_note("the run's folder must be on a file system that all ranks share")
    outcomes = [own] * group.size()
    dist.all_gather_object(outcomes, own, group=group)
    for outcome in (own, *outcomes):
        if isinstance(outcome, Exception):
            raise outcome
    return {name: checksum for outcome in outcomes for name, checksum in outcome.items()}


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
