"""An optimizer's state goes to each parameter by its name, in whatever order the script gave them.

A state dict knows parameters only by number. In a checkpoint the numbers follow the model within
each group, so they are the same on all ranks, and the index lists the name for each.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from paceline.checkpoint import in_place, zero
from paceline.checkpoint.optimizers import parameters_of
from paceline.distributed.wrappers import named_modules_in


def names_in(state: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each optimizer whose parameters are all in the state, their names by their number."""
    known = _by_name(state)
    return {
        entry: names
        for entry, value in state.items()
        if isinstance(value, Optimizer) and (names := _names(value, known))
    }


def as_saved(entries: dict[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """State dicts, with each optimizer's numbered as in `names_in`. It still fits."""
    known = _by_name(state)
    for entry, value in state.items():
        if isinstance(value, Optimizer) and _is_usual(entries[entry]):
            numbers = _numbers(_names(value, known), known, value)
            if numbers != sorted(numbers):
                new = {own: saved for saved, own in enumerate(numbers)}
                entries[entry] = _renumbered(entries[entry], new)
    return entries


def as_live(
    saved: dict[str, Any], order: dict[str, list[str]], state: Mapping[str, Any]
) -> dict[str, Any]:
    """Saved entries, with the optimizers' numbered as the live ones are."""
    known = _by_name(state) if order.keys() & saved.keys() else {}
    for entry, names in order.items():
        optimizer, own = state.get(entry), saved.get(entry)
        if not (isinstance(optimizer, Optimizer) and _is_usual(own) and known.keys() >= {*names}):
            continue
        numbers = _numbers(names, known, optimizer)
        groups = [[numbers[n] for n in group["params"]] for group in own["param_groups"]]  # type: ignore[index]
        _check_groups(entry, optimizer, groups, dict(zip(numbers, names, strict=True)))
        saved[entry] = _renumbered(own, dict(enumerate(numbers)))
        for group in saved[entry]["param_groups"]:
            group["params"].sort()
            group.pop("param_names", None)  # so that the live ones stay
    return saved


def _check_groups(
    entry: str, optimizer: Optimizer, groups: list[list[int]], names: dict[int, str]
) -> None:
    """A scheduler and the settings know groups by position, so those must be as they were."""
    start = 0
    for number, (group, live) in enumerate(zip(groups, optimizer.param_groups, strict=False)):
        own = range(start, start := start + len(live["params"]))
        if moved := [n for n in group if n not in own]:
            raise ValueError(
                f"{names[moved[0]]} was in parameter group {number} of state[{entry!r}], and is "
                "not now; give the optimizer the same groups as before, in the same order"
            )
        if isinstance(optimizer, LBFGS) and group != sorted(group):
            raise ValueError(
                f"state[{entry!r}] has its parameters in another order than before, and LBFGS "
                "keeps one flat vector for all; give them as a list, such as model.parameters()"
            )


def _names(optimizer: Optimizer, known: dict[str, torch.Tensor]) -> list[str]:
    first = {id(p): (place, name) for place, (name, p) in reversed(list(enumerate(known.items())))}
    if not all(id(p) in first for p in parameters_of(optimizer)):
        return []
    groups = (sorted(first[id(p)] for p in group["params"]) for group in optimizer.param_groups)
    return [name for group in groups for _, name in group]


def _numbers(names: list[str], known: dict[str, torch.Tensor], optimizer: Optimizer) -> list[int]:
    """Where the live optimizer has each of these parameters, or a negative number."""
    own = {id(p): number for number, p in enumerate(parameters_of(optimizer))}
    return [own.get(id(known[name]), -1 - n) for n, name in enumerate(names)]


def _is_usual(state_dict: Any) -> bool:
    """Whether it numbers the parameters as torch's own optimizers do."""
    if not (isinstance(state_dict, dict) and {"state", "param_groups"} <= state_dict.keys()):
        return False
    numbers = [n for group in state_dict["param_groups"] for n in group.get("params", [None])]
    return set(numbers) == set(range(len(numbers)))


def _renumbered(state_dict: Any, new: dict[int, int]) -> Any:
    """Sorted, so that all ranks meet their DTensors in one order."""
    state, groups = state_dict["state"], state_dict["param_groups"]
    numbered = {new[n]: state[n] for n in sorted(new, key=new.__getitem__) if n in state}
    changed = {
        "state": numbered | {key: value for key, value in state.items() if key not in new},
        "param_groups": [g | {"params": [new[n] for n in g["params"]]} for g in groups],
    }
    if zero.PARTITION in state_dict:
        changed[zero.PARTITION] = [new[n] for n in state_dict[zero.PARTITION]]
    return state_dict | changed


def _by_name(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The parameters of its modules and the tensors of its dicts, under all of their names."""
    found: dict[str, torch.Tensor] = {}
    for prefix, module in named_modules_in(state):
        found |= module.named_parameters(prefix, recurse=False)
    plain = in_place.contents({n: v for n, v in state.items() if in_place.is_plain(v)})
    return found | {f"state{place}": v for place, v in plain.items() if torch.is_tensor(v)}
