"""Modules and optimizers inside wrappers: torch.compile, DDP, fully_shard, Accelerate, Fabric."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from paceline.torch_private import (
    COMPILED,
    child_of,
    forgo_generator_broadcast,
    imported,
    is_compiled,
    is_replicated,
)


class Wrapper(nn.Module):
    """Stands for the module inside it, and adds nothing to the names in a checkpoint."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.training = module, module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)


class SchedulerWrapper:
    """Stands for the scheduler inside it, and has its state dict."""

    scheduler: Any


def is_dtensor(value: Any) -> bool:
    return isinstance(value, imported("torch.distributed.tensor", "DTensor"))


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor, or else the tensor itself."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def modules_in(state: Mapping[str, Any], kind: Any = nn.Module) -> list[Any]:
    """Every module of this kind in the state, at any depth, parents first."""
    roots = [value for value in state.values() if isinstance(value, nn.Module)]
    return list(
        {id(m): m for root in roots for m in root.modules() if isinstance(m, kind)}.values()
    )


def sharded_in(state: Mapping[str, Any]) -> list[Any]:
    kind = imported("torch.distributed.fsdp", "FSDPModule")
    return modules_in(state, kind) if kind else []


def named_modules_in(state: Mapping[str, Any]) -> Iterator[tuple[str, nn.Module]]:
    """Every module under a name such as "model.0", which wrappers share with what they hold."""
    for entry, root in state.items():
        waiting, seen = [(entry, root)] if isinstance(root, nn.Module) else [], set()
        while waiting:
            name, module = waiting.pop()
            if id(module) not in seen:
                seen.add(id(module))
                yield name, module
                for part, child in reversed(list(module.named_children())):
                    waiting.append((name if _wraps(module, part) else f"{name}.{part}", child))


