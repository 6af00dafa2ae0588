import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from paceline import (
    InOrder,
    Plan,
    Shuffle,
    Stream,
    TokenBudget,
    Weighted,
    by_step,
    every,
    per_epoch,
)


def batches(plan):
    return [batch.tolist() for batch in plan.loader()]


def by_hand(size, options, changes):
    """Each step's samples, found by really walking. `changes` are by step."""
    now, walked, epoch, position, own = dict(options), [], 0, 0, 0
    while True:
        step = len(walked)
        change = changes.get(step, {})
        if change.keys() & {"epochs", "steps", "samples"}:
            now |= dict.fromkeys(("epochs", "steps", "samples"))
        now |= change
        wanted = now["batch_size"]
        spills = now["span_epochs"] and epoch + 1 != now.get("epochs")
        if now["drop_last"] and not spills and size - position < wanted:
            epoch, position, own = epoch + 1, 0, 0
        left = (now.get("samples") or 10**9) - sum(map(len, walked))
        if step == now.get("steps") or epoch == now.get("epochs") or not left:
            return walked
        wanted = min(wanted if spills else min(wanted, size - position), left)
        walked.append([at % size for at in range(position, position + wanted)])
        position, own = position + wanted, own + 1
        too_few = now["drop_last"] and not spills and size - position < now["batch_size"]
        if position >= size or own == now["max_steps_per_epoch"] or too_few:
            epoch, position, own = epoch + 1, max(position - size, 0), 0


BOUNDS = st.one_of(
    st.fixed_dictionaries({"epochs": st.integers(1, 6)}),
    st.fixed_dictionaries({"steps": st.integers(1, 40)}),
    st.fixed_dictionaries({"samples": st.integers(1, 120)}),
)
SIZES = st.fixed_dictionaries({"batch_size": st.integers(1, 6)})
OPTIONS = st.fixed_dictionaries(
    {
        "batch_size": st.integers(1, 6),
        "drop_last": st.booleans(),
        "span_epochs": st.booleans(),
        "max_steps_per_epoch": st.none() | st.integers(1, 6),
    }
)
CHANGES = st.dictionaries(st.integers(0, 20), SIZES | BOUNDS, max_size=4)


def changed(plan, changes):
    """The plans after each change that can be made, and those changes."""
    plans, made = [plan], {}
    for step, change in sorted(changes.items()):
        try:
            plans.append(plans[-1].replan(step, **change))
        except ValueError as error:
            assert "would alter step" in str(error) or "there is no step" in str(error)
        else:
            made[step] = change
    return plans, made


@given(st.integers(12, 25), OPTIONS, BOUNDS, CHANGES, st.sampled_from([None, "count", "arrays"]))
def test_a_changed_plan_gives_what_walking_through_it_does(size, options, bound, changes, kind):
    assume(not (options["drop_last"] and options["span_epochs"]))
    data = torch.arange(size)
    if kind == "arrays":
        plan = Plan(data, sampler=InOrder(), **options, **bound)
    else:
        plan = Plan(Stream(lambda epoch: data, kind), **options, **bound)
        batches(plan)  # only then can a change past its end be told from one before it
    plans, made = changed(plan, changes)
    expected = by_hand(size, options | bound, made)
    assume(kind or len(made) < 2)
    assert batches(plans[-1]) == expected
    if kind:
        assert plans[-1].total_steps == len(expected)
        assert plans[-1].samples_before_step(len(expected)) == sum(map(len, expected))
        assert sum(map(plans[-1].steps_in_epoch, range(plans[-1].epochs))) == len(expected)


@given(st.integers(12, 25), OPTIONS, BOUNDS, CHANGES)
def test_a_change_alters_no_earlier_step_and_no_earlier_firing(size, options, bound, changes):
    plans, made = changed(Plan(torch.arange(size), **options, **bound), changes)
    for step, before, after in zip(made, plans, plans[1:], strict=False):
        assert batches(after)[:step] == batches(before)[:step]
        for interval in (per_epoch(3), every(epochs=1), every(epochs=1.5), every(samples=7)):
            earlier = [at for at in interval.steps(before) if at < step]
            assert [at for at in interval.steps(after) if at < step] == earlier


@given(st.dictionaries(st.integers(0, 90), st.integers(1, 5), max_size=6))
def test_intervals_fire_as_often_however_the_batch_size_changes(sizes):
    plan = Plan(range(120), batch_size=3, epochs=4)
    for step, size in sorted(sizes.items()):
        plan = plan.replan(step, batch_size=size)
    ends = [plan.steps_before_epoch(epoch + 1) - 1 for epoch in range(4)]
    assert every(epochs=1).steps(plan) == ends
    assert len(per_epoch(3).steps(plan)) == 12 and set(ends) < set(per_epoch(3).steps(plan))
    assert len(every(samples=40).steps(plan)) == 12
    for epoch in range(4):
        assert sorted(torch.cat(list(plan.loader(epoch))).tolist()) == list(range(120))


def test_by_step_changes_the_batch_size_in_mid_epoch_and_keeps_the_order():
    steady = Plan(range(50), batch_size=4, epochs=3)
    ramped = Plan(range(50), batch_size=by_step({0: 4, 3: 10, 9: 25}), epochs=3)
    assert [len(batch) for batch in batches(ramped)] == [
        4,
        4,
        4,
        10,
        10,
        10,
        8,
        10,
        10,
        25,
        5,
        25,
        25,
    ]
    assert sum(batches(ramped), []) == sum(batches(steady), [])  # noqa: RUF017
    assert batches(ramped) == batches(steady.replan(3, batch_size=10).replan(9, batch_size=25))
    assert "4 > 10" in str(ramped)


