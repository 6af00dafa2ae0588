"""What a change of the plan costs, and whether ten thousand of them slow a run down."""

import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch

from benchmarks.scaling import FLAT
from benchmarks.timing import Table, in_turns, sized
from paceline import Plan, Run, Weighted

SAMPLES = 60_000
CHANGES = sized(10_000, 100)
LIMIT = 50  # ms for a change, beyond reading one batch


def resize(run, step, size=8):
    run.replan(batch_size=size + (len(step.indices) == size))  # by turns, one more


def reweigh(run, step):
    run.replan(sampler=Weighted(np.random.random(SAMPLES)))


def skip(run, step):
    run.skip(steps=[step.index + 1])


def changing(run, change, at_epoch_end=False):
    """The seconds from asking for a change to holding the next step's batch."""
    at = run.next_step
    if at_epoch_end:
        at = run.plan.steps_before_epoch(run.plan.locate(at)[0] + 1) - 1
    for step in run.take(at + 2 - run.next_step):
        if step.index == at:
            start = time.perf_counter()
            change(run, step)
        elif step.index > at:
            seconds = time.perf_counter() - start
    return seconds


def one_change(workers):
    # With a transform, samples are read one by one, and in the workers if there are any.
    data = torch.zeros(SAMPLES, 784)
    plan = Plan(data, batch_size=64, epochs=1000, max_steps_per_epoch=20, transform=torch.neg)
    steps = count()
    with (
        tempfile.TemporaryDirectory() as folder,
        Run(folder, plan, {}, workers=workers, progress=False) as run,
    ):
        contenders = {
            "reading one batch": lambda: plan.batch(next(steps)),
            "another batch size": partial(changing, run, partial(resize, size=64)),
            "a Weighted sampler": partial(changing, run, reweigh, at_epoch_end=True),
            "a skipped step": partial(changing, run, skip),
        }
        table = Table(
            "A change of the plan",
            "From `run.replan` or `run.skip` to the next step's batch, in a run with a folder. A "
            f"batch has 64 rows of 784 floats. The sampler has {SAMPLES:,} new weights, and is "
            "made on an epoch's last step, so that the next batch is drawn from it.",
            "ms",
            in_turns(contenders, 19, 1e3),
            case=f"{workers} workers",
        )
    for name in list(contenders)[1:]:
        table.under(LIMIT, name, beyond="reading one batch")
    return table


def opened(folder):
    return Run(folder, Plan(np.arange(SAMPLES), batch_size=8, epochs=100), {}, progress=False)


def resuming(folder):
    start = time.perf_counter()
    with opened(folder) as run:
        for _ in run.take(1):
            seconds = time.perf_counter() - start
    return seconds


def stepping(run, steps=500):
    start = time.perf_counter()
    for step in run.take(steps):
        run.log(loss=0.5, due=step.due("3/epoch"))
    return (time.perf_counter() - start) / steps


def flat(title, method, unit, samples, case=""):
    table = Table(f"{title} after {CHANGES:,} changes", method, unit, samples, case=case)
    table.at_most(FLAT, *samples)
    return table


def many_changes(root):
    folders = {"the unchanged run": root / "unchanged", "the changed run": root / "changed"}
    for folder in folders.values():
        with opened(folder) as run:
            for step in run.take(CHANGES):
                if folder.name == "changed":
                    (resize if step.index % 10 else skip)(run, step)

    resumes = {name: partial(resuming, folder) for name, folder in folders.items()}
    method = (
        f"From making the plan to the first batch, after {CHANGES:,} steps. In one run, every "
        "tenth of them skipped a step, and each of the others changed the batch size."
    )
    yield flat("A resume", method, "ms", in_turns(resumes, 7, 1e3))

    with ExitStack() as stack:
        runs = {name: stack.enter_context(opened(folder)) for name, folder in folders.items()}
        steps = {name: partial(stepping, run) for name, run in runs.items()}
        method = (
            "Those runs, open, take turns of 500 logged steps at batch 8 or 9. A change is timed "
            "from the call to the next step's batch."
        )
        yield flat("Going on", method, "µs", in_turns(steps, 39, 1e6), "a step")
        for case, change in [("another batch size", resize), ("another skip", skip)]:
            further = {name: partial(changing, run, change) for name, run in runs.items()}
            yield flat("Going on", method, "ms", in_turns(further, 39, 1e3), case)


def measure(data):
    for workers in (0, 2):
        yield one_change(workers)
    with tempfile.TemporaryDirectory() as root:
        yield from many_changes(Path(root))
