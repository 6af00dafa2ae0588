"""The user's state: from live objects to plain data, and from a checkpoint back into them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline.checkpoint import codec, dicts, metrics, optimizers, rank_files, weights, zero
from paceline.checkpoint.dtensors import Spreader
from paceline.checkpoint.trainable import DIGESTS, Trainable
from paceline.distributed.device import home_of
from paceline.distributed.wrappers import imported, plain_name, unwrapped
from paceline.store.checkpoints import Index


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


def encode(state: Mapping[str, Any]) -> Any:
    """Its entries as plain data, with nothing copied. What cannot be saved raises an error."""
    placed = [name for name, value in state.items() if isinstance(value, nn.Module | Optimizer)]
    return codec.encode(capture(state), placed, home_of(state))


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
    if (sharded := zero.inside(value)) is not None:
        return zero.state_dict(sharded)
    if _is_schedule_free_wrapper(value):
        return value.state_dict() | {"train_mode": value.train_mode}
    return value.state_dict()


def _is_schedule_free_wrapper(value: Any) -> bool:
    """Its mode says which of two sets of weights the model holds, and its state dict lacks it."""
    return isinstance(value, imported("schedulefree", "ScheduleFreeWrapper"))


def read(path: Path, index: Index, state: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """What one rank saved of the entries that `state` has, still encoded."""
    saved = rank_files.read(path, rank, [*state, metrics.ENTRY])
    for name in state.keys() & saved.keys():
        others = (rank_files.read(path, r, [name])[name] for r in rank_files.peers(index, rank))
        zero.join(saved[name], state[name], others)
    return saved


def decode(
    saved: dict[str, Any], path: Path, index: Index, state: Mapping[str, Any]
) -> dict[str, Any]:
    """What `read` gave, laid out over ranks and devices as the state's tensors are."""
    if missing := [name for name in state if name not in saved]:
        raise KeyError(f"state has {missing[0]!r}, but {path} holds only {index['entries']}")
    spreader, home = Spreader(state, _state_dict), home_of(state)
    uses_dtensors = bool(imported("torch.distributed.tensor", "DTensor"))
    shards: dict[str, torch.Tensor] = {}

    def tensor(where: codec.Path, value: Any) -> Any:
        if isinstance(value, codec.Shard):
            return shards.setdefault(value.name, spreader.empty(where, value))
        return spreader.spread(where, value) if uses_dtensors else value

    decoded = {name: codec.decode(entry, tensor, home, (name,)) for name, entry in saved.items()}
    if shards:
        from paceline.checkpoint import dcp_files

        dcp_files.load(shards, path)
    return decoded


def restore(state: Mapping[str, Any], saved: dict[str, Any], kept: Iterable[str]) -> None:
    """Load what `decode` gave into the live objects. `kept` is that of `dicts.Originals`."""
    places = set(kept)
    # If the script has given the model another dtype, the optimizer's state must follow it.
    recast = any(_is_recast(v, saved[n]) for n, v in state.items() if isinstance(v, nn.Module))
    for name, value in state.items():
        try:
            if isinstance(value, Optimizer):
                with optimizers.tensor_settings_kept(value, dicts.place_of(name), places):
                    _load_optimizer(value, saved[name], recast=recast)
            elif _is_stateful(value):
                _load(value, saved[name])
            else:
                dicts.fill(value, saved[name], dicts.place_of(name), places)
        except Exception as error:
            error.add_note(f"while loading state[{name!r}] from its checkpoint")
            raise
    metrics.restore(state, saved.get(metrics.ENTRY, {}))


def _load_optimizer(optimizer: Optimizer, saved: Any, *, recast: bool) -> None:
    if (sharded := zero.inside(optimizer)) is not None:
        zero.load(sharded, saved, recast=recast)
        return
    _load(optimizer, saved)
    if not recast:
        optimizers.undo_casts(optimizer, saved)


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
