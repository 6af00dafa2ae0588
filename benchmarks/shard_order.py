"""How well a window of blocks mixes sorted data. Nothing here depends on the hardware."""

import numpy as np
import torch

from benchmarks.timing import Table, sized
from examples.readers import fashion_mnist
from paceline import InOrder, Plan, Shuffle
from paceline.timeline.blocks import BlockShuffle

METHOD = (
    "On data that is sorted by class; higher is better. Fashion-MNIST is in 600 blocks of 100 "
    "images, and the accuracy is that of a linear model after one epoch of SGD, as the mean of 3 "
    "seeds. The last column is of 1,280,000 labels in blocks of 20, as photographs of 100 kB would "
    "lie. For tar, the default window is about 128."
)


def orders(count, block):
    edges = np.arange(0, count + 1, block)
    windows = sized((2, 8, 32, 128, 256), (8,))
    blocked = {f"`window={window}`": BlockShuffle(edges, window, "") for window in windows}
    return {"`InOrder()`": InOrder(), **blocked, "`Shuffle()`": Shuffle()}


def classes_in_a_batch(labels, sampler, size):
    plan = Plan(labels, batch_size=size, sampler=sampler, drop_last=True)
    return np.mean([len(batch.unique()) for batch in plan.loader()])


def accuracy(train, test, sampler, seed):
    """Of a linear model after one epoch of SGD, with a rate that falls to 0."""
    weights, plan = torch.zeros(784, 10), Plan(train, batch_size=64, sampler=sampler, seed=seed)
    for step, (x, y) in enumerate(plan.loader()):
        error = (x @ weights).softmax(1) - torch.eye(10)[y]
        weights -= 0.1 * (1 - step / plan.total_steps) * x.T @ error / len(y)
    return ((test[0] @ weights).argmax(1) == test[1]).float().mean().item()


def measure(data):
    (x, y), (test_x, test_y) = (fashion_mnist(data, part) for part in ("train", "test"))
    order = y.argsort(stable=True)
    train, test = (x[order].flatten(1) / 255, y[order]), (test_x.flatten(1) / 255, test_y)
    many = torch.arange(1000 * 1280) // 1280
    few, large = orders(len(y), 100), orders(len(many), 20)

    def column(case, unit, samplers, score):
        samples = {name: [float(score(sampler))] for name, sampler in samplers.items()}
        return Table("Shards: how well a window mixes", METHOD, unit, samples, case=case)

    def mean_accuracy(sampler):
        return np.mean([accuracy(train, test, sampler, seed) for seed in range(sized(3, 1))])

    yield column(
        "Fashion-MNIST",
        "classes in a batch of 64",
        few,
        lambda s: classes_in_a_batch(train[1], s, 64),
    )
    yield column("Fashion-MNIST", "test accuracy", few, mean_accuracy)
    yield column(
        "1,000 classes",
        "classes in a batch of 256",
        large,
        lambda s: classes_in_a_batch(many, s, 256),
    )
