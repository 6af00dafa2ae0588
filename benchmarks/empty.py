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
from benchmarks.timing import Table, drain, in_turns
from paceline import Plan, Run
from paceline.data.generators import seed_all

EMPTY_STEPS = 2000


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
