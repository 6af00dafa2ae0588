from copy import deepcopy

import pytest
import torch
from support.resuming import assert_resumes
from support.training import X, make_plan, make_state
from torch import nn, optim
from torch.nn.functional import cross_entropy

from paceline import NotExact, Run


def add_group(state):
    state["optimizer"].add_param_group({"params": nn.Parameter(torch.ones(2))})


def widen(state):
    state["model"][4] = nn.Linear(16, 5)
    state["optimizer"] = optim.AdamW(state["model"].parameters())


def add_entry(state):
    state["teacher"] = deepcopy(state["model"]).eval()


def other_class(state):
    state["optimizer"] = optim.SGD(state["model"].parameters())


def make(plan):
    model = make_state(plan)["model"]
    return dict(model=model, optimizer=optim.AdamW(model.parameters()), mine={"seen": []})


def growing(grow):
    def body(run, step):
        state, (x, y) = run.state, step.batch
        if step.index == 4:
            grow(state)
        cross_entropy(state["model"](x), y).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        if "teacher" in state:
            run.log(teacher=state["teacher"](x)[0, 0])

    return body


CHANGES = {
    add_group: r"param_groups\[1\] is new",
    widen: r"model.4.weight was float32 of shape \(3, 16\) and is now float32 of shape \(5, 16\)",
    add_entry: r"state\['teacher'\] is new",
    other_class: "was AdamW and is now SGD",
}


@pytest.mark.parametrize("grow", CHANGES)
def test_a_state_that_grows_resumes_exactly_through_rebuild(tmp_path, grow):
    calls = []

    def rebuild(state, step):
        calls.append(step)
        if step > 4:
            grow(state)

    assert_resumes(tmp_path, make, growing(grow), (4, 1, 3), rebuild)
    assert calls == [4, 5, 8]


@pytest.mark.parametrize("grow", CHANGES)
def test_without_rebuild_the_first_save_warns_and_the_resume_names_it(tmp_path, grow):
    run = Run(tmp_path, make_plan(), make(make_plan()), checkpoint="2 steps")
    with pytest.warns(NotExact, match=f"step 6 .*{CHANGES[grow]}.*rebuild=") as caught, run:
        for step in run:
            growing(grow)(run, step)
    assert len(caught) == 1
    with pytest.raises((KeyError, RuntimeError, ValueError)) as error:
        Run(tmp_path, make_plan(), make(make_plan())).__enter__()
    assert "rebuild=" in str(error.value)


def test_growing_dicts_resized_observers_and_a_like_optimizer_need_no_rebuild(tmp_path):
    from torch.ao.quantization import PerChannelMinMaxObserver

    def grow(state):
        state["optimizer"] = optim.AdamW(state["model"].parameters())
        state["mine"] |= {"seen": [1, 2], "more": torch.ones(3)}
        state["observer"](X)

    assert_resumes(
        tmp_path, lambda plan: make(plan) | {"observer": PerChannelMinMaxObserver()}, growing(grow)
    )
