"""Where a script that was edited meets a checkpoint that was not: rates and schedule lengths."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_LENGTHS = ("total_steps", "T_max", "total_iters")


def hyperparameters(state: Mapping[str, Any]) -> dict[str, float]:
    """The numbers that people edit between runs, which loading a checkpoint overwrites."""
    found: dict[str, Any] = {}
    for name, value in state.items():
        if isinstance(value, Optimizer):
            for number, group in enumerate(value.param_groups):
                target = f"{name}.{number}" if len(value.param_groups) > 1 else name
                # A scheduler moves `lr`, and leaves the script's own value under another key.
                rate = group.get("max_lr", group.get("initial_lr", group.get("lr")))
                found |= {f"{target}.lr": rate, f"{target}.weight_decay": group.get("weight_decay")}
        elif isinstance(value, LRScheduler):
            found |= _lengths(name, value.state_dict())
    return {key: float(value) for key, value in found.items() if value is not None}


def _lengths(name: str, scheduler: dict[str, Any]) -> dict[str, Any]:
    found = {f"{name}.{length}": scheduler[length] for length in _LENGTHS if length in scheduler}
    for number, part in enumerate(scheduler.get("_schedulers", ())):
        found |= _lengths(f"{name}.{number}", part)
    return found


def warn_of_edits(
    script: dict[str, float], first: dict[str, float], loaded: dict[str, float], path: object
) -> None:
    """`first` is what the script said when the run began, and `loaded` what is in force now."""
    for key, value in script.items():
        if key in first and key in loaded and value not in (first[key], loaded[key]):
            remedy = f"`paceline set {path} {key}={value:g}` sets another while the run is live"
            if key.endswith(_LENGTHS):
                remedy = "reopen=True takes the script's length"
            warnings.warn(
                f"the script gives {key}={value:g}, but the run began with {first[key]:g}, "
                f"and the checkpoint's value is used; {remedy}",
                stacklevel=1,
            )


def resized(state: Mapping[str, Any], saved: dict[str, Any]) -> list[str]:
    """The schedulers to which the script gives another length than the checkpoint does."""
    return [
        name
        for name, value in state.items()
        if isinstance(value, LRScheduler)
        and _lengths(name, value.state_dict()) != _lengths(name, saved[name])
    ]


@contextmanager
def caught_up(scheduler: Any, saved: dict[str, Any]) -> Iterator[None]:
    """Let the optimizer be loaded, then walk the script's own schedule to the saved step."""
    groups = [dict(group) for group in scheduler.optimizer.param_groups]
    yield
    for group, own in zip(scheduler.optimizer.param_groups, groups, strict=True):
        group.update(own)
    # A ChainedScheduler keeps no count of its own.
    counter, count = scheduler, saved
    if "last_epoch" not in saved:
        counter, count = scheduler._schedulers[0], saved["_schedulers"][0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of steps without an update in between
        for _ in range(count["last_epoch"] - counter.last_epoch):
            scheduler.step()
