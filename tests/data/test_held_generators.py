import pickle
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import same
from support.datasets import Made
from torch.utils.data import ConcatDataset, IterableDataset, get_worker_info

from paceline import InOrder, NotExact, Plan, Stream
from paceline.data import contents
from paceline.data.held_generators import HeldGenerators
from paceline.data.plan.plan import feed_of
from paceline.data.read.workers.transport import PickledData

KINDS = {
    "Generator": np.random.default_rng,
    "on Philox": lambda: np.random.Generator(np.random.Philox()),
    "on MT19937": lambda: np.random.Generator(np.random.MT19937()),
    "RandomState": np.random.RandomState,
    "RandomState on PCG64": lambda: np.random.RandomState(np.random.PCG64()),
    "bit generator": np.random.SFC64,
    "Random": random.Random,
    "torch": lambda: torch.Generator().manual_seed(random.SystemRandom().getrandbits(32)),
}


def draw(generator, *_):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator, dtype=torch.float64).item()
    if isinstance(generator, np.random.BitGenerator):
        return float(generator.random_raw())
    return generator.gauss() if isinstance(generator, random.Random) else generator.normal()


def values(plan, **options):
    return torch.cat(list(plan.loader(**options))).flatten().tolist()


def assert_keyed(make):
    """Each new plan gives the same distinct values: in order, on workers, and out of order."""
    expected = values(make())
    assert len(set(expected)) == len(expected)
    assert values(make(), workers=2) == expected
    last = make().batch(make().total_steps - 1).flatten().tolist()
    assert last == expected[-len(last) :]


def transformed(transform):
    return Plan(range(6), batch_size=3, epochs=2, transform=transform)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_generator_is_seeded_and_left_as_the_loop_had_it(kind):
    assert_keyed(lambda: transformed(partial(draw, KINDS[kind]())))
    shared = KINDS[kind]()
    draw(shared)  # which leaves a spare normal number
    twin = pickle.loads(pickle.dumps(shared))
    for _ in transformed(partial(draw, shared)).loader():
        assert draw(shared) == draw(twin)


class Slotted:
    __slots__ = ("__rng", "unset")

    def __init__(self, rng):
        self.__rng = rng

    def __call__(self, _):
        return self.__rng.random()


