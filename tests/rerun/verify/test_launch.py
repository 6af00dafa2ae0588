"""The command itself, with real starts."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

# Two ranks that meet in a file of a fixed name. They are forked, to import torch only once.
RANKS = """
import os, torch, torch.distributed as dist
from paceline import Plan, Run
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
rank = int(os.fork() == 0)
dist.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)
total, mine = 0, {}
with Run("own", Plan(torch.arange(8), batch_size=2), dict(mine=mine)) as run:
    for step in run:
        mine["total"] = total = total + rank
"""

ONE_STEP = """
import paceline
with paceline.Run("own", paceline.Plan([1, 2], batch_size=2), {}) as run:
    list(run)
open("after-the-block", "w")
"""


def words(result):
    return " ".join(result.out.split())


def test_the_rank_that_differs_is_named(cli):
    Path("ranks.py").write_text(RANKS)
    result = cli("verify", "--steps", 2, "--", sys.executable, "-m", "ranks")
    assert result.status == 1
    assert "at step 1, on rank 1. Run: resumed at step 1" in words(result)
    assert "state['mine']['total'] is 1, not 2" in result.out


def test_an_exact_script_exits_0_and_its_folder_is_left_alone(cli):
    Path("own").mkdir()
    Path("own/run.json").write_text("not even a run")
    result = cli("verify", "--", sys.executable, "-c", ONE_STEP)
    assert result.status == 0 and "no resume could be checked" in words(result)
    assert os.listdir("own") == ["run.json"] and not os.path.exists("after-the-block")


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("print('mine\\x1b[2J'); 1 / 0", "failed with exit status 1. Its output: | mine\\x1b[2J"),
        ("input('Which GPU?')", "asked for input. It gets none here."),
        ("print('mine')", "never iterated over a paceline Run."),
    ],
)
def test_a_script_that_gives_nothing_to_compare_is_reported_with_its_output(cli, code, said):
    result = cli("verify", sys.executable, "-c", code)
    assert result.status == 1
    assert f"NOT CHECKED: the script {said}" in words(result) and "Its output:" in result.out


def test_a_script_that_hangs_is_ended(cli):
    before = psutil.Process().children()
    result = cli("verify", "--timeout", 0.2, "--", sys.executable, "-c", "while True: pass")
    assert result.status == 1 and "hung" in result.out and "--timeout" in result.out
    assert psutil.Process().children() == before


def test_a_command_that_does_not_exist_is_one_line(cli):
    result = cli("verify", "--", "train.py")
    assert result.status == 1
    assert result.err.startswith("paceline: train.py is not a program; give the whole command")


def test_a_script_that_hangs_is_ended_where_there_are_no_process_groups(cli, monkeypatch):
    monkeypatch.delattr(os, "killpg")  # as on Windows
    monkeypatch.delattr(signal, "SIGKILL")
    monkeypatch.setattr(subprocess.Popen, "kill", subprocess.Popen.terminate)
    test_a_script_that_hangs_is_ended(cli)
