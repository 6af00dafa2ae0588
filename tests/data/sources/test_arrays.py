"""A batch has the values that the arrays hold at its step."""

import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from support import same
from torch.utils.data import Subset, TensorDataset

from paceline import InOrder, Mix, Plan, Run
from paceline.data.plan.plan import feed_of

EDITS = {
    "in place": lambda y: y.add_(1),
    "through data": lambda y: y.data.add_(1),
    "through numpy": lambda y: y.numpy().__iadd__(1),
    "data replaced": lambda y: setattr(y, "data", y + 1),
    "set_": lambda y: y.set_(y + 1),
    "another dtype": lambda y: setattr(y, "data", y.double() + 1),
    "moved to shared memory": lambda y: y.share_memory_().add_(1),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("transform", [None, lambda sample: sample])
@pytest.mark.parametrize("mixed", [False, True])
def test_an_edit_is_seen_at_the_next_step(edit, transform, mixed):
    y = torch.arange(12.0)
    plan = Plan(Mix({"a": y, "b": y}) if mixed else y, batch_size=4, transform=transform)
    for step, batch in enumerate(plan.loader()):
        assert same(batch, y[plan.indices(step) % 12])
        edit(y)


def test_columns_and_indices_that_are_replaced_are_seen_at_the_next_step():
    subset, table = Subset(TensorDataset(torch.arange(6)), [0, 1]), {"y": torch.zeros(2)}
    chosen, named = (Plan(data, batch_size=2, sampler=InOrder()) for data in (subset, table))
    subset.dataset.tensors, subset.indices = (torch.arange(6) * 10,), [4, 5]
    subset.indices.reverse()
    table["y"] = torch.ones(2)
    assert chosen.batch(0)[0].tolist() == [50, 40] and named.batch(0)["y"].tolist() == [1, 1]


def test_data_that_has_grown_is_refused_at_the_next_epoch():
    subset = Subset(torch.arange(6), [0, 1])
    with Run(None, Plan(subset, batch_size=2, epochs=2), {}) as run:
        list(run.take(1))
        subset.indices.append(2)
        for attempt in (run.reload_data, lambda: list(run)):
            with pytest.raises(ValueError, match="has 3 samples, but had 2"):
                attempt()


def test_the_sources_of_a_mix_give_their_own_rows_whatever_holds_them():
    x, names = torch.rand(30, 3), np.array([f"{n}" for n in range(30)])
    sources = {
        "a": (x[:10].numpy(), names[:10].astype("U1")),
        "b": Subset((x, names), range(10, 25)),
        "c": (x[25:], names[25:].astype(object)),
    }
    plan = Plan(Mix(sources), batch_size=4)
    expected = [[x[plan.indices(s)], names[plan.indices(s)].tolist()] for s in range(8)]
    assert same(list(plan.loader()), expected)


@pytest.mark.parametrize("mixed", [False, True])
def test_rows_go_straight_into_the_memory_that_is_offered(mixed):
    x, offered = torch.rand(8, 3), []

    def allocate(shape, dtype):
        offered.append(torch.empty(shape, dtype=dtype))
        return offered[-1]

    feed = feed_of(Plan(Mix({"a": x[:4], "b": x[4:]}) if mixed else x, batch_size=8))
    (spec,) = feed.specs()
    assert feed.reader.read(spec, allocate) is offered[0] and same(offered[0], x[spec.items])


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
@pytest.mark.parametrize("transform", [None, lambda row: row])
def test_unsigned_tensors_give_their_values(dtype, transform):
    tokens = torch.arange(60_000, 60_006).to(dtype)
    for data in (tokens, Mix({"a": tokens[:3], "b": tokens[3:]})):
        batch = Plan(data, batch_size=6, sampler=InOrder(), transform=transform).batch(0)
        assert batch.dtype == dtype and batch.tolist() == tokens.tolist()


@pytest.mark.parametrize("transform", [None, lambda sample: sample])
def test_pandas_series_are_columns_that_are_read_by_position(transform):
    frame = pd.DataFrame({"x": np.arange(4.0), "y": pd.array([4, 5, 6, 7]), "text": list("abab")})
    frame = frame.iloc[[2, 0, 3, 1]].astype({"text": "category"})
    options = dict(batch_size=4, sampler=InOrder(), transform=transform)
    x, y = Plan((frame["x"], frame["y"]), **options).batch(0)
    assert (x.tolist(), y.tolist()) == (frame["x"].tolist(), frame["y"].tolist())
    batch = Plan({"image": torch.zeros(4, 2), "text": frame["text"]}, **options).batch(0)
    assert list(batch["text"]) == list("aabb")


def test_the_advice_for_a_data_frame_gives_batches_that_a_model_takes():
    frame, inputs = pd.DataFrame({"a": [0.5, 1.5], "b": [1, 2], "label": [0, 1]}), ["a", "b"]
    for data in (frame, (frame[inputs], frame["label"]), {"x": frame}):
        with pytest.raises(TypeError) as caught:
            Plan(data, batch_size=2)
        advised = eval(str(caught.value).partition("as in ")[2])
        x, y = Plan(advised, batch_size=2).batch(0)
        assert torch.nn.functional.cross_entropy(torch.nn.Linear(2, 2)(x), y) > 0


def test_the_data_of_an_epoch_is_freed_before_that_of_the_next_is_made():
    made = []

    def data(epoch):
        assert all(earlier() is None for earlier in made)
        made.append(weakref.ref(x := torch.rand(8, 2)))
        return {"x": x}

    assert len(list(Plan(data, batch_size=4, epochs=3).loader())) == 6
