"""Small sources for a Mix or a Zip."""

import numpy as np
import torch

from paceline.timeline.samplers import Draw

SIZES = {"a": 11, "b": 4, "c": 7}


def sources(sizes=SIZES):
    """Each sample is its own index in the Mix."""
    values = torch.arange(sum(sizes.values())).split(list(sizes.values()))
    return dict(zip(sizes, values, strict=True))


def batches(plan, **options):
    return [batch.tolist() for batch in plan.loader(**options)]


def flat(lists):
    return [each for part in lists for each in part]


def assert_passes(drawn, source):
    """No sample comes again before all have come."""
    own = [index for index in drawn if index in source]
    for start in range(0, len(own), len(source)):
        one_pass = own[start : start + len(source)]
        assert len(set(one_pass)) == len(one_pass)


def jitter(sample):
    return sample + torch.rand(())


class Blocks:
    """Has an order of its own, and notes how it is read."""

    def __init__(self, size):
        self.size, self.reads, self.keys = size, [], set()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        raise AssertionError("it is read by the batch")

    def __getitems__(self, indices):
        self.reads.append(indices)
        return indices

    def _order(self):
        return self

    def _draw(self, population, key):
        self.keys.add(key)
        return Draw(population, np.arange)


class Noisy:
    def __init__(self, size, bad=None):
        self.size, self.bad, self.rng, self.epochs = size, bad, np.random.default_rng(0), []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index == self.bad:
            raise OSError("corrupt")
        return torch.tensor(index + self.rng.random() / 2 + np.random.rand() / 2)


class Listening(Noisy):
    def set_epoch(self, epoch):
        self.epochs.append(epoch)
