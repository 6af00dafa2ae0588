"""Exact means over a plan, across ranks, with no trace left on training."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from paceline.data.feed import Feed
from paceline.run.distributed.batches import RankBatcher
from paceline.run.distributed.device import Device
from paceline.run.distributed.wrappers import modules_in, sharded_in, share_buffers
from paceline.run.reporting.log import fetched, mean, number
from paceline.timeline.keys import key, mix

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
    body = key(feed.seed, "evaluate", ranks.rank)
    share_buffers(batcher.state)
    with device.generators_kept(), _eval_mode(batcher.state), torch.set_grad_enabled(grad):
        for own, batches in batcher.read(specs):
            (amount,) = batcher.amounts(own, batches)
            device.seed(mix(body, own.own.step))
            # Every rank calls `fn` on every step, even with nothing to count: a wrapper's forward
            # pass may be a collective, and uneven calls would hang.
            values = fn(device.move(batches[0]))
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
    return {name: float(mean(pairs)) if pairs else float("nan") for name, pairs in everyone.items()}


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
