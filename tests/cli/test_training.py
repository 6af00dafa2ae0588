import re
import signal
from pathlib import Path

import pytest
import torch
import yaml

from paceline import Control
from paceline.cli.demo import digits


def test_the_demo_prints_its_plan_passes_95_percent_and_leaves_nothing(cli, project):
    before = set(project.rglob("*"))
    result = cli("demo")
    assert "1,438 samples: 510 steps" in result.out
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", result.out)[1]) >= 95
    assert set(project.rglob("*")) == before


def test_the_demo_keeps_its_run_where_asked(cli):
    assert cli("demo", "--dir", "kept", "plan.epochs=1").status == 0
    assert Control("kept").status().status == "finished"


def test_the_digits_are_all_there():
    x, y = digits()
    assert (x.shape, x.min(), x.max()) == ((1797, 64), 0, 1)
    assert y.bincount().tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]


def test_the_standard_config_trains_as_written(cli, trained):
    result = cli("train", "job.yaml", "--dir", "runs/a", "plan.epochs=6")
    assert "100 samples: 7 + 4 + 2 + 1 + 1 + 1 = 16 steps" in result.out
    assert "runs/a is finished at step 16" in result.out
    run = trained("runs/a")
    assert run.column("lr")[15] == pytest.approx(0.1 / 25 / 1e4)
    assert list(run.column("val_loss")) == [2, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15]
    assert run.column("val_accuracy")[15] > 0.9
    assert yaml.safe_load(Path("runs/a/config.yaml").read_text())["plan"]["epochs"] == 6


def test_plan_prints_the_plan_and_makes_neither_model_nor_folder(cli):
    result = cli("plan", "job.yaml", "model={_target_: my_code.broken}")
    assert result.out.startswith("100 samples: 7 + 4 + 2 + 1 = 14 steps")
    assert "validate (3/epoch)" in result.out
    assert not Path("runs").exists()


def test_the_folder_is_named_after_the_config_by_default(cli):
    cli("train", "job.yaml")
    assert Control("runs/job").status().next_step == 14


def test_the_seed_alone_decides_a_run(train):
    overrides = "model.dropout=0.2", "plan.transform=my_code.jitter", "validate={transform: null}"
    first = train(*overrides, folder="a")
    torch.rand(3)
    train(*overrides, "run.workers=2", folder="b").assert_equals(first)
    assert train(*overrides, "plan.seed=1", folder="c").rows != first.rows


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_a_signal_gives_its_usual_status_and_the_run_resumes_exactly(cli, train, name):
    def overrides(at):
        call = f"_target_: my_code.signalling, _partial_: true, at: {at}, name: {name}"
        return "loss=null", f"objective={{{call}}}", "model.dropout=0.2", "run.device=cpu"

    assert (
        cli("train", "job.yaml", "--dir", "run", *overrides(9)).status == 128 + signal.Signals[name]
    )
    status = Control("run").status()
    assert (status.status, status.checkpoint) == ("interrupted", 9)
    train(*overrides(99)).assert_equals(train(*overrides(99), folder="unbroken"))


def test_a_finished_run_is_left_as_it_is_and_says_that_the_config_differs(cli, train):
    rows, saved = train().rows, Path("run/config.yaml").read_text()
    again = cli("train", "run/config.yaml", "clip_norm=1")
    assert "differs from the run's own in clip_norm, but the run is finished" in again.err
    assert Control("run").metrics() == rows
    assert Path("run/config.yaml").read_text() == saved


def test_a_longer_plan_is_refused_until_the_run_is_reopened(cli, train):
    train()
    refusal = cli("train", "job.yaml", "--dir", "run", "plan.epochs=6")
    assert refusal.status == 1
    assert "run.reopen=true" in refusal.err
    assert len(train("plan.epochs=6", "run.reopen=true").rows) == 16
    assert "reopen" not in yaml.safe_load(Path("run/config.yaml").read_text())["run"]
    assert "epochs: 4" in Path("run/config-before-step-14.yaml").read_text()


def test_the_saved_config_keeps_the_rate_that_the_run_really_has(train):
    train("scheduler=null")
    with pytest.warns(UserWarning, match="checkpoint's value is used"):
        train("scheduler=null", "optimizer.lr=0.5", "plan.epochs=5", "run.reopen=true")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["optimizer"]["lr"] == 0.1


@pytest.mark.parametrize("change", ["model.hidden=3", "scheduler=null", "precision=fp16"])
def test_a_state_that_no_longer_fits_the_checkpoint_is_refused_in_a_line(cli, train, change):
    train()
    result = cli("train", "run/config.yaml", change)
    assert result.status == 1
    assert result.err.endswith("restore it, or use --restart or another --dir\n")


def test_a_folder_that_holds_something_else_is_left_untouched(cli, project):
    assert "something other" in cli("train", "job.yaml", "--dir", ".").err
    assert not (project / "config.yaml").exists()


def test_rules_stop_a_run_and_keep_its_best_model(train):
    train(
        "rules=[{_target_: paceline.KeepBest, metric: val_loss},"
        " {_target_: paceline.Threshold, metric: val_loss, below: 9, from_epoch: 1}]"
    )
    control = Control("run")
    assert (control.status().status, control.status().next_step) == ("stopped", 9)
    assert "best" in [checkpoint.name for checkpoint in control.checkpoints()]


def test_a_loss_that_is_not_finite_fails_with_its_step(cli):
    rule = "rules={_target_: paceline.RequireFinite}"
    result = cli("train", "job.yaml", "scheduler=null", "optimizer.lr=1e30", rule)
    assert result.status == 1
    assert "at step 1, in epoch 0" in result.err
