"""What a user keeps beside their config. The examples in docs/configs.md name it too."""

import os
import signal
import time
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy


class Net(nn.Module):
    def __init__(self, hidden: int = 16, dropout: float = 0.0):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(8, hidden), nn.Dropout(dropout)])
        self.head = nn.Linear(hidden, 4)

    def forward(self, x):
        for block in self.blocks:
            x = block(x).relu()
        return self.head(x)


def load(split="train"):
    """100 or 40 points, whose classes are 70%, 10%, 10% and 10% of them, in that order."""
    n = 100 if split == "train" else 40
    y = (torch.arange(n) * 10 // n - 6).clamp(min=0)
    noise = torch.randn(n, 8, generator=torch.Generator().manual_seed(n))
    return noise + 4 * torch.eye(8)[y], y


def pairs():
    return list(zip(*load(), strict=True))


def rows(epoch, split="train"):
    yield from zip(*load(split), strict=True)


def curriculum(epoch):
    return tuple(column[: 20 * (epoch + 1)] for column in load())


def sentences():
    return [(list(range(1, 2 + n % 5)), n % 4) for n in range(100)]


def bag():
    return nn.EmbeddingBag(6, 4, padding_idx=0)


def lengths():
    return [len(words) for words, _ in sentences()]


def count_tokens(batch):
    return (batch[0] != 0).sum()


def doubling(epoch):
    return 10 * 2**epoch


def jitter(sample):
    return sample[0] + 0.1 * torch.randn(8), sample[1]


def slowly(sample):
    """Leaves time to steer a run, unless HURRY is set."""
    time.sleep(0 if "HURRY" in os.environ else 0.2)
    return jitter(sample)


def top2(output, target):
    return (output.topk(2).indices == target[:, None]).any(1).float().mean()


def objective(model, batch):
    x, y = batch
    output = model(x)
    return {"loss": cross_entropy(output, y), "margin": output.std()}


def episode_loss(model, batch):
    x, y = batch["query"]
    return cross_entropy(model(x.flatten(0, 1)), y.flatten())


def groups(model):
    return [{"params": model.blocks.parameters()}, {"params": model.head.parameters(), "lr": 0.5}]


def signalling(model, batch, at, name):
    """Sends this process a signal in its `at`-th training pass."""
    model.passes = getattr(model, "passes", 0) + model.training
    if model.training and model.passes == at:
        os.kill(os.getpid(), signal.Signals[name])
    return objective(model, batch)


def broken(*_):
    raise ValueError("the user's own error")


def noisy(split="train"):
    """200 points of two classes that overlap, sorted by class. Every tenth may be ignored."""
    generator = torch.Generator().manual_seed(len(split))
    y = (torch.arange(200) >= 150).long()
    x = torch.randn(200, 8, generator=generator) + y[:, None] / 2
    return x, torch.where(torch.arange(200) % 10 == 0, 7, y) if split == "gaps" else y


def weighted_loss():
    return nn.CrossEntropyLoss(torch.tensor([1.0, 9.0]))


def weighted_function():
    return partial(cross_entropy, weight=torch.tensor([1.0, 9.0]))


class WeightedLoss(nn.CrossEntropyLoss):
    def __init__(self):
        super().__init__(torch.tensor([1.0, 9.0]))


def f1(output, target):
    said = output.argmax(1)
    return 2 * (said * target).sum() / (said.sum() + target.sum()).clamp(min=1)


def patients():
    return [f"patient {n % 23}" for n in range(100)]
