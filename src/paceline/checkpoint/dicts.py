"""Plain dicts in the state, restored so that the script's own names for their contents hold.

With `seen = []` and `state = {"mine": {"seen": seen}}`, a resume must fill that very list. With
`mine["best"] = model.state_dict()`, later swapped for a copy, it must not write into the model.
So a checkpoint notes which objects are still those that the run began with, and only they are
filled. Any other is replaced, as the loop once replaced it.
"""

from collections import deque
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from paceline.checkpoint.optimizers import tensor_settings

_MUTABLE = (dict, list, deque, set, torch.Tensor, np.ndarray)


class Originals:
    """The objects in a state's plain dicts, and its tensor hyperparameters, when its run began."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._objects = dict(_contents(state, ""))

    def kept(self, state: Mapping[str, Any]) -> list[str]:
        """The places that still hold the same object."""
        return [place for place, value in _contents(state, "") if self._objects.get(place) is value]


def _contents(
    mapping: Mapping[Any, Any], within: str, parents: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, torch.optim.Optimizer):
            yield from tensor_settings(value, place_of(key, within))
        elif isinstance(value, _MUTABLE):
            yield (place := place_of(key, within)), value
            if isinstance(value, dict) and id(value) not in parents:  # encoding refuses a cycle
                yield from _contents(value, place, (*parents, id(value)))


def place_of(key: Any, within: str = "") -> str:
    """As in `['mine']['seen']`."""
    return f"{within}[{key!r}]"


def fill(live: dict[Any, Any], saved: dict[Any, Any], place: str, kept: Container[str]) -> None:
    """Make `live` equal `saved`."""
    entries = _entries(live, saved, place, kept)
    live.clear()
    for key, value in entries.items():  # a Counter's `update` would add
        live[key] = value


def _entries(live: dict[Any, Any], saved: dict[Any, Any], place: str, kept: Container[str]) -> Any:
    """`saved`, holding those of the live objects that stay."""
    for key in saved.keys() & live.keys():
        saved[key] = _restored(live[key], saved[key], place_of(key, place), kept)
    return saved


def _restored(live: Any, saved: Any, place: str, kept: Container[str]) -> Any:
    """What belongs at this place: `live`, filled with what was saved, or else `saved`."""
    if torch.is_tensor(live) and torch.is_tensor(saved):
        return _tensor(live, saved, is_kept=place in kept)
    if type(live) is not type(saved):
        return saved
    if isinstance(live, dict):
        if place not in kept:
            return _entries(live, saved, place, kept)
        fill(live, saved, place, kept)
        return live
    if isinstance(live, list | tuple) and len(live) == len(saved):
        pairs = enumerate(zip(live, saved, strict=True))
        saved = type(saved)(_restored(*pair, place_of(n, place), kept) for n, pair in pairs)
    if place not in kept:
        return saved
    if isinstance(live, list | deque | set):
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(saved)
        return live
    if isinstance(live, np.ndarray) and live.flags.writeable and _alike(live, saved):
        _fill_array(live, saved)
        return live
    return saved


def _fill_array(live: Any, saved: Any) -> None:
    if isinstance(live, np.ma.MaskedArray):
        live.soften_mask().fill_value = saved.fill_value  # a hard mask would refuse values
    live[...] = saved
    if getattr(saved, "hardmask", False):
        live.harden_mask()


def _tensor(live: torch.Tensor, saved: torch.Tensor, *, is_kept: bool) -> torch.Tensor:
    if live.requires_grad and live.is_leaf:  # an optimizer knows it, wherever it lies
        live.detach().copy_(saved.reshape(live.shape))
    elif not (is_kept and live.layout is torch.strided and _alike(live, saved)):
        return saved
    elif not torch.equal(live, saved.to(live.device)):  # a constant may not be writable
        live.detach().copy_(saved)
    return live


def _alike(live: Any, saved: Any) -> bool:
    return bool(live.shape == saved.shape and live.dtype == saved.dtype)
