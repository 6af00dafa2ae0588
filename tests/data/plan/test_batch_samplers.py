"""Batches that a sampler makes: they outlast a skip, and each source of a Mix can have its own."""

import pickle
from itertools import pairwise

import numpy as np
import pytest
import torch
from support.mixtures import batches, flat
from torch.utils.data import BatchSampler, RandomSampler

from paceline import Mix, Plan, PlanChanged, Run, Shuffle, TokenBudget, Zip, by_step, pad_collate
from paceline.data.plan.plan import feed_of, plan_of

# No batch has two samples of one class, which is the index modulo 4.
MADE = [list(range(start, stop)) for start, stop in pairwise([0, 4, 8, 11, 15, 19, 20, 24])]
GOLDEN = [[0, 20, 2, 3], [4, 5, 6, 7], [21, 23, 20]]  # from paceline 0.2


def skipped(plan, **skip):
    return plan_of(feed_of(plan).skipping([{"step": 0, "keep_batches": True} | skip]))


def test_a_skipped_sample_is_left_out_and_a_skipped_step_gets_another_of_the_batches():
    plan = Plan(torch.arange(24), sampler=MADE)
    assert batches(skipped(plan, samples=[1, 9]))[:3] == [[0, 2, 3], MADE[1], [8, 10]]
    for draw in range(5):
        found = batches(skipped(plan, steps=[[0, 3], [6, 7]], samples=[19], draw=draw))
        assert found[3:5] == MADE[3:5] and all(batch in MADE[3:5] for batch in found)


def test_a_longer_batch_in_an_epochs_last_step_stays_in_that_epoch():
    plan = Plan(lambda epoch: [epoch] * 5, sampler=[[0, 1, 2, 3], [4]], transform=abs, epochs=2)
    assert batches(skipped(plan, steps=[[1, 2]]))[1] == [0] * 4


def test_a_zip_keeps_its_ratio_beside_such_batches():
    data = Zip({"a": torch.arange(24), "b": torch.arange(50)}, {"b": 2})
    plan = skipped(Plan(data, sampler=MADE), steps=[[2, 3]], samples=[1, 24 + 7])
    for batch in plan.loader():
        assert batch["a"].tolist() in [[0, 2, 3], *MADE[1:2], *MADE[3:]]
        assert len(batch["b"]) == 2 * len(batch["a"]) and 7 not in batch["b"]


def test_a_skip_that_a_release_has_stored_keeps_its_substitutes():
    feed = feed_of(Plan(torch.arange(24), sampler=MADE))
    stored = feed.skipping([{"step": 0, "steps": [[2, 3]], "samples": [1]}])
    assert batches(plan_of(stored))[:3] == GOLDEN
    later = stored.skipping([{"step": 3, "samples": [12], "keep_batches": True}])
    assert batches(plan_of(later))[:4] == [*GOLDEN, [11, 13, 14]]


LENGTHS = np.random.default_rng(0).integers(1, 20, 40)
SAMPLERS = {
    "text": TokenBudget(LENGTHS, 60),
    "pairs": BatchSampler(RandomSampler(range(10)), 3, drop_last=False),
    "rows": Shuffle(range(7)),
}


def mixed(weights=None, length=None, **options):
    text = [torch.full((length,), index) for index, length in enumerate(LENGTHS)]
    sources = {"text": text, "pairs": torch.arange(40, 50), "rows": torch.arange(50, 60)}
    mix = Mix(sources, weights, length=length, per_batch=True)
    options = dict(batch_size=2, sampler=SAMPLERS, collate={"text": pad_collate(-1)}) | options
    return Plan(mix, **options)


def indices_of(plan):
    """As the batches show them. Each count of the plan must agree."""
    found = [(batch if batch.ndim == 1 else batch[:, 0]).tolist() for batch in plan.loader()]
    assert found == [plan.indices(step).tolist() for step in range(plan.total_steps)]
    before = [plan.samples_before_step(step) for step in range(plan.total_steps + 1)]
    assert np.diff(before).tolist() == list(map(len, found))
    return found


