"""Exact means over a plan, across ranks, with no trace left on training."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch

from paceline.data.collate import fields
from paceline.data.plan.feed import Feed
from paceline.data.spec import BatchSpec
from paceline.distributed.batches import RankBatch, RankBatcher, ReadFailed
from paceline.distributed.device import Device
from paceline.distributed.ranks import Ranks
from paceline.distributed.wrappers import modules_in, sharded_in, share_buffers
from paceline.run.reporting.log import Sum, fetched, mean, number, total
from paceline.timeline.keys import key, mix
from paceline.timeline.not_exact import NotExact

Score = Callable[[Any], Mapping[str, Any]]


class Pass(NamedTuple):
    """One call of the user's function."""

    spec: BatchSpec
    amount: float  # how much the batch counts; 0 on a rank that has no samples
    output: Any


def chosen_epoch(feed: Feed, epoch: int | None) -> int:
    if epoch is None and feed.timeline.known_epochs != 1 and feed.timeline.limits.epochs != 1:
        raise ValueError(
            "the plan has several epochs; say which to evaluate, as in epoch=step.epoch"
        )
    return epoch or 0


@contextmanager
def evaluating(state: Mapping[str, Any], device: Device, *, grad: bool) -> Iterator[None]:
    """Eval mode, with the generators and the modules' modes put back afterwards."""
    share_buffers(state)
    with device.generators_kept(), _eval_mode(state), torch.set_grad_enabled(grad):
        yield
    for module in sharded_in(state):
        module.reshard()  # with no backward pass, the root would stay gathered


def passes(
    fn: Callable[[Any], Any], feed: Feed, epoch: int, batcher: RankBatcher, device: Device
) -> Iterator[Pass]:
    """Call `fn` on this rank's part of each batch of the epoch."""
    ranks, drops = batcher.ranks, _Drops()
    body = key(feed.seed, "evaluate", ranks.replica)
    # Unless the global batch is weightless, a rank with nothing to count gets a real sample:
    # a wrapper's forward pass may be a collective, and uneven calls would hang.
    for spec, batch, weighted in _unwrapping(batcher.batches(feed.epoch_specs(epoch))):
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
        yield Pass(spec, amount, fn(device.move(batch)))


def evaluate(outputs: Iterable[Pass], ranks: Ranks) -> dict[str, float]:
    """The mean of each value, weighted by the batches' amounts, or the total of a `Sum`."""
    scores: dict[str, list[tuple[Any, float]]] = defaultdict(list)
    sums: set[str] = set()
    for _, amount, values in outputs:
        if values is None and ranks.replicas < ranks.size:
            continue  # only the last stage of a pipeline has anything to give
        if not isinstance(values, Mapping):
            raise TypeError(
                f"the function gave a {type(values).__name__}; "
                'it must return a dict of batch means, as {"loss": loss}'
            )
        for name, value in values.items():
            if type(value) is Sum:
                sums.add(name)
                value = value.value
            scores[name].append((number(name, value), amount))

    gathered = ranks.gather(({name: _fetched(pairs) for name, pairs in scores.items()}, sums))
    sums = sums.union(*(theirs for _, theirs in gathered))
    everyone: dict[str, dict[int, list[tuple[Any, float]]]] = defaultdict(dict)
    for rank, (theirs, _) in enumerate(gathered):
        for name, pairs in theirs.items():
            everyone[name].setdefault(ranks.replica_of[rank] if name in sums else rank, pairs)
    results = {}
    for name, by_rank in everyone.items():
        pairs = list(chain(*by_rank.values()))
        results[name] = total(pairs) if name in sums else float(mean(pairs)) if pairs else math.nan
    # With no batch to count, `fn` has not told its names, so every name gives NaN.
    return results or defaultdict(lambda: math.nan)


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
