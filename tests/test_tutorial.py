"""The tutorial's script and commands, as they are written."""

import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import TESTS, until
from support.docs import blocks
from support.processes import started
from support.reruns import Forked

from paceline import Control
from paceline.cli.main import commands
from paceline.rerun.debug.wording import as_text

PAGE = TESTS.parent / "docs/tutorial.md"
SCRIPT = "\n".join(blocks(PAGE))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def follow(lines):
    for line in lines.splitlines():
        if line == "python train.py":
            assert Forked().train() == 0
        else:
            result = CliRunner().invoke(commands, shlex.split(line)[1:], catch_exceptions=False)
            assert result.exit_code == 0, line


def test_the_slow_run_can_be_steered(tmp_path):
    slow = SCRIPT.replace("run.log(loss=loss)", "import time; time.sleep(0.1)")
    Path("train.py").write_text(slow.partition("assert run.history")[0])
    with started(lambda: Forked()._run(0, None, {}, tmp_path, "output.txt")) as child:
        until(Path("runs/circle/status.json").exists)
        follow(blocks(PAGE, "sh")[0])
        child.result()
    status = Control("runs/circle").status()
    assert (status.status, status.settings) == ("stopped", {"optimizer.lr_scale": 0.5})


def test_debug_finds_the_planted_fault_and_its_advice_cures_the_run():
    (fault,), (shown,), cure = blocks(PAGE, "py"), blocks(PAGE, "console"), blocks(PAGE, "sh")[1]
    Path("train.py").write_text(SCRIPT.replace("plan = Plan", f"{fault}plan = Plan"))
    assert Forked().train() == 1  # its own assertion fails
    report = Forked().debug(run="runs/circle")
    assert shown.partition("\n")[2] in as_text(report)
    assert report["next"] == cure.splitlines()
    follow(cure)
