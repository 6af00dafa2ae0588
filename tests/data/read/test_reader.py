import json
import random

import numpy as np
import pytest
import torch
from support import same
from support.datasets import Made, noisy
from support.processes import started
from threadpoolctl import threadpool_info, threadpool_limits
from torch.utils.data import Subset

from paceline import InOrder, Plan, Run, Stream
from paceline.data import generators
from paceline.timeline.keys import key, mix


def next_draws():
    return [noisy(0) for _ in range(3)]


def forked_noise():
    with torch.random.fork_rng(devices=[]):
        return torch.rand(()).item()


def test_augmentation_is_the_same_for_any_workers_and_differs_by_sample_and_epoch():
    plan = Plan(Made(10, noisy), batch_size=4, epochs=3)
    batches = list(plan.loader())
    for workers in (1, 2, 4):
        assert same(list(plan.loader(workers=workers)), batches)
    assert len({value for batch in batches for part in batch[1:] for value in part.tolist()}) == 90


@pytest.mark.parametrize("draw", [forked_noise, np.random.normal, random.random])
@pytest.mark.parametrize("drawers", [range(12), range(4, 12), [9]])
def test_every_sample_is_seeded_whichever_of_them_draw(draw, drawers):
    def make(index):
        return draw() if index in drawers else 0.0

    expected = []
    for index in range(12):
        generators.seed_all(mix(key(0, "sample", 0), index))
        expected.append(make(index))
    plan = Plan(Made(12, make), batch_size=4, sampler=InOrder())
    assert torch.cat(list(plan.loader())).tolist() == expected


@pytest.mark.parametrize("peek", [forked_noise, lambda: float(torch.initial_seed())])
def test_code_that_depends_on_a_generator_without_moving_it_is_seeded_too(peek):
    plan = Plan(Made(12, lambda _: peek()), batch_size=4)
    assert len(set(torch.cat(list(plan.loader())).tolist())) == 12


def test_torch_and_numpy_do_not_draw_the_same_bits():
    def both(_):
        return torch.randint(2**16, ()).item(), int(np.random.bytes(4)[0])

    ours, theirs = Plan(Made(64, both), batch_size=64).batch(0)
    assert (ours % 256 == theirs).sum() < 5


@pytest.mark.parametrize("self_test_passes", [True, False])
@pytest.mark.parametrize("spare_normals", [0, 1])
@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
def test_reading_and_evaluating_leave_the_callers_generators_alone(
    spare_normals, bits, self_test_passes, monkeypatch
):
    if not self_test_passes:
        monkeypatch.setattr(generators, "_numpy_words", lambda bits: None)

    def start():
        np.random.set_bit_generator(bits(1))
        torch.manual_seed(1)
        random.seed(1)
        np.random.normal(size=spare_normals)

    original = np.random.get_bit_generator()
    start()
    expected = next_draws()
    start()
    plan = Plan(lambda epoch: Made(6, noisy), batch_size=4)
    plan.batch(1)
    list(plan.loader())
    list(plan.loader(workers=1))
    with Run(None, plan, {}) as run:
        run.evaluate(lambda batch: {"noise": sum(noisy(0))}, plan)
    drawn = next_draws()
    np.random.set_bit_generator(original)
    assert drawn == expected


def test_memory_that_differs_from_the_official_state_is_not_used():
    memory = np.arange(4, dtype=np.uint32)
    assert generators._checked_memory(memory.ctypes.data, [0, 1, 2, 3]) is not None
    assert generators._checked_memory(memory.ctypes.data, [3, 0, 1, 2]) is None


def test_user_code_runs_once_for_each_sample():
    def halve(sample):
        if sample.pop("index") >= 4:
            random.random()
        return sample["x"].div_(2)

    data = [{"index": index, "x": torch.ones(())} for index in range(12)]
    plan = Plan(data, batch_size=4, sampler=InOrder(), transform=halve)
    assert torch.cat(list(plan.loader())).tolist() == [0.5] * 12


@pytest.mark.parametrize("data", [np.arange(9), list(range(9)), range(9), Stream(lambda e: [1, 2])])
def test_data_that_runs_no_user_code_is_not_seeded(data, monkeypatch):
    batches = iter(Plan(data, batch_size=1).loader())
    next(batches)
    monkeypatch.setattr(generators, "seed_all", None)
    assert list(batches)


def test_large_sums_in_a_transform_do_not_depend_on_the_threads():
    def sums(_):
        row = torch.randn(160_000)
        return row.sum(), torch.dot(row, row), np.linalg.norm(np.random.normal(size=160_000))

    def on_two_threads():
        torch.set_num_threads(2)
        threadpool_limits(2)
        before = torch.__config__.parallel_info(), threadpool_info()
        plan = Plan(Made(8, sums), batch_size=8)
        assert same(list(plan.loader()), list(plan.loader(workers=1)))
        assert (torch.__config__.parallel_info(), threadpool_info()) == before

    with started(on_two_threads) as child:
        child.result()


class Batched(Made):
    def __getitems__(self, indices):
        return list(map(self.make, indices))


def failing(index):
    return json.loads("{") if index == 7 else index  # an error that pickles without its attributes


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("options", "index"),
    [
        (dict(data=Made(12, failing)), 7),
        (dict(data=Batched(12, failing)), 7),
        (dict(data=Subset(Made(12, failing), [9, 7, 8])), 1),
        (dict(data=Subset([1, 2], [0, 1, 5])), 2),
        (dict(data=np.arange(12), transform=failing), 7),
        (dict(data=range(12), transform=lambda n: next(iter([] if n == 7 else [n]))), 7),
        (dict(data=range(12), collate=lambda _: failing(7)), None),
        (dict(data=Stream(lambda epoch: range(12)), transform=failing), None),
    ],
)
def test_only_an_error_in_one_indexed_sample_carries_its_index(options, index, workers):
    with pytest.raises((ValueError, IndexError, RuntimeError), match=r"while \w+ step") as caught:
        list(Plan(**options, batch_size=4).loader(workers=workers))
    assert getattr(caught.value, "paceline_index", None) == index


def test_sixty_four_ranks_share_out_every_batch_with_its_augmentation():
    plan = Plan(Made(330, noisy), batch_size=[150, 101], epochs=2, span_epochs=True)
    by_rank = [list(plan.loader(rank=rank, world_size=64)) for rank in range(64)]
    assert len(plan.indices(plan.total_steps - 1)) < 64  # some ranks get nothing
    for step, shares in enumerate(zip(*by_rank, strict=True)):
        assert same([torch.cat(parts) for parts in zip(*shares, strict=True)], plan.batch(step))
        sizes = [len(share[0]) for share in shares]
        assert max(sizes) - min(sizes) <= 1


def test_a_rank_reads_only_its_own_samples():
    data = Made(40, int)
    batches = list(Plan(data, batch_size=8).loader(rank=1, world_size=4))
    assert data.read == torch.cat(batches).tolist() and len(data.read) == 10


def test_a_loader_goes_on_after_a_sample_that_raises():
    plan = Plan([1, 0, 2], batch_size=1, sampler=InOrder(), transform=lambda n: 2 // n)
    batches = iter(plan.loader())
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert same(list(batches), [torch.tensor([1])])
