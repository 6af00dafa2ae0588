import pickle

import numpy as np
import pytest
import torch
from support.mixtures import Blocks, assert_passes, flat, jitter, sources

from paceline import InOrder, Mix, Plan, TokenBudget, Zip
from paceline.data.plan.plan import feed_of, plan_of


def column(plan, name, **options):
    return [batch[name].tolist() for batch in plan.loader(**options)]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": [4, 3], "drop_last": True},
        {"batch_size": 4, "span_epochs": True},
        {"batch_size": 2, "max_steps_per_epoch": 3},
        {"batch_size": 2, "sampler": InOrder([5, 1, 3])},
        {"sampler": TokenBudget(range(1, 12), max_tokens=20)},
    ],
    ids=str,
)
def test_the_first_source_is_as_if_alone_and_the_others_keep_their_ratio(options):
    plan = Plan(Zip(sources(), {"c": 3}), epochs=4, transform={"a": jitter}, **options)
    alone = Plan(sources()["a"], epochs=4, transform=jitter, **options)
    assert column(plan, "a") == [batch.tolist() for batch in alone.loader()]
    assert plan.indices(3).tolist() == alone.indices(3).tolist()
    for name, ratio in [("b", 1), ("c", 3)]:
        found = column(plan, name)
        assert list(map(len, found)) == [ratio * len(batch) for batch in alone.loader()]
        assert_passes(flat(found), sources()[name].tolist())
        assert pickle.loads(pickle.dumps(plan)).batch(5)[name].tolist() == found[5]


def test_the_order_and_the_draws_are_those_of_stored_runs():
    batch = Plan(Zip(sources(), {"c": 2}), batch_size=2, seed=3, transform=jitter).batch(2)
    assert (100 * torch.cat(list(batch.values()))).int().tolist() == [
        322,
        740,
        1413,
        1368,
        1947,
        1511,
        2113,
        2002,
    ]


def test_every_source_is_sliced_by_rank_and_has_randomness_of_its_own():
    zeros = torch.zeros(7)
    data = Zip({"a": zeros, "b": zeros, "c": zeros}, {"c": 2})
    plan = Plan(data, batch_size=5, epochs=2, span_epochs=True, transform=jitter)
    draws = []
    for name in "abc":
        ranks = [column(plan, name, rank=rank, world_size=5) for rank in range(5)]
        found = [flat(parts) for parts in zip(*ranks, strict=True)]
        assert found == column(plan, name)
        draws += flat(found)
    assert len(set(draws)) == len(draws) == 56
    assert column(plan, "c", workers=2) == found


def test_collate_gets_one_source_at_a_time():
    data = Zip({"a": [1, 1], "b": (blocks := Blocks(9))}, {"b": 2})
    assert Plan(data, batch_size=2, collate=sum).batch(0) == {"a": 2, "b": 6}
    assert blocks.reads == [[0, 1, 2, 3]]
    assert Plan(data, batch_size=2, collate={"b": tuple}).batch(0)["b"] == (0, 1, 2, 3)


@pytest.mark.parametrize("per_batch", [False, True])
@pytest.mark.parametrize("order", [["a", "pool"], ["pool", "a"]])
def test_a_mix_in_a_zip_follows_its_weights(order, per_batch):
    a, b, c = sources().values()
    parts = {"a": a, "pool": Mix({"b": b, "c": c}, {"b": 1, "c": 1}, per_batch=per_batch)}
    data = Zip({name: parts[name] for name in order}, {order[1]: 2})
    plan = Plan(data, batch_size=3, steps=20).replan(15, weights={"pool": {"b": 0}}, batch_size=2)
    found = column(plan, "pool")
    assert min(flat(found[:15])) == 11 and min(flat(found[15:])) == 15
    assert [plan.batch(step)["pool"].tolist() for step in range(20)] == found
    for source in (b, c):
        assert_passes(flat(found), source.tolist())
    assert feed_of(plan).weights(15) == {"pool.b": 0, "pool.c": 1}
    assert feed_of(plan).sources_of(np.array([5])) == ["a" if order[0] == "a" else "pool.c"]


def test_skips_reach_every_source():
    plan = Plan(Zip(sources()), batch_size=2, epochs=2)
    feed_of(plan).check_skip(skip := {"step": 0, "steps": [[1, 2]], "samples": [3, 21]})
    skipped = plan_of(feed_of(plan).skipping([skip]))
    for name, source in sources().items():
        planned, found = column(plan, name), column(skipped, name)
        assert set(flat(found)) <= set(source.tolist()) - {3, 21}
        assert not set(found[1]) & set(planned[1])


def test_the_description_says_how_often_each_source_is_passed_through():
    assert str(Plan(Zip(sources(), {"c": 2}), batch_size=4, epochs=2)).splitlines()[-4:] == [
        "source  size  samples  share  passes",
        "     a    11       22  25.0%    2.00",
        "     b     4       22  25.0%    5.50",
        "     c     7       44  50.0%    6.29",
    ]


@pytest.mark.parametrize(
    ("ratios", "words"),
    [
        ({"b": 0.5}, "must be an integer, so that every rank"),
        ({"b": 0}, "above 0"),
        ({"b": 1e18}, "at most 100,000"),
        ({"a": 2}, "its ratio is 1"),
        ({"d": 2}, "ratios has 'd'"),
    ],
)
def test_a_ratio_that_cannot_be_kept_is_refused(ratios, words):
    with pytest.raises(ValueError, match=words):
        Zip(sources(), ratios)
