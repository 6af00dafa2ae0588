"""The tutorials' commands, as they are written."""

import csv
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import TESTS, until
from support.docs import blocks
from support.processes import started

from paceline import Control

DOCS = TESTS.parent / "docs"


def words(line):
    return shlex.split(line.removeprefix("$ "))[1:]


def test_the_sweep_leads_to_a_test_score_and_predictions(cli, monkeypatch):
    page = DOCS / "sweep.md"
    monkeypatch.delitem(sys.modules, "digits", raising=False)
    for name, language in (("digits.py", "python"), ("digits.yaml", "yaml")):
        Path(name).write_text(*blocks(page, language))
    # The shell expands the loop, and this process, which has imported torch, runs the commands.
    loop = 'paceline() { echo paceline "$@"; }\n' + blocks(page, "sh")[0]
    commands = subprocess.check_output(["sh", "-c", loop], text=True).splitlines()
    assert [cli(*words(line)).status for line in commands] == [0] * 8

    (compare, header, best, *_), (test, score) = map(str.splitlines, blocks(page, "console"))
    table = cli(*words(compare)).out.splitlines()
    assert (len(table), table[0], table[1].split()[0]) == (9, header, best.split()[0])
    accuracy = float(cli(*words(test)).out.rpartition("=")[2])
    assert accuracy == pytest.approx(float(score.rpartition("=")[2]), abs=0.011)
    rows = list(csv.DictReader(Path("predictions.csv").read_text().splitlines()))
    right = sum(row["prediction"] == row["target"] for row in rows)
    assert len(rows) == 297 and right / 297 == pytest.approx(accuracy, abs=1e-4)


def test_the_first_tutorials_run_lives_long_enough_to_be_steered(cli, project):
    page = DOCS / "tutorial.md"
    script = "\n".join([*blocks(page)[:2], "from paceline import Run, fit", *blocks(page, "py")])

    with started(lambda: os.chdir(project) or exec(script, {})) as child:
        until(Path("runs/slow/status.json").exists)
        for line in blocks(page, "sh")[-1].splitlines():
            assert cli(*words(line)).status == 0, line
        child.result()
    status = Control("runs/slow").status()
    assert (status.status, status.settings) == ("stopped", {"optimizer.lr_scale": 0.5})
