"""Entries with no state dict, restored so that the script's own names for their contents hold.

With `seen = []` and `state = {"mine": {"seen": seen}}`, a resume must fill that very list. With
`mine["best"] = model.state_dict()`, later swapped for a copy, it must not write into the model.
So a checkpoint notes which places still hold the object that the run began with, and only those
objects are filled. Any other is replaced, as the loop once replaced it.
"""

from collections import deque
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from paceline.checkpoint import generators
from paceline.checkpoint.codec import PLAIN, attributes_of, is_dataclass, is_namedtuple
from paceline.checkpoint.optimizers import can_take, tensor_settings
from paceline.torch_private import base_of

_MUTABLE = (dict, list, deque, set, torch.Tensor, np.ndarray, *generators.KINDS)
_LONGEST = 256  # a longer list is data, such as a replay buffer, whose items no variable names


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_plain(value: Any) -> bool:
    """Whether it is an entry that is restored here."""
    is_known = isinstance(value, dict) or type(value) in generators.KINDS or is_dataclass(value)
    return is_known and not is_stateful(value)


def contents(state: Mapping[str, Any]) -> dict[str, Any]:
    """What could be filled in place, by a place such as `['mine']['seen']`."""
    found: dict[str, Any] = {}
    for name, value in state.items():
        if isinstance(value, torch.optim.Optimizer):
            found |= tensor_settings(value, f"[{name!r}]")
        elif is_plain(value):
            found |= _within(value, f"[{name!r}]", ())
    return found


def _within(value: Any, place: str, parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, _MUTABLE) or is_dataclass(value):
        yield place, value
    parts: Any = ()
    if isinstance(value, dict) or is_dataclass(value):
        parts = (value if isinstance(value, dict) else attributes_of(value)).items()
    elif isinstance(value, list | tuple) and len(value) <= _LONGEST:
        parts = enumerate(value)
    for key, part in parts if id(value) not in parents else ():  # encoding refuses a cycle
        if type(part) not in PLAIN:
            yield from _within(part, f"{place}[{key!r}]", (*parents, id(value)))


def kept(state: Mapping[str, Any], originals: dict[str, Any]) -> list[str]:
    """The places that hold the same object as in these earlier `contents`."""
    return [place for place, value in contents(state).items() if originals.get(place) is value]


def restore(
    state: Mapping[str, Any], saved: dict[str, Any], originals: dict[str, Any], kept: Container[str]
) -> None:
    """Fill the plain entries. In `saved`, the filled objects take the place of their copies.

    So an object that was in several places, in any entries, is one object again.
    """
    names, now = [name for name, value in state.items() if is_plain(value)], contents(state)
    pairs = [(state[name], saved[name]) for name in names]
    for name, (live, copy) in zip(names, pairs, strict=True):
        if not (_fits(live, copy) or (isinstance(live, dict) and isinstance(copy, dict))):
            was, kind = (type(getattr(v, "bit_generator", v)).__name__ for v in (copy, live))
            raise TypeError(f"state[{name!r}] was a {was} when it was saved, and is now a {kind}")
    for place, copy in contents({name: saved[name] for name in names}).items():
        if _is_parameter(live := now.get(place)) and torch.is_tensor(copy):
            pairs.append((live, copy))  # an optimizer knows it, wherever it lies
        elif place in kept and _fits(live := originals.get(place, live), copy):
            pairs.append((live, copy))
    _Replacer({id(copy): live for live, copy in reversed(pairs)}).replaced(saved)
    for live, copy in {id(pair[0]): pair for pair in pairs}.values():
        _fill(live, copy)


class _Replacer:
    def __init__(self, homes: dict[int, Any]) -> None:
        self._homes = homes
        self._seen: dict[int, Any] = {}

    def replaced(self, value: Any) -> Any:
        """The object that belongs in its place, after the same has been done to all inside it."""
        if isinstance(value, tuple) and (type(value) is tuple or is_namedtuple(value)):
            return tuple.__new__(type(value), map(self.replaced, value))
        if type(value) in PLAIN:
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value
            self._replace_within(value)
        if torch.is_tensor(value) and id(value) not in self._homes:
            home = self._homes.get(id(base := base_of(value)))
            if base is not None and home is not None and home.is_contiguous():
                offset = home.storage_offset() + value.storage_offset() - base.storage_offset()
                self._homes[id(value)] = home.as_strided(value.shape, value.stride(), offset)
        return self._homes.get(id(value), value)

    def _replace_within(self, value: Any) -> None:
        if isinstance(value, dict):
            for key, item in value.items():
                value[key] = self.replaced(item)
        elif isinstance(value, list | deque):
            items = list(map(self.replaced, value))
            value.clear()
            value.extend(items)
        elif is_dataclass(value):
            for name, item in attributes_of(value).items():
                object.__setattr__(value, name, self.replaced(item))


def _is_parameter(value: Any) -> bool:
    return torch.is_tensor(value) and value.requires_grad and value.is_leaf


def _fits(live: Any, saved: Any) -> bool:
    """Whether `live` can be made to equal `saved`."""
    if torch.is_tensor(live):
        return can_take(live, saved)
    if type(live) is not type(saved):
        return False
    if isinstance(live, np.ndarray):
        return live.flags.writeable and (live.shape, live.dtype) == (saved.shape, saved.dtype)
    return type(getattr(live, "bit_generator", None)) is type(getattr(saved, "bit_generator", None))


def _fill(live: Any, saved: Any) -> None:
    if isinstance(live, dict):
        live.clear()
        for key, value in saved.items():  # a Counter's `update` would add
            live[key] = value
    elif isinstance(live, list | deque | set):
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(saved)
    elif torch.is_tensor(live):
        saved = saved.reshape(live.shape)
        # A constant may not be writable.
        if _is_parameter(live) or not torch.equal(live, saved.to(live.device)):
            live.detach().copy_(saved)
    elif isinstance(live, np.ma.MaskedArray):
        live.soften_mask().fill_value = saved.fill_value  # a hard mask would refuse values
        live[...] = saved
        if saved.hardmask:
            live.harden_mask()
    elif isinstance(live, np.ndarray):
        live[...] = saved
    elif is_dataclass(live):
        for name, value in attributes_of(saved).items():
            object.__setattr__(live, name, value)  # it may be frozen
    else:
        generators.set_state(live, generators.state_of(saved))
