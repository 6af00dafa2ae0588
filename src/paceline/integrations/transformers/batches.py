"""The trainer's data as a plan, and a step as the trainer's microbatches."""

import math
from itertools import cycle, islice
from typing import Any

import numpy as np
from accelerate.data_loader import IterableDatasetShard
from accelerate.utils import gather_object
from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler

from paceline.data.plan.feed import Feed
from paceline.data.plan.plan import Plan, feed_of
from paceline.data.spec import BatchSpec
from paceline.integrations.transformers import private
from paceline.run.step import Step
from paceline.timeline.samplers import InOrder

Parts = list[tuple[Any, float]]  # microbatches, each with its share of this rank's loss


def plan_for(trainer: Any) -> Plan:
    """As many steps, of as many samples, as `trainer.train()` would make."""
    args, loader = trainer.args, trainer.get_train_dataloader()  # which drops unused columns
    data = loader.dataset
    data = data.dataset if isinstance(data, IterableDatasetShard) else data
    at_once = args.train_batch_size * args.world_size
    size, drop_last = at_once * args.gradient_accumulation_steps, args.dataloader_drop_last
    options = {
        "batch_size": size,
        "seed": args.seed if args.data_seed is None else args.data_seed,
        "collate": loader.collate_fn,
    }
    if not hasattr(data, "__len__"):
        if args.max_steps <= 0:
            raise ValueError("train_dataset has no length, so max_steps must be set")
        return Plan(data, steps=args.max_steps, drop_last=drop_last, **options)

    own: Any = None if isinstance(data, IterableDataset) else private.train_sampler(trainer, data)
    count, sampler = len(own if hasattr(own, "__len__") else data), own
    if type(own) is SequentialSampler:
        sampler = InOrder()
    elif type(own) is RandomSampler and not (own.replacement or own.generator):
        sampler = None if count == len(data) else own
    if drop_last and own is not None and count % size >= at_once:
        drop_last = False  # the trainer drops a short microbatch, and keeps the rest of its step
        if count % at_once:
            count -= count % at_once
            sampler = lambda _: list(islice(own, count))  # noqa: E731
    if args.max_steps > 0:
        options["steps"] = args.max_steps
    elif args.num_train_epochs % 1:
        steps = count // size if drop_last else -(-count // size)
        options["steps"] = math.ceil(args.num_train_epochs * steps)
    else:
        options["epochs"] = int(args.num_train_epochs)
    return Plan(data, sampler=sampler, drop_last=drop_last, **options)


def microbatches(step: Step, plan: Plan, args: Any, size: int | None) -> Parts:
    """This rank's, weighted so that the gradient is that of the whole batch.

    An epoch's short last batch is treated as the trainer treats it: each microbatch counts the
    same, and on several ranks the last is filled up with the epoch's first samples.
    """
    feed, ranks, parts = feed_of(plan), args.world_size, list(step.microbatches)
    full = feed.timeline.segment_at(step.index).batch_size if step.ends_epoch else 0
    is_last = bool(size and full and full % (ranks * size) == 0)
    if ranks > 1 and (is_last or not math.isclose(step.weight, 1)):
        # From the ranks, and not from the plan: `paceline debug` replaces samples in a step.
        first, *others = gather_object([step._spec] if step.weight else [])
        spec = filler = first.joined(*others)
        multiple = ranks  # trainers gather tensors in every pass, so all ranks need equal sizes
        if is_last and spec.indices is not None:
            start = step.index - step.index_in_epoch
            filler, multiple = next(feed.specs(start, start + 1)), ranks * size
        if missing := -len(spec.items) % multiple:
            parts = _read(feed, _filled(spec, filler, missing), args, size)
    return [(batch, 1 / len(parts) if is_last else share) for batch, share in parts]


def _filled(spec: BatchSpec, filler: BatchSpec, missing: int) -> BatchSpec:
    more = list(islice(cycle(filler.items), missing))
    spec = spec.joined(filler._replace(items=more if spec.indices is None else np.array(more)))
    return spec._replace(edge=spec.edge + missing)


def _read(feed: Feed, spec: BatchSpec, args: Any, size: int | None) -> Parts:
    own = spec.for_rank(args.process_index, args.world_size, size)
    return [(feed.reader.read(each), len(each.items) / own.samples) for each in own.microbatches]


def share_of_epoch(step: Step, plan: Plan, args: Any) -> float:
    """How much of its epoch is done after this step, counted in microbatches."""
    timeline, at_once = feed_of(plan).timeline, args.train_batch_size * args.world_size
    segment, first = timeline.segment_at(step.index), step.index - step.index_in_epoch
    if step.ends_epoch and segment.ends_epoch:
        return 1.0
    done = timeline.samples_before(step.index + 1) - timeline.samples_before(first)
    rounded = math.floor if args.dataloader_drop_last else math.ceil
    return float(min(done / at_once / max(rounded(segment.size / at_once), 1), 1))
