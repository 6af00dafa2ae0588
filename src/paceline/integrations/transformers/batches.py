"""The trainer's data as a plan, and a step as the trainer's microbatches."""

import math
from itertools import cycle, islice
from typing import Any

import numpy as np
from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import RandomSampler, SequentialSampler

from paceline.data.plan.plan import Plan, feed_of
from paceline.integrations.transformers import private
from paceline.run.step import Step
from paceline.timeline.samplers import InOrder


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

    count, own = len(data), private.train_sampler(trainer, data)
    sampler: Any = own
    if type(own) is SequentialSampler:
        sampler = InOrder()
    elif type(own) is RandomSampler and not own.replacement and len(own) == count:
        sampler = None
    count = len(own) if hasattr(own, "__len__") else count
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


def microbatches(step: Step, plan: Plan, args: Any, size: int) -> list[tuple[Any, float]]:
    """This rank's, each with its share of the rank's loss.

    Trainers gather tensors in every pass, so all ranks need microbatches of the same sizes, and
    a batch that cannot be split so is filled up. An epoch's last is made as the trainer makes it:
    Accelerate fills it with the epoch's first samples, and a short microbatch counts in full.
    """
    ranks, parts = args.world_size, list(step.microbatches)
    if ranks > 1 and (step.ends_epoch or not math.isclose(step.weight, 1)):
        feed = feed_of(plan)
        first = step.index - step.index_in_epoch * step.ends_epoch
        spec, filler = (next(feed.specs(at, at + 1)) for at in (step.index, first))
        if missing := -len(spec.items) % (ranks * size if step.ends_epoch else ranks):
            more = list(islice(cycle(filler.items), missing))
            spec = spec.joined(
                filler._replace(items=more if spec.indices is None else np.array(more))
            )
            spec = spec._replace(edge=spec.edge + missing)
            own = spec.for_rank(args.process_index, ranks, size)
            parts = [
                (feed.reader.read(each), len(each.items) / own.samples) for each in own.microbatches
            ]
    return [(batch, 1 / len(parts) if step.ends_epoch else share) for batch, share in parts]
