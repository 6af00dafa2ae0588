"""A config's samplers, restricted to the training or the validation split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler

from paceline.config import datasets
from paceline.config.calls import BALANCED, Call, Supplies
from paceline.config.mistakes import Mistake, blamed_on
from paceline.config.objects import splitting
from paceline.config.schema import Data
from paceline.data.sources.combined import takes_sampler
from paceline.timeline.checks import ByEpoch, Indices, naturals
from paceline.timeline.samplers import InOrder, Shuffle, TokenBudget, Weighted
from paceline.timeline.splits import RotatingFolds, Tasks

_SCORES = {Shuffle: None, InOrder: None, Weighted: "weights", TokenBudget: "lengths"}


@dataclass(frozen=True)
class SplitIndices:
    """The indices that a plan may use: all (None), one set, or a set for each rotating fold."""

    indices: Sequence[Indices | None] = (None,)
    rotation: RotatingFolds | None = None


def split(data: Data, samples: Any) -> tuple[SplitIndices, SplitIndices]:
    """The training and the validation side. They never depend on the plan's seed."""
    if not (data.holdout or data.folds):
        return SplitIndices(), SplitIndices()
    pairs = splitting.pairs(data, samples)
    with blamed_on("data.holdout" if data.holdout else "data.folds"):
        rotation = RotatingFolds(pairs, data.epochs_per_fold or 1)  # it also refuses any overlap
    if data.fold is not None:
        if data.fold >= len(pairs):
            raise Mistake("data.fold", f"is {data.fold}; the folds are 0 to {len(pairs) - 1}")
        pairs = [pairs[data.fold]]
    train, validation = zip(*pairs, strict=True)
    turns = rotation if data.epochs_per_fold else None
    return SplitIndices(train, turns), SplitIndices(validation, turns)


def sampler(
    calls: list[Call | None] | None,
    data: Any,
    sides: SplitIndices,
    default: type[Shuffle | InOrder],
) -> tuple[Any, int | None]:
    """Plan's `sampler`, and the number of epochs that tasks or rotating folds call for."""
    # With no sampler, a plan shuffles in the data's own way: by its weights, or block by block.
    leaves_order = sides.indices[0] is None and (default is Shuffle or not takes_sampler(data))
    if not any(calls or ()) and (leaves_order or datasets.is_stream(data)):
        return None, None
    supplies, by_fold = datasets.arguments(data), []
    for side in sides.indices:
        usual = None if leaves_order else default(side)
        listed = [_one(call, supplies, side) if call else usual for call in calls or [None]]
        by_fold.append(_by_epoch(listed, side))
    epochs = next((each.epochs for each in listed if isinstance(each, Tasks)), None)
    if (rotation := sides.rotation) is None:
        return by_fold[0], epochs
    return lambda epoch: by_fold[rotation.fold_of(epoch)](epoch), epochs or rotation.epochs


def _by_epoch(listed: list[Any], side: Indices | None) -> Callable[[int], Any]:
    entry_of = ByEpoch("sampler", listed)

    def sampler_of(epoch: int) -> Any:
        entry = entry_of(epoch)
        if isinstance(entry, Tasks):
            indices = entry.indices(entry.task_of(epoch))
            return Shuffle(indices if side is None else np.intersect1d(indices, side))
        return entry(epoch) if callable(entry) else entry

    return sampler_of


def _one(call: Call, supplies: Supplies, side: Indices | None) -> Any:
    if call.partial or call.target not in _SCORES:
        made = call.build(supplies)
        if isinstance(made, RotatingFolds):
            raise Mistake(call.key, "to rotate folds, give data.folds and data.epochs_per_fold")
        if side is not None and not isinstance(made, Tasks):
            raise Mistake(
                call.key,
                "it could draw held-out samples; with data.holdout or data.folds, use "
                "paceline's Shuffle, InOrder, Weighted, TokenBudget or Tasks",
            )
        return made
    kwargs = call.arguments(supplies)
    with blamed_on(call.key):
        if side is not None:
            _restrict_to(side, kwargs, _SCORES[call.target])
        if isinstance(call.kwargs.get("weights"), str) and kwargs["weights"] == BALANCED:
            kwargs["weights"] = _balanced(supplies["labels"](), kwargs.get("indices"))
        return call.target(**kwargs)


def _restrict_to(side: Indices, kwargs: dict[str, Any], scores: str | None) -> None:
    """Leave the other side's samples out of a sampler's indices, and their scores with them."""
    if kwargs.get("indices") is None:
        kwargs["indices"] = side
        return
    indices = naturals("indices", kwargs["indices"])
    if not (kept := np.isin(indices, side)).any():
        raise ValueError("none of its indices is in this part of the train/validation split")
    kwargs["indices"] = indices[kept]
    if scores and not isinstance(kwargs[scores], str) and len(kwargs[scores]) == len(indices):
        kwargs[scores] = np.asarray(kwargs[scores])[kept]


def _balanced(labels: Any, indices: Any) -> Any:
    """Weights under which each class among the indices is drawn equally often."""
    own = labels if indices is None else labels[indices]
    _, classes, counts = np.unique(own, return_inverse=True, return_counts=True)
    return 1 / counts[classes]


def makes_batches(call: Call | None) -> bool:
    """Whether a plan with this sampler takes no batch size."""
    return call is not None and call.target in (TokenBudget, BatchSampler)
