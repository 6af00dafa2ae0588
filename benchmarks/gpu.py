"""Feeding a CUDA device. It needs no peers, and `make bench` leaves it out."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.timing import Table, in_turns
from paceline import Plan, Run

BATCH, STEPS = 512, 100


def measure(data):
    x, y = torch.randn(BATCH * STEPS, 4096), torch.randint(10, (BATCH * STEPS,))
    layers = [layer for _ in range(4) for layer in (nn.Linear(4096, 4096), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(4096, 10)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    there = x.cuda(), y.cuda()
    loader = DataLoader(
        TensorDataset(x, y), BATCH, True, num_workers=4, pin_memory=True, persistent_workers=True
    )

    def update(batch):
        inputs, labels = (part.cuda(non_blocking=True) for part in batch)
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def ours(arrays):
        with Run(None, Plan(arrays, batch_size=BATCH), {}, device="cuda", progress=False) as run:
            for step in run:
                run.log(loss=update(step.batch))
        torch.cuda.synchronize()

    def bare(batches):
        for batch in batches:
            update(batch)
        torch.cuda.synchronize()

    contenders = {
        "bare updates on ready batches": lambda: bare(
            zip(*(t.split(BATCH) for t in there), strict=True)
        ),
        "paceline, arrays on the device": lambda: ours(there),
        "paceline, arrays in main memory": lambda: ours((x, y)),
        "DataLoader, 4 workers, pinned": lambda: bare(loader),
    }
    yield Table(
        f"A step on {torch.cuda.get_device_name()}",
        f"An MLP of four layers of 4,096 in fp32, at batch {BATCH}. paceline also logs the loss.",
        "ms",
        in_turns(contenders, 7, 1e3 / STEPS),
    )
