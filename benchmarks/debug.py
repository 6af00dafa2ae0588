"""What `paceline debug` costs, beyond the way from the checkpoint to the step.

Both are whole commands, with the start of Python. The way is the same script, run in a fork from
the checkpoint of step 10 until the fault of step 12 has happened. A step's time is the median in
the run itself. Run as a program, this module is that script.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.timing import Table, in_turns, sized
from benchmarks.work import Job, cnn, fashion
from paceline import Control, Plan, Run
from paceline.store import branch, debug_reports
from paceline.store.folder import Folder

BATCH, SAVED, FAULT = 256, 10, 12
WAY = "the way from the checkpoint"


def train(file, folder):
    job = Job(torch.load(file), BATCH, cnn)
    state, plan, times = job.state(), Plan(job.arrays, batch_size=BATCH, steps=FAULT + 1), []
    with Run(folder, plan, state, checkpoint=f"{SAVED} steps", progress=False) as run:
        for step in run:
            run.log(loss=job.update(step.batch, **state))
            times.append(time.perf_counter())
    print(statistics.median(b - a for a, b in pairwise(times)), flush=True)
    os._exit(0)  # as under debug, where Python's slow exit is left out too


def python(*words):
    command = [sys.executable, "-m", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def measure(data):
    images, labels = (part[: 16 * BATCH].clone() for part in fashion(data))
    images, guilty = images.float(), int(Plan(labels, batch_size=BATCH).indices(FAULT)[100])
    images[guilty, 0, 9, 9] = float("nan")
    with TemporaryDirectory() as top:
        file, run, fork = (Path(top, name) for name in ("data.pt", "run", "fork"))
        torch.save((images, labels), file)
        step = float(python(__name__, file, run))

        def debug():
            python("paceline", "debug", run, "--", sys.executable, "-m", __name__, file, run)
            assert debug_reports.read(Folder.at(run), FAULT)["samples"] == [guilty]

        def way():
            branch.fork(run, fork, SAVED)
            python(__name__, file, fork)
            assert Control(fork).status().next_step == FAULT + 1
            shutil.rmtree(fork)

        samples = in_turns({"paceline": debug, WAY: way}, sized(3, 1), 1 / step, warm_up=False)
    table = Table(
        "`paceline debug`, from a NaN to its sample",
        f"The CNN at batch {BATCH}, with one NaN pixel, two steps after a checkpoint. Whole "
        f"commands, in steps of {step * 1e3:.0f} ms.",
        "steps",
        samples,
        floor=WAY,
    )
    table.under(50, beyond=WAY)
    yield table


if __name__ == "__main__":
    train(*sys.argv[1:])
