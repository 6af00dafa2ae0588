"""The data, the models and the loader that several benchmarks share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from examples.readers import fashion_mnist

BARE, FASTEST = "the bare updates", "the fastest DataLoader"


def fashion(folder, split="train"):
    """Fashion-MNIST's images, as bytes with one channel, and their labels."""
    images, labels = fashion_mnist(folder, split)
    return images.unsqueeze(1).clone(), labels


def cnn():
    def block(given, made):
        layers = nn.Conv2d(given, made, 3, padding=1), nn.BatchNorm2d(made), nn.ReLU()
        return *layers, nn.MaxPool2d(2)

    head = nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 7 * 7, 10)
    return nn.Sequential(*block(1, 16), *block(16, 32), *head)


class Transformer(nn.Module):
    """It takes an image's 28 rows for tokens."""

    def __init__(self, width=96):
        super().__init__()
        self.embed, self.places = nn.Linear(28, width), nn.Parameter(torch.randn(28, width) / 50)
        layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in "ab")
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(width, 10)

    def forward(self, images):
        return self.head(self.layers(self.embed(images[:, 0]) + self.places).mean(1))


def loss_of(model, batch):
    images, labels = batch
    return cross_entropy(model(images / 255), labels)


class Job(NamedTuple):
    """A model with its data. On one core, a step takes 20 to 50 ms."""

    arrays: tuple[torch.Tensor, torch.Tensor]
    batch_size: int
    model: Callable[[], nn.Module]
    loss: Callable[..., torch.Tensor] = loss_of

    def state(self, wrap=lambda model: model):
        torch.manual_seed(0)
        model = wrap(self.model())
        return dict(model=model, optimizer=torch.optim.AdamW(model.parameters()))

    def update(self, batch, model, optimizer):
        loss = self.loss(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss


JOBS = {
    "transformer": lambda data: Job(fashion(data), 24, Transformer),
    "CNN": lambda data: Job(fashion(data), 96, cnn),
}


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


def fastest_loader(x, y, size, rank=0, ranks=1, **options):
    """A DataLoader that gathers each batch with one call."""
    slices = Slices(len(y), size, rank, ranks)
    return DataLoader(Gather(x, y), None, sampler=slices, collate_fn=tuple, **options)
