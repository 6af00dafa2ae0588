"""Exact means over a plan, across ranks, with no trace left on training."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from paceline.data.collate import fields
from paceline.data.feed import Feed
from paceline.run.distributed.batches import RankBatch, RankBatcher, ReadFailed
from paceline.run.distributed.device import Device
from paceline.run.distributed.wrappers import modules_in, sharded_in, share_buffers
from paceline.run.reporting.log import fetched, mean, number
from paceline.timeline.keys import key, mix
from paceline.timeline.not_exact import NotExact

Score = Callable[[Any], Mapping[str, Any]]


def evaluate(
    fn: Score, feed: Feed, batcher: RankBatcher, device: Device, epoch: int | None, *, grad: bool
) -> dict[str, float]:
    """The mean of each value that `fn` returns, weighted by the samples or by `batcher.weigh`."""
    if epoch is None and feed.timeline.known_epochs != 1 and feed.timeline.limits.epochs != 1:
        raise ValueError(
            "the plan has several epochs; say which to evaluate, as in epoch=step.epoch"
        )
    ranks, specs = batcher.ranks, feed.epoch_specs(epoch or 0)
    scores: dict[str, list[tuple[Any, float]]] = defaultdict(list)
    body = key(feed.seed, "evaluate", ranks.replica)
    drops = _Drops()
    share_buffers(batcher.state)
    with device.generators_kept(), _eval_mode(batcher.state), torch.set_grad_enabled(grad):
        # Unless the global batch is weightless, a rank with nothing to count gets a real sample:
        # a wrapper's forward pass may be a collective, and uneven calls would hang.
        for spec, batch, weighted in _unwrapping(batcher.batches(specs)):
            if not weighted:
                continue
            if not weighted[0][1]:
                amount = 0.0
            elif batcher.weigh is not None:
                amount = float(batcher.weigh(batch))
            else:
                amount = len(spec.items)
                drops.look_at(batch, len(spec.items))
                if batch is None and ranks.size == 1:
                    continue
            device.seed(mix(body, spec.step))
            values = fn(device.move(batch))
            if not isinstance(values, Mapping):
                raise TypeError(
                    f"the function gave a {type(values).__name__}; "
                    'it must return a dict of batch means, as {"loss": loss}'
                )
            for name, value in values.items():
                scores[name].append((number(name, value), amount))
    for module in sharded_in(batcher.state):
        module.reshard()  # with no backward pass, the root would stay gathered

    everyone: dict[str, list[tuple[Any, float]]] = defaultdict(list)
    for theirs in ranks.gather({name: _fetched(pairs) for name, pairs in scores.items()}):
        for name, pairs in theirs.items():
            everyone[name] += pairs
    means = {name: float(mean(pairs)) if pairs else math.nan for name, pairs in everyone.items()}
    # With no batch to count, `fn` has not told its names, so every name gives NaN.
    return means or defaultdict(lambda: math.nan)


def _unwrapping(batches: Iterator[RankBatch]) -> Iterator[RankBatch]:
    """An evaluation never puts another sample in the place of one that cannot be read."""
    try:
        yield from batches
        return
    except ReadFailed as failed:
        error = failed.error
    raise error


class _Drops:
    """Warns of a collate that drops samples, for batches then count by their planned size.

    A collate may also pack or transpose its samples. So a short batch counts as evidence only
    beside another that has a row for each sample.
    """

    def __init__(self) -> None:
        self._has_rows = self._has_warned = False
        self._short: str | None = None

    def look_at(self, batch: Any, planned: int) -> None:
        shapes = list(_shapes(batch, planned))
        rows = {0} if batch is None else {shape[0] for shape in shapes}
        self._has_rows |= batch is None or (rows == {planned} and planned > 1)
        if len(rows) == 1 and min(rows) < planned and not any(planned in s[1:2] for s in shapes):
            self._short = f"{min(rows)} of its {planned} samples"
        if self._has_rows and self._short and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"a batch to evaluate has only {self._short}, but counts in full; if collate "
                "drops samples, pass weigh=, a function that counts those left in a batch",
                NotExact,
                stacklevel=1,
            )


def _shapes(batch: Any, planned: int) -> Iterator[tuple[int, ...]]:
    """Those of its tensors, except in a list that may have one for each sample."""
    if getattr(batch, "ndim", 0):
        yield tuple(batch.shape)
    elif not (isinstance(batch, list | tuple) and len(batch) == planned):
        for part in (fields(batch) or {}).values():
            yield from _shapes(part, planned)


def _fetched(pairs: list[tuple[Any, float]]) -> list[tuple[Any, float]]:
    values = fetched([value for value, _ in pairs])
    return [(value, amount) for value, (_, amount) in zip(values, pairs, strict=True) if amount]


@contextmanager
def _eval_mode(state: Mapping[str, Any]) -> Iterator[None]:
    modes = [(module, module.training) for module in modules_in(state)]
    try:
        for value in state.values():
            if isinstance(value, torch.nn.Module):
                value.eval()
        yield
    finally:
        # Parents come first, so a frozen layer inside a training model gets its own mode back.
        for module, training in modes:
            if module.training != training:
                module.train(training)
