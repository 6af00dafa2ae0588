"""`Stretched` under loops that do not step it exactly once in each step."""

import copy

import pytest
import torch

from paceline import Plan, Run, Stretched


def rates(path=None, *, calls=lambda step: 3, end=None, at=2, steps=99):
    """The rate of each update, of a line that falls to 0 after 24 updates in 8 steps."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = Stretched(torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / 24))
    state = dict(optimizer=optimizer, scheduler=scheduler, seen={"rates": []})
    with Run(path, Plan(range(8), batch_size=1), state) as run:
        for step in run.take(steps):
            for _ in range(calls(step.index)):
                state["seen"]["rates"].append(scheduler.get_last_lr()[0])
                optimizer.step()
                scheduler.step()
            if end and step.index == at:
                run.replan(steps=end)
    assert copy.deepcopy(scheduler).get_last_lr() == scheduler.get_last_lr()
    return state["seen"]["rates"]


@pytest.mark.parametrize("end", [4, 5, 16])
def test_a_schedule_that_is_stepped_three_times_a_step_ends_with_the_run(end):
    planned, changed = rates(), rates(end=end)
    assert len(changed) == 3 * end and changed == sorted(changed, reverse=True)
    assert changed[-1] == planned[-1] == pytest.approx(1 / 24)


def test_a_schedule_that_misses_some_steps_resumes_exactly(tmp_path):
    options = dict(calls=lambda step: step % 3, end=13)
    for _ in range(3):
        resumed = rates(tmp_path, steps=5, **options)
    assert resumed == rates(**options)
