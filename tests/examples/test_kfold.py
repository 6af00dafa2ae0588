import csv
import os
import shutil
import signal
import statistics
from itertools import groupby
from pathlib import Path

import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import TESTS
from support.command_line import cli, project  # noqa: F401
from support.docs import commands
from support.processes import started

from paceline import Control, Run
from paceline.cli.main import main

FOLDER = TESTS.parent / "examples" / "kfold"


def killed_at(step, command, folder):
    os.chdir(folder)
    log = Run.log

    def log_or_die(run, **values):
        if run.next_step == step:
            os.kill(os.getpid(), signal.SIGKILL)
        log(run, **values)

    Run.log = log_or_die
    main(command)


def test_the_study_gives_scikit_learns_auroc_and_the_same_table_after_a_kill(cli, project):  # noqa: F811
    small = "plan={epochs: 2, batch_size: 600}", "run.checkpoint=epoch"
    *runs, compare, test = commands('. "$0"', FOLDER / "study.sh", *small)
    assert [cli(*command).status for command in runs] == [0] * 30
    ranking, table = cli(*compare), cli(*test)
    assert (ranking.err, table.err) == ("", "") and Path("study.png").stat().st_size

    text = Path("out-of-fold.csv").read_text()
    rows, scores = list(csv.DictReader(text.splitlines())), {"8": [], "128": []}
    assert [int(row["index"]) for row in rows] == list(range(1373)) * 6
    for name, own in groupby(sorted(rows, key=lambda row: row["run"]), lambda row: row["run"]):
        own = list(own)
        chances = torch.tensor([[float(r[f"output_{n}"]) for n in range(10)] for r in own]).softmax(
            1
        )
        auroc = roc_auc_score([int(row["target"]) for row in own], chances, multi_class="ovr")
        assert Control(f"runs/study/{name}").metrics()[-1]["val_auroc"] == pytest.approx(auroc)
        scores[own[0]["model.hidden"]].append(auroc)
    for line in table.out.splitlines()[2:]:
        hidden, *_, mean, std, n = map(str.strip, line.strip("|").split("|"))
        expected = statistics.mean(scores[hidden]), statistics.stdev(scores[hidden]), 15
        assert (float(mean), float(std), int(n)) == pytest.approx(expected, abs=1e-5)

    shutil.rmtree("runs/study/h8-f0-s1")
    with started(lambda: killed_at(3, runs[1], project)) as child:
        assert child.exit_code() == -signal.SIGKILL
    assert "h8-f0-s1 is unfinished" in cli(*compare).err
    assert [cli(*command).status for command in runs[:2]] == [0, 0]
    assert (cli(*compare), cli(*test)) == (ranking, table)
    assert Path("out-of-fold.csv").read_text() == text


def test_rotating_folds_validate_partly_every_5_steps_and_fully_each_epoch(cli):  # noqa: F811
    assert cli("train", FOLDER / "rotating.yaml", "data.folds.n_splits=2").status == 0
    rows = Control("runs/rotating").metrics()
    assert [row["step"] for row in rows if "quick_loss" in row] == list(range(4, len(rows), 5))
    assert [row["epoch"] for row in rows if "val_loss" in row] == [0, 1, 2, 3]
    assert rows[-1]["val_accuracy"] > 0.9
