"""The commands of the sweep in the manual, as they are written."""

import csv
import shlex
import sys
from pathlib import Path

import pytest
from support import TESTS
from support.docs import blocks, commands

DOCS = TESTS.parent / "docs"


def words(line):
    return shlex.split(line.removeprefix("$ "))[1:]


def test_the_sweep_leads_to_a_test_score_and_predictions(cli, monkeypatch):
    page = DOCS / "experiments.md"
    monkeypatch.delitem(sys.modules, "digits", raising=False)
    for name, language in (("digits.py", "python"), ("digits.yaml", "yaml")):
        Path(name).write_text(blocks(page, language)[0])
    assert [cli(*command).status for command in commands(*blocks(page, "sh"))] == [0] * 4

    (compare, header, best, *_), (test, score) = map(str.splitlines, blocks(page, "console"))
    table = cli(*words(compare)).out.splitlines()
    assert (len(table), table[0], table[1].split()[0]) == (5, header, best.split()[0])
    accuracy = float(cli(*words(test)).out.rpartition("=")[2])
    assert accuracy == pytest.approx(float(score.rpartition("=")[2]), abs=0.011)
    rows = list(csv.DictReader(Path("predictions.csv").read_text().splitlines()))
    right = sum(row["prediction"] == row["target"] for row in rows)
    assert len(rows) == 297 and right / 297 == pytest.approx(accuracy, abs=1e-4)
