import random

import numpy as np
import pytest
import torch
from support import same
from support.datasets import Made, noisy

from paceline import InOrder, Plan, Run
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


@pytest.mark.parametrize("draw", [lambda: torch.rand(()).item(), np.random.normal, random.random])
@pytest.mark.parametrize("drawers", [range(12), [0], [9], []])
def test_seeding_only_what_is_used_gives_what_seeding_everything_would(draw, drawers):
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


@pytest.mark.parametrize("spare_normals", [0, 1])
@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
def test_reading_and_evaluating_leave_the_callers_generators_alone(spare_normals, bits):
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


def test_a_large_sum_in_a_transform_does_not_depend_on_the_threads():
    plan = Plan(Made(4, lambda _: torch.randn(300_000).sum()), batch_size=4)
    torch.set_num_threads(2)
    try:
        assert same(list(plan.loader()), list(plan.loader(workers=1)))
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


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
