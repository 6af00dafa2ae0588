import tracemalloc
from collections import Counter
from math import factorial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import chance_of

from paceline import Plan
from paceline.timeline.keys import key
from paceline.timeline.shuffle import Permutation, shuffle_buffer

SIGNIFICANCE = 1e-4
LARGE = 2**18 + 1  # the first size that is computed by position


def order(size, seed, stop=None):
    return Permutation(size, key(seed, "test")).between(0, stop or size)


def looks_uniform(values, kinds):
    return chance_of(np.bincount(values, minlength=kinds)) > SIGNIFICANCE


@pytest.mark.parametrize("size", [1, 1000, LARGE, 10**9 + 7, 2**60])
def test_the_shuffle_can_be_inverted(size):
    permutation, start = Permutation(size, key(0, "test")), max(size - 500, 0)
    positions = permutation.positions_of(permutation.between(start, size))
    assert positions.tolist() == list(range(start, size))


class Huge:
    def __len__(self):
        return 10**10

    def __getitem__(self, index):
        return index


@given(st.integers(1, 300) | st.integers(LARGE - 1, LARGE + 1100), st.integers())
def test_it_is_a_permutation(size, seed):
    assert (np.bincount(order(size, seed), minlength=size) == 1).all()


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_order_of_a_small_set_is_equally_likely(size):
    seen = Counter(tuple(order(size, seed)) for seed in range(60 * factorial(size)))
    assert len(seen) == factorial(size)
    assert chance_of(list(seen.values())) > SIGNIFICANCE


@pytest.mark.parametrize("size", [1000, LARGE, 2**20, 10**10])
def test_a_position_gets_any_value_over_the_seeds(size):
    firsts = np.array([order(size, seed, 2) for seed in range(1500)])
    assert looks_uniform(firsts[:, 0] * 25 // size, 25)
    assert looks_uniform((firsts[:, 1] - firsts[:, 0]) % size * 25 // size, 25)


@pytest.mark.parametrize("size", [200_000, LARGE, 2**20, 10**10])
def test_neighbours_have_nothing_in_common(size):
    values = order(size, 0, 64_000)
    assert abs(np.corrcoef(values[:-1], values[1:])[0, 1]) < 0.02
    assert looks_uniform(values[0::2] * 16 // size * 16 + values[1::2] * 16 // size, 256)
    assert looks_uniform(values[0::2] % 16 * 16 + values[1::2] % 16, 256)
    odd_in_a_batch = (values.reshape(-1, 64) % 2).sum(axis=1)
    assert 13 < odd_in_a_batch.var() < 19  # 16 for fair coins


def test_no_epoch_of_one_seed_has_the_order_of_an_epoch_of_another():
    plans = [Plan(torch.arange(50), batch_size=50, epochs=20, seed=seed) for seed in (0, 1)]
    assert len({tuple(plan.indices(step)) for plan in plans for step in range(20)}) == 40


def test_any_batch_of_ten_billion_samples_needs_little_memory():
    tracemalloc.start()
    plan = Plan(Huge(), batch_size=256, epochs=100)
    batch = plan.batch(plan.total_steps - 12345)
    table = plan.describe(validate="1000 steps")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert plan.total_steps == 3_906_250_000
    assert len(set(batch.tolist())) == 256 and batch.max() > 2**32
    assert "3,906,250,000 steps" in table
    assert peak < 30e6


@given(st.integers(0, 50), st.integers(1, 60))
def test_a_shuffle_buffer_loses_nothing_and_moves_nothing_far_forward(count, size):
    shuffled = list(shuffle_buffer(range(count), size, key(0, "test")))
    assert sorted(shuffled) == list(range(count))
    assert all(item < place + size for place, item in enumerate(shuffled))
