"""A whole job with workers, validation and checkpoints, that is preempted ten times.

Each start is forked from a process that has made the imports. They take seconds, most for the
peers, and would decide so short a job. In a round, all are preempted at the same moments.
"""

import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import cycle
from pathlib import Path

import torch
from torch import nn

from benchmarks.job_scripts import TRAINERS, Work
from benchmarks.timing import Table, in_turns, sized
from benchmarks.work import cnn, fashion, loss_of

PREEMPTIONS, ROUNDS = sized(10, 2), 3
BATCH, EPOCH, EPOCHS, SAVE_EVERY = sized(96, 8), sized(80, 10), 3, sized(25, 5)
METHOD = (
    f"The CNN with dropout, for {EPOCHS} epochs of {EPOCH} steps, on random crops from 2 workers, "
    f"validated each epoch and saved every {SAVE_EVERY} steps. Half of the preemptions are a "
    "SIGTERM, on which all four save, and half a SIGKILL. Imports are not counted. Lightning and "
    "Accelerate use `StatefulDataLoader`. The scripts are in `benchmarks/job_scripts.py`."
)


class Images(torch.utils.data.Dataset):
    def __init__(self, arrays, count, shift=0):
        images, labels = (array[:count] for array in arrays)
        self.images, self.labels, self.shift = nn.functional.pad(images, [shift] * 4), labels, shift

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        top, left = torch.randint(2 * self.shift + 1, (2,)).tolist()
        crop = self.images[index, :, top : top + 28, left : left + 28]
        return {"images": crop, "labels": self.labels[index]}


class Classifier(nn.Module):
    def __init__(self, on_step):
        super().__init__()
        self.layers, self.on_step = cnn(), on_step

    def forward(self, images, labels):
        if self.training:
            self.on_step()
        return {"loss": loss_of(self.layers, (images, labels))}


def draw_preemptions(seed, steps):
    """By how many steps have been begun in all starts: the seconds from there, and the signal."""
    draws = random.Random(seed)
    counts = sorted(draws.sample(range(5, steps - 10, 5), PREEMPTIONS))
    signals = cycle([signal.SIGTERM, signal.SIGKILL])
    return {count: (draws.uniform(0, sized(0.05, 0.001)), next(signals)) for count in counts}


def start(train, work, folder, preemptions, begun):
    """A new process, until it is preempted or has written the last weights."""

    def on_step():
        begun.value += 1
        if begun.value in preemptions:
            delay, number = preemptions[begun.value]
            threading.Timer(delay, os.kill, (os.getpid(), number)).start()

    os.setpgrp()  # so that its workers can be ended with it
    with open(folder / "output.txt", "a") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    torch.manual_seed(0)
    model = Classifier(on_step)
    train(work, folder / "run", model, torch.optim.AdamW(model.parameters()))
    torch.save((model.state_dict(), list(sys.modules)), folder / "weights.pt")


def finish(train, work, preemptions):
    """Start the job until it is done. Return the seconds that it took, and the last weights."""
    with tempfile.TemporaryDirectory() as path:
        folder, begun = Path(path), multiprocessing.RawValue("i")
        began, starts, arguments = time.perf_counter(), 0, (train, work, folder, preemptions, begun)
        while not (folder / "weights.pt").exists() and starts <= len(preemptions):
            (process := multiprocessing.Process(target=start, args=arguments)).start()
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
            starts += 1
        seconds = time.perf_counter() - began
        if not (folder / "weights.pt").exists() or starts <= len(preemptions):
            output = (folder / "output.txt").read_text()
            raise RuntimeError(f"{train.__name__} went wrong in start {starts}:\n{output[-3000:]}")
        weights, imported = torch.load(folder / "weights.pt")
    for name in imported:  # what is imported only when it is used, for the starts to come
        with suppress(ImportError):
            import_module(name)
    return seconds, weights


def measure(data):
    train = Images(fashion(data), EPOCH * BATCH, shift=2)
    work = Work(train, Images(fashion(data, "test"), 10 * BATCH), BATCH, EPOCHS, SAVE_EVERY, 2)
    torch.optim.AdamW([torch.zeros(1)]).step()  # which imports much of torch
    unbroken = {name: finish(train, work, {}) for name, train in TRAINERS.items()}
    same = {name: [] for name in TRAINERS}

    def preempted(name):
        preemptions = draw_preemptions(len(same[name]), work.steps)
        seconds, weights = finish(TRAINERS[name], work, preemptions)
        same[name].append(all(torch.equal(weights[k], v) for k, v in unbroken[name][1].items()))
        return seconds

    costs = in_turns({name: partial(preempted, name) for name in TRAINERS}, ROUNDS, warm_up=False)
    counts = {name: f"{sum(rounds)} of {len(rounds)}" for name, rounds in same.items()}
    table = Table(
        "A whole job",
        METHOD,
        "s",
        costs,
        case=f"{PREEMPTIONS} preemptions",
        headline=f"A whole job with {PREEMPTIONS} preemptions",
        facts={"ends with the unbroken run's weights": counts},
    )
    table.faster(1, table.best_peer())
    yield table
    once = {name: [seconds] for name, (seconds, _) in unbroken.items()}
    yield Table(table.title, METHOD, "s", once, case="unbroken, timed once")
