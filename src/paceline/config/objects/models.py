"""A config's model and its EMA, on this rank's device."""

from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from paceline.config.calls import Call
from paceline.config.mistakes import blamed_on
from paceline.config.objects import plans
from paceline.config.objects.parallel import Launch
from paceline.config.schema import Config


def make(config: Config, launch: Launch, device: torch.device) -> tuple[nn.Module, dict[str, Any]]:
    """The bare model, and the state's "model" and "ema"."""
    if not isinstance(model := plans.seeded(config.model, config.plan.seed), nn.Module):
        raise TypeError(f"it returns a {type(model).__name__}; it must return a torch.nn.Module")
    state: dict[str, Any] = {}
    if config.ema:
        with blamed_on("ema"):
            ema = state["ema"] = _averaged(config.ema, model)
        if config.parallel == "fsdp":  # in the same shards, so that each rank averages its own
            launch.parallelize(ema.module, config.parallel, device)
        ema.to(device)
    return model, {"model": launch.parallelize(model, config.parallel, device), **state}


def scored(state: dict[str, Any]) -> Any:
    """The model that is validated and tested."""
    return state["ema"].module if "ema" in state else state.get("model")


def _averaged(how: float | Call, model: nn.Module) -> AveragedModel:
    if isinstance(how, float):
        return AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(how))  # type: ignore[no-untyped-call]
    if not isinstance(made := how.build({"model": lambda: model}), AveragedModel):
        raise TypeError(f"it returns a {type(made).__name__}; it must return an AveragedModel")
    return made
