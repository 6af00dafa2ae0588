"""Arrays in memory, and a cheap `__getitem__`: what the loader itself costs."""

import time
from functools import partial
from itertools import islice

import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader

from benchmarks.timing import Table, drain, in_turns, sized
from benchmarks.work import Gather, Slices, data_loaders, fashion, grain_loader
from paceline import Plan

FLOOR = "a bare gather"
METHOD = (
    "One shuffled epoch of Fashion-MNIST, set-up included, with no workers. "
    "The bare gather is NumPy's `take` in a loop. Grain and DataLoader with batched `take` are "
    "handed that same gather, and arrays of indices. Batched indices are a `BatchSampler` over a "
    "`TensorDataset`. Plain DataLoader is timed over an eighth of the epoch, without its set-up."
)


def an_eighth(loader):
    """Seconds for an epoch, from an eighth of its batches."""
    batches, count = iter(loader), max(len(loader) // 8, 1)
    next(batches)
    start = time.perf_counter()
    drain(islice(batches, count))
    return (time.perf_counter() - start) * len(loader.dataset) / (count * loader.batch_size)


def contenders(x, y, size):
    gather, slices, loaders = Gather(x, y), Slices(len(y), size), data_loaders(x, y, size)

    def bare():
        for indices in slices:
            _ = gather[indices]

    def tensordict():
        table = TensorDict(x=x, y=y, batch_size=[len(y)])
        drain(table[indices] for indices in torch.randperm(len(y)).split(size))

    def ours(arrays):
        drain(Plan(arrays, batch_size=size).loader())

    def with_grain(threads):
        drain(grain_loader(x, y, size, threads))

    return {
        "paceline": partial(ours, (x, y)),
        "paceline, NumPy arrays": partial(ours, (x.numpy(), y.numpy())),
        FLOOR: bare,
        "Grain": partial(with_grain, 0),
        "Grain, 2 threads": partial(with_grain, 2),
        "tensordict": tensordict,
        **{name: partial(drain, loader) for name, loader in loaders.items()},
        "DataLoader": partial(an_eighth, loaders["DataLoader"]),
    }


class Rows(torch.utils.data.Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Numbers(Rows):
    def __getitem__(self, index):
        return index


def cheap_getitem(x, y):
    for case, dataset in (("tensor rows", Rows(x, y)), ("an int", Numbers(x, y))):
        loaders = {
            "paceline": lambda d=dataset: drain(Plan(d, batch_size=128).loader()),
            "DataLoader": lambda d=dataset: drain(DataLoader(d, 128, shuffle=True)),
        }
        yield Table(
            "A cheap `__getitem__`",
            f"One shuffled epoch of {len(y):,} samples at batch 128, with no workers and no random "
            "draws. paceline seeds three generators for each sample, and DataLoader seeds none.",
            "µs a sample",
            in_turns(loaders, 15, 1e6 / len(y)),
            case=case,
            headline="A `__getitem__` that only indexes tensors" * (case == "tensor rows"),
        )


def epoch(kind, x, y, size):
    keep = ["paceline", "paceline, NumPy arrays", FLOOR, "Grain"] + ["DataLoader"] * (size == 128)
    table = Table(
        f"Arrays of {kind}",
        METHOD if kind == "floats" else "The same, with a quarter as much to copy.",
        "ms",
        in_turns(contenders(x, y, size), 31, 1e3, keep=keep, seconds=11),
        case=f"batch {size:,}",
        headline=f"An epoch of shuffled tensors of {kind}, batch 128" * (size == 128),
        floor=FLOOR,
    )
    table.at_most(1.15, FLOOR)
    table.faster(1, table.best_peer())
    if size == 128:
        table.faster(18, "DataLoader")
    return table


def measure(data):
    for kind in ("floats", "bytes"):
        x, y = fashion(data, kind)
        yield from (epoch(kind, x, y, size) for size in (32, 128, 1024))
    yield from cheap_getitem(*(part[: sized(6400, 640)] for part in fashion(data)))
