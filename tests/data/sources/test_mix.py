import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.mixtures import (
    SIZES,
    Blocks,
    Listening,
    Noisy,
    assert_passes,
    batches,
    flat,
    jitter,
    sources,
)
from torch.utils.data import Subset

from paceline import InOrder, Mix, Plan, Shuffle, Stream, Zip, by_step
from paceline.data import generators
from paceline.data.plan.plan import feed_of, plan_of

WEIGHTS = st.fixed_dictionaries({name: st.sampled_from([0, 0.1, 1, 3]) for name in SIZES}).filter(
    lambda weights: any(weights.values())
)
CHANGES = st.one_of(
    st.fixed_dictionaries({"weights": WEIGHTS}),
    st.fixed_dictionaries({"batch_size": st.integers(1, 6)}),
    st.fixed_dictionaries({"weights": st.just({"b": 2}), "batch_size": st.integers(1, 6)}),
)
OPTIONS = st.fixed_dictionaries(
    {
        "batch_size": st.integers(1, 6) | st.just([5, 2, 3]),
        "drop_last": st.booleans(),
        "span_epochs": st.booleans(),
        "max_steps_per_epoch": st.none() | st.integers(1, 4),
    }
)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(WEIGHTS, min_size=2, max_size=2),
    st.booleans(),
    OPTIONS,
    st.dictionaries(st.integers(0, 39), CHANGES, max_size=4),
)
def test_any_plan_keeps_shares_passes_and_its_past(rows, per_batch, options, changes):
    mix = Mix(sources(), by_step({0: rows[0], 9: rows[1]}), length=13, per_batch=per_batch)
    plan, replaced, by_steps = Plan(mix, steps=40, **options), {}, []
    for step in range(40):
        if change := changes.get(step):
            before, plan = batches(plan), plan.replan(step, **change)
            assert batches(plan)[:step] == before[:step]
            replaced |= change.get("weights", {})
        by_steps.append(rows[step >= 9] | replaced)
    found, errors = batches(plan), Counter()
    for step, (batch, weights) in enumerate(zip(found, by_steps, strict=True)):
        assert feed_of(plan).weights(step) == weights
        names = mix.source_of(batch)
        assert all(weights[name] for name in names)
        if per_batch:
            (name,) = set(names)
            names = [name]
        errors.update(names)
        errors.subtract({n: len(names) * w / sum(weights.values()) for n, w in weights.items()})
        assert max(map(abs, errors.values())) < 2
    for name, source in sources().items():
        assert_passes(flat(found), source.tolist())
        count = mix.source_of(flat(found)).count(name)
        assert [name, str(len(source)), str(count)] in [
            r.split()[:3] for r in str(plan).split("\n")
        ]
    fresh = pickle.loads(pickle.dumps(plan))
    assert [fresh.indices(step).tolist() for step in range(39, -1, -1)] == found[::-1]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 200), min_size=1, max_size=12), st.integers(1, 50))
