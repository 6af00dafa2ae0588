"""Ten times the samples, epochs, steps or logged rows; and ten billion samples."""

import multiprocessing
import tempfile
import time
import tracemalloc
from contextlib import ExitStack

import numpy as np
import psutil
import torch

from benchmarks.timing import Table, Target, in_turns, sized
from paceline import Plan, Run

FLAT = 1.25  # what counts as flat, on a noisy machine


def stepping(stack, samples, epochs, steps):
    """A function that times 500 more logged steps of a run that has made `steps` already."""
    plan = Plan(np.arange(samples), batch_size=8, epochs=epochs)
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    run = stack.enter_context(Run(folder, plan, {}, progress=False))

    def timed(count=500):
        start = time.perf_counter()
        for step in run.take(count):
            run.log(loss=0.5, due=step.due("3/epoch"))
        return (time.perf_counter() - start) / count

    timed(sized(steps, 100))
    return timed


def usage():
    family = [psutil.Process(), *(psutil.Process(p.pid) for p in multiprocessing.active_children())]
    return sum(p.memory_info().rss for p in family) / 1e6, sum(p.num_fds() for p in family)


def long_run():
    plan = Plan(torch.zeros(1000, 5000), batch_size=2, steps=100_001, transform=torch.neg)
    options = dict(workers=2, checkpoint="5000 steps", progress=False)
    with tempfile.TemporaryDirectory() as folder, Run(folder, plan, {}, **options) as run:
        marks = []
        for steps in sized((9_999, 90_000), (99, 900)):
            for _ in run.take(steps):
                run.log(loss=0.5)
            marks.append(usage())
    (memory, files), (later_memory, later_files) = marks
    return Table(
        "Memory and open files over 100,000 steps",
        "The resident memory of a run and its two workers together, with logging and checkpoints. "
        "Each of the 16 slots of shared memory opens two more files when it is first needed.",
        "MB",
        {"at step 10,000": [memory], "at step 100,000": [later_memory]},
        [
            Target(
                "memory grows by under 1%",
                f"{later_memory - memory:+.1f} MB",
                later_memory < 1.01 * memory,
            ),
            Target("open files do not grow", f"{files}, then {later_files}", later_files <= files),
        ],
    )


def any_batch():
    plan = Plan(range(10**10), batch_size=256, epochs=100)
    return plan.batch(np.random.randint(plan.total_steps))


def measure(data):
    base = "the base"
    with ExitStack() as stack:
        contenders = {
            base: stepping(stack, 10**5, 100, 20_000),
            "10 x the samples": stepping(stack, 10**6, 100, 20_000),
            "10 x the epochs": stepping(stack, 10**5, 1000, 20_000),
            "10 x the steps and rows": stepping(stack, 10**5, 100, 200_000),
        }
        table = Table(
            "Time per step at ten times the size",
            "A logged step at batch 8. The base has 100,000 samples and 100 epochs, and has made "
            "20,000 steps. Four open runs take turns of 500 steps.",
            "µs",
            in_turns(contenders, 39, 1e6),
        )
    for name in list(contenders)[1:]:
        table.at_most(FLAT, base, name)
    yield table

    makers = {
        f"{epochs:,} epochs": lambda epochs=epochs: Plan(range(10**6), batch_size=8, epochs=epochs)
        for epochs in (1000, 10_000)
    }
    table = Table("Making a plan", "A million samples, shuffled.", "ms", in_turns(makers, 9, 1e3))
    table.at_most(10 * FLAT, "1,000 epochs", "10,000 epochs")
    yield table

    table = Table(
        "Any batch of 10^10 samples and 100 epochs",
        "Making the plan and reading 256 samples at a random step. Memory is tracemalloc's peak.",
        "ms",
        in_turns({"paceline": any_batch}, 9, 1e3),
    )
    table.under(10)
    tracemalloc.start()
    any_batch()
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    table.targets.append(Target("under 30 MB", f"{peak:.2f} MB", peak < 30))
    yield table
    yield long_run()
