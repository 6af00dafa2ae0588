"""The command itself, with real starts."""

import io
import json
import sys
from pathlib import Path

import pytest
import torch
from support import output_of

from paceline import Plan, Run

SCRIPT = """
import torch, paceline
data = torch.ones(8)
data[5] = 0
with paceline.Run("run", paceline.Plan(data, batch_size=2, sampler=paceline.InOrder()), {}) as run:
    for step in run:
        run.log(loss=step.batch.log().sum())
"""


@pytest.fixture
def short_run():
    with Run("run", Plan(torch.ones(4), batch_size=2), {}, progress=False) as run:
        for step in run:
            run.log(loss=1 / step.batch.sub(1).sum())


def test_the_recorded_command_is_run_only_after_a_yes(cli, monkeypatch):
    Path("train.py").write_text(SCRIPT)
    output_of("train.py")
    monkeypatch.setattr(sys, "stdin", io.StringIO(""))
    refused = cli("debug", "run")
    assert refused.status == 1 and "train.py" in refused.err and "nothing was run" in refused.err
    assert not Path("run/debug").exists()
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    report = json.loads(cli("debug", "run", "--json").out, parse_constant=pytest.fail)
    assert (report["step"], report["samples"], report["repeats"]) == (2, [5], True)
    assert (report["origin"]["op"], report["origin"]["line"]) == ("log", 7)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--step", "9"], "has no step 9; its last is 1"),
        (["--step", "5-2"], "not a step, or a rising range"),
        (["--", "train.py"], "train.py is not a program"),
        (["--", sys.executable, "-c", "print('mine')"], "never iterated over the Run of run"),
    ],
)
def test_a_mistake_is_named(cli, short_run, words, said):
    result = cli("debug", "run", *words)
    assert result.status and said in f"{result.err}{result.status}"
