"""The user's state: from live objects to plain data, and from a checkpoint back into them."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline.checkpoint import (
    codec,
    environments,
    gradients,
    in_place,
    metrics,
    optimizers,
    parameter_order,
    rank_files,
    weights,
    zero,
)
from paceline.checkpoint.dtensors import Spreader
from paceline.checkpoint.trainable import DIGESTS, Trainable
from paceline.distributed.device import home_of
from paceline.distributed.wrappers import plain_name, unwrapped
from paceline.store.checkpoints import Index
from paceline.torch_private import imported


def check(state: Any) -> None:
    """Refuse a state that could not be restored in place."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state is a {type(state).__name__}; it must be a dict, as dict(model=model)"
        )
    kinds = in_place.is_plain, in_place.is_stateful, environments.is_environment
    for name, value in state.items():
        if not isinstance(name, str):
            raise TypeError(f"state has the key {name!r}; its keys must be text")
        if not any(is_kind(value) for is_kind in kinds):
            raise TypeError(
                f"state[{name!r}] is a {type(value).__name__}, which cannot be restored in place; "
                "put data inside a dict or a dataclass, and give an object of your own state_dict "
                "and load_state_dict"
            )


def encode(state: Mapping[str, Any], accumulated: Sequence[str] = ()) -> Any:
    """Its entries as plain data, with nothing copied. What cannot be saved raises an error.

    `accumulated` names the parameters whose gradients go with them.
    """
    placed = [name for name, value in state.items() if isinstance(value, nn.Module | Optimizer)]
    placed.append(gradients.ENTRY)
    encoder = codec.Encoder(in_place.contents(state).values(), home_of(state), placed)
    return encoder.encode(capture(state) | gradients.capture(state, accumulated))


def capture(state: Mapping[str, Any]) -> dict[str, Any]:
    """Each entry's state dict, or itself if it has none. Tensors are still the live ones."""
    check(state)
    entries = {name: _state_dict(value) for name, value in state.items()}
    return parameter_order.as_saved(entries, state) | metrics.capture(state)


def _state_dict(value: Any) -> Any:
    if not in_place.is_stateful(value):
        return value if in_place.is_plain(value) else environments.state_of(value)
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

    def entries(rank: int, names: Iterable[str]) -> dict[str, Any]:
        order = rank_files.index_of(index, rank)["parameters"]
        return parameter_order.as_live(rank_files.read(path, rank, names), order, state)

    saved = entries(rank, [*state, metrics.ENTRY])
    for name in state.keys() & saved.keys():
        others = (entries(peer, [name])[name] for peer in rank_files.peers(index, rank))
        zero.join(saved[name], state[name], others)
    return saved


def decode(saved: dict[str, Any], path: Path, state: Mapping[str, Any]) -> dict[str, Any]:
    """What `read` gave, laid out over ranks and devices as the state's tensors are."""
    spreader = Spreader(state, _state_dict)
    uses_dtensors = bool(imported("torch.distributed.tensor", "DTensor"))
    sharded: dict[str, torch.Tensor] = {}

    def tensor(where: codec.Path, value: Any) -> Any:
        if isinstance(value, codec.Sharded):
            return sharded.setdefault(value.name, spreader.empty(where, value))
        return spreader.spread(where, value) if uses_dtensors else value

    decoder = codec.Decoder(in_place.contents(state).values(), home_of(state), tensor)
    decoded: dict[str, Any] = decoder.decode(saved)
    if sharded:
        from paceline.checkpoint import dcp_files  # slow to import

        dcp_files.load(sharded, path)
    return decoded


def restore(
    state: Mapping[str, Any], saved: dict[str, Any], originals: dict[str, Any], kept: Iterable[str]
) -> None:
    """Load what `decode` gave into the live objects. See `in_place` for `originals` and `kept`."""
    places = set(kept)
    # If the script has given the model another dtype, the optimizer's state must follow it.
    recast = any(_is_recast(v, saved[n]) for n, v in state.items() if isinstance(v, nn.Module))
    in_place.restore(state, saved, originals, places)
    for name, value in state.items():
        try:
            if isinstance(value, Optimizer):
                with optimizers.tensor_settings_kept(value, f"[{name!r}]", places):
                    load = zero.load if zero.inside(value) else optimizers.load
                    load(value, saved[name], recast=recast)
            elif isinstance(value, nn.Module):
                _load_module(name, value, saved[name])
            elif not in_place.is_plain(value):
                _load(value, saved[name])
            if _is_schedule_free_wrapper(value):
                value.train_mode = saved[name].get("train_mode", value.train_mode)
        except Exception as error:
            error.add_note(f"while loading state[{name!r}] from its checkpoint")
            raise
    metrics.restore(state, saved.get(metrics.ENTRY, {}))


def _load_module(name: str, module: nn.Module, saved: Any) -> None:
    try:
        if isinstance(module, Trainable) or DIGESTS in saved:
            (module if isinstance(module, Trainable) else Trainable(module)).load_state_dict(saved)
        else:
            weights.load_plain(module, saved)
    except RuntimeError:
        if (misfit := weights.misfit(module, saved, saved.get(DIGESTS, ()))) is None:
            raise
        raise ValueError(
            f"state[{name!r}] does not fit its checkpoint: {misfit}. Make the model as it was, or "
            "train the new one in another folder; to start it from the old weights, "
            "paceline.load them into a model as it was, and copy those that fit"
        ) from None


def _load(value: Any, saved: Any) -> None:
    if not in_place.is_stateful(value):
        environments.load(value, saved)
    elif isinstance(scheduler := unwrapped(value), LRScheduler):
        optimizers.load_scheduler(scheduler, saved)
    else:
        value.load_state_dict(saved)


def _is_recast(module: nn.Module, saved: Any) -> bool:
    return any(
        getattr(saved.get(plain_name(module, name)), "dtype", parameter.dtype) != parameter.dtype
        for name, parameter in module.named_parameters()
    )
