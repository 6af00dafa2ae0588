"""The script's own variables, which may hold what its state leaves out."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from inspect import isclass, ismodule, isroutine
from itertools import islice
from types import FrameType
from typing import Any

import numpy as np
import torch

from paceline.data.digest import digest
from paceline.distributed.wrappers import local
from paceline.rerun.observe import users_frames

_MOST = 10_000  # values of a tensor, or parts of a variable, that are looked at
_DEEPEST = 4


def variables(loop: FrameType, state: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the user's functions and modules that have led to the loop, but for the state."""
    found: dict[str, Any] = {}
    for frame in users_frames(loop):
        found = {**frame.f_globals, **frame.f_locals, **found}
    found |= {f"self.{k}": v for k, v in getattr(found.pop("self", 0), "__dict__", {}).items()}
    saved = {id(each) for each in (state, *state.values())}
    return {k: v for k, v in found.items() if id(v) not in saved and not k.startswith("__")}


def clues(variables: Mapping[str, Any]) -> dict[str, str]:
    """Numbers as they are, and a digest of each generator, scheduler, tensor or container."""
    found = {}
    for name, value in variables.items():
        with suppress(Exception):  # they may be anything
            if isinstance(value, np.random.Generator):
                value = value.bit_generator.state
            for method in ("state_dict", "get_state", "getstate"):
                value = getattr(value, method)() if hasattr(value, method) else value
            if isinstance(value, int | float):
                found[name] = repr(value)
            elif isinstance(value, torch.Tensor | np.ndarray):
                found[name] = f"#{digest(value.reshape(-1)[:_MOST])}"
            elif isinstance(value, dict | list | tuple | set | deque) and len(value) <= _MOST:
                found[name] = f"#{digest(list(value) if isinstance(value, deque) else value)}"
    return found


def tensors(variables: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """For each that holds tensors, as a second model does: digests of their shapes and values."""
    found = {}
    for name, value in variables.items():
        with suppress(Exception):
            parts = islice(_parts(value, 0), _MOST)
            if held := [local(t).detach() for t in parts if torch.is_tensor(t) and t.ndim]:
                values = [(t if t.is_contiguous() else t[:1]).reshape(-1)[:_MOST] for t in held]
                found[name] = digest([tuple(t.shape) for t in held]), digest(values)
    return found


def _parts(value: Any, depth: int) -> Iterator[Any]:
    yield value
    is_code = ismodule(value) or isclass(value) or isroutine(value)
    is_ours = type(value).__module__.startswith("paceline.")
    if depth > _DEEPEST or is_code or is_ours or torch.is_tensor(value):
        return
    if isinstance(value, torch.nn.Module):
        yield from (*value.parameters(), *value.buffers())
        return
    if not isinstance(value, list | tuple | deque):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    for part in value:
        yield from _parts(part, depth + 1)
