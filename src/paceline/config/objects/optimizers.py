"""A config's optimizer, and its scheduler with a length that comes from the plan."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR, SequentialLR

from paceline.config.calls import Call
from paceline.config.mistakes import Mistake, blamed_on
from paceline.config.schema import EPOCH, LENGTHS, STEP
from paceline.data.plan.plan import Plan
from paceline.timeline.intervals import Interval


def optimizer(call: Call, model: nn.Module) -> Optimizer:
    if not (call.wanted or call.args or "params" in call.kwargs):
        call = replace(call, args=[model.parameters()])  # a subclass that takes *args
    made = call.build({"params": model.parameters, "model": lambda: model})
    if not isinstance(made, Optimizer):
        raise TypeError(f"it returns a {type(made).__name__}; it must return a torch optimizer")
    return made


def scheduler(call: Call, optimizer: Optimizer, plan: Plan, schedule: Interval) -> Any:
    made = _scheduler(call, optimizer, cache(partial(_length, plan, schedule)))
    if not (hasattr(made, "step") and hasattr(made, "state_dict")):
        raise TypeError(f"it returns a {type(made).__name__}; it must return a scheduler")
    return made


def _scheduler(call: Call, optimizer: Optimizer, length: Callable[[], int]) -> Any:
    kwargs = call.kwargs
    if call.target is OneCycleLR:
        for name in {"epochs", "steps_per_epoch", "total_steps"} & kwargs.keys():
            if name != "total_steps" or kwargs[name] != length():
                text = f"leave it out: the length comes from the plan, and is {length():,}"
                raise Mistake(f"{call.key}.{name}", text)
    if call.target is SequentialLR and "schedulers" in kwargs:
        with blamed_on(call.key):
            parts, bounds = kwargs["schedulers"], [0, *kwargs["milestones"], length()]
            if len(parts) != len(bounds) - 1 or any(a >= b for a, b in pairwise(bounds)):
                raise ValueError(
                    f"its milestones must be one fewer than its schedulers, and rise from 1 to at "
                    f"most {length() - 1:,}"
                )
            # Each part lasts from one milestone to the next.
            made = [
                _scheduler(part, optimizer, partial(int, stop - start))
                for part, (start, stop) in zip(parts, pairwise(bounds), strict=True)
            ]
        call = replace(call, kwargs=kwargs | {"schedulers": made})
    elif not ("optimizer" in call.wanted or call.args):
        call = replace(call, args=[optimizer])
    return call.build({"optimizer": lambda: optimizer, **dict.fromkeys(LENGTHS, length)})


def _length(plan: Plan, schedule: Interval) -> int:
    """How many times the scheduler will be stepped."""
    if schedule == STEP:
        return plan.total_steps
    if schedule == EPOCH:
        return plan.epochs
    if not (length := len(schedule.steps(plan))):
        raise Mistake("schedule", f'"{schedule}" is never due in {plan.total_steps:,} steps')
    return length
