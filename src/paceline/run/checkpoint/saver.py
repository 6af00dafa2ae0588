"""Asynchronous checkpointing: a thread writes a copy of the state, one checkpoint at a time."""

import shutil
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist

from paceline.run.checkpoint import codec
from paceline.run.checkpoint.state import STATE_FILE, capture, rank_file, replicated
from paceline.run.distributed.ranks import Ranks
from paceline.store import checkpoints
from paceline.store.files import sync
from paceline.store.folder import Folder


class Saver:
    """Every rank copies its state. Rank 0 writes it, and the others only their shards."""

    def __init__(self, folder: Folder | None, ranks: Ranks, keep: int | None) -> None:
        self.folder, self._ranks, self._keep = folder, ranks, keep
        self._encoder = codec.Encoder()
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._group: Any = None
        self.saved: int | None = None  # the newest step that is safely on disk
        _savers.add(self)

    def save(
        self,
        state: Mapping[str, Any],
        index: dict[str, Any],
        names: list[str | None],
        then: Callable[[], None],
    ) -> None:
        """Start to save under each name, None being the step's own. A collective."""
        if self.folder is None:
            return
        self.wait()
        ranks, entries = self._ranks, capture(state)
        common = replicated(state)
        tree, shards = self._encoder.encode(entries, common, shards_only=ranks.rank > 0)
        files = {STATE_FILE: tree}
        if ranks.size > 1:
            # Ranks share their modules and optimizers, but may each have a replay buffer, say.
            own = ranks.gather({n: codec.dumps(v) for n, v in tree.items() if n not in common})
            for rank, pickles in enumerate(own):
                if differing := {
                    n: codec.loads(p) for n, p in pickles.items() if p != own[0].get(n)
                }:
                    files[rank_file(rank)] = differing
            if shards and self._group is None:
                # The saving threads need a group of their own, or their collectives would mix
                # with those of the loop.
                self._group = dist.new_group(backend="gloo")
        if shards or ranks.rank == 0:
            targets = [checkpoints.path_for(self.folder, index["step"], name) for name in names]
            work = (self.folder, files, shards, index, targets, then)
            self._thread = threading.Thread(target=self._write, args=work, name="paceline-saver")
            self._thread.start()

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def wait(self) -> None:
        self.join()
        self.check()

    def join(self) -> None:
        """Wait for the save that is under way, and leave its failure for the run to raise."""
        if self._thread is not None and self._thread.is_alive():
            self._thread.join()

    def close(self) -> None:
        """Free the copy, once no save is under way."""
        self.join()
        self._encoder = codec.Encoder()
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._group = None

    def _write(
        self,
        folder: Folder,
        files: dict[str, Any],
        shards: dict[str, Any],
        index: dict[str, Any],
        targets: list[Path],
        then: Callable[[], None],
    ) -> None:
        target = targets[0]
        staging = checkpoints.staging_for(target)
        try:
            staging.mkdir(parents=True, exist_ok=True)
            if shards:
                from paceline.run.checkpoint.shards import save as save_shards

                save_shards(shards, staging, self._group)
            if self._ranks.rank:
                return
            for name, tree in files.items():
                _torch_save(tree, staging / name)
            sync(folder.metrics)  # no checkpoint may be ahead of its metrics
            sync(folder.path)
            checkpoints.publish(target, index)
            for target in targets[1:]:
                checkpoints.duplicate(targets[0], target, index)
            self.saved = index["step"]
            if self._keep is not None:
                checkpoints.prune(folder, self._keep)
            then()
        except BaseException as error:
            shutil.rmtree(checkpoints.staging_for(target), ignore_errors=True)
            if isinstance(error, OSError) and error.errno:
                error.filename = str(target)
            error.add_note(f"while saving {target}; the earlier checkpoints are kept")
            self._failure = error


_savers: WeakSet[Saver] = WeakSet()


def wait_for_saves(folder: Folder) -> None:
    """Wait for whatever this process is saving into a folder."""
    for saver in list(_savers):
        if saver.folder is not None and saver.folder.path.resolve() == folder.path.resolve():
            saver.join()


def _torch_save(tree: Any, path: Path) -> None:
    try:
        with open(path, "wb") as file:
            torch.save(tree, file)
    except RuntimeError as error:
        # torch answers a full disk with "unexpected pos", raised while handling the real error.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
