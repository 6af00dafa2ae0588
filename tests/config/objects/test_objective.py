import sys

import pytest
import torch

import paceline

OBJECTIVE = "loss=null", "objective=my_code.objective"
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def watching(metric):
    return f"rules=[{{_target_: paceline.EarlyStopping, metric: {metric}, mode: min}}]"


def test_a_config_trains_exactly_as_the_script_that_it_stands_for(train):
    run = train("scheduler=null")
    my_code = sys.modules["my_code"]
    torch.manual_seed(0)
    model = my_code.Net(128)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in paceline.Plan(my_code.load(), batch_size=[16, 32, 64, 128], epochs=4).loader():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(dict(run.state["model"]), dict(model.state_dict()), rtol=0, atol=0)
    x, y = my_code.load("test")
    accuracy = (model(x).argmax(1) == y).float().mean().item()
    assert run.rows[-1]["val_accuracy"] == pytest.approx(accuracy)


def test_metrics_take_the_place_of_accuracy(train):
    row = train("metrics={top2: my_code.top2}").rows[-1]
    assert set(row) == {"step", "epoch", "lr", "loss", "top2", "val_loss", "val_top2"}


def test_microbatches_leave_the_result_as_it_was(train):
    whole, parts = train().state, train("run.microbatch_size=5", folder="b").state
    torch.testing.assert_close(parts["model"], whole["model"])


def test_half_precision_saves_its_scaler(train):
    run = train("precision=FP16", "clip_norm=1")
    assert run.state["scaler"]["scale"] > 0
    assert {"skipped", "grad_norm"} <= run.rows[0].keys()


def test_compile_hands_the_loss_to_torch(train, monkeypatch):
    compiled = []

    def record(function, **_):
        compiled.append(function)
        return function

    monkeypatch.setattr(torch, "compile", record)
    train("compile=true")
    assert compiled


@cuda
@pytest.mark.parametrize("setting", ["precision=bf16", "precision=fp16", "compile=true"])
def test_a_config_learns_on_cuda(train, setting):
    weight = "loss.weight={_target_: torch.tensor, data: [1.0, 2.0, 2.0, 2.0]}"
    run = train("run.device=cuda", "plan.batch_size=20", weight, setting)
    assert run.rows[-1]["val_accuracy"] > 0.9


@pytest.mark.parametrize(
    ("overrides", "key", "why"),
    [
        ([watching("val_acc")], "rules.0.metric", "did you mean 'val_accuracy'?"),
        ([watching("val_loss"), "validate=null"], "rules.0.metric", "nothing is validated"),
        ([watching("val_loss"), "validate=99 steps"], "rules.0.metric", "never due in 14 steps"),
        (
            ["scheduler={_target_: torch.optim.lr_scheduler.ReduceLROnPlateau}", "monitor=los"],
            "monitor",
            "did you mean 'loss'?",
        ),
    ],
)
def test_watching_what_will_never_be_logged_is_a_mistake(cli, overrides, key, why):
    assert why in cli("plan", "job.yaml", *overrides).mistakes[key]


def test_an_objectives_names_are_checked_at_the_first_validation(cli, train):
    assert "val_margin" in train(*OBJECTIVE, watching("val_margin")).rows[2]
    result = cli("train", "job.yaml", *OBJECTIVE, watching("val_margn"))
    assert "did you mean 'val_margin'?" in result.err
    assert paceline.Control("runs/job").status().next_step == 2
