"""Scores that are no mean over batches, such as AUROC and F1, computed over a whole evaluation."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from paceline.run.reporting.log import mean
from paceline.torch_private import imported

# How many values of the outputs and targets are kept, on all ranks together.
_MOST_FOR_FUNCTION, _MOST_FOR_METRIC = 2**26, 2**22


class Batch(NamedTuple):
    args: list[torch.Tensor]
    amount: float  # what `weigh` counts in it


class Score(NamedTuple):
    value: float
    amount: float
    rows: float


@dataclass(frozen=True)
class WholeSet:
    """One batch's arguments for a score: a torchmetrics metric, or a function of tensors."""

    score: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    key: str | None = None  # for a metric that gives a dict

    def start(self, ranks: int) -> "MetricTotal | FunctionTotal":
        if is_metric(self.score):
            return MetricTotal(self.score, self.key, _MOST_FOR_METRIC // ranks)
        return FunctionTotal(self.score, _MOST_FOR_FUNCTION // ranks)


def is_metric(value: Any) -> bool:
    return isinstance(value, imported("torchmetrics.metric", "Metric"))


@contextmanager
def recorded_calls() -> Iterator[list[tuple[Any, WholeSet]]]:
    """Meanwhile, list each value that a torchmetrics metric returns, with what it was made from."""
    calls: list[tuple[Any, WholeSet]] = []
    if not (kind := imported("torchmetrics.metric", "Metric")):
        yield calls
        return
    usual, own = kind.__call__, vars(kind).get("__call__")

    def record(metric: Any, /, *args: Any, **kwargs: Any) -> Any:
        before, call = len(calls), WholeSet(metric, args, kwargs)
        output = of_batch(lambda: usual(metric, *args, **kwargs))
        values = output if isinstance(output, Mapping) else {None: output}
        # A wrapper stands for the metrics that it has called itself.
        calls[before:] = [(value, replace(call, key=key)) for key, value in values.items()]
        return output

    # torch's forward hook for all modules would slow each of them, and compiled ones warn of it.
    kind.__call__ = torch.compiler.disable(record)  # type: ignore[no-untyped-call]
    try:
        yield calls
    finally:
        if own is None:
            del kind.__call__
        else:
            kind.__call__ = own


@contextmanager
def uncounted() -> Iterator[None]:
    """Afterwards, every torchmetrics metric forgets what it has been updated with meanwhile."""
    if not (kind := imported("torchmetrics.metric", "Metric")):
        yield
        return
    usual, before = kind.__setattr__, {}

    def note(metric: Any, name: str, value: Any) -> None:
        # Each metric has an `update` of its own, but all begin by clearing their cached value.
        if name == "_computed" and hasattr(metric, "_defaults") and id(metric) not in before:
            state = metric.metric_state
            copies = {k: list(v) if isinstance(v, list) else v.clone() for k, v in state.items()}
            before[id(metric)] = metric, copies
        usual(metric, name, value)

    kind.__setattr__ = note
    try:
        yield
    finally:
        kind.__setattr__ = usual
        for metric, copies in before.values():
            for name, value in copies.items():
                setattr(metric, name, value)


def of_batch(score: Callable[[], Any]) -> Any:
    """Call a metric on one batch, which may have too few samples or classes for a value."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return score()
        except ValueError as error:
            if "at least" not in str(error).lower():
                raise
            return torch.tensor(math.nan)


class _Total:
    """Keeps a score's arguments on the CPU while there is room, to give it all of them at once."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._kept: list[Batch] = []
        self._device = torch.device("cpu")

    def _keep(self, batch: WholeSet, amount: float) -> bool:
        args = batch.args
        if batch.kwargs or not all(torch.is_tensor(each) and each.ndim for each in args):
            return False
        self._room -= sum(each.numel() for each in args)
        if self._room < 0 or len({len(each) for each in args}) != 1:
            return False
        self._device = args[0].device
        self._kept.append(Batch([each.detach().to("cpu", copy=True) for each in args], amount))
        return True

    def _joined(self, batches: list[Batch]) -> list[torch.Tensor]:
        columns = zip(*(batch.args for batch in batches), strict=True)
        return [torch.cat(column).to(self._device) for column in columns]


def _by_shape(batches: Iterable[Batch]) -> list[list[Batch]]:
    """Those that can be joined, the most first."""
    alike = defaultdict(list)
    for batch in batches:
        alike[tuple(each.shape[1:] for each in batch.args)].append(batch)
    return sorted(alike.values(), key=len, reverse=True)


class MetricTotal(_Total):
    """An empty copy of a torchmetrics metric, which gets this rank's batches.

    Small batches are joined first, since torchmetrics takes logits for probabilities in any
    update where all of them happen to lie between 0 and 1.
    """

    def __init__(self, metric: Any, key: str | None, room: int) -> None:
        super().__init__(room)
        seen = (value for part in _parts(metric) for value in part.metric_state.values())
        self._metric = deepcopy(metric, {id(each): [] for each in seen if isinstance(each, list)})
        self._key, self._is_updated = key, False
        for part in _parts(self._metric):
            part.reset()
            part.distributed_available_fn = lambda: False  # it would count a rank without samples

    def add(self, batch: WholeSet, amount: float) -> None:
        if not self._keep(batch, amount):
            self._metric.update(*batch.args, **batch.kwargs)
            self._is_updated = True

    def state(self) -> Any:
        return self._kept, [self._totals()] if self._is_updated else []

    def result(self, name: str, states: list[Any]) -> Any:
        metric, totals = self._metric, [each for _, theirs in states for each in theirs]
        metric.reset()
        groups = _by_shape(batch for kept, _ in states for batch in kept)
        for batches in groups:
            metric.update(*self._joined(batches))
        if totals:
            self._load(totals + [self._totals()] * bool(groups))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*was called before the ``update``")  # but loaded
            value = metric.compute()
        return value if self._key is None else value[self._key]

    def _totals(self) -> list[dict[str, Any]]:
        return [_moved(part.metric_state, "cpu") for part in _parts(self._metric)]

    def _load(self, totals: list[list[dict[str, Any]]]) -> None:
        """Reduce them as `Metric.sync` does. `merge_state` refuses many metrics."""
        for part, *theirs in zip(_parts(self._metric), *totals, strict=True):
            for attribute, reduce in part._reductions.items():
                merged, *others = values = [state[attribute] for state in theirs]
                if isinstance(merged, list):
                    merged = [item for items in values for item in items]
                elif others:
                    merged = reduce(torch.stack(values)) if reduce else torch.stack(values)
                setattr(part, attribute, _moved(merged, part.device))


def _parts(metric: Any) -> list[Any]:
    return [module for module in metric.modules() if is_metric(module)]


def _moved(value: Any, device: Any) -> Any:
    if isinstance(value, dict):
        return {name: _moved(each, device) for name, each in value.items()}
    if isinstance(value, list):
        return [_moved(each, device) for each in value]
    return value.detach().to(device) if torch.is_tensor(value) else value


class FunctionTotal(_Total):
    """A function, called once on all the batches.

    If they are too many or differ in shape, the result is the mean over the batches, provided
    that this gives the function's value for those that can be joined.
    """

    def __init__(self, function: Any, room: int) -> None:
        super().__init__(room)
        self._function = function
        self._scores: list[Score] = []

    def add(self, batch: WholeSet, amount: float) -> None:
        if not self._keep(batch, amount):
            self._scores.append(self._score(batch.args, amount))

    def state(self) -> Any:
        return self._kept, self._scores

    def result(self, name: str, states: list[Any]) -> Any:
        groups = _by_shape(batch for kept, _ in states for batch in kept)
        scores = [score for _, theirs in states for score in theirs]
        if not groups:
            return mean([(score.value, score.amount) for score in scores])
        joined = self._function(*self._joined(groups[0]))
        if len(groups) == 1 and not scores:
            return joined
        kept = [self._score(self._joined([b]), b.amount) for group in groups for b in group]
        for weight in (attrgetter("amount"), attrgetter("rows")):
            pairs = [(score.value, weight(score)) for score in kept + scores]
            if math.isclose(mean(pairs[: len(groups[0])]), joined, rel_tol=1e-2):
                return mean(pairs)
        raise ValueError(
            f"{name!r} is no mean over batches, and the outputs are too many or too ragged to give "
            "it all of them at once; use a torchmetrics class, which keeps only totals"
        )

    def _score(self, args: Sequence[Any], amount: float) -> Score:
        rows = len(args[-1]) if getattr(args[-1], "ndim", 0) else amount
        return Score(float(self._function(*args)), amount, rows)
