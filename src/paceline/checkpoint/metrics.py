"""The running totals of torchmetrics, which its state dicts leave out. Each rank has its own."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from paceline.distributed.wrappers import named_modules_in
from paceline.torch_private import imported

ENTRY = "__torchmetrics__"  # beside the user's entries in a checkpoint

# What Metric, Running and MinMaxMetric keep outside their declared states.
_UNDECLARED = ("_update_count", "_num_vals_seen", "min_val", "max_val")


def metrics_in(state: Mapping[str, Any]) -> dict[str, Any]:
    """Every Metric in the state's modules, by its full name."""
    kind = imported("torchmetrics.metric", "Metric")
    return {n: m for n, m in named_modules_in(state) if isinstance(m, kind)} if kind else {}


def capture(state: Mapping[str, Any]) -> dict[str, Any]:
    """Their entry in a checkpoint, if there are any."""
    totals = {
        name: metric.metric_state | {k: vars(metric)[k] for k in _UNDECLARED if k in vars(metric)}
        for name, metric in metrics_in(state).items()
    }
    return {ENTRY: totals} if totals else {}


def restore(state: Mapping[str, Any], totals: dict[str, Any]) -> None:
    for name, metric in metrics_in(state).items():
        if name in totals:
            # A collection's metrics share tensors, but each adds to them in its first update.
            for key, value in deepcopy(totals[name]).items():
                setattr(metric, key, value)
            metric._computed = None
