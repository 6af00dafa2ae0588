"""The x axes, against what the loop itself has counted."""

import shutil
import time
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline import Control, Plan, Run, Stream, TokenBudget, by_step
from paceline.dashboard.axis import NoAxis
from paceline.dashboard.run_view import RunView
from paceline.store.branch import fork

DATA = (np.arange(23),)


def train(path, plan, act=lambda run, step: None, steps=10**6):
    with Run(path, plan, {}, checkpoint="4 steps", keep=None, progress=False) as run:
        for step in run.take(steps):
            run.log(size=len(step.batch[0] if isinstance(step.batch, tuple | list) else step.batch))
            act(run, step)
    return path


def drawn_at(path, x):
    steps = [row["step"] for row in Control(path).metrics()]
    return RunView(path).axis(x).of(steps).tolist()


def counted(path):
    return pytest.approx(list(accumulate(row["size"] for row in Control(path).metrics())))


sizes = st.integers(1, 9)


@settings(max_examples=25)
@given(
    size=sizes
    | st.lists(sizes, min_size=1, max_size=3)
    | st.builds(lambda a, at, b: by_step({0: a, at: b}), sizes, st.integers(1, 12), sizes),
    options=st.sampled_from([{}, {"drop_last": True}, {"span_epochs": True}]),
    end=st.sampled_from([{"epochs": 3}, {"steps": 14}, {"samples": 50}]),
    changes=st.dictionaries(st.integers(0, 10), st.integers(1, 3), max_size=2),
)
@pytest.mark.filterwarnings("ignore:no full batch")
def test_samples_are_those_that_the_loop_got(tmp_path_factory, size, options, end, changes):
    def act(run, step):
        if step.index in changes and step.index + 1 < run.plan.total_steps:
            run.replan(batch_size=changes[step.index])

    plan = Plan(DATA, batch_size=size, **options, **end)
    path = train(tmp_path_factory.mktemp("run"), plan, act)
    assert drawn_at(path, "samples") == counted(path)


@pytest.mark.parametrize(
    "plan",
    [
        Plan(DATA, sampler=TokenBudget(np.arange(23) % 7 + 1, 14), epochs=2),
        Plan(Stream(lambda epoch: range(11)), batch_size=4, epochs=3),
    ],
    ids=["a token budget", "a stream of unknown length"],
)
def test_batches_that_the_outline_lacks_are_counted_across_a_resume(tmp_path, plan):
    train(tmp_path, plan, steps=5)
    train(tmp_path, plan)
    assert drawn_at(tmp_path, "samples") == counted(tmp_path)
    assert RunView(tmp_path).axis("samples").notice == ""


def test_a_change_that_a_rewind_has_undone_is_not_counted(tmp_path):
    once = [True]

    def act(run, step):
        if once and step.index == 5:
            run.replan(batch_size=1)
        if once and step.index == 9:
            once.clear()
            run.rewind(4)

    train(tmp_path, Plan(DATA, batch_size=2, epochs=2), act)
    assert drawn_at(tmp_path, "samples") == counted(tmp_path)


def test_a_fork_counts_the_changes_before_its_start(tmp_path):
    plan = Plan(DATA, batch_size=1, epochs=2)
    train(
        tmp_path / "a",
        plan,
        lambda run, step: step.index in (2, 9) and run.replan(batch_size=step.index),
    )
    fork(tmp_path / "a", tmp_path / "b", 8)
    assert drawn_at(tmp_path / "b", "samples") == counted(tmp_path / "b")
    assert drawn_at(train(tmp_path / "b", plan), "samples") == counted(tmp_path / "b")


def test_an_epoch_that_the_plan_cuts_short_is_that_share_of_one(tmp_path):
    train(tmp_path, Plan(range(8), batch_size=[4, 2], steps=4))
    assert drawn_at(tmp_path, "epochs") == [0.5, 1, 1.25, 1.5]


def test_time_follows_a_slow_step_and_goes_on_across_a_resume(tmp_path):
    plan = Plan(DATA, batch_size=3)
    train(tmp_path, plan, lambda run, step: step.index == 3 and time.sleep(0.45), steps=6)
    train(tmp_path, plan)
    seconds = drawn_at(tmp_path, "time")
    assert seconds == sorted(seconds)
    assert seconds[3] >= 0.45
    assert seconds[-1] == pytest.approx(Control(tmp_path).status().seconds, abs=1e-3)


def test_the_time_of_an_abandoned_stretch_lies_between_two_steps(tmp_path):
    once = [True]

    def act(run, step):
        if once and step.index == 6:
            once.clear()
            time.sleep(0.2)
            run.rewind(4)

    seconds = drawn_at(train(tmp_path, Plan(DATA, batch_size=3), act), "time")
    assert seconds == sorted(seconds)
    assert seconds[4] >= 0.2
    assert seconds[4] - seconds[3] > 0.2 * 3 / 7  # the share of the three steps that were left


def test_a_run_with_no_record_of_its_time_says_that_it_is_estimated(tmp_path):
    train(tmp_path, Plan(DATA, batch_size=3))
    shutil.move(tmp_path / "times.jsonl", tmp_path / "elsewhere")
    assert "spread evenly" in RunView(tmp_path).axis("time").notice
    assert drawn_at(tmp_path, "samples") == counted(tmp_path)


def test_a_stream_of_unknown_length_has_no_epochs_to_draw_by(tmp_path):
    train(tmp_path, Plan(Stream(lambda epoch: range(11)), batch_size=4, epochs=3), steps=2)
    with pytest.raises(NoAxis, match="unknown length"):
        RunView(tmp_path).axis("epochs")
