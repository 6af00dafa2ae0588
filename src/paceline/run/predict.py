"""A row for each sample of a plan, joined over batches and ranks, in the order of the dataset."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from paceline.data.collate import fields, rebuild
from paceline.data.plan.feed import Feed
from paceline.data.spec import BatchSpec
from paceline.distributed.ranks import Ranks
from paceline.run.evaluate import Pass
from paceline.timeline.not_exact import NotExact


def predict(outputs: Iterable[Pass], feed: Feed, ranks: Ranks, epoch: int) -> Any:
    """Join what `fn` gave for each batch. Every rank gets it all."""
    own = [
        (_numbers(spec), _rows(value, spec))
        for spec, amount, value in outputs
        # Only the last stage of a pipeline has anything to give.
        if amount and (value is not None or ranks.replicas == ranks.size)
    ]
    pieces = [piece for theirs in ranks.gather(own) for piece in theirs]
    if not pieces:
        raise ValueError("there is nothing to predict: the function gave None, or had no batch")
    numbers, first = np.unique(np.concatenate([numbers for numbers, _ in pieces]), True)
    if ranks.rank == 0:
        _check_is_complete(feed, epoch, len(numbers))
    order = torch.from_numpy(first)
    return _mapped(lambda name, *parts: _joined(name, parts)[order], [rows for _, rows in pieces])


def _numbers(spec: BatchSpec) -> Any:
    """The dataset indices or, for a stream, the positions."""
    indices = spec.indices
    return spec.position + np.arange(len(spec.items)) if indices is None else indices


def _rows(output: Any, spec: BatchSpec) -> Any:
    def on_cpu(name: str, value: Any) -> torch.Tensor:
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value.copy())
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"{name} is a {type(value).__name__}; the function must return a tensor, or a "
                "tuple or dict of tensors, with a row for each sample"
            )
        if value.shape[:1] != (len(spec.items),):
            raise ValueError(
                f"{name} has the shape {tuple(value.shape)} for a batch of {len(spec.items)} "
                "samples; it must have a row for each (squeeze() loses that of a batch of one, "
                "and means are for run.evaluate)"
            )
        rows: torch.Tensor = value.full_tensor() if hasattr(value, "full_tensor") else value
        return rows.detach().to("cpu", copy=True)  # a view would keep all of a large output alive

    return _mapped(on_cpu, [output])


def _mapped(function: Callable[..., Any], values: list[Any], name: str = "the output") -> Any:
    """`function(name, *leaves)` in the place of each leaf, for values of one structure."""
    parts: list[Any] = [fields(value) for value in values]
    if len({None if each is None else frozenset(each) for each in parts}) > 1:
        raise ValueError(f"{name} has other fields for some batches; give the same for all")
    if not parts[0]:
        return function(name, *values)
    mapped = {
        key: _mapped(function, [each[key] for each in parts], f"{name}[{key!r}]")
        for key in parts[0]
    }
    return mapped if isinstance(values[0], Mapping) else rebuild(values[0], mapped)


def _joined(name: str, parts: tuple[torch.Tensor, ...]) -> torch.Tensor:
    if len(shapes := sorted({tuple(part.shape[1:]) for part in parts})) > 1:
        raise ValueError(
            f"the rows of {name} have the shapes {shapes[0]} and {shapes[-1]} in different "
            "batches; pad them to one length in the function, or reduce them there"
        )
    return torch.cat(parts)


def _check_is_complete(feed: Feed, epoch: int, rows: int) -> None:
    """Rows that are missing would put all later ones beside the wrong labels."""
    timeline = feed.timeline
    if not timeline.exact:
        return
    shape = timeline.shape_of(epoch)
    if shape.size is not None and rows < (offered := min(shape.size, shape.population or np.inf)):
        warnings.warn(
            f"run.predict has rows for only {rows:,} of {offered:,} samples, so they do not line "
            "up with the dataset: the plan drops or repeats some, as with drop_last, a limit on "
            "steps or a weighted sampler; give it Plan(data, batch_size=..., sampler=InOrder())",
            NotExact,
            stacklevel=4,
        )
