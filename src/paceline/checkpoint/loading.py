"""`paceline.load`: a run's checkpoint into live objects, outside any run."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from paceline.checkpoint import codec, in_place, rank_files, weights
from paceline.checkpoint.checksums import Checksums, hashed
from paceline.checkpoint.saving import wait_for_saves
from paceline.checkpoint.state import check, decode, read, restore
from paceline.checkpoint.trainable import DIGESTS, Trainable
from paceline.store import checkpoints
from paceline.store.checkpoints import Index, aliases
from paceline.store.folder import Folder, PathLike
from paceline.timeline.checks import integer
from paceline.timeline.not_exact import NotExact
from paceline.torch_private import layer_versions, set_layer_versions

T = TypeVar("T")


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
    index, saved = from_checkpoint(path, at, lambda path, index: _entries(path, index, state))
    kept = rank_files.index_of(index, _own_rank(index) or 0)["kept"]
    restore(state, saved, in_place.contents(state), kept)
    return index["step"]


def from_checkpoint(
    path: PathLike, at: int | str | None, reader: Callable[[Path, Index], T]
) -> tuple[Index, T]:
    """The index of a run's checkpoint, and what `reader` makes of that checkpoint."""
    if not isinstance(at, str | None):
        at = integer("at", at, least=0)
    folder = Folder.at(path)
    folder.read_manifest()
    # A loop that goes back to its best snapshot must not get the one before, by being too quick.
    wait_for_saves(folder)
    while True:
        saved = aliases.listed(folder)
        wanted = [each for each in saved if at is None or at in (each.step, each.name)]
        try:
            if found := checkpoints.newest_valid(wanted):
                return found[1], reader(found[0].path, found[1])
        except (FileNotFoundError, RuntimeError, ValueError):
            if all(each in aliases.listed(folder) for each in wanted[:1]):
                raise
            continue  # a live run has pruned or replaced it meanwhile
        held = ", ".join(repr(each.name or each.step) for each in saved) or "none"
        what = "checkpoint" if at is None else f"checkpoint or snapshot {at!r}"
        raise FileNotFoundError(f"{folder.path} has no {what} (it has: {held})")


def _own_rank(index: Index) -> int | None:
    """This process's, if it is one of as many ranks as saved parameters of their own."""
    is_one = dist.is_available() and dist.is_initialized() and any(index["weights"])
    return dist.get_rank() if is_one and dist.get_world_size() == index["ranks"] else None


def _entries(path: Path, index: Index, state: Mapping[str, Any]) -> dict[str, Any]:
    """A module gets what it has from all the ranks, so a pipeline's stages load into one model."""
    own = _own_rank(index)
    saved = read(path, index, state, own or 0)
    others = sorted(set(index["weights"]) - {own or 0})
    for name, value in state.items() if others else ():
        theirs = (entry for r in others for entry in rank_files.read(path, r, [name]).values())
        if isinstance(value, nn.Module):
            keys = set(weights.plain(value.module if isinstance(value, Trainable) else value))
            entry = saved.get(name, {})
            if own is None or not keys <= {*entry, *entry.get(DIGESTS, ())}:
                saved[name] = joined(name, [entry, *theirs], keys)
        elif own is None and name in saved and _differ(saved[name], *theirs):
            warnings.warn(
                f"the ranks that saved {path} had different values in {name!r}, and only rank 0's "
                f"are loaded; to get each rank's own, call load on all of {index['ranks']} ranks",
                NotExact,
                stacklevel=5,
            )
    if missing := [name for name in state if name not in saved]:
        raise KeyError(f"state has {missing[0]!r}, but {path} holds only {index['entries']}")
    return decode(saved, path, state)


def joined(name: str, parts: Iterable[Any], keys: Container[str] | None = None) -> Any:
    """One state dict from those of several ranks, with all their keys or only these."""
    whole: Any = OrderedDict()
    for part in parts:
        set_layer_versions(whole, layer_versions(part) | layer_versions(whole))
        for key, value in part.items():
            if key == DIGESTS:
                frozen = {k: digest for k, digest in value.items() if keys is None or k in keys}
                whole[key] = frozen | whole.get(key, {})
            elif (keys is None or key in keys) and _differ(whole.setdefault(key, value), value):
                raise ValueError(
                    f"the ranks had different values for {key!r} in {name!r}, so they do not make "
                    "up one model; call paceline.load on as many ranks as saved it, or give each "
                    "stage's layers the names that they have in the whole model"
                )
    return whole


def _differ(first: Any, *others: Any) -> bool:
    checksums = Checksums()

    def checksum(value: Any) -> bytes:
        return hashed(codec.mapped(value, lambda _, leaf: checksums.of(leaf)))

    return any(other is not first and checksum(other) != checksum(first) for other in others)