def test_a_change_supersedes_later_ones_of_the_same_kind_only():
    plan = Plan(range(20), batch_size=2).replan(6, batch_size=1).replan(3, epochs=2)
    assert [len(batch) for batch in batches(plan.replan(2, batch_size=8))] == [2, 2, 8, 8, 8, 8, 4]


@pytest.mark.parametrize("options", [dict(batch_size=7), dict(sampler=TokenBudget([2] * 20, 14))])
def test_a_bound_in_samples_cuts_the_last_step(options):
    plan = Plan(range(20), samples=45, **options)
    assert sum(map(len, batches(plan))) == plan.samples_before_step(plan.total_steps) == 45


@pytest.mark.parametrize("full", [dict(drop_last=True), dict(span_epochs=True)])
def test_the_samples_of_a_stream_of_unknown_length_are_counted_if_batches_are_full(full):
    plan = Plan(
        Stream(lambda epoch: range(23)), batch_size=by_step({0: 4, 5: 6}), samples=100, **full
    )
    assert (plan.total_steps, plan.samples_before_step(6)) == (19, 26)
    assert every(samples=50).steps(plan) == [9, 18]
    assert [len(batch) for batch in batches(plan)] == [4] * 5 + [6] * 13 + [2]
    with pytest.raises(ValueError, match="total_steps is unknown"):
        _ = Plan(Stream(lambda epoch: range(23)), batch_size=4, samples=100).total_steps


@pytest.mark.parametrize(
    "sampler",
    [
        InOrder([5, 1, 3, 9, 9]),
        Shuffle(range(2, 12, 3)),
        Weighted(np.linspace(0, 1, 12) ** 7, samples=30),
        Weighted([3, 1, 2], replacement=False, indices=[7, 2, 4]),
    ],
    ids=str,
)
@pytest.mark.parametrize(("step", "epoch"), [(0, 0), (1, 1), (3, 1), (4, 2)])
def test_a_new_sampler_holds_from_the_next_epoch_that_starts(sampler, step, epoch):
    plan = Plan(range(12), batch_size=4, epochs=3).replan(step, sampler=sampler)
    by_epoch = Plan(range(12), batch_size=4, epochs=3, sampler=[Shuffle()] * epoch + [sampler])
    assert batches(plan) == batches(by_epoch)


def test_a_plan_can_change_to_a_token_budget_and_back():
    budget = TokenBudget(range(1, 13), 24)
    plan = Plan(range(12), batch_size=4, epochs=3).replan(1, sampler=budget)
    plan = plan.replan(4, sampler=Shuffle(), batch_size=6)
    expected = Plan(range(12), batch_size=[4, None, 6], epochs=3, sampler=[None, budget, None])
    assert batches(plan) == batches(expected)


@pytest.mark.parametrize(
    ("step", "changes", "message"),
    [
        (5, dict(steps=3), "steps=3 would alter step 4"),
        (5, dict(epochs=1), "epochs=1 would alter step 4"),
        (5, dict(samples=19), "samples=19 would alter step 4"),
        (9, dict(steps=20), "there is no step 9"),
        (1, dict(), "nothing to change"),
        (1, dict(seed=1), "cannot change 'seed'"),
        (1, dict(batch_size=0), "batch_size is 0"),
        (1, dict(batch_size=by_step({0: 2, 3: 0.5})), "batch_size from step 3"),
        (1, dict(sampler=[3, 1]), "only paceline's own"),
        (1, dict(sampler=Weighted([1, 2])), "2 weights, but the data has 12"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused_with_its_cause(step, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Plan(range(12), batch_size=4, epochs=2).replan(step, **changes)


def test_a_batch_size_that_a_token_budget_would_ignore_is_refused():
    with pytest.raises(ValueError, match="fixes its own batches"):
        Plan(range(12), sampler=TokenBudget([1] * 12, 4)).replan(1, batch_size=2)


@pytest.mark.parametrize("given", [{5: 2}, [2, 4], {0: 2, -1: 3}])
def test_by_step_needs_a_dict_from_step_0(given):
    with pytest.raises((ValueError, TypeError), match="by_step"):
        by_step(given)


def test_equal_epochs_take_no_memory_and_no_work_of_their_own():
    plan = Plan(range(100), batch_size=7, epochs=10**6)
    assert len(plan._timeline.segments) < 4 and "1,000,000 x 15" in str(plan)
    assert plan.locate(plan.total_steps - 16) == (10**6 - 2, 14)


@pytest.mark.parametrize("bound", [dict(steps=10**12), dict(samples=10**15)])
@pytest.mark.parametrize("span_epochs", [False, True])
def test_a_plan_of_too_many_epochs_is_refused_at_its_first(bound, span_epochs, monkeypatch):
    monkeypatch.setattr("paceline.timeline.timeline._repeated", None)  # it gets no further
    with pytest.raises(ValueError, match="at most 1,000,000 epochs"):
        Plan(range(100), batch_size=7, span_epochs=span_epochs, **bound)
