from functools import lru_cache
from types import SimpleNamespace

import pytest
import torch
from support.shards import write
from torch.utils.data import ConcatDataset, Subset

from paceline import InOrder, Mix, NotExact, Packed, Plan, Shards, Zip

SOURCES = {"a": torch.arange(9), "b": torch.arange(3)}
WEIGHTED = Mix(SOURCES, {"a": 1, "b": 3})


class Wrapper:
    def __init__(self, base, length=None):
        self.base, self.length = base, length or len(base)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.base[index]


class Indirect(Wrapper):
    @property
    def inner(self):
        return self.base

    @lru_cache  # noqa: B019
    def load(self, index):
        return self.inner[index]

    def __getitem__(self, index):
        return [self.load(at) for at in (index, 0)]


class Computed(Wrapper):
    def __getitem__(self, index):
        return self.base(index)


class Split(Wrapper):
    def __getitem__(self, index):
        return self.base["val"][index]


class Holder(Wrapper):
    def __getitem__(self, index):
        return self.base.rows[index]

    def describe(self):
        return self.base.mix


class Global(Wrapper):
    def __getitem__(self, index):
        return WEIGHTED[index]


class Namesake(Wrapper):
    def __getitem__(self, index):
        return self.base.WEIGHTED[index]


class Shared(Wrapper):
    mix = WEIGHTED

    def __getitem__(self, index):
        return self.mix[index]


def reading(mix):
    return lambda index: mix[index]


@pytest.mark.parametrize(
    ("data", "path"),
    [
        (Wrapper(WEIGHTED), "dataset.base"),
        (Wrapper(WEIGHTED, 5), "dataset.base"),
        (Wrapper(Mix(SOURCES, length=5)), "dataset.base"),
        (Wrapper(Mix(SOURCES, per_batch=True)), "dataset.base"),
        (Subset(Wrapper(Wrapper(WEIGHTED)), [1]), "dataset.base.base"),
        (Wrapper(Subset(WEIGHTED, [1])), "dataset.base.dataset"),
        (Global(range(12)), "WEIGHTED"),
        (Shared(range(12)), "dataset.__class__.mix"),
        (Indirect(WEIGHTED), "dataset.base"),
        (Computed(reading(WEIGHTED), 12), "dataset.base.mix"),
        (Split({"val": WEIGHTED}, 12), "dataset.base['val']"),
        (ConcatDataset([range(3), WEIGHTED]), "dataset.datasets[1]"),
        (lambda epoch: Wrapper(WEIGHTED), "dataset.base"),
        (Mix({"x": range(3), "y": Wrapper(WEIGHTED)}), "y.base"),
        (Zip({"x": range(3), "y": Wrapper(WEIGHTED)}), "y.base"),
    ],
)
def test_a_wrapper_that_hides_the_weights_of_a_mix_gives_a_warning(data, path):
    with pytest.warns(NotExact, match="weights.* are ignored.*transform=") as caught:
        Plan(data, batch_size=2)
    (warning,) = caught
    assert str(warning.message).startswith(f"{path} is a Mix") and warning.filename == __file__


def test_a_wrapped_zip_and_a_packed_mix_give_a_warning():
    with pytest.warns(NotExact, match="is a Zip inside a Wrapper"):
        Plan(Wrapper(Zip(SOURCES)), batch_size=2)
    documents = Mix({"a": [[1, 2]] * 3, "b": [[3]] * 3}, {"a": 1, "b": 9})
    with pytest.warns(NotExact, match="is a Mix inside a Packed.*each of its sources"):
        Plan(Packed(documents, 2), batch_size=2)


@pytest.mark.parametrize(
    "data",
    [
        Wrapper(Mix(SOURCES)),
        Namesake(SimpleNamespace(WEIGHTED=range(12)), 12),
        Mix({"x": WEIGHTED, "y": Wrapper(range(3))}),
        Holder(SimpleNamespace(rows=range(12), mix=WEIGHTED), 12),
        Split({"train": WEIGHTED, "val": range(3)}, 3),
    ],
)
def test_a_mix_that_loses_nothing_or_is_not_read_gives_none(data):
    assert len(Plan(data, batch_size=2).batch(0)) == 2


def test_a_subclass_of_mix_whose_getitem_would_be_ignored_gives_a_warning():
    class Doubled(Mix):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    with pytest.warns(NotExact, match="Doubled.__getitem__ is never called"):
        Doubled(SOURCES)


def test_wrapped_shards_give_a_warning_only_where_the_order_matters(tmp_path):
    def shards(ending, cache_size):
        paths = write(tmp_path / f"{ending}{cache_size}", ending, files=4, size=1000)
        return Shards(paths, cache=tmp_path, window=1, cache_size=cache_size)

    large = shards("parquet", 80_000)
    for data in (Wrapper(large), Wrapper(Mix({"a": large})), Mix({"a": Wrapper(large)})):
        with pytest.warns(NotExact, match="a whole block is fetched for every few samples"):
            Plan(data, batch_size=2)
    Plan(Wrapper(large), batch_size=2, sampler=InOrder())
    for data in (large, Wrapper(shards("tar", 80_000)), Wrapper(shards("parquet", None))):
        Plan(data, batch_size=2)


def test_the_search_runs_none_of_the_datasets_code_and_ends_on_a_cycle():
    class Touchy(Wrapper):
        def __getattr__(self, name):
            if name in ("set_epoch", "ndim"):
                raise AttributeError(name)
            pytest.fail(f"{name} was asked for")

        def __getitem__(self, index):
            pytest.fail(f"{self.base} was read")

    data = Touchy([None], 3)
    data.base[0] = data
    assert Plan(data, batch_size=1).total_steps == 3
