"""A Mix, or files, inside a dataset of the user's own."""

import warnings

import pytest
import torch
from support.datasets import Made
from torch.utils.data import ConcatDataset, DataLoader, Subset

from paceline import Mix, NotExact, Plan, Zip

SOURCES = {"a": torch.arange(9), "b": torch.arange(3)}


class Wrapper:
    def __init__(self, base):
        self.base = base

    def __len__(self):
        return len(self.base)

    def __getitem__(self, index):
        return self.base[index]


@pytest.mark.parametrize(
    "options", [dict(weights={"a": 1, "b": 3}), dict(length=5), dict(per_batch=True)]
)
@pytest.mark.parametrize(
    "loader",
    [
        lambda mix: Plan(Wrapper(Subset(mix, [1, 2])), batch_size=2).loader(),
        lambda mix: Plan(Made(12, lambda index: mix[index]), batch_size=2).loader(),
        lambda mix: Plan(ConcatDataset([mix]), batch_size=2).loader(),
        lambda mix: Plan(Zip({"x": range(3), "y": Wrapper(mix)}), batch_size=2).loader(),
        lambda mix: DataLoader(mix, 2),
    ],
)
def test_a_mix_whose_weights_are_ignored_says_so_once(options, loader):
    with pytest.warns(NotExact, match="weights.* are ignored.*transform=") as caught:
        list(loader(Mix(SOURCES, **options)))
    assert len(caught) == 1


def test_a_mix_that_loses_nothing_says_nothing():
    mix, holder = Mix(SOURCES, {"a": 1, "b": 3}), Wrapper(range(4))
    holder.mix = mix
    with warnings.catch_warnings(action="error"):
        assert mix[10] == 1
        for data in (Wrapper(Mix(SOURCES)), holder):
            Plan(data, batch_size=2).batch(0)
        Plan(Mix({"inner": mix}), batch_size=2, transform=lambda x: x + mix[0]).batch(0)


def test_a_subclass_of_mix_whose_getitem_would_be_ignored_is_refused():
    class Doubled(Mix):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    with pytest.raises(TypeError, match=r"Doubled\.__getitem__ is never called"):
        Doubled(SOURCES)
