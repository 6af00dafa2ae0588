"""Distributed training under torchrun or srun: the process group, and DDP or FSDP."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paceline.config.calls import Call


@dataclass(frozen=True)
class Launch:
    """This process's rank and world size. Without a launcher, `rendezvous` is None."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    rendezvous: str | None = None

    @staticmethod
    def from_environment(rendezvous: str | None) -> "Launch":
        """Read torchrun's or srun's environment variables."""
        env = os.environ
        if "RANK" in env and "WORLD_SIZE" in env:
            place = env["RANK"], env["WORLD_SIZE"], env.get("LOCAL_RANK", "0")
        elif "SLURM_PROCID" in env and (rendezvous or "MASTER_ADDR" in env):
            tasks = env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS", "1")
            place = env["SLURM_PROCID"], tasks, env.get("SLURM_LOCALID", "0")
        elif rendezvous:
            raise ValueError("--rendezvous needs RANK and WORLD_SIZE, or srun's variables")
        else:
            return Launch()
        rank, size, local_rank = map(int, place)
        return Launch(rank, size, local_rank, rendezvous or "env://")

    def device(self, given: torch.device | None) -> torch.device:
        """The device of this rank: by default its GPU, or the CPU where there is none."""
        device = given or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if device.type == "cpu":
            return device
        present = torch.accelerator.current_accelerator(check_available=True)
        count = torch.accelerator.device_count() if present and present.type == device.type else 0
        if count <= (device.index or 0):
            raise ValueError(f"is {device}, but torch finds {count} {device.type} devices")
        # srun may show each task only its own GPU.
        index = self.local_rank % count if device.index is None else device.index
        return torch.device(device.type, index)

    @contextmanager
    def process_group(self, device: torch.device) -> Iterator[None]:
        """Initialize the default process group, and destroy it after the block."""
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if self.rendezvous is None:
            yield
            return
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, self.rendezvous, rank=self.rank, world_size=self.size)
        try:
            yield
        except SystemExit:  # after a signal, which all ranks have agreed on
            dist.destroy_process_group()
            raise
        # After an error the other ranks may be stuck in a collective, and leaving could hang.
        dist.destroy_process_group()

    def parallelize(self, model: nn.Module, how: str | Call, device: torch.device) -> Any:
        """The model on its device, wrapped or sharded if a launcher has started this process."""
        if self.rendezvous is None:
            return model.to(device)
        if how == "fsdp":
            return _sharded(model, device, self.size)
        wrap = how.build({}) if isinstance(how, Call) else DistributedDataParallel
        return wrap(model.to(device))


def _sharded(model: nn.Module, device: torch.device, ranks: int) -> Any:
    """Each member of a ModuleList is its own FSDP unit, and the root has the rest."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (ranks,))
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for block in dict.fromkeys(block for blocks in reversed(lists) for block in blocks):
        if not isinstance(block, nn.ModuleList | nn.ModuleDict):
            fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)
