"""What a trainer adds to an epoch of a small MLP."""

import logging
import tempfile
import time
import warnings
from functools import partial

import lightning
import torch
from accelerate import Accelerator
from ignite.engine import Engine
from torch import nn

from benchmarks.timing import Table, in_turns
from benchmarks.work import (
    BATCHED,
    FASTEST,
    data_loaders,
    fashion,
    grain_loader,
    learner,
    loss_of,
    update,
)
from paceline import Plan, Run

FLOOR = "the bare updates"
METHOD = (
    "SGD at batch 64 on Fashion-MNIST; bytes are scaled to floats in each update. The bare updates "
    "get ready batches. paceline's time includes making its folder, seeding each step, logging "
    "each loss to disk, the last checkpoint and the CSV, whose threads may use the other "
    "core. The peers keep each loss in a list, and neither seed nor save. DataLoader and Grain "
    "feed a plain loop. The three trainers get the DataLoader with batched `take`, and Lightning "
    "is `barebones`."
)


def in_lightning(loader, step, model=None, optimizer=None):
    """Seconds for an epoch, in the mode that Lightning has for measuring its own overhead."""

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model or nn.Linear(1, 1)
            self.automatic_optimization = optimizer is not None

        def training_step(self, batch):
            return step(batch)

        def configure_optimizers(self):
            return optimizer or torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    module, start = Module(), time.perf_counter()
    trainer.fit(module, loader)
    seconds = time.perf_counter() - start
    assert trainer.fit_loop.epoch_loop.batch_progress.total.completed == len(loader)
    return seconds


def contenders(x, y):
    loaders = data_loaders(x, y, 64)
    ready = list(fastest := loaders[FASTEST])

    def bare():
        state = learner()
        for batch in ready:
            update(batch, **state)

    def ours():
        with tempfile.TemporaryDirectory() as folder:
            start, state = time.perf_counter(), learner()
            with Run(folder, Plan((x, y), batch_size=64), state, progress=False) as run:
                for step in run:
                    run.log(loss=update(step.batch, **state))
            return time.perf_counter() - start

    def looped(loader):
        state = learner()
        return [update(batch, **state).item() for batch in loader]

    def ignite():
        state, losses = learner(), []
        Engine(lambda _, batch: losses.append(update(batch, **state).item())).run(fastest)

    def accelerate():
        # The loader is left unprepared, which on one process would only add to its cost.
        accelerator, losses = Accelerator(cpu=True), []
        model, optimizer = accelerator.prepare(*learner().values())
        for batch in fastest:
            accelerator.backward(loss := loss_of(batch, model))
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())

    def with_lightning():
        state, losses = learner(), []

        def step(batch):
            losses.append((loss := loss_of(batch, state["model"])).item())
            return loss

        return in_lightning(fastest, step, **state)

    return {
        "paceline": ours,
        FLOOR: bare,
        "Ignite": ignite,
        FASTEST: partial(looped, fastest),
        BATCHED: partial(looped, loaders[BATCHED]),
        "Grain, on a thread": lambda: looped(grain_loader(x, y, 64, threads=1)),
        "Accelerate": accelerate,
        "Lightning": with_lightning,
    }


def measure(data):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for kind in ("bytes", "floats"):
        x, y = fashion(data, kind)
        for warm_up in contenders(x[:3200], y[:3200]).values():
            warm_up()
        keep = ["paceline", FLOOR, "Ignite", BATCHED]
        table = Table(
            "An epoch of an MLP 784-128-10",
            METHOD,
            "ms",
            in_turns(contenders(x, y), 21, 1e3, keep=keep, seconds=115, warm_up=False),
            case=kind,
            headline=f"An epoch of a small MLP, on {kind}",
            floor=FLOOR,
        )
        table.at_most(1.12, FLOOR)
        table.faster(1, "Ignite", BATCHED, table.best_peer())
        yield table
