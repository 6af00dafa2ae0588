from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline import Interval, Plan, Run, Stream, at, every, per_epoch


def epochs_of(*steps):
    return Plan(lambda epoch: torch.arange(steps[epoch]), batch_size=1, epochs=len(steps))


@pytest.mark.parametrize(
    ("interval", "epochs", "steps"),
    [
        (per_epoch(4), (10, 6), [2, 4, 7, 9, 11, 12, 14, 15]),
        (every(steps=2.5), (13,), [2, 4, 7, 9, 12]),
        (per_epoch(6), (20,), [3, 6, 9, 13, 16, 19]),
        (per_epoch(7), (3,), [0, 1, 2]),
        (every(epochs=1 / 3), (9, 3), [2, 5, 8, 9, 10, 11]),
        (every(epochs=0.1), (30,), list(range(2, 30, 3))),
        (every(epochs=np.float32(0.1)), (30,), list(range(2, 30, 3))),
        (every(epochs=1.5), (4, 2, 6), [4, 11]),
        (every(steps=0.25, limit=3), (9,), [0, 1, 2]),
        (every(samples=4), (5, 5), [3, 7]),
        (at(steps=[7, 0, 99]), (5, 5), [0, 7]),
        (at(epochs=[1, 2], limit=1), (2, 3, 4), [4]),
    ],
)
def test_it_fires_on_these_steps(interval, epochs, steps):
    plan = epochs_of(*epochs)
    assert interval.steps(plan) == steps
    assert [step for step in range(plan.total_steps) if interval.due(step, plan)] == steps


def test_seven_per_epoch_ends_on_the_last_of_57_steps_in_every_epoch():
    by_epoch = np.reshape(per_epoch(7).steps(epochs_of(*[57] * 40)), (40, 7))
    assert (by_epoch[:, -1] % 57 == 56).all()


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.sampled_from(["steps", "epochs", "samples"]),
    st.fractions(Fraction(1, 12), 12, max_denominator=12),
    st.none() | st.integers(1, 6),
)
def test_due_and_since_agree_with_counting_by_hand(batch_sizes, unit, period, limit):
    plan = Plan(torch.arange(17), batch_size=batch_sizes, epochs=len(batch_sizes))
    interval = every(**{unit: period}, limit=limit)
    progress, fired = Fraction(0), []
    with Run(None, plan, {}, progress=False) as run:
        for step in run:
            share = Fraction(1, plan.steps_in_epoch(step.epoch))
            before = progress
            progress += {"steps": 1, "samples": len(step.batch), "epochs": share}[unit]
            due = progress // period > before // period and len(fired) != limit
            assert step.due(interval) == step.due(str(interval)) == due
            assert step.since(interval) == step.index - (fired or [-1])[-1]
            fired += [step.index] * due
    assert interval.steps(plan) == fired


@pytest.mark.parametrize(
    ("text", "interval"),
    [
        ("2.5 steps", every(steps=2.5)),
        ("0.25 epochs", per_epoch(4)),
        ("1/3 epoch", per_epoch(3)),
        ("10000 samples", every(samples=10_000)),
        ("1e4 Samples", every(samples=10_000)),
        ("10 min", every(seconds=600)),
        (" Every  1.5h ", every(seconds=5400)),
        ("30s", every(seconds=30)),
        ("3/epoch", per_epoch(3)),
        ("3 per epoch", per_epoch(3)),
        ("epoch", every(epochs=1)),
        ("step", every(steps=1)),
        ("at steps 3, 7", at(steps=[3, 7])),
        ("at epoch 2", at(epochs=[2])),
        ("5 steps, limit 3", every(steps=5, limit=3)),
    ],
)
def test_text_means_the_same_and_round_trips(text, interval):
    assert Interval.parse(text) == interval == Interval.parse(str(interval))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("5", "write it like"),
        ("5 stepz", "write it like"),
        ("-1 steps", "write it like"),
        ("0 steps", "above 0"),
        ("1/0 epochs", "not an interval"),
        ("2,5 steps", "comma"),
        (5, "give it a unit"),
    ],
)
def test_bad_text_is_refused(text, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        Interval.parse(text)


def test_only_steps_need_no_plan():
    assert every(steps=0.5, limit=2).due(1) and not every(steps=0.5, limit=2).due(2)
    with pytest.raises(ValueError, match="pass the plan"):
        per_epoch(2).due(3)
    with pytest.raises(ValueError, match="clock"):
        every(seconds=1).steps(epochs_of(3))


def test_a_stream_of_unknown_length_has_epoch_ends_but_no_fractions():
    plan = Plan(Stream(lambda epoch: range(14)), batch_size=2, epochs=2)
    with Run(None, plan, {}) as run:
        assert [step.index for step in run if step.due("epoch")] == [6, 13]
    with Run(None, plan, {}) as run, pytest.raises(ValueError, match="give it a length"):
        next(iter(run)).due("4/epoch")
