"""The form of the state: all that live objects must have already, for a checkpoint to fit them."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from paceline.checkpoint import metrics, script, weights
from paceline.distributed.wrappers import Wrapper, named_modules_in, named_parameters_in
from paceline.torch_private import EXTRA_STATE, has_own_loading

Layout = dict[str, str]

_LAZY = "lazy"  # it takes whatever shape is loaded


def layout(state: Mapping[str, Any]) -> Layout:
    """Words for each place. Plain dicts and an optimizer's own state are free to grow."""
    classes = script.classes(state)
    found = {f"state[{name!r}]": classes.get(name, "an entry") for name in state}
    found |= dict.fromkeys(metrics.metrics_in(state), "a metric")
    names = {parameter: name for name, parameter in named_parameters_in(state).items()}
    for name, value in state.items():
        if isinstance(value, nn.Module):
            found |= _tensors(name, value)
        elif isinstance(value, Optimizer):
            for number, group in enumerate(value.param_groups):
                place = f"{name}.param_groups[{number}]"
                found[place] = f"a group of {len(group['params'])}"
                found |= {f"{names[p]} in {place}": "a parameter" for p in group["params"]}
    return found | {name: _form(parameter) for parameter, name in names.items()}


def _tensors(entry: str, module: nn.Module) -> Iterator[tuple[str, str]]:
    owners = dict(named_modules_in({entry: module}))
    inner = module.module if isinstance(module, Wrapper) else module
    for key, value in weights.plain(inner, keep_vars=True).items():
        name = f"{entry}.{key}"
        owner, _, field = name.rpartition(".")
        if not torch.is_tensor(value) or field == EXTRA_STATE:
            continue
        if isinstance(value, nn.Parameter) or not has_own_loading(owners.get(owner)):
            yield name, _form(value)


def _form(tensor: torch.Tensor) -> str:
    if is_lazy(tensor):
        return _LAZY
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {tuple(tensor.shape)}"


def difference(before: Layout, now: Layout) -> str | None:
    """The first change, in words."""
    for place, form in now.items():
        if place not in before:
            return f"{place} is new"
        if before[place] not in (form, _LAZY):
            return f"{place} was {before[place]} and is now {form}"
    return next((f"{place} is gone" for place in before if place not in now), None)
