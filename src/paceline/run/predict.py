"""A row for each sample of a plan, joined over batches and ranks, in the order of its indices."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from paceline.data.collate import fields, native, rebuild
from paceline.data.plan.feed import Feed
from paceline.data.spec import BatchSpec
from paceline.distributed.ranks import Ranks
from paceline.run.evaluate import Pass
from paceline.timeline.checks import Indices
from paceline.timeline.not_exact import NotExact
from paceline.timeline.samplers import Recorded


def predict(outputs: Iterable[Pass], feed: Feed, ranks: Ranks, epoch: int) -> Any:
    """Join what `fn` gave for each batch. Every rank gets it all."""
    own = [
        (_numbers(spec), _rows(value, spec))
        for spec, amount, value, *_ in outputs
        # Only the last stage of a pipeline has anything to give.
        if amount and (value is not None or ranks.replicas == ranks.size)
    ]
    pieces = [piece for theirs in ranks.gather(own) for piece in theirs]
    if not pieces:
        raise ValueError("there is nothing to predict: the function gave None, or had no batch")
    made, first = np.unique(np.concatenate([numbers for numbers, _ in pieces]), True)
    order = first[np.searchsorted(made, _wanted(made, feed, epoch, warns=ranks.rank == 0))]
    return _mapped(lambda name, *parts: _joined(name, parts, order), [rows for _, rows in pieces])


def _wanted(made: Indices, feed: Feed, epoch: int, *, warns: bool) -> Indices:
    """The samples that have been `made`, in the order of the sampler's indices or of the data."""
    if not feed.timeline.exact or (shape := feed.timeline.shape_of(epoch)).size is None:
        return made
    own = getattr(getattr(shape.sampler, "_candidates", None), "listed", None)
    listed = shape.sampler.choices if isinstance(shape.sampler, Recorded) else own
    offered = len(listed) if listed is not None else min(shape.size, shape.population or shape.size)
    if listed is None and len(made) >= offered:
        return made
    expected = np.arange(offered) if listed is None else np.asarray(listed)
    if (is_made := np.isin(expected, made)).all():
        return expected
    count = int(is_made.sum())
    problem = (
        f"run.predict has rows for only {count:,} of {offered:,} samples, as the plan leaves some "
        "out (by drop_last, a limit on steps, a skip or a weighted sampler)"
    )
    remedy = "for all of them, give it Plan(data, batch_size=..., sampler=InOrder())"
    if not is_made[: len(made)].all():
        raise ValueError(f"{problem}, so they would stand beside the wrong samples; {remedy}")
    if warns:
        warnings.warn(f"{problem}; {remedy}", NotExact, stacklevel=4)
    return expected[is_made]


def _numbers(spec: BatchSpec) -> Any:
    """The dataset indices or, for a stream, the positions."""
    indices = spec.indices
    return spec.position + np.arange(len(spec.items)) if indices is None else indices


def _rows(output: Any, spec: BatchSpec) -> Any:
    """The output, checked and on the CPU."""
    samples = len(spec.items)

    def checked(name: str, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            is_numeric = value.dtype.kind in "biufc"
            value = torch.from_numpy(native(value).copy()) if is_numeric else value.tolist()
        if isinstance(value, list | tuple):
            if len(value) != samples:
                raise ValueError(
                    f"{name} is a list of {len(value)} for a batch of {samples} samples; a list "
                    "must have an entry for each (several outputs go in a tuple or a dict)"
                )
            return _on_cpu(list(value))
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"{name} is a {type(value).__name__}; the function must return a tensor or a list "
                "with a row for each sample, or a tuple or dict of those"
            )
        if value.shape[:1] != (samples,):
            raise ValueError(
                f"{name} has the shape {tuple(value.shape)} for a batch of {samples} samples; it "
                "must have a row for each (squeeze() loses that of a batch of one, and means are "
                "for run.evaluate)"
            )
        return _on_cpu(value)

    return _mapped(checked, [output])


def _on_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        whole = value.full_tensor() if hasattr(value, "full_tensor") else value
        return whole.detach().to("cpu", copy=True)  # a view would keep all of a large output alive
    parts = fields(value)
    return rebuild(value, {key: _on_cpu(part) for key, part in parts.items()}) if parts else value


def _outputs_in(value: Any) -> dict[Any, Any] | None:
    """The parts of a tuple, dict or dataclass. A list is one output, as is a tuple of strings."""
    is_text = isinstance(value, tuple) and all(isinstance(part, str) for part in value)
    return None if isinstance(value, list) or is_text else fields(value)


def _mapped(function: Callable[..., Any], values: list[Any], name: str = "the output") -> Any:
    """`function(name, *leaves)` in the place of each leaf, for values of one structure."""
    parts: list[Any] = [_outputs_in(value) for value in values]
    if len({None if each is None else frozenset(each) for each in parts}) > 1:
        raise ValueError(f"{name} has other fields for some batches; give the same for all")
    if not parts[0]:
        return function(name, *values)
    mapped = {
        key: _mapped(function, [each[key] for each in parts], f"{name}[{key!r}]")
        for key in parts[0]
    }
    return mapped if isinstance(values[0], Mapping) else rebuild(values[0], mapped)


def _joined(name: str, parts: tuple[Any, ...], order: Indices) -> Any:
    if any(isinstance(part, list) for part in parts):
        rows = [row for part in parts for row in part]
        return [rows[place] for place in order]
    if len(shapes := sorted({tuple(part.shape[1:]) for part in parts})) > 1:
        raise ValueError(
            f"the rows of {name} have the shapes {shapes[0]} and {shapes[-1]} in different "
            "batches; return list(rows) to keep them as they are, or pad them to one length"
        )
    return torch.cat(parts)[torch.from_numpy(order)]
