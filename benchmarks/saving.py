"""How long a save holds the loop up, and how long a long run takes to resume."""

import os
import tempfile
import time
import warnings
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from benchmarks.timing import Table, in_turns, sized
from paceline import Control, Plan, Run

BLOCKING = "`torch.save` and `fsync`"
METHOD = (
    "The time for which the loop is held up, with the state in main memory. Each save has ended "
    "before the next begins. `dcp.async_save` keeps one `DefaultStager`, so that later saves reuse "
    "its buffers; by default, each costs as much as the first. Its asynchronous staging is off, "
    "since the next update would have to wait for it."
)


def ours(tensors, path):
    """The seconds for which a first save, and a second, hold the loop up."""
    plan, state = Plan(range(9), batch_size=1), {"tensors": tensors}
    with Run(path, plan, state, checkpoint="at steps 0 2", progress=False) as run:
        gaps, last = [], None
        for step in run.take(4):
            gaps.append(last and time.perf_counter() - last)
            while step.index == 1 and not Control(path).checkpoints():
                time.sleep(0.05)
            last = time.perf_counter()
    return gaps[1], gaps[3]


def with_dcp(tensors, path):
    holds, options = [], StagingOptions(False, False, False, False)
    with closing(DefaultStager(options)) as stager:
        for folder in (path / "first", path / "later"):
            start = time.perf_counter()
            saved = dcp.async_save(tensors, checkpoint_id=folder, async_stager=stager, no_dist=True)
            holds.append(time.perf_counter() - start)
            saved.result()
    return holds


def with_torch(tensors, path):
    """It keeps nothing between saves, so one stands for both."""
    with (path / "state.pt").open("wb") as file:
        start = time.perf_counter()
        torch.save(tensors, file)
        file.flush()
        os.fsync(file.fileno())
        return [time.perf_counter() - start] * 2


def saving():
    tensors = {f"layer {n}": torch.randn(sized(2_500_000, 100_000)) for n in range(40)}
    savers = {"paceline": ours, "`dcp.async_save`": with_dcp, BLOCKING: with_torch}
    firsts = {name: [] for name in savers}

    def twice(name):
        with tempfile.TemporaryDirectory() as path:
            first, later = savers[name](tensors, Path(path))
        firsts[name].append(1e3 * first)
        return later

    laters = in_turns({name: partial(twice, name) for name in savers}, 9, 1e3, seconds=50)
    firsts = {name: holds[1:] for name, holds in firsts.items()}  # without the round to warm up
    for case, samples in (("the first save", firsts), ("a later save", laters)):
        table = Table("Saving 400 MB", METHOD, "ms", samples, case=case)
        table.headline = "The loop's wait while 400 MB are saved" * (samples is laters)
        table.faster(3, BLOCKING)
        yield table


def resuming(folder):
    plan = Plan(range(2 * 10**6), batch_size=1)
    with Run(folder / "long", plan, {}, progress=False) as run:
        for step in run.take(sized(10**6, 1000)):
            run.log(loss=1 / (step.index + 1), lr=0.001)

    def stretch(path, *, to_the_end=False):
        start = time.perf_counter()
        with Run(path, plan, {}, progress=False) as run:
            for _ in run.take(1):
                seconds = time.perf_counter() - start
                run.log(loss=0.0)
        return time.perf_counter() - start if to_the_end else seconds

    contenders = {
        "a new run": lambda: stretch(tempfile.mkdtemp(dir=folder)),
        "a resume after a million logged steps": lambda: stretch(folder / "long"),
        "the same, and stopping again": lambda: stretch(folder / "long", to_the_end=True),
    }
    table = Table(
        "Resuming a long run",
        "From making the `Run` to its first step. Stopping also brings metrics.csv up to date.",
        "ms",
        in_turns(contenders, 7, 1e3),
    )
    table.under(2000, "a resume after a million logged steps", beyond="a new run")
    return table


def measure(data):
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    yield from saving()
    with tempfile.TemporaryDirectory() as folder:
        yield resuming(Path(folder))
