from support.resuming import assert_resumes
from support.training import make_plan, make_state, on_step, train, update

import paceline
from paceline import Run


def switch(run, step):
    model = run.state["model"]
    if step.index == 1:
        model[0].requires_grad_(False)
        model[1].eval()
    if step.index == 5:
        model.train().requires_grad_()
    update(run, step)


def test_what_the_loop_froze_or_put_in_eval_mode_stays_so(tmp_path):
    assert_resumes(tmp_path, make_state, switch)


def test_what_the_script_sets_before_the_run_is_its_own_to_edit(tmp_path):
    state = make_state(make_plan())
    state["model"][4].requires_grad_(False)
    train(tmp_path, on_step(1, lambda run: run.state["model"][1].eval()), 3, state=state)
    model = (state := make_state(make_plan()))["model"]
    model[3].eval()
    with Run(tmp_path, make_plan(), state):
        assert model[4].weight.requires_grad
        assert [layer.training for layer in model] == [True, False, True, False, True]


def test_loading_for_inference_leaves_the_mode_alone(tmp_path):
    state = make_state(make_plan())
    state["model"].eval()
    train(tmp_path, on_step(1, lambda run: run.state["model"].train()), 3, state=state)
    paceline.load(tmp_path, {"model": state["model"].eval()})
    assert not any(module.training for module in state["model"].modules())


def test_going_back_undoes_later_switches_and_entries(tmp_path):
    model = (state := make_state(make_plan()))["model"]
    with Run(tmp_path, make_plan(), state, rebuild=lambda step: None) as run:
        run.snapshot()
        for step in run.take(3):
            switch(run, step)
        state["later"] = {}
        run.rewind(0)
        assert model[0].weight.requires_grad and model[1].training and "later" not in state
