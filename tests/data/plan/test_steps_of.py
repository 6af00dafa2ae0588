"""`plan.steps_of` against a walk through every step."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.mixtures import sources

from paceline import InOrder, Mix, Plan, Shuffle, Stream, TokenBudget, Weighted, Zip
from paceline.data.plan.plan import feed_of, plan_of

SIZE = 22
LENGTHS = np.arange(SIZE) % 5 + 1
BATCHES = [[0, 5, 9], [1, 2], [21, 5, 3], [7], [8, 10, 11]]
A, B, C = sources().values()
SPANNING = dict(batch_size=4, span_epochs=True)

# Each with a change that suits it.
PLANS = [
    (range(SIZE), SPANNING, dict(sampler=Weighted(LENGTHS))),
    (range(SIZE), dict(batch_size=[3, 5], drop_last=True), dict(batch_size=2)),
    (range(SIZE), dict(batch_size=3, sampler=Shuffle(range(1, 20, 2))), dict(sampler=InOrder())),
    (range(SIZE), dict(batch_size=2, sampler=InOrder([7, 2, 7, 5, 9])), dict(samples=40)),
    (range(SIZE), dict(batch_size=3, max_steps_per_epoch=4), dict(epochs=9)),
    (range(SIZE), dict(sampler=TokenBudget(LENGTHS, 15)), dict(steps=30)),
    (range(SIZE), dict(sampler=BATCHES), dict(steps=30)),
    (Mix(sources()), SPANNING, dict(weights={"a": 0})),
    (Mix({"x": A, "y": Mix({"b": B, "c": C})}, per_batch=True), SPANNING, dict(weights={"b": 9})),
    (Mix(sources(), per_batch=True), dict(batch_size=2, sampler={}), dict(weights={"b": 9})),
    (Zip({"a": A, "y": Mix({"b": B, "c": C})}, {"y": 2}), dict(batch_size=2), dict(batch_size=3)),
    (Zip({"y": Mix({"a": A, "b": B}), "c": C}), SPANNING, dict(weights={"b": 3})),
]


@pytest.mark.parametrize(("data", "options", "change"), PLANS)
@settings(max_examples=12)
@given(
    steps=st.integers(1, 20),
    at=st.none() | st.integers(0, 19),
    skipped=st.none() | st.tuples(st.integers(0, 19), st.integers(0, SIZE - 1)),
)
def test_it_names_the_steps_that_hold_a_sample(data, options, change, steps, at, skipped):
    plan = Plan(data, steps=steps, **options)
    if at is not None:
        assume(at <= min(steps, 8))
        plan = plan.replan(at, **change)
    feed = feed_of(plan)
    if skipped:
        step, sample = skipped
        skip = {"step": 1, "steps": [[step, step + 1]], "samples": [sample], "keep_batches": True}
        feed = feed.skipping([skip])
    held = [spec.items for spec in feed.specs()]
    for index in (0, 5, 7, 12, 21):
        expected = [step for step, items in enumerate(held) if index in items]
        assert plan_of(feed).steps_of(index) == expected


def test_a_billion_samples_are_not_searched():
    plan = Plan(range(10**9), batch_size=256, epochs=10)
    steps = plan.steps_of(123_456_789)
    assert [plan.locate(step)[0] for step in steps] == list(range(10))
    assert all(123_456_789 in plan.indices(step) for step in steps)
    mixed = Plan(Mix({"a": range(10**9), "b": range(10**9)}, {"a": 1, "b": 3}), batch_size=256)
    steps = mixed.steps_of(10**9 + 5)
    assert steps and all(10**9 + 5 in mixed.indices(step) for step in steps)


def test_a_sample_that_does_not_exist_is_refused():
    with pytest.raises(IndexError, match="no sample 4; the data has samples 0 to 3"):
        Plan(range(4), batch_size=2).steps_of(4)
    with pytest.raises(TypeError, match="a stream has no indices"):
        Plan(Stream(lambda epoch: range(4)), batch_size=2).steps_of(0)
