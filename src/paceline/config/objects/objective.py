"""From a batch to its loss and metrics, and the names under which they are logged."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from paceline.config.calls import build
from paceline.config.schema import Config
from paceline.run.reporting.log import Mean, Sum
from paceline.run.whole_set import WholeSet, is_metric, of_batch

OfBatch = Callable[[Any], Any]

_CLASSIFIERS = (nn.CrossEntropyLoss, nn.NLLLoss, functional.cross_entropy, functional.nll_loss)


class Objective(NamedTuple):
    """Functions of a batch, for `Run`, `fit` and `evaluate`."""

    loss: OfBatch
    score: OfBatch  # for validation and test data
    weigh_loss: OfBatch | None
    weigh_score: OfBatch | None
    is_sum: bool = False


def make(config: Config, model: Any, scored: Any, device: torch.device) -> Objective:
    """`model` is trained, and `scored` is validated: the same model, or its EMA."""
    weigh = build(config.run.weigh)
    if config.objective:
        function = _on_device(build(config.objective), device)
        return Objective(partial(function, model), partial(function, scored), weigh, weigh)

    criterion = _on_device(build(config.loss), device)
    metrics = {name: _on_device(f, device) for name, f in build(config.metrics or {}).items()}
    given = config.loss.kwargs if config.loss else {}
    is_sum = given.get("reduction", _option(criterion, "reduction")) == "sum"
    classes = _Classes(criterion) if _is_torch_classifier(criterion) else None
    # Cross-entropy is a mean over the weights of the targets, and the metrics are not.
    by_class = classes if weigh is None and not is_sum else None
    has_accuracy = config.metrics is None and is_classifier(config)

    def measure(batch: Any, is_training: bool) -> dict[str, Any]:
        *inputs, target = _pair(batch)
        output = (model if is_training else scored)(*inputs)
        values = {"loss": (loss := criterion(output, target))}
        if not is_training and (is_sum or by_class):
            values["loss"] = Mean(loss, by_class.weight(batch)) if by_class else Sum(loss)
        with torch.no_grad():
            if classes and has_accuracy:
                values["accuracy"] = classes.accuracy(output, batch)
            for name, metric in metrics.items():
                call = _call(metric, output, target)
                values[name] = _now(call) if is_training else call
                if is_training and by_class:
                    values[name] = Mean(values[name], by_class.count(batch))
        return values

    loss, score = partial(measure, is_training=True), partial(measure, is_training=False)
    if by_class:
        return Objective(loss, score, by_class.weight, by_class.count)
    return Objective(loss, score, weigh, weigh, is_sum)


def names(config: Config) -> Collection[str] | None:
    """What is measured on each batch, or None where that is unknown until the objective runs."""
    if config.objective:
        return None
    by_default = ["accuracy"] * is_classifier(config)
    return ["loss", *(by_default if config.metrics is None else config.metrics)]


def is_classifier(config: Config) -> bool:
    return bool(config.loss and config.loss.target in _CLASSIFIERS)


def _is_torch_classifier(criterion: Any) -> bool:
    """Also one that the user's code has made, as with weights that it counts from the data."""
    if isinstance(criterion, partial):
        return criterion.func in _CLASSIFIERS
    forwards = nn.CrossEntropyLoss.forward, nn.NLLLoss.forward
    return criterion in _CLASSIFIERS or getattr(type(criterion), "forward", None) in forwards


class _Classes:
    """The targets of a cross-entropy or NLL loss, under its `weight` and `ignore_index`."""

    def __init__(self, criterion: Any) -> None:
        ignored, self._weights = _option(criterion, "ignore_index"), _option(criterion, "weight")
        self._ignored = -100 if ignored is None else ignored

    def count(self, batch: Any) -> Any:
        """How many of its targets are not ignored."""
        if batch is None:  # collate has dropped every sample
            return 0
        target = _pair(batch)[-1]
        if target.is_floating_point():  # probabilities
            return target[:, 0].numel()
        return (target != self._ignored).sum()

    def weight(self, batch: Any) -> Any:
        """What torch divides the batch's summed loss by."""
        if (
            batch is None
            or self._weights is None
            or (target := _pair(batch)[-1]).is_floating_point()
        ):
            return self.count(batch)
        labels = target.long().clamp(0, len(self._weights) - 1)  # the loss refuses a wrong one
        return (self._weights.to(target.device)[labels] * (target != self._ignored)).sum()

    def accuracy(self, output: torch.Tensor, batch: Any) -> Mean:
        target, count = batch[-1], self.count(batch)
        labels = target.argmax(1) if target.is_floating_point() else target
        highest, said = output.max(1)
        hits = (said == labels).where(~highest.isnan(), torch.nan)  # or NaN would say class 0
        return Mean(hits.where(labels != self._ignored, 0).sum() / count, count)


def _pair(batch: Any) -> Any:
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        raise ValueError(
            f"the batch is a {type(batch).__name__}, but `loss` needs (input, target) pairs; "
            "for other batches, give `objective`, a function of the model and the batch"
        )
    return batch


def _call(metric: Any, output: Any, target: Any) -> WholeSet:
    """The metric, with its arguments as its library takes them."""
    if torch.is_tensor(output) and output.dtype in (torch.float16, torch.bfloat16):
        output = output.float()  # or a sigmoid in half precision would tie many of them
    home = str(getattr(getattr(metric, "func", metric), "__module__", ""))
    if home.startswith("sklearn."):
        return WholeSet(lambda output, y: metric(y.cpu(), output.detach().cpu()), (output, target))
    needs_labels = home.startswith("torchmetrics.") and "classification" in home
    if needs_labels and target.is_floating_point() and (target == target.round()).all():
        target = target.long()  # binary cross-entropy wants floats
    return WholeSet(metric, (output, target))


def _now(call: WholeSet) -> Any:
    """Its value for this batch alone."""
    if not is_metric(call.score):
        return call.score(*call.args)
    value = of_batch(lambda: call.score(*call.args))
    call.score.reset()
    return value


def _option(criterion: Any, name: str) -> Any:
    """An argument of a loss module, or of a partial function."""
    is_partial = isinstance(criterion, partial)
    return criterion.keywords.get(name) if is_partial else getattr(criterion, name, None)


def _on_device(function: Any, device: torch.device) -> Any:
    if not callable(function):
        raise TypeError(f"it returns a {type(function).__name__}; it must return a function")
    return function.to(device) if isinstance(function, nn.Module) else function
