"""A config's data, as the plan to train on and the plans to validate on."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from paceline.config import datasets
from paceline.config.calls import Call, build
from paceline.config.mistakes import Mistakes
from paceline.config.objects import sampling
from paceline.config.objects.sampling import SplitIndices
from paceline.config.schema import OMITTED, STEP, Config, Validation
from paceline.data.plan.plan import Plan, feed_of
from paceline.timeline.fingerprint import PlanChanged
from paceline.timeline.intervals import Interval
from paceline.timeline.samplers import InOrder, Shuffle


@dataclass(frozen=True)
class Plans:
    """Every plan of a config, and every interval by its key."""

    train: Plan
    validations: dict[str, tuple[Plan, Interval]]
    intervals: dict[str, Interval]

    def __str__(self) -> str:
        names = {key.rpartition(".")[2]: interval for key, interval in self.intervals.items()}
        lines = [self.train.describe(**names)]
        for name, (plan, _) in self.validations.items():
            if feed_of(plan).timeline.exact:
                lines.append(f"{name}_* is measured on {plan.samples_in_epoch(0):,} samples")
        return "\n".join(lines)


def seeded(call: Call, seed: int) -> Any:
    """Make a call as a script would after seeding the global generators."""
    torch.manual_seed(seed % 2**64)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    return call.build({})


def make(config: Config, mistakes: Mistakes, ranks: int = 1) -> Plans:
    """Load the data and build the plans. Raises ConfigError if any cannot be made."""
    # Both get the same seed, so that a function which splits at random splits alike for both.
    with mistakes.noted("data.train"):
        data = held = seeded(config.data.train, config.plan.seed)
        datasets.size_of(data)  # refuses what no plan could read, under the right key
        training, validating = sampling.split(config.data, data)
    if config.data.validation and config.validations:
        with mistakes.noted("data.validation"):
            held = seeded(config.data.validation, config.plan.seed)
            datasets.size_of(held)
    mistakes.report()

    with mistakes.noted("plan"):
        plan = _training(config, data, training)
    mistakes.report()
    validations, intervals = {}, {}
    for name, keys in config.validations.items():
        key = "validate" if name == "val" else f"validate.{name}"
        intervals[key] = keys.every
        with mistakes.noted(key):
            size = keys.batch_size or _batch_size(config, plan, ranks)
            validations[name] = _validation(config, keys, plan, held, validating, size), keys.every
    if config.scheduler and config.schedule and config.schedule != STEP:
        intervals["schedule"] = config.schedule
    if config.run.checkpoint:
        intervals["run.checkpoint"] = config.run.checkpoint
    for key, interval in intervals.items():
        with mistakes.noted(key):
            interval._check(feed_of(plan).timeline)
    mistakes.report()
    return Plans(plan, validations, intervals)


def about_split(error: PlanChanged, config: Config) -> PlanChanged:
    """A plan knows its split only as its sampler's indices, so the error speaks of those."""
    if not ((config.data.holdout or config.data.folds) and "sampler for epoch" in str(error)):
        return error
    return PlanChanged(
        "the train/validation split or the sampler has changed, as it does with other data.groups, "
        f"labels or split keys, or another scikit-learn: {error}"
    )


def _training(config: Config, data: Any, sides: SplitIndices) -> Plan:
    keys = dict(vars(config.plan))
    keys["sampler"], epochs = sampling.sampler(config.plan.sampler, data, sides, Shuffle)
    keys["epochs"] = keys["epochs"] or (None if keys["steps"] or keys["samples"] else epochs)
    return Plan(data, **build(keys))


def _validation(
    config: Config,
    keys: Validation,
    training: Plan,
    data: Any,
    sides: SplitIndices,
    batch_size: int,
) -> Plan:
    # The first few batches of sorted data would be a biased sample.
    default = Shuffle if keys.max_steps_per_epoch else InOrder
    sampler, epochs = sampling.sampler(keys.sampler, data, sides, default)
    varies = epochs or datasets.varies_by_epoch(data) or len(keys.sampler or ()) > 1
    own_batches = any(map(sampling.makes_batches, keys.sampler or ()))
    return Plan(
        data,
        batch_size=keys.batch_size if own_batches else batch_size,
        epochs=training.epochs if varies else 1,
        seed=training.seed,
        sampler=sampler,
        max_steps_per_epoch=keys.max_steps_per_epoch,
        transform=None if keys.transform is OMITTED else build(keys.transform),
        collate=build(keys.collate or config.plan.collate),
    )


def _batch_size(config: Config, plan: Plan, ranks: int) -> int:
    """As many samples as training holds in memory at once."""
    segments = feed_of(plan).timeline.segments
    largest = max(each.batch_size or -(-each.samples // each.steps) for each in segments)
    return min(largest, (config.run.microbatch_size or largest) * ranks)
