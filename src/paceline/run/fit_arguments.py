"""The arguments of `fit`, refused by name before any training."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from paceline.data.plan.plan import Plan
from paceline.run.rules import Rule
from paceline.run.run import Run
from paceline.timeline.intervals import interval_for


def check_fit(run: Run, **given: Any) -> None:
    _require("run", run, isinstance(run, Run), "a Run")
    if "optimizer" not in run.state:
        raise ValueError(f'fit needs an "optimizer" in the state, which has {list(run.state)}')
    _require("loss", given["loss"], callable(given["loss"]), "a function of a batch")
    for name in ("score", "weigh", "callback"):
        _require(name, given[name], given[name] is None or callable(given[name]), "a function")
    for name in ("clip_norm", "clip_value"):
        if (limit := given[name]) is not None:
            is_number = isinstance(limit, Real | torch.Tensor) and not isinstance(limit, bool)
            _require(name, limit, is_number, "a number or None")
            if not limit > 0:
                raise ValueError(f"{name} is {limit}; it must be above 0")
    _require("monitor", given["monitor"], isinstance(given["monitor"], str), "a metric's name")
    _require("compile", given["compile"], given["compile"] in (True, False), "True or False")
    rules = given["rules"] or ()
    are_rules = isinstance(rules, Sequence) and all(isinstance(rule, Rule) for rule in rules)
    _require("rules", rules, are_rules, 'a list of stop rules, as [KeepBest("val_loss")]')
    _check_precision(given["precision"], run.state)
    _check_validation(given["validation"])
    interval_for("validate", given["validate"])
    interval_for("schedule", given["schedule"])


def _check_precision(precision: Any, state: Mapping[str, Any]) -> None:
    if precision not in (None, "bf16", "fp16"):
        raise ValueError(f'precision is {precision!r}; it must be "bf16", "fp16" or None')
    if precision == "fp16" and "scaler" not in state:
        raise ValueError(
            'fp16 needs state["scaler"] = torch.amp.GradScaler(device), to save it too'
        )


def _check_validation(validation: Any) -> None:
    if validation is None or isinstance(validation, Plan):
        return
    wanted = "a Plan, or a dict of prefix: (plan, interval)"
    _require("validation", validation, isinstance(validation, Mapping), wanted)
    for prefix, pair in validation.items():
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], Plan)
        _require(f"validation[{prefix!r}]", pair, is_pair, "a pair (plan, interval)")
        interval_for(f"validation[{prefix!r}]", pair[1])


def _require(name: str, value: Any, is_right: bool, wanted: str) -> None:
    if not is_right:
        given = repr(value) if isinstance(value, str | Real | None) else f"a {type(value).__name__}"
        raise TypeError(f"{name} is {given}; it must be {wanted}")
