"""Exact scores over a plan, across ranks, with no trace left on training."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from paceline.data.collate import fields
from paceline.data.plan.feed import Feed
from paceline.data.spec import BatchSpec
from paceline.distributed.batches import RankBatch, RankBatcher, ReadFailed
from paceline.distributed.device import Device
from paceline.distributed.ranks import Ranks
from paceline.distributed.wrappers import modules_in, sharded_in, share_buffers
from paceline.run.reporting.log import Mean, Sum, fetched, mean, number, total
from paceline.run.whole_set import WholeSet, is_metric, recorded_calls, uncounted
from paceline.timeline.keys import key, mix
from paceline.torch_private import saved_buffers

Score = Callable[[Any], Mapping[str, Any]]


class Pass(NamedTuple):
    """One call of the user's function."""

    spec: BatchSpec
    amount: float  # how much the batch counts; 0 on a rank that has no samples
    output: Any
    left: float  # the same, but less the samples that collate seems to have dropped
    has_rows: bool  # whether the batches so far show that collate gives a row for each sample


def chosen_epoch(feed: Feed, epoch: int | None) -> int:
    if epoch is None and feed.timeline.known_epochs != 1 and feed.timeline.limits.epochs != 1:
        raise ValueError(
            "the plan has several epochs; say which to evaluate, as in epoch=step.epoch"
        )
    return epoch or 0


@contextmanager
def evaluating(state: Mapping[str, Any], device: Device, *, grad: bool) -> Iterator[None]:
    """Eval mode, with the generators and the modules' modes and buffers put back afterwards."""
    share_buffers(state)
    _share_averaged_buffers(state)
    with (
        device.generators_kept(),
        _eval_mode(state),
        _buffers_kept(state),
        torch.set_grad_enabled(grad),
    ):
        yield
    for module in sharded_in(state):
        module.reshard()  # with no backward pass, the root would stay gathered


def passes(
    fn: Callable[[Any], Any], feed: Feed, epoch: int, batcher: RankBatcher, device: Device
) -> Iterator[Pass]:
    """Call `fn` on this rank's part of each batch of the epoch."""
    ranks, has_rows = batcher.ranks, False
    body = key(feed.seed, "evaluate", ranks.replica)
    # Unless the global batch is weightless, a rank with nothing to count gets a real sample:
    # a wrapper's forward pass may be a collective, and uneven calls would hang.
    for spec, batch, weighted in _unwrapping(batcher.batches(feed.epoch_specs(epoch))):
        if not weighted:
            continue
        if not weighted[0][1]:
            amount = left = 0.0
        elif batcher.weigh is not None:
            amount = left = float(batcher.weigh(batch))
        else:
            amount, rows = len(spec.items), _rows(batch, len(spec.items))
            left = min(rows or amount, amount)
            has_rows |= batch is None or rows == amount > 1
            if batch is None and ranks.size == 1:
                continue
        device.seed(mix(body, spec.step))
        with nullcontext() if amount else uncounted():
            output = fn(device.move(batch))
        yield Pass(spec, amount, output, left, has_rows)


def evaluate(outputs: Iterable[Pass], ranks: Ranks) -> dict[str, float]:
    """The weighted mean of each value, the total of a `Sum`, and a metric's of the whole set."""
    scores: dict[str, list[tuple[Any, Any, Any]]] = {}  # (value, amount, left)
    sums: set[str] = set()
    totals: dict[str, Any] = {}
    has_rows = has_samples = False
    with recorded_calls() as calls:
        for _, amount, values, left, has_rows in outputs:  # noqa: B007
            if values is None and ranks.replicas < ranks.size:
                continue  # only the last stage of a pipeline has anything to give
            has_samples |= bool(amount)
            for name, value in _traced(values, calls).items():
                batches, weights = scores.setdefault(name, []), (amount, left)
                if type(value) is WholeSet:
                    if name not in totals:
                        totals[name] = value.start(ranks.size)
                    if amount:
                        totals[name].add(value, amount)
                    continue
                if type(value) is Sum:
                    sums.add(name)
                    value = value.value
                elif type(value) is Mean:
                    value, weights = value.value, (number(name, value.weight),) * 2
                if amount:
                    batches.append((number(name, value), *weights))

    own = {name: [fetched(column) for column in _columns(rows)] for name, rows in scores.items()}
    gathered: list[Any] = ranks.gather((own, sums, set(totals), has_rows))
    sums, wholes = (set[str]().union(*(theirs[at] for theirs in gathered)) for at in (1, 2))
    # A collate may also pack its samples, so a short batch counts less only beside a full one.
    by = 2 if any(theirs[3] for theirs in gathered) else 1
    everyone: dict[str, dict[int, list[tuple[Any, float]]]] = defaultdict(dict)
    for rank, (theirs, *_) in enumerate(gathered):
        for name, columns in theirs.items():
            pairs = [pair for pair in zip(columns[0], columns[by], strict=True) if pair[1]]
            everyone[name].setdefault(ranks.replica_of[rank] if name in sums else rank, pairs)
    results = {}
    for name, by_rank in everyone.items():
        pairs = list(chain(*by_rank.values()))
        results[name] = total(pairs) if name in sums else float(mean(pairs)) if pairs else math.nan
    if wholes:
        results |= _of_whole_set(totals, has_samples, ranks)
    # With no batch to count, `fn` has not told its names, so every name gives NaN.
    return results or defaultdict(lambda: math.nan)


