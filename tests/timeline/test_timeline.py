import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline import InOrder, Plan, Stream


def plan_of(size, **options):
    return Plan(torch.arange(size), **options)


def steps_by_epoch(plan):
    return [plan.steps_in_epoch(epoch) for epoch in range(plan.epochs)]


@pytest.mark.parametrize(
    ("size", "options", "steps"),
    [
        (1797, dict(batch_size=[16, 32, 64, 128], epochs=4), [113, 57, 29, 15]),
        (1000, dict(batch_size=[16, 32, 64], epochs=5), [63, 32, 16, 16, 16]),
        (10, dict(batch_size=1, steps=100), [10] * 10),
        (10, dict(batch_size=1, steps=100, epochs=3), [10] * 3),
        (10, dict(batch_size=1, steps=13), [10, 3]),
        (10, dict(batch_size=3), [4]),
        (10, dict(batch_size=3, drop_last=True), [3]),
        (100, dict(batch_size=32, epochs=8, span_epochs=True), [4, 3, 3, 3, 3, 3, 3, 3]),
        (10, dict(batch_size=lambda e: e + 1, epochs=3, max_steps_per_epoch=[2, None]), [2, 5, 4]),
        (10, dict(batch_size=np.array([2, 5]), epochs=np.int64(3)), [5, 2, 2]),
    ],
)
def test_epochs_have_these_steps(size, options, steps):
    plan = plan_of(size, **options)
    assert steps_by_epoch(plan) == steps
    assert plan.total_steps == sum(steps) == len(list(plan.loader()))
    assert {type(count) for count in [plan.total_steps, *steps_by_epoch(plan)]} == {int}


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (5, dict(batch_size=8, drop_last=True), "epoch 0 would be empty"),
        (9, dict(batch_size=[4, 4, 0], epochs=3), "batch_size for epoch 2 is 0; it must be at"),
        (5, dict(batch_size=12, epochs=4, span_epochs=True), "epoch 1 would be empty"),
        (5, dict(batch_size=12, steps=1, span_epochs=True), "epoch 1 would be empty"),
        (0, dict(batch_size=1), "no samples"),
        (5, dict(), "batch_size for epoch 0 is missing"),
        (5, dict(batch_size=2.5), "must be an integer"),
        (5, dict(batch_size=[]), "empty list"),
        (5, dict(batch_size=1, epochs=0), "epochs is 0"),
        (5, dict(batch_size=1, epochs=10**9), "at most 1,000,000 epochs"),
    ],
)
def test_a_senseless_plan_is_refused_with_its_cause(size, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plan_of(size, **options)


@pytest.mark.parametrize("question", ["locate", "indices", "batch", "steps_in_epoch", "loader"])
@pytest.mark.parametrize("place", [-1, 6])
def test_a_place_outside_the_plan_is_refused(question, place):
    with pytest.raises(IndexError, match="the plan has"):
        getattr(plan_of(6, batch_size=2, epochs=2), question)(place)


def by_hand(sizes, batch_sizes, caps, steps, drop_last, span_epochs):
    """(epoch, samples) for each step, found by really walking; None if an epoch gets no step."""
    queues = [[(epoch, n) for n in range(size)] for epoch, size in enumerate(sizes)]
    walked = []
    for epoch, queue in enumerate(queues):
        own = 0
        while queue and own != caps[epoch] and len(walked) != steps:
            batch, queue = queue[: batch_sizes[epoch]], queue[batch_sizes[epoch] :]
            if (short := batch_sizes[epoch] - len(batch)) and span_epochs and queues[epoch + 1 :]:
                if short > len(queues[epoch + 1]):
                    return None
                batch += queues[epoch + 1][:short]
                del queues[epoch + 1][:short]
            elif short and drop_last:
                break
            walked.append((epoch, [100 * e + n for e, n in batch]))
            own += 1
        if not own:
            return None
        if len(walked) == steps:
            break
    return walked


@st.composite
def shapes(draw):
    def by_epoch(values):
        return draw(st.lists(values, min_size=epochs, max_size=epochs))

    epochs = draw(st.integers(1, 5))
    return (
        by_epoch(st.integers(1, 30)),
        by_epoch(st.integers(1, 8)),
        by_epoch(st.none() | st.integers(1, 6)),
        draw(st.none() | st.integers(1, 30)),
        draw(st.booleans()),
        draw(st.booleans()),
    )


def build(kind, sizes, batch_sizes, caps, steps, drop_last, span_epochs):
    def rows(epoch):
        return torch.arange(sizes[epoch]) + 100 * epoch

    lengths = {"declared": sizes.__getitem__, "count": "count", "unknown": None}
    return Plan(
        rows if kind == "arrays" else Stream(rows, lengths[kind]),
        sampler=InOrder() if kind == "arrays" else None,
        batch_size=batch_sizes,
        epochs=len(sizes),
        steps=steps,
        max_steps_per_epoch=caps,
        drop_last=drop_last,
        span_epochs=span_epochs,
    )


@given(shapes(), st.sampled_from(["arrays", "declared", "count"]))
def test_every_count_agrees_with_really_iterating(shape, kind):
    if (walked := by_hand(*shape)) is None:
        with pytest.raises(ValueError, match="would be empty"):
            build(kind, *shape)
        return
    plan = build(kind, *shape)
    assert [batch.tolist() for batch in plan.loader()] == [batch for _, batch in walked]
    assert (plan.total_steps, plan.epochs) == (len(walked), walked[-1][0] + 1)
    for step, (epoch, batch) in enumerate(walked):
        assert plan.batch(step).tolist() == batch
        assert plan.locate(step) == (epoch, step - plan.steps_before_epoch(epoch))
        assert plan.samples_before_step(step) == sum(len(b) for _, b in walked[:step])
    for epoch in range(plan.epochs):
        own = [batch for e, batch in walked if e == epoch]
        assert plan.steps_in_epoch(epoch) == len(own) == len(plan.loader(epoch))
        assert plan.samples_in_epoch(epoch) == sum(map(len, own))
        assert [batch.tolist() for batch in plan.loader(epoch, start=1)] == own[1:]


@given(shapes(), st.data())
def test_a_stream_of_unknown_length_gives_the_batches_of_a_known_one(shape, data):
    if (walked := by_hand(*shape)) is None:
        with pytest.raises(ValueError, match="would be empty"):
            list(build("unknown", *shape).loader())
        return
    batches = [batch for _, batch in walked]
    step = data.draw(st.integers(0, len(walked) - 1))
    epoch = walked[step][0]
    assert [batch.tolist() for batch in build("unknown", *shape).loader()] == batches
    assert [b.tolist() for b in build("unknown", *shape).loader(start=step)] == batches[step:]
    own = [batch for e, batch in walked if e == epoch]
    assert [batch.tolist() for batch in build("unknown", *shape).loader(epoch)] == own
    with pytest.raises(IndexError):
        build("unknown", *shape).batch(len(walked))


def test_equal_epochs_share_a_row_and_intervals_get_a_column():
    plan = plan_of(1000, batch_size=[16, 32, 64], epochs=5)
    assert plan.describe(log="5 steps", save="10 min", check="2/epoch").splitlines() == [
        "1,000 samples: 63 + 32 + 16 + 16 + 16 = 143 steps",
        "epoch  samples  batch size  steps  step numbers  log (5 steps)  check (2/epoch)",
        "    0    1,000          16     63          0-62  4 9 14 ... 59            31 62",
        "    1    1,000          32     32         63-94  1 6 11 ... 31            15 31",
        "    2    1,000          64     16        95-110         4 9 14             7 15",
        "    3    1,000          64     16       111-126         3 8 13             7 15",
        "    4    1,000          64     16       127-142         2 7 12             7 15",
        "Intervals are listed by their step within the epoch, from 0.",
        "save: every 600 seconds",
    ]
    assert str(plan).splitlines()[-1].split() == ["2-4", "1,000", "64", "16", "95-142"]
