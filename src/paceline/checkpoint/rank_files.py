"""Which rank saves what, and which saved rank's state a rank resumes with.

Rank 0 writes all of its state. Another rank writes only the entries that differ from rank 0's, as
a pipeline stage or a replay buffer does. In those, a `Same` stands for what a lower rank writes.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, reduce
from operator import getitem
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from paceline.checkpoint import codec, in_place
from paceline.checkpoint.checksums import Checksums, hashed
from paceline.checkpoint.dtensors import labels_of
from paceline.distributed.ranks import Ranks
from paceline.distributed.wrappers import is_dtensor, modules_in, named_parameters_in
from paceline.store.checkpoints import Index
from paceline.store.checkpoints.index import RanksIndex
from paceline.torch_private import layer_versions


def file_of(rank: int) -> str:
    return f"rank-{rank}.pt" if rank else "state.pt"


def divide(
    entries: dict[str, Any], state: Mapping[str, Any], ranks: Ranks
) -> tuple[dict[str, Any], RanksIndex]:
    """What this rank writes of its encoded entries, and a part of checkpoint.json. A collective."""
    index = RanksIndex(ranks=ranks.size, parts=ranks.part_of, weights=[0], differing={})
    if ranks.size == 1:
        return entries, index
    checksums, leaves = Checksums(), {}
    for wrapper in modules_in(state, DistributedDataParallel):
        for buffer in wrapper.modules_buffers if wrapper.broadcast_buffers else ():
            # The next forward pass overwrites it with that of the group's first rank.
            checksums.assume(buffer, hashed(dist.get_global_rank(wrapper.process_group, 0)))

    def checksum(path: codec.Path, value: Any) -> bytes:
        leaves[path] = checksums.of(value)
        return leaves[path]

    own = {name: hashed(entry) for name, entry in codec.mapped(entries, checksum).items()}
    everyone, weights = zip(*ranks.gather((own, _weights(state, ranks, checksums))), strict=True)
    index["weights"] = [weights.index(each) for each in weights]
    if all(theirs.items() <= everyone[0].items() for theirs in everyone):
        return {} if ranks.rank else entries, index
    index["differing"] = _differing(everyone, state, ranks.part_of)
    first = ranks.first(lambda: leaves)
    if ranks.rank == 0:
        return entries, index

    def unless_same(path: codec.Path, value: Any) -> Any:
        is_same = not isinstance(value, codec.Same) and first.get(path) == checksums.of(value)
        return codec.Same(0) if is_same else value

    def writer_of(name: str) -> int:
        """Plain entries may share objects, so they all go into one file."""
        names = plain if name in plain else [name]
        alike = (all(theirs.get(n) == own[n] for n in names) for theirs in everyone)
        return next(rank for rank, is_alike in enumerate(alike) if is_alike)

    plain = [name for name, value in state.items() if in_place.is_plain(value)]
    writers = {name: rank for name in entries if (rank := writer_of(name))}
    written = {n: entries[n] if r == ranks.rank else codec.Same(r) for n, r in writers.items()}
    return codec.mapped(written, unless_same), index


def _differing(
    everyone: Sequence[dict[str, bytes]], state: Mapping[str, Any], part_of: list[int]
) -> dict[str, str]:
    """Whether each entry that differs does so between "replicas", or only between "parts"."""
    found: dict[str, str] = {}
    for theirs, part in zip(everyone, part_of, strict=True):
        for name, checksum in theirs.items():
            if isinstance(state.get(name), nn.Module | torch.optim.Optimizer):
                continue
            if checksum != everyone[part_of.index(part)].get(name):
                found[name] = "replicas"
            elif checksum != everyone[0].get(name):
                found.setdefault(name, "parts")
    return found


def _weights(state: Mapping[str, Any], ranks: Ranks, checksums: Checksums) -> bytes:
    """Equal on ranks that hold the same parameters, or shards of the same. A collective."""
    parameters = named_parameters_in(state)
    known: dict[Any, Any] = {}
    for wrapper in modules_in(state, DistributedDataParallel):
        # These count as the same in every replica, even if they have drifted apart.
        members = dist.get_process_group_ranks(wrapper.process_group)
        parts = sorted({ranks.part_of[rank] for rank in members})
        named = wrapper.module.named_parameters()
        known |= {id(p): parts for name, p in named if name not in wrapper.parameters_to_ignore}
    labels = labels_of({name: p.detach() for name, p in parameters.items() if is_dtensor(p)}, ranks)
    return hashed(
        {
            name: labels[name]
            if name in labels
            else is_lazy(p) or known.get(id(p)) or checksums.of(p)
            for name, p in parameters.items()
        }
    )


def source(index: Index, ranks: Ranks) -> int:
    """The rank, of those that saved a checkpoint, whose state this rank goes on with."""
    size, weights, parts = index["ranks"], index["weights"], index["parts"]
    # Ranks with parameters of their own keep them, even if the script has gained a data_group.
    if parts == ranks.part_of or (size == ranks.size and any(weights) and not any(parts)):
        return ranks.rank
    # The first replica of each part of the model stands for the others, or else rank 0 for all.
    keeps_parts = max(parts) == max(ranks.part_of)
    if weights != [weights[parts.index(part) if keeps_parts else 0] for part in parts]:
        raise ValueError(
            f"the {size} ranks that saved this checkpoint held different parameters, as pipeline "
            f"stages or local experts do, and those do not fit {ranks.size} ranks with "
            f"{ranks.replicas} in a data_group; resume on as many ranks as before, or start a new "
            "run and bring the weights along with paceline.load(old_folder, {'model': model})"
        )
    if lost := [n for n, how in index["differing"].items() if how == "replicas" or not keeps_parts]:
        warnings.warn(
            f"the state differed among the {size} ranks that saved it, in {lost[0]!r}; every rank "
            "now goes on with that of "
            f"{'the first replica' if keeps_parts and any(parts) else 'rank 0'}",
            stacklevel=1,
        )
    return parts.index(ranks.part_of[ranks.rank]) if keeps_parts else 0


def index_of(index: Index, rank: int) -> Index:
    """With what was noted of this rank's state in the place of rank 0's."""
    own: Any = next((each["index"] for each in index["by_rank"] if rank in each["ranks"]), {})
    return cast(Index, index | own)


def peers(index: Index, rank: int) -> list[int]:
    """The other saved ranks that held the same parameters as this one."""
    weights = index["weights"]
    return [other for other, w in enumerate(weights) if w == weights[rank] and other != rank]


def read(path: Path, rank: int, names: Iterable[str]) -> dict[str, Any]:
    """Those of these entries that a rank saved, still encoded."""
    file = cache(lambda rank: _file(path, rank))
    memo: codec.Memo = {}

    def resolved(place: codec.Path, value: Any) -> Any:
        if not isinstance(value, codec.Same):
            return value.clone()  # a live tensor must not lie in a file that will be pruned
        return codec.mapped(reduce(getitem, place, file(value.rank)), resolved, place, memo)

    saved = file(0) | file(rank)
    return dict(codec.mapped({n: saved[n] for n in names if n in saved}, resolved, (), memo))


def models_in(path: Path, rank: int) -> list[str]:
    """The entries in a rank's own file that are the state dicts of modules."""
    return [name for name, entry in _file(path, rank).items() if layer_versions(entry)]


def _file(path: Path, rank: int) -> Any:
    """Mapped into memory, as little of it may be needed."""
    if rank and not (path / file_of(rank)).exists():
        return {}
    return torch.load(path / file_of(rank), "cpu", weights_only=True, mmap=True)