def by_source(found):
    spans = {"text": range(40), "pairs": range(40, 50), "rows": range(50, 60)}
    assert all(any(set(batch) <= set(span) for span in spans.values()) for batch in found)
    return {name: [batch for batch in found if batch[0] in span] for name, span in spans.items()}


def test_by_default_an_epoch_is_one_pass_over_each_sources_batches():
    found = indices_of(plan := mixed())
    own = by_source(found)
    assert sorted(flat(found)) == list(range(57))
    assert all(len(batch) * LENGTHS[batch].max() <= 60 for batch in own["text"])
    assert [list(map(len, own[name])) for name in ("pairs", "rows")] == [[3, 3, 3, 1], [2, 2, 2, 1]]
    assert str(plan).splitlines()[-1].split() == ["rows", "10", "7", "12.3%", "0.70"]
    assert indices_of(pickle.loads(pickle.dumps(plan))) == found


def test_weights_count_steps_and_an_epoch_ends_with_the_step_that_reaches_its_length():
    plan = mixed({"text": 2, "pairs": 1, "rows": 1}, length=30, steps=80)
    own = by_source(indices_of(plan))
    assert [len(batches) for batches in own.values()] == [40, 20, 20]
    passes = np.reshape(flat(own["pairs"]), (5, 10))
    assert (np.sort(passes) == np.arange(40, 50)).all() and len(np.unique(passes, axis=0)) == 5
    for epoch in range(plan.epochs - 1):
        last = len(plan.indices(plan.steps_before_epoch(epoch + 1) - 1))
        assert plan.samples_in_epoch(epoch) - last < 30 <= plan.samples_in_epoch(epoch)
    capped = mixed({"text": 2, "pairs": 1, "rows": 1}, steps=80, max_steps_per_epoch=5)
    assert capped.epochs == 16 and indices_of(capped) == indices_of(plan)


def test_new_weights_hold_in_mid_epoch_and_a_run_resumes_under_them(tmp_path):
    even = {"text": 1, "pairs": 1, "rows": 1}
    expected = indices_of(mixed(by_step({0: even, 5: even | {"text": 0}}), epochs=2))
    assert indices_of(mixed(even, epochs=2).replan(5, weights={"text": 0})) == expected
    seen = []
    for steps in (3, 4, 99):
        with Run(tmp_path, mixed(even, epochs=2), {}) as run:
            for step in run.take(steps):
                seen.append(step.indices.tolist())
                if step.index == 4:
                    run.replan(weights={"text": 0})
    assert seen == expected
    other = mixed(even, epochs=2, sampler=SAMPLERS | {"text": TokenBudget(LENGTHS, 61)})
    with pytest.raises(PlanChanged, match=r"source 'text' was .*max_tokens=60"):
        Run(tmp_path, other, {}).__enter__()


def test_a_skipped_step_gets_another_batch_of_its_source():
    own = by_source(found := indices_of(plan := mixed()))
    step, sample = found.index(own["pairs"][0]), own["rows"][0][0]
    after = skipped(plan, steps=[[step, step + 1]], samples=[sample])
    assert after.indices(step).tolist() in own["pairs"][1:]
    assert after.indices(found.index(own["rows"][0])).tolist() == own["rows"][0][1:]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: mixed(batch_size=None), "source 'rows' has no sampler that makes batches"),
        (lambda: mixed(batch_size=[2, 3]), "batch_size is one number"),
        (lambda: mixed(sampler=SAMPLERS | {"rows": [[0, 1]]}), "leave out batch_size"),
        (lambda: mixed(sampler={"txet": Shuffle()}), "sampler has 'txet'; the sources are"),
        (lambda: mixed().replan(1, batch_size=4), "fixes its own batches"),
        (lambda: mixed().replan(1, sampler=Shuffle()), "change the weights"),
        (lambda: Plan(Mix({"a": range(3)}), sampler={"a": Shuffle()}), "per_batch=True"),
    ],
)
def test_what_samplers_by_source_cannot_do_is_refused(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()
