"""Feeding a CUDA device. It needs no peers, and `make bench` leaves it out."""

import sys
import tempfile
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks.timing import Table, in_turns, sized
from benchmarks.work import BARE, FASTEST, Job, fastest_loader
from paceline import Plan, Run

BATCH, WIDTH, STEPS = 512, sized(4096, 64), sized(200, 10)


def mlp():
    layers = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(WIDTH, 10))


def measure(data):
    if torch.cuda.is_available():
        device, name = "cuda", torch.cuda.get_device_name()
    elif sized(full=False, quick=True):  # only to try the code
        device, name = "cpu", "CPU"
    else:
        sys.exit("the gpu benchmark needs a CUDA device, and torch finds none")
    synchronize = torch.get_device_module(device).synchronize
    x, y = torch.randn(BATCH * STEPS, WIDTH), torch.randint(10, (BATCH * STEPS,))
    job = Job((x, y), BATCH, mlp, lambda model, batch: cross_entropy(model(batch[0]), batch[1]))
    state = job.state(lambda model: model.to(device))
    ready = list(zip(x.to(device).split(BATCH), y.to(device).split(BATCH), strict=True))
    loader = fastest_loader(x, y, BATCH, pin_memory=True, num_workers=4, persistent_workers=True)

    def ours(run):
        for step in run.take(STEPS):
            run.log(loss=job.update(step.batch, **state))
        synchronize()

    def bare(batches):
        for batch in batches:
            job.update([part.to(device, non_blocking=True) for part in batch], **state)
        synchronize()

    with ExitStack() as stack:

        def opened(workers):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            plan = Plan((x, y), batch_size=BATCH, epochs=99)
            run = Run(folder, plan, {}, device=device, workers=workers, progress=False)
            return partial(ours, stack.enter_context(run))

        contenders = {
            "paceline": opened(workers=4),
            "paceline, no workers": opened(workers=0),
            BARE: partial(bare, ready),
            FASTEST: partial(bare, loader),
        }
        costs = in_turns(contenders, 15, 1e3 / STEPS)
    method = (
        f"An MLP of four layers of {WIDTH:,} in fp32 on one {name}, at batch {BATCH}. paceline and "
        "the DataLoader read arrays in main memory with 4 workers, and paceline logs the loss. The "
        "bare updates get ready batches on the device."
    )
    title = "A GPU step from main memory"
    table = Table(title, method, "ms", costs, headline=title, floor=BARE)
    table.at_most(1.05, BARE)
    yield table
