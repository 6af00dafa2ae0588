import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import chance_of
from torch.utils import data as torch_data

from paceline import InOrder, Plan, Shuffle, Stream, TokenBudget, Weighted
from paceline.timeline import samplers
from paceline.timeline.keys import uniform


def batches(plan, epoch=None):
    return [batch.tolist() for batch in plan.loader(epoch)]


def drawn(sampler, size, **options):
    return Plan(range(size), batch_size=10**6, sampler=sampler, **options).indices(0)


def test_the_orders_of_stored_runs_never_change():
    assert drawn(Shuffle(), 8, seed=7).tolist() == [5, 0, 6, 1, 7, 4, 3, 2]
    assert Plan(range(10**10), batch_size=3, epochs=9).indices(10**10).tolist() == [
        9338941472,
        7874122649,
        1365550381,
    ]
    assert drawn(Weighted([1, 2, 3, 4], samples=8), 4).tolist() == [2, 3, 2, 0, 3, 2, 3, 2]
    assert drawn(Weighted(range(1, 9), replacement=False), 8).tolist() == [3, 7, 5, 6, 2, 4, 0, 1]
    budget = TokenBudget([20, 21, 20, 22, 40, 41, 21, 42], max_tokens=84)
    assert batches(Plan(torch.arange(8), sampler=budget)) == [[6, 1], [7], [0, 2, 3], [5, 4]]
    assert batches(Plan(Stream(lambda e: range(8), shuffle=4), batch_size=8)) == [
        [2, 0, 1, 6, 3, 5, 4, 7]
    ]


@pytest.mark.parametrize("indices", [[2, 7], range(3, 9, 2), range(8, 2, -3), torch.tensor([4, 4])])
def test_listed_indices_are_all_that_is_read(indices):
    assert drawn(InOrder(indices), 9).tolist() == list(map(int, indices))
    assert sorted(drawn(Shuffle(indices), 9)) == sorted(map(int, indices))


def test_a_sampler_keeps_its_own_copy_and_cannot_be_changed():
    indices = np.array([5, 1, 2])
    sampler = InOrder(indices)
    indices[0] = 0
    assert drawn(sampler, 9).tolist() == [5, 1, 2]
    with pytest.raises(AttributeError):
        sampler.indices = [1]


def test_weighted_draws_follow_the_weights():
    counts = np.bincount(drawn(Weighted([1, 0, 2, 7], samples=20_000), 4))
    assert counts[1] == 0
    assert chance_of(counts[[0, 2, 3]], [2000, 4000, 14000]) > 1e-4


def test_without_replacement_the_heavy_come_first_and_none_twice():
    sampler = Weighted([1, 0, 3], replacement=False)
    orders = batches(Plan(torch.arange(3), batch_size=3, epochs=2000, sampler=sampler))
    assert orders.count([2, 0]) + orders.count([0, 2]) == 2000
    assert orders.count([2, 0]) == pytest.approx(1500, abs=75)


def test_weights_go_with_the_listed_indices_or_with_the_data():
    assert set(drawn(Weighted([0, 1], indices=[1, 3]), 4)) == {3}
    assert set(drawn(Weighted([9, 1, 9, 0], indices=[1, 3]), 4)) == {1}


def test_half_a_million_draws_from_twenty_million_reach_the_high_indices():
    indices = drawn(Weighted(np.ones(20_000_000, np.float32), samples=500_000), 20_000_000)
    high = indices[indices > 2**24]
    assert len(high) == pytest.approx(80_570, rel=0.02) and (high % 2).mean() > 0.45


@given(st.lists(st.integers(0, 50), min_size=1, max_size=60), st.integers(50, 300))
def test_a_token_budget_is_never_exceeded_and_every_sample_comes_once(lengths, budget):
    plan = Plan(torch.arange(len(lengths)), epochs=2, sampler=TokenBudget(lengths, budget))
    for epoch in range(2):
        own = batches(plan, epoch)
        assert len(own) == plan.steps_in_epoch(epoch)
        assert sorted(i for batch in own for i in batch) == list(range(len(lengths)))
        assert all(max(lengths[i] for i in batch) * len(batch) <= budget for batch in own)


def test_a_token_budget_wastes_little_and_makes_other_batches_each_epoch():
    lengths = np.arange(100, 1100)  # no ties to break
    plan = Plan(torch.arange(1000), epochs=2, sampler=TokenBudget(lengths, 8000))
    first, second = ({frozenset(batch) for batch in batches(plan, epoch)} for epoch in (0, 1))
    assert len(first & second) < len(first) / 10
    assert sum(lengths[list(batch)].max() * len(batch) for batch in first) < 1.1 * lengths.sum()


