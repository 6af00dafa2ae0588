import pytest
import torch
from support.processes import on_ranks

from paceline import Plan, Run


def draws(path, plan, count=99, **options):
    with Run(path, plan, {}, **options) as run:
        return [(step.batch, step.weight, torch.rand(()).item()) for step in run.take(count)]


def test_steps_with_no_data_are_seeded_and_resume_and_can_be_extended(tmp_path):
    plan, whole = Plan(None, steps=4, seed=3), draws(None, Plan(None, steps=7, seed=3))
    assert (str(plan), list(plan.loader())) == ("no data: 4 steps", [None] * 4)
    assert {step[:2] for step in whole} == {(None, 1.0)} and len(set(whole)) == 7
    parts = draws(tmp_path, plan, 3) + draws(tmp_path, plan, workers=1, microbatch_size=2)
    assert parts + draws(tmp_path, Plan(None, steps=7, seed=3), reopen=True) == whole
    assert draws(None, plan.replan(2, steps=7)) == whole


def test_every_rank_makes_each_step_with_the_same_weight_and_its_own_draws():
    first, second = on_ranks(2, lambda rank: draws(None, Plan(None, steps=2)))
    assert {step[:2] for step in first + second} == {(None, 1.0)} and len({*first, *second}) == 4


@pytest.mark.parametrize(
    "options", [{}, dict(batch_size=32, epochs=3), dict(steps=3, batch_size=2)]
)
def test_data_that_is_none_by_mistake_is_refused(options):
    with pytest.raises(TypeError, match=r"the data is None.*Plan\(None, steps="):
        Plan(None, **options)


def test_there_is_nothing_to_skip_or_to_resize():
    with Run(None, Plan(None, steps=3), {}) as run:
        for change in (lambda: run.skip(steps=[1]), lambda: run.replan(batch_size=2)):
            with pytest.raises(ValueError, match="the plan has no data"):
                change()
