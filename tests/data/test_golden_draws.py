"""Stored runs resume with these very numbers. A change here breaks every run that exists."""

import random

import numpy as np
import pytest
import torch

from paceline import Plan, Run, Stream

OPTIONS = dict(batch_size=2, epochs=2, seed=7)


def draws(*_):
    """One number from each of the global generators: torch's, NumPy's and Python's."""
    return [torch.randint(10**9, ()).item(), int(np.random.randint(10**9)), random.randrange(10**9)]


class BySample:
    __getitem__ = draws

    def __len__(self):
        return 4


class ByBatch(BySample):
    def __getitems__(self, indices):
        return [draws() for _ in indices]


IN_A_SAMPLE = [[210872449, 467489051, 23660671], [552754265, 650991318, 172170455]]
LAST_BATCHES = {
    "__getitem__": (dict(data=BySample(), collate=list), IN_A_SAMPLE),
    "transform": (dict(data=range(4), transform=draws, collate=list), IN_A_SAMPLE),
    "collate": (dict(data=range(4), collate=draws), [349555180, 387369305, 327017077]),
    "__getitems__": (
        dict(data=ByBatch(), collate=list),
        [[227226834, 169261262, 302301950], [518754142, 752998331, 943125081]],
    ),
    "a stream's factory": (
        dict(data=Stream(lambda epoch: map(draws, range(4)), 4), collate=list),
        [[520867747, 312701911, 986864778], [131891289, 824430067, 396828335]],
    ),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("place", LAST_BATCHES)
def test_code_that_makes_a_batch_draws_the_same_numbers_in_every_release(place, workers):
    arguments, expected = LAST_BATCHES[place]
    assert list(Plan(**arguments, **OPTIONS).loader(workers=workers))[3] == expected


def test_a_steps_body_draws_the_same_numbers_in_every_release():
    with Run(None, Plan(range(4), **OPTIONS), {}) as run:
        assert [draws() for _ in run][3] == [702780742, 508831616, 692646797]


def test_an_evaluation_draws_the_same_numbers_in_every_release():
    plan, drawn = Plan(range(4), **OPTIONS), []

    def score(batch):
        drawn.append(draws())
        return {}

    with Run(None, plan, {}) as run:
        run.evaluate(score, plan, epoch=1)
    assert drawn[1] == [332499116, 105993882, 221791124]