class Noise(torch.nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.parts = {"deep": [SimpleNamespace(rng=rng)] * 100}

    def forward(self, _):
        return self.parts["deep"][0].rng.random()


def in_a_class(rng):
    return type("Own", (), {"rng": rng, "__call__": lambda self, _: self.rng.random()})()


HOLDERS = {
    "closure": lambda rng: lambda _: rng.random(),
    "default": lambda rng: lambda _, own=rng: own.random(),
    "keyword default": lambda rng: lambda _, *, own=rng: own.random(),
    "generator's method": lambda rng: lambda _, own=rng.random: own(),
    "slots": Slotted,
    "bound method": lambda rng: Slotted(rng).__call__,
    "module": lambda rng: torch.nn.Sequential(Noise(rng)),
    "class attribute": in_a_class,
}


@pytest.mark.parametrize("kind", ["Generator", "Random"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_generator_is_found_wherever_it_is_held_and_has_the_same_key_in_a_pickle(holder, kind):
    assert_keyed(lambda: transformed(HOLDERS[holder](KINDS[kind]())))
    plan = transformed(HOLDERS[holder](KINDS[kind]()))
    sent = PickledData.of(feed_of(plan).reader).load()
    assert same(sent.read(next(feed_of(plan).specs(2))), plan.batch(2))


@pytest.mark.parametrize("function", [random.random, np.random.rand])
def test_a_held_global_generator_stays_the_global_one_in_a_pickle(function):
    plan = transformed(lambda _, own=function: own())
    sent = PickledData.of(feed_of(plan).reader).load()
    assert same(sent.read(next(feed_of(plan).specs())), plan.batch(0))


def test_equally_seeded_generators_get_keys_of_their_own():
    def make():
        both = random.Random(0), random.Random(0)
        return transformed(lambda _: torch.tensor([*map(draw, both), random.gauss()]))

    assert_keyed(make)


class Lazy(Made):
    """It makes its generator when a sample from `first` on needs one."""

    def __init__(self, first=0):
        self.size, self.first = 12, first

    def __getitem__(self, index):
        if index < self.first:
            return float(index)
        if not hasattr(self, "rng"):
            self.rng = np.random.default_rng()
        return self.rng.random()


class PerWorker(Made):
    worker = None

    def __getitem__(self, index):
        if (info := get_worker_info()) and self.worker != info.id:
            self.worker, self.make = info.id, partial(draw, np.random.default_rng(info.seed))
        return self.make()


class PerEpoch(Made):
    def set_epoch(self, epoch):
        self.make = partial(draw, np.random.default_rng())


class Batched(Made):
    def __getitems__(self, indices):
        return list(map(self.make, indices))


def drawing():
    return partial(draw, np.random.default_rng())


def lazily_drawing():
    made = []

    def transform(sample):
        if not made:
            made.append(random.Random())
        return sample.pop("n") + made[0].random()

    return transform


def rows(epoch):
    return [{"n": n} for n in range(6)]


def six_draws(function, epoch):
    return [function() for _ in range(6)]


PLACES = {
    "dataset": lambda: dict(data=Made(6, drawing())),
    "one of many datasets": lambda: dict(
        data=ConcatDataset([Made(1, drawing()) for _ in "x" * 70])
    ),
    "__getitems__": lambda: dict(data=Batched(6, drawing())),
    "collate": lambda: dict(
        data=range(6), collate=partial(lambda d, _: torch.tensor([d()]), drawing())
    ),
    "data of each epoch": lambda: dict(data=lambda e: Made(7, drawing()), span_epochs=True),
    "function of the epoch": lambda: dict(data=partial(six_draws, drawing())),
    "made by set_epoch": lambda: dict(data=PerEpoch(6, None)),
    "made on first use": lambda: dict(data=Lazy()),
    "made by a later sample": lambda: dict(data=Lazy(7), sampler=InOrder(), epochs=1),
    "made by each worker": lambda: dict(data=PerWorker(6, drawing())),
    "stream's transform": lambda: dict(data=Stream(rows, 6), transform=drawing()),
    "made by a stream's transform": lambda: dict(data=Stream(rows, 6), transform=lazily_drawing()),
    "stream's factory": lambda: dict(data=Stream(partial(six_draws, drawing()), 6)),
}


@pytest.mark.parametrize("place", PLACES)
def test_held_generators_are_seeded_wherever_user_code_runs(place):
    assert_keyed(lambda: Plan(**dict(batch_size=3, epochs=2) | PLACES[place]()))


def test_a_generator_that_the_loop_puts_in_is_seeded_at_once():
    def second_batch():
        data = Made(6, float)
        plan = Plan(data, batch_size=3)
        plan.batch(0)
        data.make = drawing()
        return plan.batch(1), len(data.read)

    assert same(second_batch(), second_batch()) and second_batch()[1] == 6


def test_a_generator_that_is_made_for_each_sample_keeps_its_own_seed():
    class Own(Made):
        def __getitem__(self, index):
            self.read.append(index)
            self.rng = random.Random(index)
            return self.rng.random()

    data = Own(12, None)
    plan = Plan(data, batch_size=2, sampler=InOrder())
    assert values(plan) == [random.Random(index).random() for index in range(12)]
    assert data.read[2:] == list(range(12))


def test_a_generator_that_comes_too_late_for_a_streams_samples_gets_a_warning():
    late = lazily_drawing()
    plan = Plan(
        Stream(rows), batch_size=3, transform=lambda row: late(row) if row["n"] > 3 else 0.0
    )
    with pytest.warns(NotExact, match=r"transform\.late\.made\[0\] was made during step 1"):
        values(plan)


def test_an_iterable_dataset_has_its_own_draws_though_the_loop_shares_its_generator():
    class Noisy(IterableDataset):
        rng = np.random.default_rng(0)

        def __iter__(self):
            return (self.rng.random() for _ in range(6))

    plan, twin = Plan(Noisy(), batch_size=2, epochs=2), np.random.default_rng(0)
    expected = values(plan)
    for step, batch in enumerate(plan.loader()):
        assert batch.tolist() == expected[2 * step : 2 * step + 2]
        assert Noisy.rng.random() == twin.random()
    assert len(set(expected)) == 12


def test_the_walk_is_short_in_huge_deep_and_cyclic_data():
    cycle, chain = [], None
    cycle.append(cycle)
    for _ in range(10_000):
        chain = SimpleNamespace(next=chain)
    data = SimpleNamespace(
        paths=[("a.png", 1)] * 10**6, cycle=cycle, chain=chain, z=random.Random()
    )
    paths = []
    contents.walk({"dataset": data}, lambda place: paths.append(place.path))
    assert len(paths) < 100 and "dataset.z" in paths


def test_more_generators_than_can_be_seeded_get_a_warning():
    with pytest.warns(NotExact, match="only 1,024 are seeded"):
        HeldGenerators(dataset=[random.Random(0) for _ in range(1025)])
