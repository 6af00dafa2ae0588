"""Batches to predict on, in an order in which each prediction can be matched with its sample."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper

from paceline.data.sources.combined import Mix, leading
from paceline.data.spec import BatchSpec
from paceline.integrations.lightning.batches import EvaluationBatches
from paceline.timeline.not_exact import NotExact
from paceline.timeline.samplers import InOrder, Recorded


class PredictionBatches(EvaluationBatches):
    """A shuffle is undone. An order or batches that the user has chosen stay."""

    def __iter__(self) -> Iterator[Any]:
        # Only through this class does Lightning give `batch_indices` to a BasePredictionWriter.
        self.batch_sampler = object.__new__(_IndexBatchSamplerWrapper)
        seen = self.batch_sampler.seen_batch_indices = []
        for own, (batch,) in self._read():
            if (indices := own.own.indices) is not None:
                seen.append(indices.tolist())
            yield batch

    def _specs(self) -> Iterator[BatchSpec]:
        if (data := leading(self._feed.reader.parts["dataset"])) is None:
            return super()._specs()  # a stream
        specs, shape = list(super()._specs()), self._feed.timeline.shape_of(self._epoch)
        joined = specs[0].joined(*specs[1:])
        is_chosen = isinstance(shape.sampler, InOrder | Recorded)
        distinct = len(joined.items if is_chosen else np.unique(joined.indices))
        assert shape.size is not None and shape.population is not None
        if distinct < (offered := min(shape.size, shape.population)):
            problem = (
                f"trainer.predict gets only {distinct:,} of {offered:,} samples, so its results "
                "do not line up with the dataset: the plan drops or repeats some, as with "
                "drop_last, weights or a limit on steps; pass "
                "PlanDataModule(..., predict=Plan(data, batch_size=...))"
            )
            if not is_chosen:  # in the user's own order, only the last ones are missing
                raise ValueError(problem)
            if not self._rank:
                warnings.warn(problem, NotExact, stacklevel=1)
        if is_chosen or shape.bounds is not None or (isinstance(data, Mix) and data._per_batch):
            return iter(specs)
        items = joined.items[joined.indices.argsort(kind="stable")]
        parts = np.split(items, np.cumsum([len(spec.items) for spec in specs[:-1]], dtype=int))
        return (spec._replace(items=part) for spec, part in zip(specs, parts, strict=True))
