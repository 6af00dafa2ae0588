import weakref

import numpy as np
import pytest
import torch
from support import same
from support.datasets import Made, Pair

from paceline import InOrder, Plan, pad_collate
from paceline.data.collate import collate
from paceline.data.plan import feed_of


def image(index, channels=3):
    return torch.arange(channels * 2.0**14).view(channels, 128, 128) + index


def channels_last(index, channels=3):
    return image(index, channels).view(128, 128, channels).permute(2, 0, 1)


SAMPLES = {
    "bare": image,
    "a tuple": lambda i: (image(i), i, "name", image(i).long()),
    "a dict of arrays": lambda i: {"x": image(i).numpy().T, "y": np.int8(i)},
    "nested": lambda i: [Pair(image(i), i), image(i).bfloat16()],
    "another byte order": lambda i: image(i).numpy().astype(">f4"),
    "text": lambda i: np.full(2**15, str(i)),
    "channels last": channels_last,
    "one channel, last": lambda i: channels_last(i, 1),
    "a wider type later": lambda i: (image(i), image(i).double() if i % 4 == 2 else image(i)),
    "an array later": lambda i: image(i).numpy() if i % 4 < 2 else image(i).numpy().astype(int),
    "a gradient later": lambda i: image(i).requires_grad_(i % 4 == 3),
}


@pytest.mark.parametrize("make", SAMPLES.values(), ids=SAMPLES)
def test_the_batch_is_the_one_that_collate_makes_of_all_the_samples(make):
    batch = Plan(Made(8, make), batch_size=4, sampler=InOrder()).batch(1)
    expected = collate([make(index) for index in range(4, 8)])
    assert same(batch, expected)
    if torch.is_tensor(batch):
        assert (batch.stride(), batch.requires_grad) == (expected.stride(), expected.requires_grad)


def test_workers_make_the_same_batches_across_an_epochs_end():
    data = Made(10, lambda i: (image(i) + torch.rand(1), {"y": i}, image(i).numpy()))
    plan = Plan(data, batch_size=4, epochs=2, span_epochs=True)
    apart = Plan(data, batch_size=4, epochs=2, span_epochs=True, collate=collate)
    assert same(list(plan.loader(workers=1)), list(apart.loader()))


def test_a_sample_is_freed_once_it_is_in_the_memory_that_was_offered():
    made, offered = [], []

    def make(index):
        assert all(earlier() is None for earlier in made)
        made.append(weakref.ref(pixels := image(index)))
        return {"x": pixels}

    def allocate(shape, dtype):
        offered.append(torch.empty(shape, dtype=dtype))
        return offered[-1]

    feed = feed_of(Plan(Made(4, make), batch_size=4))
    assert feed.reader.read(next(feed.specs()), allocate)["x"] is offered[0]
    assert len(offered) == 1 and len(made) == 4


def test_the_datasets_own_samples_stay_as_they_are():
    samples = [{"x": image(index)} for index in range(2)]
    Plan(Made(2, samples.__getitem__), batch_size=2).batch(0)["x"].zero_()
    assert same(samples, [{"x": image(index)} for index in range(2)])


def test_samples_that_getitems_drops_leave_no_empty_rows():
    class Dropping(Made):
        def __getitems__(self, indices):
            return indices[1:]

    plan = Plan(Dropping(3, int), batch_size=3, sampler=InOrder(), transform=image)
    assert same(plan.batch(0), torch.stack([image(1), image(2)]))


def test_unequal_samples_are_refused_by_collate_and_can_be_padded():
    data = Made(3, lambda i: {"x": torch.ones(2**15 + i // 2)})
    with pytest.raises(RuntimeError, match=r"(?s)equal size.*pad_collate") as raised:
        Plan(data, batch_size=3, sampler=InOrder()).batch(0)
    assert not hasattr(raised.value, "paceline_index")
    assert Plan(data, batch_size=3, collate=pad_collate()).batch(0)["x"].shape == (3, 2**15 + 1)
