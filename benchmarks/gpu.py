"""Feeding a CUDA device. It needs no peers, and `make bench` leaves it out."""

import sys
import tempfile
import time

import torch
from torch import nn

from benchmarks.timing import Table, in_turns, sized
from benchmarks.work import FASTEST, fastest_loader, update
from paceline import Plan, Run

FLOOR = "the bare updates"
BATCH, WIDTH, STEPS = 512, sized(4096, 64), sized(200, 10)


def measure(data):
    if torch.cuda.is_available():
        device, name = "cuda", torch.cuda.get_device_name()
    elif sized(full=False, quick=True):  # only to try the code
        device, name = "cpu", "CPU"
    else:
        sys.exit("the gpu benchmark needs a CUDA device, and torch finds none")
    synchronize = torch.get_device_module(device).synchronize
    x, y = torch.randn(BATCH * STEPS, WIDTH), torch.randint(10, (BATCH * STEPS,))
    layers = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(WIDTH, 10)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    there = x.to(device), y.to(device)
    ready = list(zip(*(part.split(BATCH) for part in there), strict=True))
    pinned = fastest_loader(x, y, BATCH, pin_memory=True)
    workers = fastest_loader(x, y, BATCH, pin_memory=True, num_workers=4, persistent_workers=True)

    def ours(arrays):
        with tempfile.TemporaryDirectory() as folder:
            start, plan = time.perf_counter(), Plan(arrays, batch_size=BATCH)
            with Run(folder, plan, {}, device=device, progress=False) as run:
                for step in run:
                    run.log(loss=update(step.batch, model, optimizer))
            synchronize()
            return time.perf_counter() - start

    def bare(batches):
        for batch in batches:
            update([part.to(device, non_blocking=True) for part in batch], model, optimizer)
        synchronize()

    contenders = {
        "paceline": lambda: ours((x, y)),
        FLOOR: lambda: bare(ready),
        "paceline, arrays on the device": lambda: ours(there),
        f"{FASTEST}, pinned": lambda: bare(pinned),
        f"{FASTEST}, pinned, 4 workers": lambda: bare(workers),
    }
    table = Table(
        "A step on a GPU",
        f"An MLP of four layers of {WIDTH:,} in fp32 on one {name}, at "
        f"batch {BATCH}, over a whole pass of {STEPS} steps. The arrays are in main memory, but "
        "the bare updates get ready batches on the device. paceline also logs the loss to disk.",
        "ms",
        in_turns(contenders, 15, 1e3 / STEPS),
        headline="A GPU step from arrays in main memory",
        floor=FLOOR,
    )
    table.at_most(1.05, FLOOR)
    yield table
