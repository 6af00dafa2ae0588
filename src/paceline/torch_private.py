"""Every private name of torch that paceline needs, so that a new torch breaks only this file.

tests/test_torch_private.py checks each of them.
"""

import inspect
import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.data._utils import worker
from torch.utils.data._utils.collate import default_collate_fn_map as default_collate_fn_map
from torch.utils.data._utils.worker import WorkerInfo as WorkerInfo

COMPILED = "_orig_mod"  # the name of the module inside what torch.compile returns
EXTRA_STATE = "_extra_state"  # the key in a state dict for what `get_extra_state` returns

# What the pickled metadata of torch.distributed.checkpoint is made of.
DCP_METADATA_NAMES = (
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.distributed.checkpoint.metadata.ChunkStorageMetadata",
    "torch.distributed.checkpoint.metadata.Metadata",
    "torch.distributed.checkpoint.metadata.MetadataIndex",
    "torch.distributed.checkpoint.metadata.StorageMeta",
    "torch.distributed.checkpoint.metadata.TensorProperties",
    "torch.distributed.checkpoint.metadata.TensorStorageMetadata",
    "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
    "torch.serialization._get_layout",
)


def native_library() -> str:
    """The file of torch's extension module, through which its libraries' symbols are found."""
    return torch._C.__file__


def imported(module: str, name: str) -> Any:
    """A class for `isinstance`, without the second that its import takes when nobody uses it."""
    return getattr(sys.modules.get(module), name, ())


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor of which it is a view."""
    return tensor._base


def typed_storage(tensor: torch.Tensor) -> Any:
    """Its storage, in the form that torch pickles."""
    return tensor._typed_storage()  # type: ignore[no-untyped-call]


def set_worker_info(info: WorkerInfo | None) -> None:
    """What `torch.utils.data.get_worker_info` answers from now on."""
    worker._worker_info = info


def child_of(module: Any, name: str) -> nn.Module | None:
    """A submodule of its own. `getattr` also finds those that a wrapper passes on."""
    return getattr(module, "_modules", {}).get(name)


def input_hooks(module: nn.Module) -> list[Any]:
    """Those of `register_forward_pre_hook`, by which tensor parallelism lays out the inputs."""
    return list(module._forward_pre_hooks.values())


def saved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """Those of its own buffers that its state dict holds."""
    own = module.named_buffers(recurse=False)
    return {name: each for name, each in own if name not in module._non_persistent_buffers_set}


def is_compiled(module: Any) -> bool:
    return isinstance(module, imported("torch._dynamo.eval_frame", "OptimizedModule"))


def layer_versions(state_dict: Any) -> dict[str, Any]:
    """What a module's state dict notes of each layer, by which loading converts old weights."""
    return getattr(state_dict, "_metadata", {})


def set_layer_versions(state_dict: Any, versions: dict[str, Any]) -> None:
    state_dict._metadata = versions


def has_own_loading(module: nn.Module | None) -> bool:
    """Whether it may resize its buffers to fit a state dict, as quantization's observers do."""
    if module is None:
        return True
    is_usual = type(module)._load_from_state_dict is nn.Module._load_from_state_dict
    return not is_usual or bool(module._load_state_dict_pre_hooks)


def scheduler_parts(scheduler: Any) -> list[Any]:
    """Those inside a SequentialLR or a ChainedScheduler, or their state dicts inside its own."""
    return list(_attribute(scheduler, "_schedulers") or ())


def scheduler_milestones(scheduler: Any) -> list[int]:
    """Those of a SequentialLR, or of its state dict."""
    return list(_attribute(scheduler, "_milestones") or ())


def warm_up_steps(scheduler: Any) -> float | None:
    """Those of a OneCycleLR, which is all that it keeps of `pct_start`."""
    phases = _attribute(scheduler, "_schedule_phases")
    return phases[0]["end_step"] + 1 if phases else None


def _attribute(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def current_autograd_node() -> Any:
    """The node whose backward pass is running, or None."""
    return torch._C._current_autograd_node()


def next_autograd_number() -> int:
    """The sequence number that this thread's next autograd node gets."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def autograd_number(node: Any) -> int:
    """The sequence number that an autograd node got when it was made."""
    return int(node._sequence_nr())


def written_arguments(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """Those arguments of an operation such as `aten.add_.Tensor` that it writes to."""
    if not (schema := op._schema).is_mutable:
        return []
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    written = (each for each in schema.arguments if each.alias_info and each.alias_info.is_write)
    return [given[each.name] for each in written if each.name in given]


def default_store() -> Any:
    """The store through which the ranks have met."""
    return dist.distributed_c10d._get_default_store()


def chosen_timeout() -> timedelta | None:
    """The one given to `init_process_group`, which torch does not hand on to new groups."""
    world: Any = dist.group.WORLD
    options = getattr(world._get_backend(world._device_types[0]), "options", None)
    timeout = getattr(options, "_timeout", None)  # MPI has none
    default = dist.distributed_c10d._get_default_timeout(dist.get_backend())
    return None if timeout == default else timeout


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether `fully_shard` has taken over its parameters, perhaps through a module around it."""
    return getattr(module, "_is_fsdp_managed_module", False)


def gathers_its_batch(module: nn.Module) -> bool:
    """Whether it was parallelized with `input_layouts=Shard(0)`, for ranks with other samples."""
    for hook in filter(inspect.isfunction, input_hooks(module)):
        held = inspect.getclosurevars(hook).nonlocals
        layouts = getattr(held.get("self"), "input_layouts", None)
        layouts = layouts or next(iter(getattr(held.get("input_fn"), "args", ())), None)
        if isinstance(layouts, tuple) and "Shard(dim=0)" in map(repr, layouts):
            return True
    return False


def is_replicated(module: nn.Module) -> bool:
    """Whether it has been through `replicate`, which is FSDP2 with no sharding."""
    kind = imported("torch.distributed._composable.replicate_with_fsdp", "ReplicateModule")
    return isinstance(module, kind)


def overlaps_with_ddp(optimizer: Any) -> bool:
    """That option of a ZeroRedundancyOptimizer."""
    return bool(optimizer._overlap_with_ddp)


def forgo_generator_broadcast(mesh: Any) -> None:
    """Keep the first random operation on a DTensor from giving every rank rank 0's generator."""
    from torch.distributed.tensor import _random

    if _random._rng_tracker is None:
        _random._rng_tracker = _random.OffsetBasedRNGTracker(mesh, run_state_sync=False)
