"""From a batch to its loss and metrics, and the names under which they are logged."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from paceline.config.calls import build
from paceline.config.schema import Config

_CLASSIFIERS = (nn.CrossEntropyLoss, nn.NLLLoss, functional.cross_entropy, functional.nll_loss)


def make(config: Config, model: Any, device: torch.device) -> Callable[[Any], Any]:
    """The `loss` for `fit`."""
    if config.objective:
        return partial(_on_device(build(config.objective), device), model)
    criterion = _on_device(build(config.loss), device)
    metrics = {name: _on_device(f, device) for name, f in build(config.metrics or {}).items()}
    if config.loss and _logs_accuracy(config):
        metrics["accuracy"] = partial(_accuracy, config.loss.kwargs.get("ignore_index", -100))

    def measure(batch: Any) -> dict[str, Any]:
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise ValueError(
                f"the batch is a {type(batch).__name__}, but `loss` needs (input, target) pairs; "
                "for other batches, give `objective`, a function of the model and the batch"
            )
        *inputs, target = batch
        output = model(*inputs)
        values = {"loss": criterion(output, target)}
        with torch.no_grad():
            return values | {name: metric(output, target) for name, metric in metrics.items()}

    return measure


def names(config: Config) -> Collection[str] | None:
    """What is measured on each batch, or None where that is unknown until the objective runs."""
    if config.objective:
        return None
    return ["loss", *(["accuracy"] if _logs_accuracy(config) else config.metrics or ())]


def is_classifier(config: Config) -> bool:
    return bool(config.loss and config.loss.target in _CLASSIFIERS)


def _logs_accuracy(config: Config) -> bool:
    return config.metrics is None and is_classifier(config)


def _accuracy(ignored: int, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    labels = target.argmax(1) if target.is_floating_point() else target
    return (output.argmax(1) == labels).sum() / (labels != ignored).sum().clamp(min=1)


def _on_device(function: Any, device: torch.device) -> Any:
    if not callable(function):
        raise TypeError(f"it returns a {type(function).__name__}; it must return a function")
    return function.to(device) if isinstance(function, nn.Module) else function
