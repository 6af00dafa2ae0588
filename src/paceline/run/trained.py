"""Which modules a run has trained in this process, as a notebook's cell does that is run twice."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from paceline.data.digest import digest

_left: WeakKeyDictionary[nn.Module, tuple[Path, int]] = WeakKeyDictionary()


def note(state: Mapping[str, Any], folder: Path) -> None:
    """The run in this folder leaves the state's modules with these weights."""
    for module in _modules(state).values():
        _left[module] = folder, _digest(module)


def unchanged_since(state: Mapping[str, Any], folder: Path) -> list[str]:
    """The entries that still have the weights with which the run in this folder left them."""
    modules = _modules(state).items()
    return [name for name, m in modules if m in _left and _left[m] == (folder, _digest(m))]


def _modules(state: Mapping[str, Any]) -> dict[str, nn.Module]:
    return {name: v for name, v in state.items() if isinstance(v, nn.Module) and _trained(v)}


def _trained(module: nn.Module) -> list[Any]:
    return [p for p in module.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]


def _digest(module: nn.Module) -> int:
    weights = _trained(module)
    ends = (p.to_local() if hasattr(p, "to_local") else p for p in (weights[0], weights[-1]))
    return digest([p.detach().flatten()[:4096] for p in ends])
