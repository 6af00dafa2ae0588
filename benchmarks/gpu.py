"""Feeding a CUDA device, and saving from one. It needs no peers, and `make bench` leaves it out."""

import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.saving import saving
from benchmarks.timing import Table, in_turns
from paceline import Plan, Run

BATCH, STEPS, WARM_UP = 512, 100, 20


def measure(data):
    x, y = torch.randn(BATCH * STEPS, 4096), torch.randint(10, (BATCH * STEPS,))
    layers = [layer for _ in range(4) for layer in (nn.Linear(4096, 4096), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(4096, 10)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    there = x.cuda(), y.cuda()
    ready = list(zip(*(column.split(BATCH) for column in there), strict=True))
    loader = DataLoader(
        TensorDataset(x, y), BATCH, True, num_workers=4, pin_memory=True, persistent_workers=True
    )

    def timed(batches, log=lambda loss: None):
        for number, batch in enumerate(batches):
            if number == WARM_UP:
                torch.cuda.synchronize()
                start = time.perf_counter()
            inputs, labels = (part.cuda(non_blocking=True) for part in batch)
            loss = nn.functional.cross_entropy(model(inputs), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            log(loss=loss)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def ours(arrays, workers=0):
        plan = Plan(arrays, batch_size=BATCH)
        with Run(None, plan, {}, device="cuda", workers=workers, progress=False) as run:
            return timed((step.batch for step in run), run.log)

    contenders = {
        "bare updates on ready batches": lambda: timed(ready),
        "paceline, arrays on the device": lambda: ours(there),
        "paceline, arrays in main memory": lambda: ours((x, y)),
        "the same, 4 workers": lambda: ours((x, y), 4),
        "DataLoader, 4 workers, pinned": lambda: timed(loader),
    }
    yield Table(
        f"A step on {torch.cuda.get_device_name()}",
        f"An MLP of four layers of 4,096 in fp32, on batches of {BATCH} rows (8 MB). The first "
        f"{WARM_UP} of {STEPS} steps are not timed. paceline also logs the loss.",
        "ms",
        in_turns(contenders, 5, 1e3 / (STEPS - WARM_UP)),
    )
    with tempfile.TemporaryDirectory() as folder:
        yield saving(Path(folder), "cuda")
