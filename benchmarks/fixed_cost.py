"""What paceline adds to every step and to every sample, however little work they are."""

import tempfile
import time

import torch
from torch.utils.data import DataLoader

from benchmarks.timing import Table, drain, in_turns, sized
from paceline import Plan, Run

STEPS, SAMPLES, BATCH = sized(4000, 200), sized(25_600, 512), 256
PLAIN = "a plain loop over a DataLoader"
METHOD = (
    "A step logs a number and holds one sample. A sample is an integer from `__getitem__`, in "
    f"batches of {BATCH}. paceline seeds the generators for each step and each sample, writes the "
    "log and looks for commands. The plain loop does none of that."
)


class Integers:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return index


def our_steps():
    plan = Plan(torch.arange(STEPS), batch_size=1)
    with tempfile.TemporaryDirectory() as folder, Run(folder, plan, {}, progress=False) as run:
        start = time.perf_counter()
        for _ in run:
            run.log(loss=0.5)
        return time.perf_counter() - start


def measure(data):
    steps = {
        "paceline": our_steps,
        PLAIN: lambda: [0.5 for _ in DataLoader(torch.arange(STEPS), shuffle=True)],
    }
    samples = {
        "paceline": lambda: drain(Plan(Integers(SAMPLES), batch_size=BATCH).loader()),
        PLAIN: lambda: drain(DataLoader(Integers(SAMPLES), BATCH, shuffle=True)),
    }
    for case, contenders, count in (("a step", steps, STEPS), ("a sample", samples, SAMPLES)):
        costs = in_turns(contenders, 9, 1e6 / count)
        headline = f"The fixed cost of {case}"
        yield Table("The fixed cost", METHOD, "µs", costs, case=case, headline=headline)
