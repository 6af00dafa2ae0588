"""Hugging Face's Trainer, under `train(trainer, path)` and under its own `train()`.

To reach a late checkpoint quickly, both really go through the epoch, but with steps that compute
nothing. A resume is timed from the call until its first step is done.
"""

import tempfile
import time
from contextlib import redirect_stderr, suppress
from functools import partial
from io import StringIO

import torch
from datasets import Dataset
from torch.utils.data import IterableDataset
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    logging,
)

from benchmarks.timing import Table, in_turns, sized
from paceline.integrations.transformers import train

OWN = "`trainer.train()`"
STEPS = 10


class Rows:
    def __init__(self, count, length):
        self.count, self.tokens = count, torch.randint(256, (1000, length)).unbind()

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return dict.fromkeys(["input_ids", "labels"], self.tokens[index % 1000])


class Streamed(IterableDataset):
    def __init__(self, count, length):
        self.rows = Rows(count, length)

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


class Enough(Exception):
    pass


class Stopwatch(TrainerCallback):
    """Notes when each step ends, and leaves the training after so many."""

    def __init__(self, steps):
        self.steps, self.ends = steps, []

    def on_step_end(self, *_, **__):
        self.ends.append(time.perf_counter())
        if len(self.ends) == self.steps:
            raise Enough


def timed(name, folder, data, steps, width, *, idle=False, resume=False, **arguments):
    """The times from the call at which these steps end."""
    torch.manual_seed(0)
    sizes = dict(vocab_size=256, n_positions=64, n_embd=width, n_layer=2, n_head=2)
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    options = dict(use_cpu=True, disable_tqdm=True, dataloader_pin_memory=False)
    arguments = TrainingArguments(f"{folder}/out", **options, **arguments)
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[watch := Stopwatch(steps)])
    trainer.remove_callback(PrinterCallback)
    if idle:
        trainer.training_step = lambda *_: torch.zeros(())
    start = time.perf_counter()
    with suppress(Enough), redirect_stderr(StringIO()):
        trainer.train(resume) if name == OWN else train(trainer, f"{folder}/run")
    return [end - start for end in watch.ends]


def step_cost(name, rows):
    options = dict(per_device_train_batch_size=4, gradient_accumulation_steps=2, logging_steps=10)
    with tempfile.TemporaryDirectory() as folder:
        ends = timed(name, folder, rows, STEPS + 2, 64, **options)
    return (ends[-1] - ends[1]) / STEPS


def resumes(folder, data, count):
    late = count // 256 * 9 // 10
    options = dict(per_device_train_batch_size=256, max_steps=count // 256, save_steps=late)
    contenders = {}
    for number, name in enumerate(["paceline", OWN]):
        go = partial(timed, name, f"{folder}/{number}", data, width=8, **options)
        go(late + 1, idle=True)
        contenders[name] = lambda go=go: go(1, resume=True)[0]
    return in_turns(contenders, 9, 1e3, seconds=8)


def measure(data):
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    tokens = torch.randint(256, (1000, 64)).tolist()
    rows = Dataset.from_dict({"input_ids": tokens, "labels": tokens})
    table = Table(
        "A step of Hugging Face's Trainer",
        "A GPT-2 of two layers, on 2 microbatches of 4 x 64 tokens from a `Dataset`, logged "
        f"every 10 steps. The mean of {STEPS} steps.",
        "ms",
        in_turns({n: partial(step_cost, n, rows) for n in ["paceline", OWN]}, 41, 1e3, seconds=22),
    )
    table.at_most(1, OWN)
    yield table

    for case, kind, count in [
        ("1,000,000 rows", Rows, 10**6),
        ("100,000 streamed", Streamed, 10**5),
    ]:
        count = sized(count, 5000)
        with tempfile.TemporaryDirectory() as folder:
            yield Table(
                "Resuming Hugging Face's Trainer",
                "From the call to the end of the first step, 90% through an epoch, with a tiny "
                "model. Both read a stream again up to that place.",
                "ms",
                resumes(folder, kind(count, 8), count),
                case=case,
            )
