"""ZeroRedundancyOptimizer, whose own state dict needs all of its state gathered on one rank.

Here each rank saves its partition in the form of a plain optimizer's state dict. Joined, they load
into a plain optimizer, or on any number of ranks.
"""

from collections.abc import Iterator
from typing import Any

from paceline.checkpoint import optimizers
from paceline.distributed.wrappers import unwrapped
from paceline.torch_private import imported, overlaps_with_ddp

PARTITION = "__zero_partition__"  # in a state dict: the numbers of the parameters that it covers


def inside(value: Any) -> Any:
    """The ZeroRedundancyOptimizer that a state's entry is or wraps, or None."""
    kind = imported("torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer")
    return optimizer if isinstance(optimizer := unwrapped(value), kind) else None


def join(saved: Any, live: Any, others: Iterator[Any]) -> None:
    """If `saved` is a partition, add to it what `live` needs of the other ranks' ones."""
    if not (isinstance(saved, dict) and PARTITION in saved):
        return
    everything = [number for group in saved["param_groups"] for number in group["params"]]
    lacking = set(partition(optimizer) if (optimizer := inside(live)) else everything)
    lacking -= set(saved.pop(PARTITION))
    while lacking and (theirs := next(others, None)):
        saved["state"] |= {n: values for n, values in theirs["state"].items() if n in lacking}
        lacking -= set(theirs[PARTITION])


def partition(optimizer: Any) -> list[int]:
    """The numbers of the parameters that this rank updates."""
    return [number for group in _numbers(optimizer, optimizer.optim) for number in group]


def state_dict(optimizer: Any) -> dict[str, Any]:
    if overlaps_with_ddp(optimizer):
        raise TypeError(
            "a ZeroRedundancyOptimizer with overlap_with_ddp=True has no state dict, so it cannot "
            "be saved; leave that option out"
        )
    own = partition(optimizer)
    groups = zip(optimizer.param_groups, _numbers(optimizer, optimizer), strict=True)
    return {
        "state": {own[n]: values for n, values in optimizer.optim.state_dict()["state"].items()},
        "param_groups": [group | {"params": numbers} for group, numbers in groups],
        PARTITION: own,
    }


def load(optimizer: Any, saved: dict[str, Any], *, recast: bool) -> None:
    """From a state dict that covers at least this rank's partition."""
    optimizer = inside(optimizer)
    if _numbers(optimizer, optimizer) != [group["params"] for group in saved["param_groups"]]:
        raise ValueError("the optimizer's parameter groups are not of the sizes that were saved")
    groups = zip(saved["param_groups"], _numbers(optimizer, optimizer.optim), strict=True)
    local = {
        "state": {n: saved["state"][n] for n in partition(optimizer) if n in saved["state"]},
        "param_groups": [group | {"params": numbers} for group, numbers in groups],
    }
    optimizers.load(optimizer.optim, local, recast=recast)
    for group, loaded in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        group.update(loaded | {"params": group["params"]})


def _numbers(optimizer: Any, of: Any) -> list[list[int]]:
    """For each group of `of`, the places of its parameters among all those of `optimizer`."""
    numbers = {p: number for number, p in enumerate(optimizers.parameters_of(optimizer))}
    return [[numbers[parameter] for parameter in group["params"]] for group in of.param_groups]
