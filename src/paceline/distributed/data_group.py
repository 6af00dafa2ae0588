"""`Run(data_group=)`: which ranks hold one replica of the model, and whether the model agrees."""

import gc
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from paceline.distributed.wrappers import imported, is_dtensor, named_modules_in

_REMEDY = (
    "pass the ranks that hold the same part of the model and should get different samples, as in "
    "data_group=mesh['dp'].get_group(); if all ranks hold one replica, give the mesh a 'dp' "
    "dimension of size 1"
)


class Place(NamedTuple):
    """Where a rank stands. The ranks of one replica get the same samples."""

    replica: int  # its rank in its data group
    part: int  # the number of its data group, whose ranks hold the same part of the model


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


def places(members: list[list[int] | None]) -> list[Place]:
    """By rank, from the members of every rank's data group."""
    groups = [group for group in members if group is not None]
    if not groups:
        return [Place(rank, 0) for rank in range(len(members))]
    if None in members:
        raise ValueError(f"data_group is None on rank {members.index(None)}, but not on all")
    distinct = sorted({tuple(group) for group in groups})
    if len(set(map(len, distinct))) > 1 or sum(map(len, distinct)) != len(groups):
        raise ValueError(
            f"the ranks gave the groups {', '.join(str(list(each)) for each in distinct[:8])} as "
            f"data_group, but they must be of one size, and not overlap; {_REMEDY}"
        )
    return [Place(g.index(rank), distinct.index(tuple(g))) for rank, g in enumerate(groups)]


def check_fits(state: Mapping[str, Any], replica_of: list[int], *, is_given: bool) -> None:
    """Refuse to give other samples to ranks that compute one forward pass together."""
    for what, ranks in _working_together(state, is_given=is_given):
        if len({replica_of[rank] for rank in ranks}) == 1:
            continue
        fault = f"{what} over ranks {ranks}, which must get the same samples, but "
        if is_given:
            raise ValueError(f"{fault}data_group gives them different ones; {_REMEDY}")
        raise ValueError(
            f"{fault}without data_group every rank gets others; {_REMEDY}. If every rank should "
            "have its own samples, as in expert parallelism, pass torch.distributed.group.WORLD"
        )


def _working_together(
    state: Mapping[str, Any], *, is_given: bool
) -> Iterator[tuple[str, list[int]]]:
    modules = {module: name for name, module in named_modules_in(state)}
    if kind := imported("torch.distributed.pipelining.stage", "_PipelineStageBase"):
        # A stage knows its module, but nothing leads from the module to the stage.
        for stage in (each for each in gc.get_objects() if kind in type(each).__mro__):
            if (name := modules.get(getattr(stage, "submod", None))) is not None:  # type: ignore[arg-type]
                ranks = dist.get_process_group_ranks(stage.group or dist.group.WORLD)
                yield f"{name} is a stage of a pipeline", ranks
    if is_given and any(map(_gathers_its_batch, modules)):
        return
    for module, name in modules.items():
        # Experts are sharded too, over ranks with different samples. So once the user has spoken,
        # only the layers of tensor parallelism count.
        if is_given and not isinstance(module, nn.Linear | nn.Embedding):
            continue
        for field, parameter in module.named_parameters(name, recurse=False):
            if is_dtensor(parameter) and (parameter.requires_grad or module._forward_pre_hooks):
                for ranks in _sharded_over(module, parameter):
                    yield f"{field} is split by tensor parallelism", ranks


def _sharded_over(module: nn.Module, parameter: Any) -> Iterator[list[int]]:
    """The ranks along each dimension of its mesh that shards it, except for FSDP's."""
    sharded = [
        d for d, placement in enumerate(parameter.placements) if not placement.is_replicate()
    ]
    # FSDP's dimensions come first, and it shards on one.
    for dimension in sharded[getattr(module, "_is_fsdp_managed_module", False) :]:
        yield dist.get_process_group_ranks(parameter.device_mesh.get_group(dimension))


def _gathers_its_batch(module: nn.Module) -> bool:
    """Whether it was parallelized with `input_layouts=Shard(0)`, for ranks with other samples."""
    for hook in filter(inspect.isfunction, module._forward_pre_hooks.values()):
        held = inspect.getclosurevars(hook).nonlocals
        layouts = getattr(held.get("self"), "input_layouts", None)
        layouts = layouts or next(iter(getattr(held.get("input_fn"), "args", ())), None)
        if isinstance(layouts, tuple) and "Shard(dim=0)" in map(repr, layouts):
            return True
    return False
