"""What the checks behind `NotExact` cost, as a share of a run."""

import tempfile
import time
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch

from benchmarks.timing import Table, in_turns, sized
from benchmarks.work import fashion
from paceline import Plan, Run, Weighted
from paceline.checkpoint.user_state import UserState
from paceline.data.held_generators import HeldGenerators
from paceline.data.read.workers.staleness import Summary
from paceline.run.data_checks import DataChecks

PATHS = sized(10_000_000, 1000)
CHECKS = [
    (DataChecks, "at_epoch_start"),
    (DataChecks, "after_checkpoint"),
    (UserState, "enter"),
    (UserState, "index"),
    (Summary, "__init__"),
    (HeldGenerators, "search"),
    (HeldGenerators, "find_new"),
]


class Files:
    def __init__(self, data, paths):
        self.images, self.labels = data
        self.paths = paths

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index], self.labels[index]


def timed(function, spent):
    def wrapper(*arguments, **options):
        start = time.perf_counter()
        try:
            return function(*arguments, **options)
        finally:
            spent.append(time.perf_counter() - start)

    return wrapper


def share(dataset, workers):
    """The percentage of a run's time that its own process spends in the checks."""
    sampler = Weighted(weights := torch.ones(len(dataset)), samples=sized(12_800, 256))
    plan = Plan(dataset, batch_size=128, epochs=4, sampler=sampler)
    model = torch.nn.Sequential(
        torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
    )
    optimizer, spent = torch.optim.SGD(model.parameters(), lr=0.01), []
    state = dict(model=model, optimizer=optimizer, mine={"weights": weights})
    with ExitStack() as stack:
        for owner, name in CHECKS:
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name), spent)))
        folder, start = stack.enter_context(tempfile.TemporaryDirectory()), time.perf_counter()
        with Run(folder, plan, state, checkpoint="epoch", workers=workers, progress=False) as run:
            for step in run:
                torch.nn.functional.cross_entropy(model(step.batch[0]), step.batch[1]).backward()
                optimizer.step()
                optimizer.zero_grad()
        return 100 * sum(spent) / (time.perf_counter() - start)


def measure(data):
    dataset = Files(fashion(data), [f"images/{number}.jpg" for number in range(PATHS)])
    shares = {f"checking with {n} workers": partial(share, dataset, n) for n in (0, 2)}
    table = Table(
        "The checks that a run makes",
        f"Four epochs of 100 steps of the MLP, each with a checkpoint. The dataset holds {PATHS:,} "
        "paths. A difference of 1% between two runs would be lost in noise, so the checks are "
        "timed themselves: the trial encoding, the state's layout, the digests of batches, the "
        "looks at the sampler and the dataset, and the search for generators.",
        "% of the run",
        in_turns(shares, 7, warm_up=False),
    )
    for name in shares:
        table.under(1, name)
    yield table
