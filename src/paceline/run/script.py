"""Where a script that was edited meets a checkpoint that was not: rates and schedule lengths."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

LENGTHS = ("total_steps", "T_max", "total_iters")


def hyperparameters(state: Mapping[str, Any]) -> dict[str, float]:
    """The numbers that people edit between runs, which loading a checkpoint overwrites."""
    found = {}
    for name, value in state.items():
        if isinstance(value, Optimizer):
            for number, group in enumerate(value.param_groups):
                target = f"{name}.{number}" if len(value.param_groups) > 1 else name
                # A scheduler moves `lr`, and leaves the script's own value under another key.
                found[f"{target}.lr"] = group.get(
                    "max_lr", group.get("initial_lr", group.get("lr"))
                )
                found[f"{target}.weight_decay"] = group.get("weight_decay")
        elif isinstance(value, LRScheduler):
            found |= {f"{name}.{length}": getattr(value, length, None) for length in LENGTHS}
    return {key: float(value) for key, value in found.items() if value is not None}


def warn_of_edits(
    script: dict[str, float], first: dict[str, float], loaded: dict[str, float], path: object
) -> None:
    """`first` is what the script said when the run began, and `loaded` what holds now."""
    for key, value in script.items():
        if key in first and key in loaded and value not in (first[key], loaded[key]):
            cure = f"`paceline set {path} {key}={value:g}` sets another while the run is live"
            if key.endswith(LENGTHS):
                cure = "reopen=True takes the script's length"
            warnings.warn(
                f"the script gives {key}={value:g}, but the run began with {first[key]:g}, "
                f"and its saved value holds; {cure}",
                stacklevel=1,
            )


def keep_lengths(state: Mapping[str, Any], saved: dict[str, Any]) -> list[LRScheduler]:
    """Put the script's schedule lengths into `saved`. Return the schedulers that this changes."""
    changed = []
    for name, scheduler in state.items():
        if isinstance(scheduler, LRScheduler):
            own = scheduler.state_dict()
            if any(own.get(length) != saved[name].get(length) for length in LENGTHS):
                saved[name] |= {k: own[k] for k in (*LENGTHS, "_schedule_phases") if k in own}
                changed.append(scheduler)
    return changed


def catch_up(scheduler: LRScheduler) -> None:
    """Move the rate to where the longer schedule has it at this step."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch frowns on an explicit step, its only closed form
        scheduler.step(scheduler.last_epoch)
