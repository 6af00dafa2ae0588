"""Where a script that was edited meets a checkpoint that was not: hyperparameters and classes."""

import inspect
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from paceline.checkpoint import zero
from paceline.checkpoint.lengths import LENGTHS, lengths
from paceline.checkpoint.optimizers import tensor_settings
from paceline.distributed.wrappers import unwrapped
from paceline.timeline.not_exact import NotExact
from paceline.torch_private import scheduler_milestones, scheduler_parts, warm_up_steps

_NO_SETTINGS = {"self", "params", "optimizer", "last_epoch"}


def hyperparameters(state: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of the optimizers and schedulers, which loading a checkpoint overwrites."""
    found: dict[str, Any] = {}
    for name, wrapped in state.items():
        if isinstance(value := unwrapped(wrapped), Optimizer):
            for number, group in enumerate(value.param_groups):
                target = f"{name}.{number}" if len(value.param_groups) > 1 else name
                found |= {f"{target}.{key}": v for key, v in _of_group(value, group).items()}
        elif isinstance(value, LRScheduler):
            found |= _of_scheduler(name, value)
    return {key: _as_json(value) for key, value in found.items()}


def _of_group(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    found = {key: group[key] for key in _arguments(_class_of(optimizer)) if key in group}
    # A scheduler moves `lr`, or the momentum too, and has the script's values under other keys.
    found["lr"] = group.get("max_lr", group.get("initial_lr", group.get("lr")))
    if "max_momentum" in group:
        found |= {key: group.get(key) for key in ("max_momentum", "base_momentum")}
        found.pop("momentum", None)
        if "betas" in found:
            found["beta2"] = found.pop("betas")[1]
    return found


def _of_scheduler(name: str, scheduler: LRScheduler) -> dict[str, Any]:
    own = vars(scheduler)
    keys = [*_arguments(type(scheduler)), *LENGTHS]
    found = {f"{name}.{key}": own[key] for key in keys if key in own}
    if (warm_up := warm_up_steps(scheduler)) is not None:
        found[f"{name}.pct_start"] = round(warm_up / own["total_steps"], 9)
    if milestones := scheduler_milestones(scheduler):
        found[f"{name}.milestones"] = milestones
    for number, part in enumerate(scheduler_parts(scheduler)):
        found |= _of_scheduler(f"{name}.{number}", part)
    return found


def _arguments(kind: Any) -> list[str]:
    """Those of its parents too, to which a subclass may pass **kwargs."""
    names = (name for each in kind.__mro__ for name in inspect.signature(each.__init__).parameters)
    return [name for name in names if name not in _NO_SETTINGS]


def _as_json(value: Any) -> Any:
    """A value that equals itself after a trip through JSON. An unknown object gives its class."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, Real) or (torch.is_tensor(value) and value.numel() == 1):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, list | tuple | Counter):
        return [_as_json(item) for item in value]
    return type(value).__name__


def warn_of_edits(
    script: dict[str, Any], first: dict[str, Any], loaded: dict[str, Any], path: object
) -> None:
    """`first` is what the script said when the run began, and `loaded` what is in force now."""
    for key, value in script.items():
        if key in first and value not in (first[key], loaded.get(key, first[key])):
            remedy = "to change it, set it on the object inside the run's `with` block"
            if key.endswith((".lr", ".weight_decay")):
                remedy = f"`paceline set {path} {key}={value}` sets another while the run is live"
            elif key.endswith(LENGTHS):
                remedy = "reopen=True takes the script's length"
            warnings.warn(
                f"the script gives {key}={value}, but the run began with {first[key]}, "
                f"and the checkpoint's value is used; {remedy}",
                NotExact,
                stacklevel=1,
            )


def classes(state: Mapping[str, Any]) -> dict[str, str]:
    """The class of each optimizer and scheduler."""
    bare = {name: unwrapped(value) for name, value in state.items()}
    return {
        n: _class_of(v).__name__ for n, v in bare.items() if isinstance(v, Optimizer | LRScheduler)
    }


def _class_of(value: Any) -> type:
    """For a ZeroRedundancyOptimizer, that of the optimizer which it shards."""
    return type(getattr(value, "optim", value) if zero.inside(value) else value)


def check_classes(state: Mapping[str, Any], saved: dict[str, Any], before: dict[str, str]) -> None:
    """Refuse an optimizer that cannot work with the saved state. Warn of any other new class."""
    for name, now in classes(state).items():
        if before.get(name) == now:
            continue
        change = f"state[{name!r}] was {before.get(name, 'of another class')} and is now {now}"
        remedy = (
            "restore the class, or start a new run and bring the weights along with "
            "paceline.load(old_folder, {'model': model})"
        )
        if isinstance(optimizer := state[name], Optimizer) and "param_groups" in saved[name]:
            numbers = [k for k, v in optimizer.defaults.items() if type(v) in (int, float, tuple)]
            if lacks := [key for key in numbers if key not in saved[name]["param_groups"][0]]:
                raise ValueError(f"{change}, and the checkpoint has no {lacks[0]!r}; {remedy}")
        if name in before:
            text = f"{change}, and gets the settings and state of the old one; {remedy}"
            warnings.warn(text, NotExact, stacklevel=1)


def resized(
    state: Mapping[str, Any], saved: dict[str, Any], first: dict[str, Any] | None
) -> list[str]:
    """The schedulers to which the script gives another length than the checkpoint does.

    Under a new plan, `first` holds the hyperparameters that the run began with.
    """
    return [
        name
        for name, value in state.items()
        if isinstance(scheduler := unwrapped(value), LRScheduler)
        and not isinstance(scheduler, ReduceLROnPlateau)
        and (
            lengths(value.state_dict()) != lengths(saved[name])
            or (first is not None and _may_follow_plan(name, scheduler, first))
        )
    ]


def _may_follow_plan(name: str, scheduler: Any, first: dict[str, Any]) -> bool:
    """A length can hide in a closure, as in transformers' schedules, or under any name."""
    parts = scheduler_parts(scheduler)
    return (
        hasattr(scheduler, "lr_lambdas")
        or type(scheduler).__module__ != LRScheduler.__module__
        or any(first.get(k, v) != v for k, v in hyperparameters({name: scheduler}).items())
        or any(_may_follow_plan(f"{name}.{n}", part, first) for n, part in enumerate(parts))
    )


@contextmanager
def caught_up(scheduler: Any, saved: dict[str, Any]) -> Iterator[None]:
    """Let the optimizer be loaded, then walk the script's own schedule to the saved step."""
    groups = [dict(group) for group in scheduler.optimizer.param_groups]
    tensors = [(each, each.clone()) for _, each in tensor_settings(scheduler.optimizer, "")]
    yield
    for tensor, value in tensors:  # which loading has written to
        tensor.detach().copy_(value)
    for group, own in zip(scheduler.optimizer.param_groups, groups, strict=True):
        group.update(own)
    # A ChainedScheduler keeps no count of its own.
    counter, count = scheduler, saved
    if "last_epoch" not in saved:
        counter, count = scheduler_parts(scheduler)[0], scheduler_parts(saved)[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of steps without an update in between
        for _ in range(count["last_epoch"] - counter.last_epoch):
            scheduler.step()
