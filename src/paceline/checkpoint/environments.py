"""Gymnasium's environments, which have no state dict: their attributes stand for one.

That is all there is to one written in Python. A simulator in C, or in another process, is an
attribute that cannot be saved, so such an environment is refused.
"""

from enum import Enum
from typing import Any

import numpy as np

from paceline.torch_private import imported

_CLASS = "__class__"  # marks the attributes of an object that is filled, not replaced

# How it was made, and readings of the clock.
_LEFT_OUT = {
    *("spec", "_cached_spec", "metadata", "_metadata", "_saved_kwargs", "env_fns"),
    *("episode_start_time", "episode_start_times", "time_queue"),
}


def is_environment(value: Any) -> bool:
    """Whether it is one, or a list of them."""
    kinds = imported("gymnasium", "Env"), imported("gymnasium.vector", "VectorEnv")
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, kinds) for item in items)


def state_of(value: Any) -> Any:
    """Its attributes, with those of the wrappers, spaces and running means inside it."""
    if _is_part(value):
        own = {k: v for k, v in vars(value).items() if k not in _LEFT_OUT and not _is_fixed(v)}
        return {_CLASS: type(value).__name__} | {k: state_of(v) for k, v in own.items()}
    parts = _parts_in(value)
    return {key: state_of(part) for key, part in parts.items()} if parts else value


def load(live: Any, saved: Any) -> Any:
    """Load what `state_of` gave. Returns what belongs in the place of `live`."""
    if parts := _parts_in(live):
        if parts.keys() != saved.keys():
            raise ValueError(f"{len(saved)} environments were saved, and there are {len(parts)}")
        for key, part in parts.items():
            load(part, saved[key])
        return live
    was = saved.get(_CLASS) if isinstance(saved, dict) else None
    if was is None and (saved is None or not _is_part(live)):
        return saved
    if was != type(live).__name__:
        raise ValueError(
            f"the environment had a {was} where it now has a {type(live).__name__}; "
            "make it as it was, with the same wrappers"
        )
    for name, value in saved.items():
        if name != _CLASS:
            vars(live)[name] = load(vars(live).get(name), value)
    return live


def _is_part(value: Any) -> bool:
    kinds = imported("gymnasium", "Space"), imported("gymnasium.wrappers.utils", "RunningMeanStd")
    return isinstance(value, kinds) or (is_environment(value) and hasattr(value, "__dict__"))


def _parts_in(value: Any) -> dict[Any, Any]:
    """Those of a list or a dict that holds nothing else."""
    items = dict(enumerate(value)) if isinstance(value, list | tuple) else value
    return items if isinstance(items, dict) and all(map(_is_part, items.values())) else {}


def _is_fixed(value: Any) -> bool:
    """Code, constants and the window are the script's to make."""
    is_window = type(value).__module__.startswith("pygame")
    is_constant = isinstance(value, Enum) and type(value).__module__.startswith("gymnasium")
    return callable(value) or is_constant or isinstance(value, np.dtype) or is_window
