"""What recording a start costs."""

import importlib
import io
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import paceline.timeline
from benchmarks.timing import Table, in_turns, sized
from paceline import Plan, Run
from paceline.run.provenance import Provenance

BARE = "a run without it"
STEPS = sized(2000, 200)


def only_reading_the_data(self, state, feed, *args, **kwargs):
    feed.checksums()


def unrecorded():
    nothing = dict.fromkeys(["record", "complete"], lambda *a, **k: None)
    return patch.multiple(Provenance, __init__=only_reading_the_data, **nothing)


def make_project(folder):
    """Real code, imported from a git repository: twice the files of paceline's timeline."""
    for copy in "ab":
        for file in Path(paceline.timeline.__file__).parent.glob("[a-z]*.py"):
            Path(folder, f"{copy}_{file.name}").write_text(f"# {copy}\n{file.read_text()}")
    for words in (["init"], ["add", "."], ["commit", "-m", "Begin"]):
        git = ["git", "-c", "user.name=a", "-c", "user.email=a@b", *words]
        subprocess.run(git, cwd=folder, check=True, capture_output=True)
    sys.path.insert(0, folder)
    return [Path(importlib.import_module(f.stem).__file__) for f in Path(folder).glob("*.py")]


def start(recording):
    with tempfile.TemporaryDirectory() as path, recording():
        sys.stderr = io.StringIO()  # it would say that the step is not saved
        began = time.perf_counter()
        with Run(path, PLAN, STATE, progress=False) as run:
            spent = time.perf_counter() - began
            next(iter(run))  # a step that is left unfinished spares the save
    return spent


def in_a_new_process(recording):
    """It has imported everything, and has recorded nothing yet."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(start, recording).result()


def steps(recording):
    plan = Plan(range(STEPS), batch_size=1)
    with (
        tempfile.TemporaryDirectory() as path,
        recording(),
        Run(path, plan, {}, progress=False) as run,
    ):
        began = time.perf_counter()
        for _ in run:
            run.log(loss=1.0)
        return time.perf_counter() - began


def measure(data):
    from transformers import GPT2Config, GPT2LMHeadModel

    global PLAN, STATE
    model = GPT2LMHeadModel(GPT2Config(n_layer=sized(12, 1)))
    STATE = dict(model=model, optimizer=torch.optim.AdamW(model.parameters()))
    PLAN = Plan(torch.randint(50257, (10_000, 256)), batch_size=8)
    ways = {"paceline": nullcontext, BARE: unrecorded}
    with tempfile.TemporaryDirectory() as project, chdir(project):
        files = make_project(project)
        size = sum(file.stat().st_size for file in files) // 1000
        table = Table(
            "Provenance",
            "A start is entering a new run in a new process, with GPT-2 and a project of "
            f"{len(files)} files ({size} kB) in git. Both read 20 MB of data once, for its "
            "checksum. A step only logs a number.",
            "ms",
            in_turns({n: partial(in_a_new_process, way) for n, way in ways.items()}, 15, 1e3),
            case="a start",
        )
    table.under(100, beyond=BARE)
    yield table

    costs = in_turns({name: partial(steps, way) for name, way in ways.items()}, 21, 1e6 / STEPS)
    table = Table("Provenance", "", "µs", costs, case="a step")
    table.under(1, beyond=BARE)
    yield table
