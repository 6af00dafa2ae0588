"""What a trainer adds to an epoch of a small MLP."""

import logging
import tempfile
import time
import warnings
from collections import Counter, defaultdict

import lightning
import numpy as np
import torch
from ignite.engine import Engine
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from benchmarks.timing import Table, fashion, in_turns
from paceline import Plan, Run
from paceline.data.generators import seed_all


def learner():
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def update(batch):
        loss = cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return dict(model=model, optimizer=optimizer), update


def in_lightning(loader, step, model=None, optimizer=None, *, barebones=False):
    """Lightning logs to a CSV file, or with `barebones` to nowhere."""

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model or nn.Linear(1, 1)
            self.automatic_optimization = optimizer is not None

        def training_step(self, batch):
            loss = step(batch)
            if not barebones:
                self.log("loss", loss, batch_size=1)
            return loss if optimizer else None

        def configure_optimizers(self):
            return optimizer or torch.optim.SGD(self.parameters())

    with tempfile.TemporaryDirectory() as folder:
        quiet = dict(enable_progress_bar=False, enable_model_summary=False, log_every_n_steps=1)
        logged = dict(logger=CSVLogger(folder), enable_checkpointing=False, **quiet)
        trainer = lightning.Trainer(max_epochs=1, **{"barebones": True} if barebones else logged)
        module, start = Module(), time.perf_counter()
        trainer.fit(module, loader)
        seconds = time.perf_counter() - start
    assert trainer.fit_loop.epoch_loop.batch_progress.total.completed == len(loader)
    return seconds


def whole_epoch(x, y):
    dataset = TensorDataset(x, y)
    ready = list(Plan((x, y), batch_size=64).loader())
    fast = DataLoader(dataset, None, sampler=BatchSampler(RandomSampler(dataset), 64, False))

    def bare():
        _, update = learner()
        for batch in ready:
            update(batch)

    def ours():
        state, update = learner()
        with tempfile.TemporaryDirectory() as folder:  # noqa: SIM117
            with Run(folder, Plan((x, y), batch_size=64), state, progress=False) as run:
                for step in run:
                    run.log(loss=update(step.batch))

    def by_hand():
        _, update = learner()
        rows, labels, order = x.numpy(), y.numpy(), torch.randperm(len(y)).numpy()
        with tempfile.TemporaryFile("w") as log:
            for start in range(0, len(y), 64):
                seed_all(start << 32)
                taken = order[start : start + 64]
                batch = torch.from_numpy(rows.take(taken, 0)), torch.from_numpy(labels.take(taken))
                log.write(f'{{"step":{start},"loss":{update(batch).item()}}}\n')

    def looped(loader):
        _, update = learner()
        return [update(batch).item() for batch in loader]

    def ignite():
        (_, update), losses = learner(), []
        Engine(lambda _, batch: losses.append(update(batch).item())).run(fast)

    def lit(barebones):
        state, _ = learner()
        model = state["model"]
        return in_lightning(
            fast, lambda b: cross_entropy(model(b[0]), b[1]), **state, barebones=barebones
        )

    return {
        "paceline": ours,
        "bare updates": bare,
        "by hand, seeded and logged": by_hand,
        "DataLoader": lambda: looped(DataLoader(dataset, 64, shuffle=True)),
        "DataLoader, batched indices": lambda: looped(fast),
        "Ignite": ignite,
        "Lightning": lambda: lit(False),
        "Lightning, barebones": lambda: lit(True),
    }


def parts_of_an_update(x, y, rounds=7):
    """Microseconds per step, by a stopwatch that is read between the parts of the loop."""
    plan, rows, labels = Plan((x, y), batch_size=64), x.numpy(), y.numpy()
    samples = defaultdict(list)

    def lap(name):
        nonlocal last
        spent[name] += (now := time.perf_counter()) - last
        last = now

    for _ in range(rounds):
        (state, update), spent, last = learner(), Counter(), time.perf_counter()
        with (
            tempfile.TemporaryDirectory() as folder,
            Run(folder, plan, state, progress=False) as run,
        ):
            for step in run:
                lap("paceline: the next step, with opening and closing")
                loss = update(step.batch)
                lap("the update itself")
                run.log(loss=loss)
                lap("paceline: `log`")
        lap("paceline: the next step, with opening and closing")
        for taken in np.array_split(np.random.permutation(len(y)), plan.total_steps):
            batch = torch.from_numpy(rows.take(taken, 0)), torch.from_numpy(labels.take(taken))
            lap("by hand: the gather alone")
            seed_all(2**63)
            lap("by hand: the seeding alone")
            update(batch)
            last = time.perf_counter()
        for name in sorted(spent, reverse=True):
            samples[name].append(1e6 * spent[name] / plan.total_steps)
    return dict(samples)


def measure(data):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    x, y = fashion(data)
    table = Table(
        "An epoch of an MLP 784-128-10",
        "SGD at batch 64 on Fashion-MNIST, one thread, with the loss logged at each step. "
        "paceline's time includes making its folder, the last checkpoint and the CSV. Ignite and "
        "Lightning get the DataLoader with batched indices; barebones Lightning logs nothing.",
        "ms",
        in_turns(whole_epoch(x, y), 15, 1e3),
        charted=True,
    )
    table.at_most(1.15, "bare updates")
    yield table

    yield Table(
        "Where that epoch's time goes",
        "Each update flushes the processor's caches, so all that follows it runs several times "
        "slower than in an empty step. Any loop that shuffles and seeds pays the last two rows.",
        "µs per step",
        parts_of_an_update(x, y),
    )