def test_by_default_an_epoch_has_every_sample_once(sizes, batch_size):
    assume(sum(sizes) // batch_size < 100)
    plan = Plan(
        Mix(sources({f"s{n}": s for n, s in enumerate(sizes)})), batch_size=batch_size, epochs=2
    )
    for epoch in (0, 1):
        assert sorted(flat(batches(plan, epoch=epoch))) == list(range(sum(sizes)))


def test_the_order_is_that_of_stored_runs():
    mix = Mix(sources(), by_step({0: {"a": 3, "b": 2, "c": 0}, 2: {"a": 1, "b": 1, "c": 5}}))
    assert batches(Plan(mix, batch_size=6, seed=3)) == [
        [2, 14, 6, 13, 9, 4],
        [12, 8, 11, 3, 1, 14],
        [19, 7, 16, 15, 17, 13],
        [20, 18, 5, 21],
    ]
    huge = Mix({"web": range(10**12), "code": range(10**11)}, {"web": 0.7, "code": 0.3})
    assert Plan(huge, batch_size=4).indices(10**11).tolist() == [
        601507121658,
        1019582993510,
        245613830568,
        243479532675,
    ]


def test_the_order_depends_on_neither_batch_size_nor_epochs():
    weights = {"a": 1, "b": 2, "c": 4}
    plain = Plan(Mix(sources(), weights), batch_size=2, samples=90)
    cut = Plan(Mix(sources(), weights, length=9), batch_size=4, drop_last=True, samples=90)
    assert flat(batches(cut.replan(3, batch_size=5))) == flat(batches(plain))


def test_replan_equals_by_step_and_leaves_other_weights():
    first, second = {"a": 1, "b": 2, "c": 0}, {"a": 1, "b": 2, "c": 6}
    plan = Plan(Mix(sources(), first), batch_size=3, epochs=3)
    expected = batches(Plan(Mix(sources(), by_step({0: first, 5: second})), batch_size=3, epochs=3))
    assert batches(plan.replan(5, weights={"c": 6})) == expected != batches(plan)
    assert batches(plan.replan(1, weights=by_step({0: {"c": 0}, 5: {"c": 6}}))) == expected
    assert batches(plan.replan(9, weights={"c": 1}).replan(5, weights={"c": 6})) == expected
    assert batches(plan.replan(5, weights={"c": 6}).replan(2, weights={"a": 1})) == expected


def test_default_weights_are_shares_so_that_one_can_be_set_beside_them():
    plan = Plan(Mix(sources({"a": 75, "b": 25})), batch_size=4).replan(1, weights={"b": 0.75})
    assert feed_of(plan).weights(1) == {"a": 0.75, "b": 0.75}


@pytest.mark.parametrize("per_batch", [False, True])
def test_a_mix_in_a_mix_has_weights_of_its_own(per_batch):
    a, b, c = sources().values()
    inner = Mix({"b": b, "c": c}, by_step({0: {"b": 1, "c": 0}, 4: {"b": 0, "c": 1}}))
    mix = Mix({"a": a, "rest": inner}, {"a": 1, "rest": 1}, per_batch=per_batch)
    plan = Plan(mix, batch_size=4, steps=16).replan(10, weights={"rest.b": 1, "c": 0})
    found, by_leaf = batches(plan), Mix(sources())
    for steps, other in [(slice(4), "b"), (slice(4, 10), "c"), (slice(10, 16), "b")]:
        assert set(by_leaf.source_of(flat(found[steps]))) == {"a", other}
    for source in (a, b, c):
        assert_passes(flat(found), source.tolist())
    assert feed_of(plan).sources_of(np.array([0, 11, 21])) == ["a", "rest", "rest"]
    assert mix[15] == 15


def test_1024_ranks_get_even_disjoint_shares_of_10_to_the_12_samples():
    mix = Mix({f"s{n}": range(10**10) for n in range(100)}, {f"s{n}": n + 1 for n in range(100)})
    plan = Plan(mix, batch_size=4100)
    (spec,) = feed_of(plan).specs(200_000_000, 200_000_001)
    shares = [spec.for_rank(rank, 1024).own.indices.tolist() for rank in range(1024)]
    assert set(map(len, shares)) == {4, 5} and len(set(flat(shares))) == 4100
    assert abs(mix.source_of(spec.indices).count("s99") - 4100 * 100 / 5050) < 4


def test_a_source_is_read_in_its_own_order_once_for_each_batch():
    blocks = Blocks(10)
    plan = Plan(Mix({"rows": range(50), "b": blocks}, {"rows": 1, "b": 1}), batch_size=8, steps=6)
    batches(plan)
    assert blocks.reads == [[(4 * step + n) % 10 for n in range(4)] for step in range(6)]
    assert len(blocks.keys) == 3


def test_random_draws_are_the_same_on_any_number_of_ranks_and_workers():
    mix = Mix({"a": Noisy(5), "b": torch.zeros(9).double(), "c": Noisy(3)})
    plan = Plan(mix, batch_size=5, epochs=2, span_epochs=True, transform={"b": jitter})
    found = batches(plan)
    assert len(set(flat(found))) == 34
    ranks = [batches(plan, rank=rank, world_size=3) for rank in range(3)]
    assert [flat(parts) for parts in zip(*ranks, strict=True)] == found
    assert batches(plan, workers=2) == found


def test_arrays_are_gathered_with_no_seeding(monkeypatch):
    tables = {n: {"x": x, "name": np.array([n] * len(x))} for n, x in sources().items()}
    plan = Plan(mix := Mix(tables), batch_size=8)
    monkeypatch.setattr(generators, "seed_all", None)
    batch, indices = plan.batch(1), plan.indices(1)
    assert batch["x"].tolist() == indices.tolist() and batch["name"] == mix.source_of(indices)


def test_with_per_batch_sources_may_differ_and_collate_by_name():
    mix = Mix({"pairs": (torch.zeros(6, 2), torch.ones(6)), "text": ["x"] * 6}, per_batch=True)
    pairs, text, *_ = Plan(mix, batch_size=3, collate={"text": "".join}).loader()
    assert [part.shape for part in pairs] == [(3, 2), (3,)] and text == "xxx"


@pytest.mark.parametrize("other", [torch.zeros(4, 3), (torch.zeros(4, 2),) * 2, [{"x": 1}] * 4])
def test_unlike_sources_in_one_batch_are_named(other):
    with pytest.raises((ValueError, TypeError), match=r"'a', 'b'.*per_batch"):
        Plan(Mix({"a": torch.zeros(4, 2), "b": other}), batch_size=4).batch(0)


def test_an_error_names_the_source_and_both_indices():
    with pytest.raises(OSError, match=r"index 2\n.*source 'b', and is sample 7") as caught:
        Plan(Mix({"a": Noisy(5), "b": Noisy(3, bad=2)}), batch_size=8).batch(0)
    assert caught.value.paceline_index == 7


@pytest.mark.parametrize("kind", [Mix, Zip])
def test_each_source_is_told_of_each_epoch_once(kind):
    parts = {"a": Listening(4), "b": Listening(4)}
    list(Plan(kind(parts), batch_size=2, epochs=3).loader())
    assert parts["a"].epochs == parts["b"].epochs == [0, 1, 2]


@pytest.mark.parametrize("kind", [Mix, Zip])
def test_a_source_that_changes_its_length_is_refused(kind):
    growing = Listening(4)
    growing.set_epoch = lambda epoch: setattr(growing, "size", 4 + epoch)
    with pytest.raises(ValueError, match="source 'b' has 5 samples, but had 4"):
        list(Plan(kind({"a": Noisy(4), "b": growing}), batch_size=2, epochs=2).loader())


@pytest.mark.parametrize("options", [{}, {"sampler": Shuffle()}])
def test_substitutes_come_from_the_same_source(options):
    plan = Plan(mix := Mix(sources()), batch_size=4, epochs=2, **options)
    skip = {"step": 0, "steps": [[2, 3]], "samples": [0, 12, 20]}
    planned, found = batches(plan), batches(plan_of(feed_of(plan).skipping([skip])))
    assert list(map(mix.source_of, found)) == list(map(mix.source_of, planned))
    assert not {0, 12, 20} & set(flat(found)) and not set(found[2]) & set(planned[2])
    with pytest.raises(ValueError, match="every sample of source 'b'"):
        feed_of(plan).check_skip({"step": 0, "samples": [11, 12, 13, 14]})


def test_a_sampler_reads_a_mix_without_weights_end_to_end():
    plan = Plan(Mix(sources()), batch_size=22, sampler=[InOrder(), None], epochs=2)
    assert batches(plan)[0] == list(range(22)) == sorted(batches(plan)[1])
    with pytest.raises(ValueError, match="sampler takes their place"):
        plan.replan(1, weights={"a": 1})


def planned(**options):
    return Plan(Mix(sources(), {"a": 1, "b": 0, "c": 0}), batch_size=2, **options)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Mix([range(3)]), "must be a dict by name"),
        (lambda: Mix({}), "sources is empty"),
        (lambda: Mix({1: range(3)}), "must be a string"),
        (lambda: Mix({"a": []}), "'a' has no samples"),
        (lambda: Mix({"a": Stream(lambda epoch: [1])}), "'a' is a stream"),
        (lambda: Mix({"a": Zip(sources())}), "'a' is a Zip"),
        (lambda: Mix({"a": Mix(sources(), per_batch=True)}), "only the outermost"),
        (lambda: Mix(sources(), {"a": 1}), "none for 'b', 'c'"),
        (lambda: Mix(sources(), {"d": 1}), "has 'd'; the sources are"),
        (lambda: Mix(sources(), {0: {"a": 1}}), "use by_step"),
        (lambda: Mix(sources(), [1, 2, 3]), "must be a dict"),
        (lambda: Mix({"a": [1]}, {"a": -1}), "not negative"),
        (lambda: Mix({"a": [1]}, {"a": float("nan")}), "must be a number"),
        (lambda: Mix({"a": [1]}, by_step({0: {"a": 1}, 5: {"a": 0}})), "0 from step 5"),
        (lambda: Mix(sources(), by_step({0: SIZES, 5: {"a": 0}})), "name the same sources"),
        (lambda: Mix(sources()).source_of([22]), "no sample 22"),
        (lambda: Plan(Subset(Mix(sources()), [1]), batch_size=1), "Subset of each source"),
        (lambda: Plan(lambda epoch: Mix(sources()), batch_size=1), "the plan's data itself"),
        (lambda: Plan(Mix({"m": Mix(sources(), length=3)}), batch_size=1), "does not set the"),
        (lambda: planned(sampler=Shuffle()), "would be ignored"),
        (lambda: planned(collate={"a": list}), "pass one function"),
        (lambda: planned(transform={"d": abs}), "transform has 'd'"),
        (lambda: planned().replan(1, sampler=Shuffle()), "takes no sampler"),
        (lambda: planned().replan(1, weights={"d": 1}), "no source of a Mix is named 'd'"),
        (lambda: planned().replan(1, weights={"a": 0}), "from step 1, .* would all be 0"),
        (lambda: planned().replan(1, weights=0.3), "name each source"),
        (lambda: Plan([1], batch_size=1).replan(0, weights={"a": 1}), "not a Mix"),
        (
            lambda: Plan(Stream(lambda epoch: [1]), batch_size=1).replan(0, weights={"a": 1}),
            "is a stream",
        ),
    ],
)
def test_what_has_no_meaning_is_refused(make, words):
    with pytest.raises((TypeError, ValueError, IndexError), match=words):
        make()
