"""A module's state dict under the names that it would have with no wrapper."""

from collections import OrderedDict
from typing import Any

from torch import nn

from paceline.distributed.wrappers import plain_name


def plain(module: nn.Module, **options: Any) -> Any:
    """`module.state_dict(**options)`, with plain names."""
    weights = module.state_dict(**options)
    return _renamed(weights, {key: plain_name(module, key) for key in _keys(weights)})


def load_plain(module: nn.Module, weights: Any, **options: Any) -> Any:
    """`module.load_state_dict(weights, **options)`, from plain names."""
    names = {plain_name(module, key): key for key in _keys(module.state_dict())}
    return module.load_state_dict(_renamed(weights, names), **options)


def _keys(weights: Any) -> list[str]:
    return [*weights, *getattr(weights, "_metadata", ())]


def _renamed(weights: Any, names: dict[str, str]) -> Any:
    renamed: Any = OrderedDict((names.get(key, key), value) for key, value in weights.items())
    versions = getattr(weights, "_metadata", {})
    renamed._metadata = {names.get(key, key): value for key, value in versions.items()}
    return renamed
