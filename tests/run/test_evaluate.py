import math

import pytest
import torch
from support.processes import on_ranks

from paceline import InOrder, NotExact, Plan, Run

VALUES = [1.0, 2.0, 3.0, -1.0, -1.0, -1.0, 10.0, -1.0, -1.0]


def readable(samples):
    left = [sample for sample in samples if sample >= 0]
    return torch.tensor(left) if left else None


def left_in(batch):
    return 0 if batch is None else len(batch)


def mean_of(values, collate=readable, **options):
    plan = Plan(values, batch_size=3, sampler=InOrder(), collate=collate)
    with Run(None, plan, {}) as run:
        return run.evaluate(lambda batch: {"mean": batch.mean()}, plan, **options)["mean"]


def test_with_weigh_the_mean_is_of_the_samples_that_collate_has_left():
    assert mean_of(VALUES, weigh=left_in) == 4
    assert on_ranks(2, lambda rank: mean_of(VALUES, weigh=left_in)) == [4, 4]
    assert math.isnan(mean_of([-1.0], weigh=left_in))


@pytest.mark.parametrize("values", [VALUES[:6], VALUES[:3] + VALUES[6:]])
def test_without_weigh_dropped_samples_get_a_warning(values):
    with pytest.warns(NotExact, match="only [01] of its 3 samples.*weigh="):
        mean_of(values)


def test_a_collate_that_packs_lists_or_transposes_gets_no_warning():
    assert mean_of([2.0] * 7, lambda samples: torch.tensor([samples])) == 2
    images = Plan([torch.ones(3, 2, 2)] * 7, batch_size=4, collate=list)
    with Run(None, images, {}) as run:
        assert run.evaluate(lambda batch: {"one": batch[0].mean()}, images) == {"one": 1}
    steps = [3, 3, 3, 2, 2, 2]
    assert mean_of(steps, lambda samples: torch.ones(samples[0], len(samples))) == 1
