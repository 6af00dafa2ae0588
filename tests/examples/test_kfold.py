import os
import runpy
import signal
import statistics
import sys
from pathlib import Path

import pytest

from paceline import Control, Run
from paceline.cli.main import main as paceline

FOLDER = Path(__file__).parents[2] / "examples" / "kfold"
SMALL = ["--folds", "3", "plan.epochs=2", "plan.batch_size=32"]


@pytest.fixture
def cross_validate(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    main = runpy.run_path(str(FOLDER / "cross_validate.py"))["main"]

    def run(folder):
        main([*SMALL, "--dir", str(folder)])
        return capsys.readouterr().out

    return run


def test_the_summary_is_the_mean_and_spread_of_a_run_per_fold(cross_validate, tmp_path):
    summary = cross_validate(tmp_path)
    scores = [Control(run).metrics()[-1]["val_accuracy"] for run in sorted(tmp_path.iterdir())]
    assert len(scores) == 3
    assert min(scores) > 0.85
    assert (
        f"val_accuracy: {statistics.mean(scores):.4f} +- {statistics.stdev(scores):.4f}" in summary
    )


def test_a_signal_in_the_second_fold_changes_nothing(cross_validate, tmp_path, monkeypatch):
    log = Run.log

    def log_and_signal(run, **values):
        log(run, **values)
        if (run.path.name, run.next_step) == ("fold-1", 40):
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "log", log_and_signal)
        with pytest.raises(SystemExit, match="143"):
            cross_validate(tmp_path / "broken")
    assert not (tmp_path / "broken" / "fold-2").exists()
    assert cross_validate(tmp_path / "broken") == cross_validate(tmp_path / "whole")


def test_rotating_folds_validate_partly_every_5_steps_and_fully_each_epoch(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    paceline(["train", str(FOLDER / "rotating.yaml"), "--dir", str(tmp_path), "data.folds=2"])
    rows = Control(tmp_path).metrics()
    assert [row["step"] for row in rows if "quick_loss" in row] == list(range(4, len(rows), 5))
    assert [row["epoch"] for row in rows if "val_loss" in row] == [0, 1, 2, 3]
    assert rows[-1]["val_accuracy"] > 0.9
