import math
import time

import pytest
import torch

import paceline
from paceline import (
    Control,
    EarlyStopping,
    KeepBest,
    Plan,
    RequireFinite,
    Run,
    Threshold,
    TimeLimit,
)


def follow(path, values, *rules, stretch=99, during=lambda: None):
    """Log these values, restarting after every `stretch` steps, and return the ended run."""
    while True:
        plan = Plan(torch.arange(2), batch_size=1, steps=len(values))
        with Run(path, plan, {"mine": {}}) as run:
            for step in run.take(stretch):
                during()
                run.log(loss=values[step.index])
                run.check(*rules)
                run.check(*rules)
        if run.status != "interrupted":
            return run


@pytest.mark.parametrize("stretch", [1, 2, 99])
@pytest.mark.parametrize(
    ("rule", "values", "ends_at"),
    [
        (EarlyStopping("loss", 3), [5, 4, 4, 6, 5, 1, 1], 5),
        (EarlyStopping("loss", 2, mode="max", min_delta=0.5), [1, 2, 2.2, 2.4, 9], 4),
        (EarlyStopping("loss", 2), [math.nan, 3, math.nan, math.nan, 1], 4),
        (Threshold("loss", below=1), [3, 0, 0, 0], 2),
        (Threshold("loss", below=1, from_epoch=2), [0, 0, 0, 0, 3, 0, 0], 6),
        (Threshold("loss", above=5), [3, 6, 3], 2),
    ],
)
def test_a_rule_stops_at_the_same_step_however_often_the_run_restarts(
    tmp_path, rule, values, ends_at, stretch
):
    run = follow(tmp_path, values, rule, stretch=stretch)
    assert (run.status, run.next_step) == ("stopped", ends_at)
    assert "loss" in Control(tmp_path).status().reason


def test_the_best_model_is_kept_across_restarts(tmp_path):
    follow(tmp_path, [5, 2, 3, 4, 2.5], KeepBest("loss"), stretch=2)
    assert paceline.load(tmp_path, {}, at="best") == 2


def test_a_time_limit_counts_all_restarts(tmp_path, monkeypatch):
    hours = []
    monkeypatch.setattr(time, "monotonic", lambda: 3600.0 * len(hours))
    run = follow(tmp_path, [0] * 9, TimeLimit("4.5 h"), stretch=2, during=lambda: hours.append(1))
    assert (run.status, run.next_step) == ("stopped", 6)


def test_a_loss_that_is_not_finite_names_its_step_and_is_never_saved(tmp_path):
    with pytest.raises(FloatingPointError, match=r"loss is inf at step 3.*plan.batch\(3\)"):
        follow(tmp_path, [1, 1, 1, math.inf, 1], RequireFinite(), stretch=2)
    assert paceline.load(tmp_path, {}) == 2


def test_a_rule_on_a_misspelt_metric_is_not_silent():
    with pytest.warns(UserWarning, match="'los', which was never logged"):
        follow(None, [1, 1], EarlyStopping("los"))
