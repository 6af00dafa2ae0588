"""`Run(data_group=)`: which ranks hold one replica of the model, and whether the model agrees."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch.distributed as dist
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from paceline.data.digest import digest
from paceline.distributed.wrappers import (
    is_dtensor,
    modules_in,
    named_modules_in,
    named_parameters_in,
)
from paceline.torch_private import gathers_its_batch, imported, input_hooks, is_fsdp_managed

_REMEDY = (
    "pass the ranks that hold the same part of the model and should get different samples, as in "
    "data_group=mesh['dp'].get_group(); if all ranks hold one replica, give the mesh a 'dp' "
    "dimension of size 1"
)


def members_of(data_group: Any) -> list[int] | None:
    """The global ranks in this rank's data group."""
    if data_group is None:
        return None
    if not (dist.is_available() and isinstance(data_group, dist.ProcessGroup)):
        kind = f"data_group is a {type(data_group).__name__}; it must be a process group"
        if isinstance(data_group, int) and data_group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("data_group is a group that this rank is not in; give each its own")
        raise TypeError(f"{kind}, as mesh['dp'].get_group() or torch.distributed.new_group give")
    return dist.get_process_group_ranks(data_group)


def coordinates(members: list[list[int] | None]) -> list[tuple[int, int]]:
    """Each rank's replica and part of the model, from the members of every rank's data group.

    The replica is its rank in that group, and the part is the group's number.
    """
    groups = [group for group in members if group is not None]
    if not groups:
        return [(rank, 0) for rank in range(len(members))]
    if None in members:
        raise ValueError(f"data_group is None on rank {members.index(None)}, but not on all")
    distinct = sorted({tuple(group) for group in groups})
    if len(set(map(len, distinct))) > 1 or sum(map(len, distinct)) != len(groups):
        raise ValueError(
            f"the ranks gave the groups {', '.join(str(list(each)) for each in distinct[:8])} as "
            f"data_group, but they must be of one size, and not overlap; {_REMEDY}"
        )
    return [(g.index(rank), distinct.index(tuple(g))) for rank, g in enumerate(groups)]


def check_fits(state: Mapping[str, Any], replica_of: list[int], *, is_given: bool) -> None:
    """Refuse to give other samples to ranks that share a layer by tensor parallelism."""
    for name, ranks in _split_layers(state, is_given=is_given):
        if len({replica_of[rank] for rank in ranks}) > 1:
            _refuse(f"{name} is split by tensor parallelism over ranks {ranks}", is_given=is_given)


def forms_of(state: Mapping[str, Any], *, is_given: bool) -> dict[str, int]:
    """For each model and optimizer, a number that is the same on ranks with the same part of it.

    Nothing leads from a module to its PipelineStage, and stages may have the same shapes. So where
    pipelines are in use, the values count too, until `data_group` has been given. From then on only
    pipelines are checked, as other ranks may hold other experts.
    """
    has_pipelines = "torch.distributed.pipelining" in sys.modules
    is_flattened = modules_in(state, imported("torch.distributed.fsdp", "FullyShardedDataParallel"))
    if is_flattened or (is_given and not has_pipelines):
        return {}

    def form(name: str, parameter: Any) -> Any:
        if is_given:
            return tuple(parameter.shape)
        if is_dtensor(parameter):
            return name, tuple(parameter.shape), parameter.device_mesh.mesh
        return name, tuple(parameter.shape), digest(parameter) if has_pipelines else None

    forms = {}
    for entry, value in state.items():
        named = named_parameters_in({entry: value}).items()
        trained = [form(name, p) for name, p in named if p.requires_grad and not is_lazy(p)]
        if isinstance(value, Optimizer):  # whose order may be that of a set
            trained = sorted(tuple(p.shape) for _, p in named if not is_lazy(p))
        forms[entry] = digest(trained)
    return forms


def check_same_part(forms: list[dict[str, int]], part_of: list[int], *, is_given: bool) -> None:
    """Refuse to give other samples to ranks whose `forms_of` show them to be stages."""
    for rank, part in enumerate(part_of):
        first = part_of.index(part)
        for entry, form in forms[rank].items():
            if forms[first].get(entry, form) != form:
                fault = f"state[{entry!r}] has other parameters on rank {rank} than on rank {first}"
                _refuse(f"{fault}, like the stages of a pipeline", is_given=is_given)


def _refuse(fault: str, *, is_given: bool) -> NoReturn:
    fault += ", which must get the same samples, but "
    if is_given:
        raise ValueError(f"{fault}data_group gives them different ones; {_REMEDY}")
    raise ValueError(
        f"{fault}without data_group every rank gets others; {_REMEDY}. If every rank should "
        "have its own samples, as in expert parallelism, pass torch.distributed.group.WORLD"
    )


def _split_layers(state: Mapping[str, Any], *, is_given: bool) -> Iterator[tuple[str, list[int]]]:
    """The parameters that are sharded other than by FSDP, each with the ranks that share it."""
    modules = {module: name for name, module in named_modules_in(state)}
    if is_given and any(map(gathers_its_batch, modules)):
        return
    for module, name in modules.items():
        # Experts are sharded too, over ranks with different samples. So once the user has spoken,
        # only the layers of tensor parallelism count.
        if is_given and not isinstance(module, nn.Linear | nn.Embedding):
            continue
        for field, parameter in module.named_parameters(name, recurse=False):
            if is_dtensor(parameter) and (parameter.requires_grad or input_hooks(module)):
                dtensor: Any = parameter
                sharded = [
                    d for d, each in enumerate(dtensor.placements) if not each.is_replicate()
                ]
                # FSDP's dimensions come first, and it shards on one.
                for dimension in sharded[is_fsdp_managed(module) :]:
                    yield (
                        field,
                        dist.get_process_group_ranks(dtensor.device_mesh.get_group(dimension)),
                    )
