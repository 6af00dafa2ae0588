"""A module's state dict under the names that it would have with no wrapper."""

from collections import OrderedDict
from collections.abc import Container
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from paceline.distributed.wrappers import Wrapper, plain_name
from paceline.torch_private import layer_versions, set_layer_versions


def plain(module: nn.Module, **options: Any) -> Any:
    """`module.state_dict(**options)`, with plain names."""
    weights = module.state_dict(**options)
    return _renamed(weights, {key: plain_name(module, key) for key in _keys(weights)})


def load_plain(module: nn.Module, weights: Any, **options: Any) -> Any:
    """`module.load_state_dict(weights, **options)`, from plain names."""
    names = {plain_name(module, key): key for key in _keys(module.state_dict())}
    return module.load_state_dict(_renamed(weights, names), **options)


def misfit(module: nn.Module, weights: Any, left_out: Container[str]) -> str | None:
    """The first thing that keeps a state dict from loading, in words."""
    live = plain(module.module if isinstance(module, Wrapper) else module)
    for key, value in live.items():
        if key not in weights and key not in left_out:
            return f"{key} is new"
        shapes = [tuple(t.shape) for t in (weights.get(key), value) if _has_shape(t)]
        if len(set(shapes)) > 1:
            return f"{key} had the shape {shapes[0]}, and now has {shapes[1]}"
    gone = (key for key, value in weights.items() if key not in live and torch.is_tensor(value))
    return next((f"{key} is gone" for key in gone), None)


def _has_shape(value: Any) -> bool:
    return torch.is_tensor(value) and not is_lazy(value)


def _keys(weights: Any) -> list[str]:
    return [*weights, *layer_versions(weights)]


def _renamed(weights: Any, names: dict[str, str]) -> Any:
    renamed: Any = OrderedDict((names.get(key, key), value) for key, value in weights.items())
    set_layer_versions(renamed, {names.get(k, k): v for k, v in layer_versions(weights).items()})
    return renamed
