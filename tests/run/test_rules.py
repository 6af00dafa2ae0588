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


def watch(path, values, *rules, steps=99):
    """Log `values` as an accuracy, and their negatives as a loss."""
    with Run(path, Plan(range(len(values)), batch_size=1), {}) as run:
        for step in run.take(steps):
            run.log(val_accuracy=values[step.index], val_loss=-values[step.index])
            for rule in rules:
                run.check(rule)
    return run


def test_without_a_mode_the_name_of_the_metric_decides(tmp_path):
    rules = KeepBest("val_accuracy"), KeepBest("val_loss", name="low")
    run = watch(tmp_path, [1, 2, 9, 3, 4, 5], *rules, EarlyStopping("val_accuracy", 2))
    assert run.next_step == 5
    assert paceline.load(tmp_path, {}, at="best") == paceline.load(tmp_path, {}, at="low") == 3


@pytest.mark.parametrize("rule", [KeepBest, EarlyStopping])
def test_a_name_that_does_not_say_which_way_is_better_needs_a_mode(rule):
    with pytest.raises(ValueError, match=r"'val_metric' does not say.*mode=\"max\""):
        rule("val_metric")
    assert rule("val_metric", mode="max").mode == rule("loss", mode="max").mode == "max"


@pytest.mark.parametrize("k", [1, 2])
def test_a_run_that_kept_its_lowest_accuracy_goes_on_to_keep_the_highest(tmp_path, k):
    values = [2, 1, 5, 7, 6]
    watch(tmp_path, values, KeepBest("val_accuracy", mode="min", k=k), steps=2)
    with pytest.warns(UserWarning, match="has kept the lowest val_accuracy"):
        watch(tmp_path, values, KeepBest("val_accuracy", k=k))
    assert paceline.load(tmp_path, {}, at="best") == 4


@pytest.mark.parametrize(
    "other",
    [
        KeepBest("not_logged_yet", mode="min"),
        KeepBest("val_accuracy", mode="min"),
        KeepBest("val_loss", name="best-2"),
    ],
)
def test_two_rules_cannot_share_a_snapshot(other):
    with pytest.raises(ValueError, match="would replace each other's snapshot"):
        watch(None, [1], KeepBest("val_accuracy", k=2), other)


@pytest.mark.parametrize("other", [KeepBest("val_loss"), KeepBest("val_accuracy", mode="min")])
def test_a_resume_cannot_replace_the_best_by_another_ranking(tmp_path, other):
    watch(tmp_path, [9, 1, 2], KeepBest("val_accuracy"), steps=2)
    with pytest.raises(ValueError, match=r"'best' has the max of 'val_accuracy'.*name=\"other\""):
        watch(tmp_path, [9, 1, 2], other)
    watch(tmp_path, [9, 1, 2], KeepBest(other.metric, mode=other.mode, name="other"))
    assert paceline.load(tmp_path, {}, at="best") == 1


def test_the_best_snapshot_needs_a_name():
    with pytest.raises(TypeError, match="name is None"):
        KeepBest("loss", name=None, k=2)


def test_a_rule_on_a_misspelt_metric_is_not_silent():
    with pytest.warns(UserWarning, match="'los', which was never logged"):
        follow(None, [1, 1], EarlyStopping("los", mode="min"))
