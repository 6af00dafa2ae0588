"""The data, the model and the loaders that several benchmarks share."""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from benchmarks.timing import sized
from examples.readers import fashion_mnist

BATCHED, FASTEST = "DataLoader, batched indices", "DataLoader, batched `take`"


def fashion(folder, kind="floats"):
    """The 60,000 training images as rows of 784 floats or bytes, and their labels."""
    images, labels = (part[: sized(None, 3200)] for part in fashion_mnist(folder, "train"))
    return images.flatten(1) / 255 if kind == "floats" else images.flatten(1).clone(), labels


class Gather:
    """A dataset whose index is an array of indices. NumPy's `take` outruns torch's indexing."""

    def __init__(self, x, y):
        self.x, self.y = x.numpy(), y.numpy()

    def __getitem__(self, rows):
        return torch.from_numpy(self.x.take(rows, 0)), torch.from_numpy(self.y.take(rows))


class Slices:
    """A sampler of shuffled batches of indices, or of one rank's share of each."""

    def __init__(self, count, size, rank=0, ranks=1):
        self.count, self.size, self.rank, self.ranks = count, size, rank, ranks
        self.random = np.random.default_rng(0)

    def __len__(self):
        return -(-self.count // self.size)

    def __iter__(self):
        order = self.random.permutation(self.count)
        for start in range(0, self.count, self.size):
            yield order[start + self.rank : start + self.size : self.ranks]


def grain_loader(x, y, size, threads):
    import grain  # here, since the GPU benchmark needs no peers

    batches = grain.MapDataset.source(list(Slices(len(y), size))).map(Gather(x, y).__getitem__)
    return batches.to_iter_dataset(grain.ReadOptions(threads, 8 * threads))


def fastest_loader(x, y, size, rank=0, ranks=1, **options):
    slices = Slices(len(y), size, rank, ranks)
    return DataLoader(Gather(x, y), None, sampler=slices, collate_fn=tuple, **options)


def data_loaders(x, y, size):
    """DataLoader as most people use it, with batched indices, and at its fastest."""
    dataset = TensorDataset(x, y)
    batches = BatchSampler(RandomSampler(dataset), size, drop_last=False)
    return {
        FASTEST: fastest_loader(x, y, size),
        BATCHED: DataLoader(dataset, None, sampler=batches),
        "DataLoader": DataLoader(dataset, size, shuffle=True),
    }


def learner(wrap=lambda model: model):
    """The state of an MLP 784-128-10."""
    model = wrap(nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)))
    return dict(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1))


def loss_of(batch, model):
    x, y = batch
    return cross_entropy(model(x / 255 if x.dtype is torch.uint8 else x), y)


def update(batch, model, optimizer):
    loss = loss_of(batch, model)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss
