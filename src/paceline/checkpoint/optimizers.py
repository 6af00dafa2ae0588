"""Where the state dicts of optimizers and schedulers do not bring back what was saved."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def load(optimizer: Optimizer, saved: dict[str, Any], *, recast: bool) -> None:
    """`load_state_dict`, but into the tensors that it has, which a CUDA graph may have captured.

    torch casts the state to each parameter's dtype, which rounds float32 sums to bf16. That is
    undone, unless the script has `recast` the model.
    """
    parameters = parameters_of(optimizer)
    before = {p: dict(optimizer.state[p]) for p in parameters if p in optimizer.state}
    optimizer.load_state_dict(saved)
    numbers = [number for group in saved.get("param_groups", ()) for number in group["params"]]
    used: set[int] = set()
    for number, parameter in zip(numbers, parameters, strict=False):
        if parameter not in optimizer.state or number not in saved.get("state", ()):
            continue
        if not recast:
            optimizer.state[parameter] = _uncast(optimizer.state[parameter], saved["state"][number])
        for key, old in before.get(parameter, {}).items():
            if id(old) not in used and can_take(old, new := optimizer.state[parameter].get(key)):
                used.add(id(old))
                old.detach().copy_(new)
                optimizer.state[parameter][key] = old


def can_take(live: Any, saved: Any) -> bool:
    """Whether both are dense tensors of one shape and dtype."""
    return (
        torch.is_tensor(live)
        and torch.is_tensor(saved)
        and live.layout is saved.layout is torch.strided
        and (live.shape, live.dtype) == (saved.shape, saved.dtype)
    )


def _uncast(loaded: Any, saved: Any) -> Any:
    if torch.is_tensor(loaded) and torch.is_tensor(saved):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        return {key: _uncast(value, saved.get(key)) for key, value in loaded.items()}
    if type(loaded) is type(saved) and type(saved) in (list, tuple) and len(loaded) == len(saved):
        return type(saved)(map(_uncast, loaded, saved))
    return saved if isinstance(saved, str) else loaded  # torch takes text for a list, and ruins it


def tensor_settings(optimizer: Any, within: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The hyperparameters that are tensors, such as an `lr` or one of `betas`, by their place."""
    for number, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            for n, item in enumerate(value if type(value) is tuple else [value]):
                if torch.is_tensor(item):
                    yield f"{within}[{number}][{key!r}][{n}]", item


@contextmanager
def tensor_settings_kept(optimizer: Any, within: str, kept: Container[str]) -> Iterator[None]:
    """Loading replaces a tensor `lr`, which the script, or a CUDA graph, may go on writing to."""
    before = dict(tensor_settings(optimizer, within))
    yield
    swaps = {}
    for place, loaded in tensor_settings(optimizer, within):
        if (live := before.get(place)) is not None and live.shape == loaded.shape:
            if place in kept:
                live.detach().copy_(loaded)
            swaps[id(loaded)] = live if place in kept else loaded.to(live.device)
    for group in optimizer.param_groups if swaps else ():
        for key, value in group.items():
            is_tuple = type(value) is tuple
            items = tuple(swaps.get(id(item), item) for item in (value if is_tuple else [value]))
            group[key] = items if is_tuple else items[0]


def scheduler_state(value: Any) -> Any:
    """A scheduler's state dict, with that of each scheduler that it holds, as a warm-up does."""
    if isinstance(value, LRScheduler):
        return {key: scheduler_state(item) for key, item in value.state_dict().items()}
    return type(value)(map(scheduler_state, value)) if _holds_schedulers(value) else value


def load_scheduler(live: Any, saved: Any) -> Any:
    """Load what `scheduler_state` gave. Returns what belongs in the place of `live`."""
    if isinstance(live, LRScheduler):
        own = live.state_dict()
        live.load_state_dict({key: load_scheduler(own.get(key), v) for key, v in saved.items()})
        return live
    return type(live)(map(load_scheduler, live, saved)) if _holds_schedulers(live) else saved


def _holds_schedulers(value: Any) -> bool:
    return type(value) in (list, tuple) and any(isinstance(item, LRScheduler) for item in value)
