import itertools
import random

import pytest
import torch
from support import same
from support.datasets import noisy

from paceline import Plan, Run, Shuffle, Stream


def rows(plan, **options):
    return torch.cat(list(plan.loader(**options))).tolist()


def wandering(epoch):
    return (random.random() for _ in range(8))


@pytest.mark.parametrize("length", [8, "count", None])
def test_eight_rows_come_once_each_in_the_same_order_with_three_workers(length):
    plan = Plan(Stream(lambda epoch: range(8), length, shuffle=4), batch_size=3, epochs=2)
    assert rows(plan, workers=3) == rows(plan)
    assert sorted(rows(plan, epoch=1)) == list(range(8))
    assert rows(plan, epoch=0) != rows(plan, epoch=1)


def test_a_random_stream_depends_on_neither_the_batch_size_nor_the_loop():
    expected = rows(Plan(Stream(wandering), batch_size=8, epochs=2))
    with Run(None, Plan(Stream(wandering), batch_size=3, epochs=2), {}) as run:
        assert [x for step in run for x in step.batch.tolist() if random.random() < 2] == expected
    assert len(set(expected)) == 16


def test_ranks_keep_their_own_slices_and_transform_nothing_else():
    seen = []

    def transform(n):
        seen.append(n)
        return noisy(n)

    plan = Plan(Stream(lambda e: range(9), 9), batch_size=4, transform=transform)
    whole = plan.batch(1)
    assert seen == [4, 5, 6, 7]
    (_, share, _) = plan.loader(rank=1, world_size=2)
    assert same(share, [part[2:] for part in whole])


@pytest.mark.parametrize("cap", [None, 1])
@pytest.mark.parametrize("length", [6, None])
def test_a_factory_that_returns_the_same_iterator_fails_at_the_start_of_epoch_1(length, cap):
    spent = iter(range(6))
    plan = Plan(Stream(lambda e: spent, length), batch_size=3, epochs=3, max_steps_per_epoch=cap)
    seen = []
    with pytest.raises(ValueError, match=r"epoch 1 .* same spent iterator"):
        seen.extend(plan.loader(workers=1))
    assert len(seen) == (cap or 2)


@pytest.mark.parametrize("real", [90, 110])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_wrong_length_names_both_numbers_and_the_checkpoint_stays_good(tmp_path, real, drop_last):
    def train(lengths):
        stream = Stream(lambda epoch: range(lengths[epoch]), length=100)
        plan = Plan(stream, batch_size=30, epochs=2, drop_last=drop_last)
        with Run(tmp_path, plan, {}, checkpoint="epoch") as run:
            return [step.epoch for step in run]

    with pytest.raises(ValueError, match=f"in epoch 1 the stream gives {real} samples.* 100"):
        train([100, real])
    assert set(train([100, 100])) == {1}


def test_an_endless_stream_is_bounded_by_steps_or_a_cap():
    endless = Stream(lambda epoch: itertools.count(100 * epoch))
    assert len(Plan(endless, batch_size=2, steps=3).loader()) == 3
    assert rows(Plan(endless, batch_size=2, steps=2)) == [0, 1, 2, 3]
    assert rows(Plan(endless, batch_size=2, epochs=2, max_steps_per_epoch=1)) == [0, 1, 100, 101]
    with pytest.raises(ValueError, match="gives over"):
        rows(Plan(Stream(endless.factory, 4), batch_size=2))


def test_an_iterable_dataset_is_a_stream_that_hears_of_the_epoch():
    class Counting(torch.utils.data.IterableDataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter([self.epoch] * 2)

    assert rows(Plan(Counting(), batch_size=2, epochs=2), workers=1) == [0, 0, 1, 1]


def test_what_a_stream_cannot_tell_is_refused_with_the_cure():
    plan = Plan(Stream(wandering), batch_size=2, epochs=2)
    assert plan.epochs == 2 and "unknown length" in str(plan)
    with pytest.raises(ValueError, match='length="count"'):
        plan.total_steps  # noqa: B018
    with pytest.raises(TypeError, match="no indices"):
        plan.indices(0)
    with pytest.raises(ValueError, match="takes no sampler"):
        Plan(Stream(wandering), batch_size=2, sampler=Shuffle())
    with pytest.raises(TypeError, match="must be a function"):
        Stream(iter([1]))


@pytest.mark.parametrize("cap", [None, 2])
def test_resuming_a_stream_of_unknown_length_rereads_only_that_epoch(tmp_path, cap):
    def stretch(steps):
        opened = []

        def open_epoch(epoch):
            opened.append(epoch)
            return range(10 * epoch, 10 * epoch + 5)

        plan = Plan(Stream(open_epoch), batch_size=2, epochs=3, max_steps_per_epoch=cap)
        with Run(tmp_path, plan, {}) as run:
            return [step.batch.tolist() for step in run.take(steps)], opened

    stretch(7 if cap is None else 5)
    assert stretch(9) == ([[22, 23], [24]][: cap and 1], [2])
    assert stretch(9) == ([], [])