def _columns(rows: list[tuple[Any, Any, Any]]) -> list[list[Any]]:
    return [[row[at] for row in rows] for at in range(3)]


def _traced(values: Any, calls: list[tuple[Any, WholeSet]]) -> dict[str, Any]:
    """In the place of what a torchmetrics metric has returned, what it was given."""
    if not isinstance(values, Mapping):
        raise TypeError(
            f"the function gave a {type(values).__name__}; "
            'it must return a dict of batch means, as {"loss": loss}'
        )
    made_from = {id(value): call for value, call in calls}
    traced = {name: made_from.get(id(value), value) for name, value in values.items()}
    returned = {id(call.score) for call in traced.values() if type(call) is WholeSet}
    hidden = [call.score for _, call in calls if id(call.score) not in returned]
    calls.clear()
    for name, value in traced.items():
        if is_metric(value):
            raise TypeError(f"{name!r} is a metric itself; return its value, as metric(output, y)")
        if hidden and not str(name).endswith("loss") and type(value) not in (WholeSet, Sum):
            raise ValueError(
                f"{name!r} may come from {type(hidden[0]).__name__}, whose mean over batches is "
                "not its score; return the metric's value as it is, with no .item() or arithmetic, "
                "to get that of the whole set (or call its update(), if you compute it yourself)"
            )
    return traced


def _of_whole_set(totals: dict[str, Any], has_samples: bool, ranks: Ranks) -> dict[str, float]:
    """The ranks of one replica have the same samples, so only one of them counts."""
    states: dict[str, dict[int, Any]] = defaultdict(dict)
    own = {name: each.state() for name, each in totals.items() if has_samples}
    for replica, theirs in zip(ranks.replica_of, ranks.gather(own), strict=True):
        for name, state in theirs.items():
            states[name].setdefault(replica, state)

    def results() -> dict[str, float]:
        return {
            name: float(number(name, each.result(name, list(states[name].values()))))
            for name, each in totals.items()
        }

    return {name: value for theirs in ranks.agree(results) for name, value in theirs.items()}


def _unwrapping(batches: Iterator[RankBatch]) -> Iterator[RankBatch]:
    """An evaluation never puts another sample in the place of one that cannot be read."""
    try:
        yield from batches
        return
    except ReadFailed as failed:
        error = failed.error
    raise error


def _rows(batch: Any, planned: int) -> int | None:
    """The length that all its tensors have, unless the samples may lie along their second axis."""
    shapes = list(_shapes(batch, planned))
    lengths = {shape[0] for shape in shapes}
    is_transposed = planned not in lengths and any(planned in shape[1:2] for shape in shapes)
    return lengths.pop() if len(lengths) == 1 and not is_transposed else None


def _shapes(batch: Any, planned: int) -> Iterator[tuple[int, ...]]:
    """Those of its tensors, except in a list that may have one for each sample."""
    if getattr(batch, "ndim", 0):
        yield tuple(batch.shape)
    elif not (isinstance(batch, list | tuple) and len(batch) == planned):
        for part in (fields(batch) or {}).values():
            yield from _shapes(part, planned)


def _share_averaged_buffers(state: Mapping[str, Any]) -> None:
    """An EMA copies each rank's own batch statistics, and the saved model has rank 0's."""
    for wrapper in modules_in(state, DistributedDataParallel)[:1]:
        for average in modules_in(state, AveragedModel) if wrapper.broadcast_buffers else ():
            for buffer in average.module.buffers():
                shared = buffer.contiguous()
                torch.distributed.broadcast(shared, group=wrapper.process_group, group_src=0)
                if shared is not buffer:
                    buffer.copy_(shared)


@contextmanager
def _buffers_kept(state: Mapping[str, Any]) -> Iterator[None]:
    """Some modules learn in eval mode too, such as quantization observers.

    A buffer that is not saved is left alone: it is a cache, whose size the module may remember.
    """
    kept = [
        (module, name, buffer, buffer.detach().to("cpu", copy=True))  # a GPU may have no room
        for module in modules_in(state)
        for name, buffer in saved_buffers(module).items()
        if _is_dense(buffer)
    ]
    try:
        yield
    finally:
        for module, name, buffer, before in kept:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            if not torch.equal(buffer.cpu(), before):
                # Through .data, or a backward pass that is still to come would refuse it.
                if buffer.shape == before.shape:
                    buffer.data.copy_(before)
                else:
                    buffer.data = before.to(buffer.device)


def _is_dense(buffer: torch.Tensor) -> bool:
    is_plain = type(buffer) is torch.Tensor and not (buffer.is_meta or buffer.is_quantized)
    return is_plain and buffer.layout is torch.strided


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
