from copy import deepcopy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import same
from support.training import X, make_plan, make_state, on_step, train, update
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import paceline
from paceline import Run
from paceline.checkpoint.copies import StateCopy
from paceline.checkpoint.exporting import export_weights


def test_a_new_optimizer_in_the_live_state_is_the_one_saved(tmp_path):
    def renew(run):
        run.state["optimizer"] = torch.optim.AdamW(
            run.state["model"].parameters(), betas=(0.5, 0.9)
        )

    train(tmp_path / "a", on_step(3, renew), steps=4)
    state = make_state(make_plan())
    paceline.load(tmp_path / "a", state)
    assert state["optimizer"].param_groups[0]["betas"] == (0.5, 0.9)


@pytest.mark.parametrize(
    "names", [["model", "optimizer"], ["model", "optimizer", "scheduler", "x"]]
)
def test_a_state_with_other_entries_is_refused(tmp_path, names):
    train(tmp_path, steps=2)
    state = make_state(make_plan())
    with pytest.raises(KeyError, match=r"'scheduler', which the state lacks|state has 'x'"):
        train(tmp_path, state={name: state.get(name, {}) for name in names})


def test_weights_load_without_paceline_and_whether_or_not_they_were_wrapped(tmp_path):
    def wrapped(model):
        model[0] = torch.compile(model[0], backend="eager")
        return torch.compile(nn.DataParallel(model), backend="eager")

    plain, dressed = make_state(make_plan()), make_state(make_plan(), wrapped)
    weights, _ = train(tmp_path / "plain")
    paceline.load(tmp_path / "plain", {"model": dressed["model"]})
    with Run(tmp_path / "dressed", make_plan(), dressed):
        pass
    saved = torch.load(tmp_path / "dressed/checkpoints/step-000000/state.pt", weights_only=True)
    plain["model"].load_state_dict(saved["model"])
    assert same(dict(plain["model"].state_dict()), weights)


def test_a_layer_that_the_script_has_widened_is_named_with_what_to_do(tmp_path):
    with Run(tmp_path, make_plan(), {"model": nn.Sequential(nn.Linear(2, 3))}):
        pass
    message = r"^[^\n]*0\.weight had the shape \(3, 2\), and now has \(5, 2\)\. Make the model as"
    with pytest.raises(ValueError, match=message):
        Run(tmp_path, make_plan(), {"model": nn.Sequential(nn.Linear(2, 5))}).__enter__()


def test_an_averaged_model_equals_an_average_that_is_kept_by_hand(tmp_path):
    average = None
    for _ in range(3):
        state = make_state(make_plan())
        state["ema"] = AveragedModel(state["model"], multi_avg_fn=get_ema_multi_avg_fn(0.75))
        with Run(tmp_path, make_plan(), state) as run:
            for step in run.take(3):
                update(run, step)
                state["ema"].update_parameters(state["model"])
                now = state["model"][0].weight.detach().clone()
                average = now if average is None else average.lerp(now, 0.25)
    assert same(state["ema"].module[0].weight.detach(), average) and state["ema"].n_averaged == 9
    file = tmp_path / "out/a.safetensors"
    assert "also has 'ema'" in export_weights(tmp_path, file)
    export_weights(tmp_path, file, entry="ema")
    state["model"].load_state_dict(load_file(file))
    assert same(state["model"][0].weight.detach(), average)


def test_a_copy_of_the_state_makes_the_same_step_again_and_again():
    def step_once():
        seen.append(rng.random())
        state["model"](X).sum().backward()
        state["optimizer"].step(), state["scheduler"].step(), state["model"].eval()
        state["added"], table[0] = {}, table[0] + 1
        return deepcopy([dict(state["model"].state_dict()), seen, table, list(state)])

    seen, rng, table = [], np.random.default_rng(0), np.zeros(2)
    state = make_state(make_plan()) | {"mine": {"seen": seen, "table": table}, "rng": rng}
    for _ in range(2):  # with no moments or gradients, and then with both
        copy, results = StateCopy(state), []
        for _ in range(3):
            copy.restore()
            torch.manual_seed(0)
            results.append(step_once())
        assert same(results[0], results[1]) and same(results[0], results[2])
    assert len(seen) == table[0] == 2
