"""`paceline.load`: a run's checkpoint into live objects, outside any run."""

import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from paceline.checkpoint import codec, rank_files, weights
from paceline.checkpoint.checksums import Checksums, hashed
from paceline.checkpoint.saving import wait_for_saves
from paceline.checkpoint.state import check, decode, read, restore
from paceline.checkpoint.trainable import DIGESTS, Trainable
from paceline.store import checkpoints
from paceline.store.checkpoints import aliases
from paceline.store.folder import Folder, PathLike
from paceline.timeline.checks import integer
from paceline.timeline.not_exact import NotExact


def load(path: PathLike, state: Mapping[str, Any], at: int | str | None = None) -> int:
    """Load a run's newest checkpoint, or a step or a named snapshot, and return its step.

    Args:
        path: The run's folder. Nothing is written to it.
        state: The objects to load into, by their names in the run. Some may be left out.
        at: A step, or the name of a snapshot such as "best". By default, the newest.

    >>> with Run("runs/loaded", Plan(torch.arange(6), batch_size=2), {"seen": {}}) as run:
    ...     for step in run:
    ...         run.state["seen"]["last"] = step.index
    >>> seen = {}
    >>> load("runs/loaded", {"seen": seen}), seen
    (3, {'last': 2})
    """
    check(state)
    if not isinstance(at, str | None):
        at = integer("at", at, least=0)
    folder = Folder.at(path)
    folder.read_manifest()
    # A loop that goes back to its best snapshot must not get the one before, by being too quick.
    wait_for_saves(folder)
    for attempts_left in (2, 1, 0):
        saved = aliases.listed(folder)
        try:
            found = checkpoints.newest_valid(
                c for c in saved if at is None or at in (c.step, c.name)
            )
            entries = found and _entries(found[0].path, found[1], state)
            break
        except (FileNotFoundError, ValueError):
            # A live run may have pruned or replaced it meanwhile.
            if not attempts_left or saved == aliases.listed(folder):
                raise
    if found is None:
        held = ", ".join(repr(c.name or c.step) for c in saved) or "none"
        wanted = "checkpoint" if at is None else f"checkpoint or snapshot {at!r}"
        raise FileNotFoundError(f"{folder.path} has no {wanted} (it has: {held})")
    index = found[1] | rank_files.own_index(found[1], _own_rank(found[1]) or 0)
    restore(state, entries or {}, index["kept"])
    return found[0].step


def _own_rank(index: checkpoints.Index) -> int | None:
    """This process's, if it is one of as many ranks as saved parameters of their own."""
    is_one = dist.is_available() and dist.is_initialized() and any(index["weights"])
    return dist.get_rank() if is_one and dist.get_world_size() == index["ranks"] else None


def _entries(path: Path, index: checkpoints.Index, state: Mapping[str, Any]) -> dict[str, Any]:
    """A module gets what it has from all the ranks, so a pipeline's stages load into one model."""
    own = _own_rank(index)
    saved = read(path, index, state, own or 0)
    others = sorted(set(index["weights"]) - {own or 0})
    for name, value in state.items() if others else ():
        theirs = (entry for r in others for entry in rank_files.read(path, r, [name]).values())
        if isinstance(value, nn.Module):
            keys = set(weights.plain(value.module if isinstance(value, Trainable) else value))
            entry = saved.get(name, {})
            if own is not None and keys <= {*entry, *entry.get(DIGESTS, ())}:
                continue
            saved[name], differs = _joined(keys, [entry, *theirs])
        else:
            differs = own is None and name in saved and _differ(saved[name], *theirs)
        if differs:
            warnings.warn(
                f"the ranks that saved {path} had different values under the same names in "
                f"{name!r}, and only the lowest rank's are loaded; to get each rank's own, call "
                f"load on all of {index['ranks']} ranks",
                NotExact,
                stacklevel=3,
            )
    return decode(saved, path, index, state)


def _joined(keys: set[str], parts: list[Any]) -> tuple[Any, bool]:
    """One state dict with these keys, and whether the parts disagree on any."""
    joined: Any = OrderedDict()
    joined._metadata, differs = {}, False
    for part in parts:
        joined._metadata = getattr(part, "_metadata", {}) | joined._metadata
        for key in keys & part.keys():
            differs = differs or (key in joined and _differ(joined[key], part[key]))
            joined.setdefault(key, part[key])
        if frozen := {key: each for key, each in part.get(DIGESTS, {}).items() if key in keys}:
            joined[DIGESTS] = frozen | joined.get(DIGESTS, {})
    return joined, differs


def _differ(*values: Any) -> bool:
    checksums = Checksums()
    return len({hashed(codec.mapped(v, lambda _, leaf: checksums.of(leaf))) for v in values}) > 1