def named_parameters_in(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The parameters of the state's modules and optimizers, each once."""
    names: dict[torch.Tensor, str] = {}
    for prefix, module in named_modules_in(state):
        for name, parameter in module.named_parameters(prefix, recurse=False):
            names.setdefault(parameter, name)
    for entry, value in state.items():
        if isinstance(value, Optimizer):
            for number, parameter in enumerate(p for g in value.param_groups for p in g["params"]):
                names.setdefault(parameter, f"{entry}.params.{number}")
    return {name: parameter for parameter, name in names.items()}


def plain_name(module: nn.Module, key: str) -> str:
    """A key of `module.state_dict()`, or a submodule's name, as with no wrapper at any depth."""
    if "module" not in key and COMPILED not in key:  # every save asks for every name
        return key
    kept = []
    current: Any = module
    for part in key.split("."):
        if _is_fabrics(current) and child_of(current, part) is None:
            current = current.module  # its state dict is that of the module inside
        if not _wraps(current, part):
            kept.append(part)
        current = child_of(current, part)
    return ".".join(kept)


def _wraps(module: Any, child: str) -> bool:
    """Whether it is only a wrapper of its child of that name."""
    if child == "module" and isinstance(
        module, (DistributedDataParallel, nn.DataParallel, Wrapper)
    ):
        return True
    return is_compiled(module) if child == COMPILED else "_module" in child and _is_fabrics(module)


def _is_fabrics(module: Any) -> bool:
    return isinstance(module, imported("lightning.fabric.wrappers", "_FabricModule"))


def unwrapped(value: Any) -> Any:
    """The optimizer or scheduler inside our, Accelerate's or Fabric's wrapper."""
    wrappers = (
        SchedulerWrapper,
        imported("accelerate.scheduler", "AcceleratedScheduler"),
    )
    while isinstance(value, wrappers):
        value = vars(value)["scheduler"]
    inner = getattr(value, "optimizer", None) if isinstance(value, Optimizer) else None
    if isinstance(inner, Optimizer) and inner.param_groups is value.param_groups:
        return unwrapped(inner)
    return value


@contextmanager
def no_gradient_sync(state: Mapping[str, Any]) -> Iterator[None]:
    """Accumulate gradients on this rank, with no all-reduce, where that is sound.

    Under `fully_shard` every rank would hold the whole unsharded gradient meanwhile, and DDP with
    `static_graph` fails an assertion. So those reduce in every pass.
    """
    with ExitStack() as stack:
        for module in modules_in(state) if dist.is_available() and dist.is_initialized() else ():
            if isinstance(module, DistributedDataParallel) and not module.static_graph:
                stack.enter_context(module.no_sync())
            elif is_replicated(module):
                module.set_requires_gradient_sync(False, recurse=False)
                stack.callback(module.set_requires_gradient_sync, True, recurse=False)
        yield


def communicates_in_every_pass(state: Mapping[str, Any]) -> bool:
    """Whether every rank must make as many passes, or one would wait for ever in a collective."""
    collective = (
        nn.SyncBatchNorm,
        imported("torch.distributed.fsdp", "FSDPModule"),
        imported("torch.distributed.fsdp", "FullyShardedDataParallel"),
    )
    return any(
        isinstance(module, collective)
        or any(map(is_dtensor, module.parameters(recurse=False)))
        # Parameters that DDP ignores are local experts, to which the ranks send their tokens.
        or (
            isinstance(module, DistributedDataParallel)
            and (module.static_graph or module.parameters_to_ignore)
        )
        for module in modules_in(state)
    )


def share_buffers(state: Mapping[str, Any]) -> None:
    """Give every rank rank 0's batch statistics, as the wrapper's next forward pass would."""
    for wrapper in modules_in(state, DistributedDataParallel):
        if wrapper.broadcast_buffers and (buffers := wrapper.modules_buffers):
            for buffer in buffers:
                dense = buffer.data.contiguous()  # NCCL takes no other
                dist.broadcast(dense, group=wrapper.process_group, group_src=0)
                if not (buffer.is_contiguous() or 0 in buffer.stride()):
                    buffer.data.copy_(dense)


def keep_generators_apart(state: Mapping[str, Any]) -> None:
    """torch would give all ranks rank 0's generator at a process's first dropout on a DTensor."""
    parameters: list[Any] = list(named_parameters_in(state).values())
    meshes = [p.device_mesh for p in parameters if is_dtensor(p) and p.device.type != "cpu"]
    if meshes:
        forgo_generator_broadcast(meshes[0])


class _Probe(nn.Module):
    """A dummy model whose gradients arrive last parameter first, as a real model's roughly do."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, _: object) -> torch.Tensor:
        trained = [p for p in self.model.parameters() if p.requires_grad]
        return torch.stack([p.real.sum(dtype=torch.float32) for p in trained]).sum() * 0


def settle_buckets(state: Mapping[str, Any]) -> None:
    """Make DDP rebuild its buckets now, with one throwaway backward pass.

    It does so after its first pass in each process. From three ranks on, the layout of the buckets
    decides the order of the sums, so a resumed run's first step would round differently.
    """
    for wrapper in modules_in(state, DistributedDataParallel):
        if wrapper.process_group.size() < 3:
            continue
        model = wrapper.module
        if wrapper.static_graph or any(getattr(m, "sparse", False) for m in model.modules()):
            warnings.warn(
                "DistributedDataParallel with static_graph or sparse gradients rebuilds its "
                "buckets after the first step, so a resumed run can round differently; to avoid "
                "that, use find_unused_parameters=True without static_graph",
                stacklevel=1,
            )
        elif not wrapper.find_unused_parameters:
            gradients = [(p, p.grad) for p in model.parameters()]
            if wrapper.gradient_as_bucket_view:  # then the pass overwrites them
                gradients = [(p, g if g is None else g.clone()) for p, g in gradients]
            for parameter, _ in gradients:
                parameter.grad = None
            wrapper.module = _Probe(model)
            try:
                with torch.enable_grad():
                    wrapper(None).backward()
            finally:
                wrapper.module = model
                for parameter, gradient in gradients:
                    parameter.grad = gradient
