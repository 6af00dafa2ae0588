"""That time and memory stay flat at ten times the samples, epochs, steps and logged rows."""

import multiprocessing
import tempfile
import time
from contextlib import ExitStack

import numpy as np
import psutil
import torch

from benchmarks.timing import Table, Target, in_turns, sized
from paceline import Plan, Run

FLAT = 1.25  # what counts as flat, on a noisy machine
STEPS = sized(10_000, 100)


def stepping(stack, times):
    """A function that times 500 more logged steps of a run that is well under way."""
    plan = Plan(np.arange(10**5 * times), batch_size=8, epochs=100 * times)
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    run = stack.enter_context(Run(folder, plan, {}, progress=False))

    def timed(count=500):
        start = time.perf_counter()
        for step in run.take(count):
            run.log(loss=0.5, due=step.due("3/epoch"))
        return (time.perf_counter() - start) / count

    timed(STEPS * times)
    return timed


def usage():
    """The megabytes and the open files of this process and its workers."""
    family = [psutil.Process(), *(psutil.Process(p.pid) for p in multiprocessing.active_children())]
    return sum(p.memory_info().rss for p in family) / 1e6, sum(p.num_fds() for p in family)


def long_run():
    """The usage after a tenth of a run, and just before its end."""
    plan = Plan(torch.zeros(1000, 5000), batch_size=2, steps=5 * STEPS + 1, transform=torch.neg)
    every = STEPS * 23 // 100  # no save, with its open files, is under way at either mark
    options = dict(workers=2, checkpoint=f"{every} steps", progress=False)
    with tempfile.TemporaryDirectory() as folder, Run(folder, plan, {}, **options) as run:
        for steps in (STEPS // 2, 9 * STEPS // 2):
            for _ in run.take(steps):
                run.log(loss=0.5)
            yield usage()


def measure(data):
    title, base, large = "Ten times the size", "the base", "ten times the size"
    method = (
        f"The base of the step has 100,000 samples and 100 epochs, and has logged {STEPS:,} steps. "
        "The resident memory is that of a run and its two workers, with logging and checkpoints, "
        f"after {STEPS // 2:,} steps and after ten times as many."
    )
    (memory, files), (later_memory, later_files) = long_run()
    with ExitStack() as stack:
        costs = in_turns({base: stepping(stack, 1), large: stepping(stack, 10)}, 21, 1e6)
    table = Table(title, method, "µs", costs, case="a step")
    table.at_most(FLAT, base, large)
    yield table

    growth = later_memory / memory - 1
    yield Table(
        title,
        method,
        "MB",
        {base: [memory], large: [later_memory]},
        [
            Target("under 1% more", f"{growth:+.1%}", growth < 0.01),
            Target("no more open files", f"{later_files - files:+}", later_files <= files),
        ],
        case="memory",
    )