class Packer:
    """A batch sampler with state, which gives more or fewer batches on each reading."""

    def __init__(self):
        self.counts = iter([10, 12, 9])

    def __iter__(self):
        return (
            part.tolist() for part in np.array_split(np.random.permutation(40), next(self.counts))
        )


def test_a_batch_sampler_is_read_once_for_each_epoch():
    plan = Plan(torch.arange(40), epochs=3, sampler=Packer())
    assert [plan.steps_in_epoch(epoch) for epoch in range(3)] == [10, 12, 9]
    assert (
        batches(plan)
        == batches(plan)
        == batches(Plan(torch.arange(40), epochs=3, sampler=Packer()))
    )


@pytest.mark.parametrize(
    "options",
    [
        dict(sampler=torch_data.RandomSampler(range(20)), batch_size=20),
        dict(sampler=torch_data.WeightedRandomSampler(torch.ones(20), 20), batch_size=20),
        dict(sampler=torch_data.BatchSampler(torch_data.RandomSampler(range(20)), 20, False)),
        dict(sampler=torch_data.DistributedSampler(range(20), 1, 0), batch_size=20),
    ],
)
def test_a_torch_sampler_is_repeatable_and_differs_by_epoch(options):
    before = torch.get_rng_state()
    first, second = batches(Plan(torch.arange(20), epochs=2, **options))
    assert first != second
    assert batches(Plan(torch.arange(20), epochs=2, **options)) == [first, second]
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(sampler=[3, 1], batch_size=2), [[3, 1], [3, 1]]),
        (dict(sampler=[[3, 1], [2]]), [[3, 1], [2], [3, 1], [2]]),
        (dict(sampler=[[3, 1], [2]], batch_size=2), [[3, 1], [2]]),
        (dict(sampler=[InOrder([1]), InOrder([2])], batch_size=2), [[1], [2]]),
        (dict(sampler=lambda epoch: [[epoch], [3]]), [[0], [3], [1], [3]]),
    ],
)
def test_a_list_is_a_sampler_or_one_for_each_epoch(options, expected):
    assert batches(Plan(torch.arange(4), epochs=2, **options)) == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Shuffle([0, 9]), r"indices\[1\] is 9, but the data has 4"),
        (lambda: Shuffle([0, -1]), r"indices\[1\] is -1"),
        (lambda: Shuffle([True, False]), "flatnonzero"),
        (lambda: Shuffle([]), "empty"),
        (lambda: Shuffle, "call it"),
        (lambda: Weighted([1, -1, 1, 1]), r"weights\[1\] is -1"),
        (lambda: Weighted([1, 1, np.nan, 1]), r"weights\[2\] is nan"),
        (lambda: Weighted([0, 0, 0, 0]), "every weight is 0"),
        (lambda: Weighted([1, 1, 1]), "3 weights, but the data has 4"),
        (lambda: Weighted([1, 0, 0, 1], 3, False), "only 2 weights"),
        (lambda: TokenBudget([1, 9, 1, 1], 5), "sample 1 has length 9"),
        (lambda: TokenBudget([1, 1, 1, 1], 5), "fixes its own batches"),
        (lambda: torch_data.DistributedSampler(range(4), 2, 0), "a plan does that"),
        (lambda: iter(range(4)), "epoch 1 gave nothing"),
        (lambda: [0, 4], "gave index 4"),
    ],
)
def test_a_bad_sampler_is_refused_with_its_place(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Plan(torch.arange(4), batch_size=2, epochs=2, sampler=make())


@given(
    st.lists(st.sampled_from([0.0, 1.0, 1 + 2**-52, 1 + 2**-51, 7.5, np.inf, np.nan]), min_size=1)
)
def test_the_quick_sort_is_a_stable_argsort_across_blocks(values):
    values = np.array(values)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(samplers, "_BLOCK", 3)
        order = samplers._sorted_by(len(values), values.__getitem__)
    assert order.tolist() == np.argsort(values, kind="stable").tolist()


def test_weights_are_summed_across_blocks_as_in_one_pass():
    weights = uniform(1, 0, 200_000)
    assert np.array_equal(Weighted(weights)._totals, np.cumsum(weights / weights.max()))


def test_only_a_long_sort_asks_for_a_line_of_progress(monkeypatch):
    monkeypatch.setattr(samplers, "_SLOW", 1000)
    ones = [1] * 1000
    assert samplers.slow_work(TokenBudget(ones, 9)) == "TokenBudget is sorting 1,000 samples"
    assert samplers.slow_work(Weighted(ones, replacement=False))
    assert not any(map(samplers.slow_work, [Weighted(ones), TokenBudget([1], 9), Shuffle()]))
