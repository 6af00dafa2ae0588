import pytest
import torch
from support import same
from support.training import make_plan, make_state, on_step, train
from torch import nn

import paceline
from paceline import Run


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
