"""How long a save holds the loop up, and how long a long run takes to resume."""

import os
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.timing import Table, Target, in_turns
from paceline import Control, Plan, Run


def saving(folder):
    tensors = {f"layer {n}": torch.randn(2_500_000) for n in range(40)}

    def ours(timed_save):
        with tempfile.TemporaryDirectory(dir=folder) as path:
            plan, state = Plan(range(9), batch_size=1), {"tensors": tensors}
            with Run(path, plan, state, checkpoint="at steps 0 2", progress=False) as run:
                gaps, last = [], None
                for step in run.take(4):
                    gaps.append(last and time.perf_counter() - last)
                    # Saves are minutes apart in real life, so let the first one end.
                    while step.index == 1 and not Control(path).checkpoints():
                        time.sleep(0.05)
                    last = time.perf_counter()
            return gaps[2 * timed_save + 1]

    def theirs():
        with tempfile.TemporaryFile(dir=folder) as file:
            start = time.perf_counter()
            torch.save(tensors, file)
            file.flush()
            os.fsync(file.fileno())
            return time.perf_counter() - start

    contenders = {
        "paceline, first save": lambda: ours(0),
        "paceline, later saves": lambda: ours(1),
        "torch.save and fsync": theirs,
    }
    table = Table(
        "Saving 400 MB",
        "The time for which the loop is held up.",
        "ms",
        in_turns(contenders, 5, 1e3),
    )
    for name in list(contenders)[:2]:
        ratio = table.ratio(name, "torch.save and fsync")
        table.targets.append(Target(f"{name}: at most a third", f"{ratio:.2f} x", ratio <= 1 / 3))
    return table


def resuming(folder):
    plan = Plan(range(2 * 10**6), batch_size=1)
    with Run(folder / "long", plan, {}, progress=False) as run:
        for step in run.take(10**6):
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
        "a million logged steps": lambda: stretch(folder / "long"),
        "the same, and stopping again": lambda: stretch(folder / "long", to_the_end=True),
    }
    table = Table(
        "Resuming a long run",
        "From making the `Run` to its first step. Stopping also brings metrics.csv up to date.",
        "ms",
        in_turns(contenders, 3, 1e3),
    )
    more = table.cost("a million logged steps") - table.cost("a new run")
    table.targets.append(Target("under 2 s more than a new run", f"{more:+.0f} ms", more < 2000))
    return table


def measure(data):
    with tempfile.TemporaryDirectory() as folder:
        yield saving(Path(folder))
        yield resuming(Path(folder))
