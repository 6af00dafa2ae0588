"""What a trainer adds to a step that does nothing."""

import logging
import tempfile
import time
import warnings
from contextlib import redirect_stdout
from io import StringIO

import torch
import transformers
from ignite.engine import Engine, Events
from torch import nn

from benchmarks.loops import in_lightning
from benchmarks.timing import Table, in_turns, sized
from paceline import Plan, Run

STEPS, SLOW_STEPS = sized(20_000, 1000), sized(2000, 100)


def ready(steps):
    """Not a list, which Lightning would take for so many loaders."""
    return dict(enumerate(torch.arange(steps).split(1))).values()


def ours():
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        with Run(folder, Plan(torch.arange(STEPS), batch_size=1), {}, progress=False) as run:
            for step in run:
                run.log(loss=0.5)
                step.due("100 steps")
        return (time.perf_counter() - start) / STEPS


def ignite():
    batches, losses, start = ready(STEPS), [], time.perf_counter()
    engine = Engine(lambda *_: losses.append(0.5))
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=100), lambda: None)
    engine.run(batches)
    return (time.perf_counter() - start) / STEPS


class Idle(transformers.Trainer):
    def training_step(self, *_):
        return torch.tensor(0.5)


def hugging_face():
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        options = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            num_train_epochs=1,
            logging_strategy="no",
            logging_nan_inf_filter=False,
            save_strategy="no",
            optim="sgd",
            max_grad_norm=0,
            disable_tqdm=True,
            use_cpu=True,
        )
        rows = list(ready(SLOW_STEPS))
        trainer = Idle(nn.Linear(1, 1), options, lambda batch: {"input": batch[0]}, rows)
        start = time.perf_counter()
        trainer.train()
        return (time.perf_counter() - start) / SLOW_STEPS


def measure(data):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    contenders = {
        "paceline": ours,
        "Ignite": ignite,
        "Lightning": lambda: in_lightning(ready(SLOW_STEPS), lambda _: None) / SLOW_STEPS,
        "Hugging Face Trainer": hugging_face,
    }
    table = Table(
        "An empty step",
        f"A whole run of {STEPS:,} steps, opening and closing included. At each, paceline gathers "
        "a batch of one, seeds three generators, answers one `due`, logs a value to disk and looks "
        "for commands. Ignite gets ready batches, logs to a list and has a handler every 100 "
        f"steps. Lightning (`barebones`) and the Trainer make {SLOW_STEPS:,} steps and log "
        "nothing; the Trainer also steps an optimizer and a scheduler, which have nothing to do.",
        "µs",
        in_turns(contenders, 25, 1e6, keep=["paceline", "Ignite"], seconds=30),
        headline="An empty step",
    )
    table.faster(1, "Ignite")
    table.under(25)
    table.faster(50, "Lightning")
    yield table
