import csv
import io
import json
import math
import sys
import threading
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from support import python, until

from paceline import Control, Plan, Run
from paceline.cli import steering


@pytest.fixture
def live():
    """A run in the folder "live", which goes on until the test is over."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    plan = Plan(torch.arange(10**6), batch_size=1)
    run, over = Run("live", plan, {"optimizer": optimizer}, progress=False), threading.Event()

    def loop():
        with run:
            for _ in run:
                run.knob("mode", "easy")
                run.knob("depth", 1)
                run.knob("mix", False)
                run.log(**{"loss": math.nan, "\x1b[31m[red]": math.inf})
                if over.wait(0.002):
                    run.stop()

    thread = threading.Thread(target=loop)
    thread.start()
    until(lambda: Path("live/status.json").exists() and Control("live").status().knobs)
    yield Control("live")
    over.set()
    if run.status == "paused":
        Control("live").stop()
    thread.join()


def test_a_live_run_is_paused_saved_resumed_and_stopped(cli, live):
    step = int(cli("pause", "live").out.removeprefix("paused at step "))
    assert cli("status", "live").out.startswith(f"paused at step {step} of 1000000, epoch 0")
    assert cli("snapshot", "live", "mine").out == f"saved at step {step}\n"
    assert [(each.name, each.step) for each in live.checkpoints()] == [("mine", step)]
    assert cli("resume", "live").out == f"resumed at step {step}\n"
    assert cli("stop", "live").out == f"stopped at step {live.status().next_step}\n"
    refusal = cli("pause", "live")
    assert refusal.status == 1
    assert "not running" in refusal.err


def test_status_says_which_settings_are_hidden_or_lifted_and_rounds_none(cli):
    groups = [{"params": [torch.zeros(1, requires_grad=True)]} for _ in range(2)]
    with Run("a", Plan(range(4), batch_size=1), {"opt": torch.optim.SGD(groups, 0.1)}) as run:
        run.set(**{"opt.lr_scale": 0.5, "opt.0.lr": 0.0123456789, "opt.1.lr_scale": None})
    assert (
        "opt.lr_scale=0.5 (ignored for opt.0 while lr is set)  opt.0.lr=0.0123456789  "
        "opt.1.lr_scale=None (this group is exempt)"
    ) in cli("status", "a").out


def test_a_fresh_fork_says_that_it_has_not_been_started(cli):
    with Run("a", Plan(range(4), batch_size=1), {}, checkpoint="2 steps") as run:
        list(run)
    cli("fork", "a", "b", "--step", "2")
    assert "has not been started yet" in cli("status", "b").out
    assert "run its script, which starts at step 2" in cli("pause", "b").err


def test_set_reads_each_value_as_its_setting_needs(cli, live):
    assert cli("set", "live", "lr=1e-3", "mode=007", "depth=3", "mix=True").status == 0
    assert live.status().settings == {"optimizer.lr": 1e-3, "mode": "007", "depth": 3, "mix": True}
    cli("set", "live", "lr=None", "mode=null")
    assert live.status().settings == {"depth": 3, "mix": True}


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        (["lr"], "is not KEY=VALUE"),
        (["lr=1", "lr=2"], "given twice"),
        (["lr=0,5"], "must be a finite number"),
        (["depth=2", "lr=nan"], "must be a finite number"),
        (["dept=2"], "did you mean 'depth'?"),
    ],
)
def test_a_senseless_setting_is_refused_and_changes_nothing(cli, live, settings, why):
    result = cli("set", "live", *settings)
    assert result.status != 0
    assert why in result.err
    assert live.status().settings == {}


def test_status_is_strict_json_or_plain_text(cli, live):
    live.pause()
    status = json.loads(cli("status", "live", "--json").out, parse_constant=pytest.fail)
    assert status["metrics"] == {"loss": "NaN", "\x1b[31m[red]": "Infinity"}
    assert status["status"] == "paused"
    assert "loss=nan  \\x1b[31m[red]=inf" in cli("status", "live").out


def test_status_tells_a_long_step_from_a_dead_run(cli, monkeypatch):
    with Run("slow", Plan(torch.arange(9), batch_size=1), {}), monkeypatch.context() as patch:
        report = Path("slow/status.json").read_text()
        later = time.time() + 100
        patch.setattr(time, "time", lambda: later)
        assert "alive but silent for 0:01:4" in cli("status", "slow").out
    Path("slow/status.json").write_text(report)  # what a killed process leaves behind
    assert cli("status", "slow").out.startswith("dead at step 0 of 9")


def test_a_steered_and_killed_run_is_replayed_and_forked_bit_for_bit(cli, trained, monkeypatch):
    arguments = "job.yaml", "run.device=cpu", "run.keep=null", "run.checkpoint=50 steps"
    arguments += "plan={epochs: 4, batch_size: 2}", "plan.transform=my_code.slowly"
    arguments += ("validate={every: 3/epoch, transform: null}",)
    with python("-m", "paceline", "train", *arguments, "--dir", "a") as process:
        until(lambda: Path("a/config.yaml").exists() and Control("a").status().next_step)
        step = Control("a").pause()
        assert cli("set", "a", "lr=0.25").out == f"set lr=0.25 at step {step}\n"
        process.kill()
    monkeypatch.setenv("HURRY", "1")
    cli("train", "a/config.yaml")
    parent = trained("a")
    assert parent.column("lr")[199] == 0.25

    assert "paceline train b/config.yaml" in cli("replay", "a", "b").out
    assert "deep/c will start at step 150" in cli("fork", "a", "deep/c", "--step", 170).out
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    monkeypatch.setattr(sys, "path", sys.path[1:])
    del sys.modules["my_code"]
    for folder in ("../b", "../deep/c"):
        assert cli("train", f"{folder}/config.yaml", "--dir", folder).status == 0
        trained(folder).assert_equals(trained("../a"))


def test_export_writes_csv_to_standard_output_or_a_file(cli, train):
    rows = train().rows
    table = list(csv.DictReader(io.StringIO(cli("export", "run").out)))
    assert [float(row["loss"]) for row in table] == [row["loss"] for row in rows]
    cli("export", "run", "-o", "out.csv")
    assert Path("out.csv").read_bytes() == Path("run/metrics.csv").read_bytes()


def test_export_spells_control_characters_out_on_a_terminal(cli, live, monkeypatch):
    live.pause()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli("export", "live").out.startswith("step,epoch,loss,\\x1b[31m[red]\n0,0,nan,inf\n")


def test_a_failed_export_leaves_the_old_file(cli):
    Path("out.csv").write_text("old")
    assert cli("export", "nowhere", "-o", "out.csv").status == 1
    assert Path("out.csv").read_text() == "old"


def test_an_export_does_not_overwrite_the_log_that_it_reads(cli, train):
    rows = train().rows
    assert "the run's own files" in cli("export", "run", "-o", "run/metrics.jsonl").err
    assert Control("run").metrics() == rows
    assert cli("export", "run", "-o", "run/metrics.csv").status == 0


def test_ui_serves_on_loopback_by_default(cli, monkeypatch):
    serve = Mock()
    monkeypatch.setattr(pytest.importorskip("paceline.dashboard.server"), "serve", serve)
    cli("ui", "runs", "--port", 0)
    serve.assert_called_once_with(Path("runs"), host="127.0.0.1", port=0)


def test_ui_names_the_extra_that_it_needs(cli, monkeypatch):
    monkeypatch.setattr(steering, "find_spec", lambda name: None)
    assert "pip install 'starlette>=" in cli("ui", ".").err
