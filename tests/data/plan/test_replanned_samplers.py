"""A sampler that `replan` gives never reaches samples that the plan holds out."""

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from paceline import InOrder, Plan, Run, Shuffle, TokenBudget, Weighted
from paceline.data.plan.plan import feed_of, plan_of

SIZE = 100
TRAIN = np.random.default_rng(0).permutation(SIZE)[:30]
LOSSES = np.arange(1.0, SIZE + 1)


def epoch_of(plan, epoch):
    return torch.cat(list(plan.loader(epoch))).tolist()


class Own:
    def __iter__(self):
        return iter(TRAIN.tolist())


@pytest.mark.parametrize(
    "first",
    [
        Shuffle(TRAIN),
        Weighted(LOSSES, indices=TRAIN),
        TRAIN.tolist(),
        SubsetRandomSampler(TRAIN),
        Own(),
    ],
)
@pytest.mark.parametrize(
    "later", [Shuffle(), InOrder(), Weighted(LOSSES, replacement=False), TokenBudget([1] * SIZE, 7)]
)
def test_a_sampler_that_names_no_indices_keeps_the_plans(first, later):
    plan = Plan(torch.arange(SIZE), batch_size=10, epochs=3, sampler=first).replan(1, sampler=later)
    assert sorted(epoch_of(plan, 1)) == sorted(epoch_of(plan, 2)) == sorted(TRAIN)


def test_each_sample_keeps_its_own_weight_and_an_epoch_its_length():
    plan = Plan(torch.arange(SIZE), batch_size=10, epochs=2, sampler=InOrder(TRAIN))
    only = np.isin(np.arange(SIZE), [TRAIN[3], *np.setdiff1d(range(SIZE), TRAIN)])
    assert epoch_of(plan.replan(1, sampler=Weighted(only)), 1) == [TRAIN[3]] * 30
    assert plan.replan(1, sampler=Weighted(only, samples=7)).samples_in_epoch(1) == 7
    with pytest.raises(ValueError, match="30 weights, but the data has 100 samples"):
        plan.replan(1, sampler=Weighted(LOSSES[TRAIN]))


def test_the_indices_are_those_of_each_epoch():
    folds = [Shuffle(range(20 * n, 20 * n + 20)) for n in range(3)]
    plan = Plan(torch.arange(SIZE), batch_size=10, epochs=3, sampler=folds)
    plan = plan.replan(1, sampler=InOrder())
    assert epoch_of(plan, 1) + epoch_of(plan, 2) == list(range(20, 60))


@pytest.mark.parametrize(
    ("first", "later", "count"),
    [
        (Shuffle(TRAIN), InOrder(range(SIZE)), SIZE),
        (WeightedRandomSampler(LOSSES, 10), InOrder(), SIZE),
        (BatchSampler(RandomSampler(range(50)), 40, drop_last=True), InOrder(), 50),
    ],
)
def test_named_indices_hold_and_torchs_samplers_keep_all_that_they_pick_from(first, later, count):
    size = None if isinstance(first, BatchSampler) else 10
    plan = Plan(torch.arange(SIZE), batch_size=size, sampler=first)
    plan = plan.replan(plan.total_steps, sampler=later, batch_size=10, epochs=2)
    assert epoch_of(plan, 1) == list(range(count))


def test_a_run_keeps_them_across_a_resume(tmp_path):
    plan, seen = Plan(torch.arange(SIZE), batch_size=10, epochs=3, sampler=Shuffle(TRAIN)), []
    for _ in range(3):
        with Run(tmp_path, plan, {}) as run:
            for step in run.take(4):
                seen += step.batch.tolist()
                if step.index == 2:
                    run.replan(sampler=Weighted(LOSSES))
    expected = plan.replan(3, sampler=Weighted(LOSSES))
    assert seen == torch.cat(list(expected.loader())).tolist()
    assert len(seen) == 90 and set(seen) <= set(TRAIN)


def test_a_change_that_a_release_has_stored_still_draws_from_all_of_the_data():
    plan = Plan(torch.arange(SIZE), batch_size=10, epochs=2, sampler=Shuffle(TRAIN))
    stored = {"kind": "InOrder", "text": "InOrder()", "length": None}
    change = {"step": 1, "sampler": stored | {"arguments": {"indices": None}}}
    assert epoch_of(plan_of(feed_of(plan).replanned([change])), 1) == list(range(SIZE))
