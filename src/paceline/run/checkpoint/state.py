"""The user's state: from live objects to plain data, and from a checkpoint back into them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline.run.checkpoint import codec, dicts, metrics, optimizers, weights
from paceline.run.checkpoint.trainable import DIGESTS, Trainable
from paceline.run.distributed.wrappers import imported, plain_name, unwrapped

STATE_FILE = "state.pt"


def rank_file(rank: int) -> str:
    """Holds those entries of a rank's state that differ from rank 0's."""
    return f"rank-{rank}.pt"


def check(state: Any) -> None:
    """Refuse a state that could not be restored in place."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state is a {type(state).__name__}; it must be a dict, as dict(model=model)"
        )
    for name, value in state.items():
        if not isinstance(name, str):
            raise TypeError(f"state has the key {name!r}; its keys must be text")
        if not (isinstance(value, dict) or _is_stateful(value)):
            raise TypeError(
                f"state[{name!r}] is a {type(value).__name__}, which cannot be restored in place; "
                "put it inside a dict, or give it state_dict and load_state_dict"
            )


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def replicated(state: Mapping[str, Any]) -> list[str]:
    """The entries that are the same on all ranks, and that move loaded tensors to their device."""
    return [name for name, value in state.items() if isinstance(value, nn.Module | Optimizer)]


def capture(state: Mapping[str, Any]) -> dict[str, Any]:
    """Each entry's state dict. Tensors are still the live ones."""
    check(state)
    return {name: _state_dict(value) for name, value in state.items()} | metrics.capture(state)


def _state_dict(value: Any) -> Any:
    if not _is_stateful(value):
        return value if type(value) is dict else dict(value)
    if isinstance(value, nn.Module):
        return weights.plain(value)
    if isinstance(scheduler := unwrapped(value), LRScheduler):
        return optimizers.scheduler_state(scheduler)
    if _is_schedule_free_wrapper(value):
        return value.state_dict() | {"train_mode": value.train_mode}
    return value.state_dict()


def _is_schedule_free_wrapper(value: Any) -> bool:
    """Its mode says which of two sets of weights the model holds, and its state dict lacks it."""
    return isinstance(value, imported("schedulefree", "ScheduleFreeWrapper"))


def read(path: Path, state: Mapping[str, Any], *, rank: int = 0) -> dict[str, Any]:
    """The entries of a checkpoint that `state` has, laid out over ranks as its tensors are."""
    saved = torch.load(path / STATE_FILE, map_location="cpu", weights_only=True)
    if rank and (path / rank_file(rank)).exists():
        saved |= torch.load(path / rank_file(rank), map_location="cpu", weights_only=True)
    if missing := [name for name in state if name not in saved]:
        raise KeyError(f"state has {missing[0]!r}, but {path} holds only {list(saved)}")
    sharded = imported("torch.distributed.tensor", "DTensor")
    live = {
        name: _state_dict(v) for name, v in state.items() if isinstance(v, nn.Module) and sharded
    }
    shards: dict[str, torch.Tensor] = {}

    def tensor(where: codec.Path, value: Any) -> Any:
        like: Any = _counterpart(state, live, where) if sharded else None
        shape = value.shape if torch.is_tensor(value) else torch.Size(value[1])
        spread = isinstance(like, sharded) and like.shape == shape
        if torch.is_tensor(value) and spread:
            from torch.distributed.tensor import distribute_tensor

            return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
        if torch.is_tensor(value):
            return value
        name, _, dtype = value
        shards[name] = (
            torch.empty_like(like, dtype=dtype) if spread else torch.empty(shape, dtype=dtype)
        )
        return shards[name]

    decoded = {name: codec.decode(saved[name], tensor, (name,)) for name in state}
    if metrics.ENTRY in saved:
        decoded[metrics.ENTRY] = codec.decode(saved[metrics.ENTRY], lambda _, value: value)
    if shards:
        from paceline.run.checkpoint.shards import load as load_shards

        load_shards(shards, path)
    return decoded


def _counterpart(state: Mapping[str, Any], live: dict[str, Any], where: codec.Path) -> Any:
    """The live tensor that a saved one belongs with. A fresh optimizer has only its parameters."""
    owner = state[where[0]]
    try:
        if isinstance(owner, Optimizer):
            return optimizers.parameters_of(owner)[where[2]] if where[1] == "state" else None
        found = live.get(where[0], owner)
        for part in where[1:]:
            found = found[part]
    except (LookupError, TypeError):
        return None
    return found


def restore(state: Mapping[str, Any], saved: dict[str, Any], kept: Iterable[str]) -> None:
    """Load what `read` gave into the live objects. `kept` is that of `dicts.Originals`."""
    places = set(kept)
    # If the script has given the model another dtype, the optimizer's state must follow it.
    recast = any(_is_recast(v, saved[n]) for n, v in state.items() if isinstance(v, nn.Module))
    for name, value in state.items():
        try:
            if _is_stateful(value):
                _load(value, saved[name])
            else:
                dicts.fill(value, saved[name], dicts.place_of(name), places)
            if isinstance(value, Optimizer) and not recast:
                optimizers.undo_casts(value, saved[name])
        except Exception as error:
            error.add_note(f"while loading state[{name!r}] from its checkpoint")
            raise
    metrics.restore(state, saved.get(metrics.ENTRY, {}))


def _load(value: Any, saved: Any) -> None:
    if isinstance(value, Trainable):
        value.load_state_dict(saved)
    elif isinstance(value, nn.Module) and DIGESTS in saved:
        Trainable(value).load_state_dict(saved)
    elif isinstance(value, nn.Module):
        weights.load_plain(value, saved)
    elif isinstance(scheduler := unwrapped(value), LRScheduler):
        optimizers.load_scheduler(scheduler, saved)
    else:
        value.load_state_dict(saved)
        if _is_schedule_free_wrapper(value):
            value.train_mode = saved.get("train_mode", value.train_mode)


def _is_recast(module: nn.Module, saved: Any) -> bool:
    return any(
        getattr(saved.get(plain_name(module, name)), "dtype", parameter.dtype) != parameter.dtype
        for name, parameter in module.named_parameters()
    )
