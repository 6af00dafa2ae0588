"""A step on two ranks, beside a bare DDP loop."""

import os
import pickle
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from benchmarks.timing import Table, fashion, in_turns
from paceline import Plan, Run

SAMPLES, BATCH = 25_600, 128


def one_rank(rank, folder, data):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    dataset = TensorDataset(*(column[:SAMPLES] for column in fashion(data)))
    layers = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    paths = (f"{folder}/{number}" for number in range(1000))

    def update(batch, weight=1.0):
        loss = cross_entropy(model(batch[0]), batch[1])
        (loss * weight).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def ours():
        state = dict(model=model, optimizer=optimizer)
        with Run(next(paths), Plan(dataset, batch_size=BATCH), state, progress=False) as run:
            start = time.perf_counter()
            for step in run:
                run.log(loss=update(step.batch, step.weight))
                seconds = time.perf_counter() - start
        return seconds

    def bare(*, exchange=False):
        for batch in DataLoader(dataset, BATCH // 2, sampler=DistributedSampler(dataset)):
            update(batch)
            if exchange:
                dist.all_to_all_single(torch.empty(4), torch.zeros(4))

    contenders = {
        "paceline": ours,
        "DDP with DataLoader": bare,
        "the same, with one small exchange per step": lambda: bare(exchange=True),
    }
    samples = in_turns(contenders, 11, 1e3 * BATCH / SAMPLES)
    Path(folder, f"rank-{rank}").write_bytes(pickle.dumps(samples))
    dist.destroy_process_group()


def measure(data):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(one_rank, (folder, data), nprocs=2)
        samples = pickle.loads(Path(folder, "rank-0").read_bytes())
    table = Table(
        "A step on two ranks",
        f"The MLP 784-128-10 at a global batch of {BATCH}, over gloo on loopback. paceline also "
        "logs the loss, and is timed from its first step to its last. After each step its ranks "
        "exchange two numbers, to agree on signals, commands and time; the last row shows what "
        "that alone costs.",
        "ms",
        samples,
    )
    table.at_most(1.05, "DDP with DataLoader")
    yield table
