import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.timeline.bins import best_fit
from paceline.timeline.blocks import BlockShuffle


def order(sizes, window, key=7):
    bounds = np.cumsum([0, *sizes])
    return BlockShuffle(bounds, window, "abc")._draw(int(bounds[-1]), key)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=30), st.integers(1, 40), st.data())
def test_every_sample_comes_once_however_the_order_is_cut(sizes, window, data):
    draw, count = order(sizes, window), sum(sizes)
    cut = data.draw(st.integers(0, count))
    whole = draw.between(0, count).tolist()
    assert sorted(whole) == list(range(count))
    assert [*order(sizes, window).between(0, cut), *draw.between(cut, count)] == whole


def test_a_window_has_one_block_from_each_stretch_of_the_data():
    windows = order([10] * 24, 4).between(0, 240).reshape(6, 40) // 10
    assert [(np.unique(blocks) // 6).tolist() for blocks in windows] == [[0, 1, 2, 3]] * 6


def test_blocks_meet_other_blocks_under_another_key():
    firsts = {frozenset(order([10] * 24, 4, key).between(0, 40) // 10) for key in range(8)}
    assert len(firsts) == 8


def test_the_order_and_its_name_are_those_of_stored_runs():
    assert order([3, 1, 4, 2, 5], 2).between(0, 9).tolist() == [12, 4, 10, 11, 7, 5, 14, 6, 13]
    large = order([10**9] * 1000, 64).between(10**11, 10**11 + 3)
    assert large.tolist() == [768922092737, 959673048919, 734506710213]
    name = repr(BlockShuffle(np.array([0, 3, 4]), 1, "abc"))
    assert name == "BlockShuffle(<2 blocks, a787433feed6>, windows=2, data=abc)"


def test_data_of_another_length_is_refused():
    with pytest.raises(ValueError, match="has 3 samples, but its blocks hold 4"):
        BlockShuffle(np.array([0, 4]), 1, "abc")._draw(3, 0)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=40))
def test_bins_are_as_full_as_those_of_a_plain_best_fit(lengths):
    plain = []
    for length in sorted(lengths, reverse=True):
        fullest = max((load for load in plain if load + length <= 12), default=None)
        if fullest is not None:
            plain.remove(fullest)
        plain.append((fullest or 0) + length)
    assert sorted(np.bincount(best_fit(np.array(lengths), 12), lengths)) == sorted(plain)


def test_the_bins_are_those_of_stored_runs():
    assert best_fit(np.array([2, 5, 5, 3, 1, 7, 2, 1]), 8).tolist() == [1, 1, 2, 2, 1, 0, 3, 0]
