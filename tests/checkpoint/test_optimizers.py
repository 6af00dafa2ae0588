from copy import deepcopy
from functools import partial
from itertools import permutations

import pytest
import torch
from support import same
from support.resuming import assert_resumes
from support.training import make_plan, make_state
from torch import optim
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler

from paceline import Run


def in_dtype(dtype, kind, plan):
    model = make_state(plan)["model"].to(dtype)
    return dict(model=model, optimizer=kind(model.parameters(), lr=0.01))


def body(run, step):
    model, optimizer = run.state["model"], run.state["optimizer"]
    x, y = step.batch
    optimizer.zero_grad()
    cross_entropy(model(x.to(model[0].weight.dtype)), y).backward()
    optimizer.step()


@pytest.mark.parametrize("kind", [optim.Adafactor, optim.NAdam, optim.ASGD, optim.AdamW])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_an_optimizers_state_keeps_its_own_dtype(tmp_path, kind, dtype):
    assert_resumes(tmp_path, partial(in_dtype, dtype, kind), body)


def test_the_state_follows_a_model_that_the_script_has_given_another_dtype(tmp_path):
    for dtype in (torch.float32, torch.bfloat16):
        state = in_dtype(dtype, optim.AdamW, make_plan())
        with Run(tmp_path, make_plan(), state) as run:
            for step in run.take(2):
                body(run, step)
    assert state["optimizer"].state_dict()["state"][0]["exp_avg"].dtype == torch.bfloat16


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, after):
        self.after = after
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [0.01]
        self.after.step()
        return self.after.get_last_lr()


def test_a_scheduler_that_holds_another_resumes(tmp_path):
    def make(plan):
        state = in_dtype(torch.float32, optim.SGD, plan)
        after = lr_scheduler.StepLR(state["optimizer"], 3)
        return state | {"scheduler": WarmUp(state["optimizer"], after)}

    state = assert_resumes(tmp_path, make)
    assert state["scheduler"].after.optimizer is state["optimizer"]


def test_a_tensor_that_the_script_gave_as_a_hyperparameter_stays_in_use(tmp_path):
    def make(plan):
        model, held = make_state(plan)["model"], [torch.tensor(n) for n in (0.01, 0.9, 0.99)]
        optimizer = optim.Adam(model.parameters(), lr=held[0], betas=tuple(held[1:]))
        optimizer.held = held
        return dict(model=model, optimizer=optimizer)

    def decaying(run, step):
        body(run, step)
        for tensor in run.state["optimizer"].held:
            tensor.mul_(0.9)

    assert_resumes(tmp_path, make, decaying)


def test_a_longer_schedule_starts_from_the_scripts_tensor_rate(tmp_path):
    def last_rate(path, epochs, steps):
        plan, model = make_plan(epochs=epochs, batch_size=10), torch.nn.Linear(1, 1)
        optimizer = optim.SGD(model.parameters(), lr=torch.tensor(0.1))
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, plan.total_steps)
        with Run(path, plan, dict(optimizer=optimizer, scheduler=scheduler), reopen=True) as run:
            for _ in run.take(steps):
                optimizer.step()
                scheduler.step()
        return float(optimizer.param_groups[0]["lr"])

    last_rate(tmp_path, 2, 4)
    assert last_rate(tmp_path, 4, 1) == last_rate(None, 4, 5)


def adam_on(order, plan):
    model = make_state(plan)["model"]
    named = dict(model.named_parameters())
    groups = [{"params": [(name, named[name]) for name in group]} for group in order]
    return dict(model=model, optimizer=optim.Adam(groups, lr=0.01))


def test_each_parameter_gets_its_own_moments_in_whatever_order_it_is_given(tmp_path):
    orders = permutations(["1.bias", "0.bias", "1.weight", "4.weight"])
    state = assert_resumes(tmp_path, lambda plan: adam_on([next(orders), ["4.bias"]], plan), body)
    own = state["optimizer"].state_dict()
    assert own["param_groups"][0]["param_names"] == ["1.bias", "1.weight", "4.weight", "0.bias"]
    saved = torch.load(tmp_path / "checkpoints/step-000012/state.pt")
    state["optimizer"].load_state_dict(saved["optimizer"])
    torch.testing.assert_close(
        state["optimizer"].state_dict()["state"], own["state"], rtol=0, atol=0
    )


@pytest.mark.parametrize("order", [[["1.bias"], ["0.bias"]], [["1.weight"], ["1.bias"]]])
def test_an_optimizer_with_other_groups_is_refused_by_name(tmp_path, order):
    with Run(tmp_path, make_plan(), adam_on([["0.bias"], ["1.bias"]], make_plan())):
        pass
    with pytest.raises(ValueError, match=r"model\.0\.bias was in parameter group 0 of"):
        Run(tmp_path, make_plan(), adam_on(order, make_plan())).__enter__()


def test_a_rewind_keeps_the_memory_of_moments_and_gradients(tmp_path):
    state = in_dtype(torch.float32, optim.Adam, make_plan())
    weight = state["model"][0].weight
    with Run(tmp_path, make_plan(), state, checkpoint="2 steps") as run:
        for step in run.take(3):
            body(run, step)
            if step.index == 1:
                expected = deepcopy(state["optimizer"].state[weight])
        held = state["optimizer"].state[weight] | {"grad": weight.grad}
        run.rewind(2)
        now = state["optimizer"].state[weight] | {"grad": weight.grad}
        assert all(now[key] is held[key] for key in held)
        assert same(held, expected | {"grad": torch.zeros_like(weight)})
