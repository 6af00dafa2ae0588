"""Arrays in memory, and a cheap `__getitem__`: what the loader itself costs."""

import grain
import numpy as np
import torch
from spdl.pipeline import PipelineBuilder
from tensordict import TensorDict
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from benchmarks.timing import Table, drain, fashion, in_turns
from paceline import Plan


def contenders(x, y, size):
    rows, labels, count = x.numpy(), y.numpy(), len(y)
    dataset = TensorDataset(x, y)

    def slices():
        order = np.random.permutation(count)
        return (order[start : start + size] for start in range(0, count, size))

    def gather(indices):
        return torch.from_numpy(rows.take(indices, 0)), torch.from_numpy(labels.take(indices))

    def bare():
        order = np.random.permutation(count)
        for start in range(0, count, size):
            indices = order[start : start + size]
            _ = torch.from_numpy(rows.take(indices, 0)), torch.from_numpy(labels.take(indices))

    def tensordict():
        table = TensorDict(x=x, y=y, batch_size=[count])
        drain(table[indices] for indices in torch.randperm(count).split(size))

    def with_grain():
        batches = grain.MapDataset.source(list(slices())).map(gather)
        drain(batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))

    def spdl():
        builder = PipelineBuilder().add_source(slices()).pipe(gather).add_sink(8)
        pipeline = builder.build(num_threads=1)
        with pipeline.auto_stop():
            drain(pipeline)

    batched = BatchSampler(RandomSampler(dataset), size, drop_last=False)
    return {
        "paceline": lambda: drain(Plan((x, y), batch_size=size).loader()),
        "bare take": bare,
        "DataLoader": lambda: drain(DataLoader(dataset, size, shuffle=True)),
        "DataLoader, batched indices": lambda: drain(DataLoader(dataset, None, sampler=batched)),
        "tensordict": tensordict,
        "Grain": with_grain,
        "SPDL": spdl,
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


def measure(data):
    x, y = fashion(data)
    for kind, rows, size in [
        ("floats", x, 32),
        ("floats", x, 128),
        ("floats", x, 1024),
        ("bytes", (x * 255).to(torch.uint8), 128),
    ]:
        table = Table(
            f"Arrays of {kind}, batch {size}",
            "One shuffled epoch of Fashion-MNIST, set-up included. Grain and SPDL are handed "
            "batches of indices and the bare gather, which is their fastest way.",
            "ms",
            in_turns(contenders(rows, y, size), 9, 1e3),
            charted=(kind, size) == ("floats", 128),
        )
        table.at_most(1.25, "bare take")
        table.faster(1, min(list(table.samples)[2:], key=table.cost))
        if size == 128:
            table.faster(18, "DataLoader")
            limit = table.ratio("DataLoader", "bare take")
            table.method += (
                f" The bare gather, which only copies the rows, is {limit:.1f} times as fast as "
                "DataLoader here, and that is the limit for any loader."
            )
        yield table

    for kind, dataset in (("tensor rows", Rows(x, y)), ("an int", Numbers(x, y))):
        for size in (32, 128):
            loaders = {
                "paceline": lambda d=dataset, n=size: drain(Plan(d, batch_size=n).loader()),
                "DataLoader": lambda d=dataset, n=size: drain(DataLoader(d, n, shuffle=True)),
            }
            yield Table(
                f"A `__getitem__` that gives {kind}, batch {size}",
                "One shuffled epoch of 60,000 samples, with no workers and no random draws. "
                "paceline seeds three generators for each sample, and DataLoader seeds none.",
                "ms",
                in_turns(loaders, 9, 1e3),
            )
