"""What a trainer adds to a step: on a small MLP, and on a step that does nothing."""

import logging
import tempfile
import time
import warnings
from contextlib import redirect_stdout
from io import StringIO

import lightning
import torch
import transformers
from ignite.engine import Engine, Events
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from benchmarks.timing import Table, drain, fashion, in_turns
from paceline import Plan, Run
from paceline.data.generators import seed_all

EMPTY_STEPS = 2000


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


def idling(*, due=True, log=True):
    """Seconds for EMPTY_STEPS, as a tenth of ten times as many."""
    plan = Plan(torch.arange(10 * EMPTY_STEPS + 1), batch_size=1)
    with tempfile.TemporaryDirectory() as folder, Run(folder, plan, {}, progress=False) as run:
        start = time.perf_counter()
        for step in run.take(10 * EMPTY_STEPS):
            if log:
                run.log(loss=0.5)
            if due:
                step.due("100 steps")
        seconds = time.perf_counter() - start
        drain(run)
    return seconds / 10


def parts_of_a_step():
    plan = Plan(torch.arange(EMPTY_STEPS), batch_size=1)
    return {
        "seeding three generators": lambda: drain(seed_all(2**63 + n) for n in range(EMPTY_STEPS)),
        "and gathering a batch": lambda: drain(seed_all(2**63) for _ in plan.loader()),
        "and the run: commands, signals, clock": lambda: idling(due=False, log=False),
        "and one `due`": lambda: idling(log=False),
        "and one `log`, written to disk": idling,
    }


def empty_steps():
    # Not a list, which Lightning would take for so many loaders.
    ready = dict(enumerate(torch.arange(EMPTY_STEPS).split(1))).values()

    def ignite():
        engine, losses = Engine(lambda *_: 0.5), []
        engine.add_event_handler(
            Events.ITERATION_COMPLETED, lambda e: losses.append(e.state.output)
        )
        engine.add_event_handler(Events.ITERATION_COMPLETED(every=100), lambda: None)
        engine.run(ready)

    class Idle(transformers.Trainer):
        def training_step(self, *_):
            return torch.tensor(0.5)

    def hugging_face():
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
            options = transformers.TrainingArguments(
                folder,
                per_device_train_batch_size=1,
                num_train_epochs=1,
                logging_steps=1,
                save_strategy="no",
                optim="sgd",
                max_grad_norm=0,
                disable_tqdm=True,
                use_cpu=True,
            )
            trainer = Idle(nn.Linear(1, 1), options, lambda rows: {"input": rows[0]}, list(ready))
            start = time.perf_counter()
            trainer.train()
            return time.perf_counter() - start

    return {
        "paceline": idling,
        "Ignite": ignite,
        "Lightning": lambda: in_lightning(ready, lambda _: 0.5),
        "Lightning, barebones": lambda: in_lightning(ready, lambda _: 0.5, barebones=True),
        "HF Trainer": hugging_face,
    }


def measure(data):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    table = Table(
        "An epoch of an MLP 784-128-10",
        "SGD at batch 64 on Fashion-MNIST, one thread, with the loss logged at each step. "
        "paceline's time includes making its folder, the last checkpoint and the CSV. Ignite and "
        "Lightning get the DataLoader with batched indices; barebones Lightning logs nothing.",
        "ms",
        in_turns(whole_epoch(*fashion(data)), 7, 1e3),
        charted=True,
    )
    table.at_most(1.15, "bare updates")
    yield table

    table = Table(
        "An empty step",
        "paceline gathers a batch of one, seeds three generators, answers one `due`, logs a value "
        "to disk and looks for commands. The others get ready batches and seed nothing; Ignite "
        "logs to a list, Lightning to a CSV file, and barebones Lightning not at all.",
        "µs",
        in_turns(empty_steps(), 5, 1e6 / EMPTY_STEPS),
        charted=True,
    )
    table.under(25)
    table.faster(50, "Lightning")
    yield table

    yield Table(
        "Where an empty step's time goes",
        "Each row adds to the one above. Seeding is three fills of a Mersenne Twister in C, and a "
        "step's body cannot be run again, so no generator can be left out as it is for a sample.",
        "µs",
        in_turns(parts_of_a_step(), 9, 1e6 / EMPTY_STEPS),
    )
