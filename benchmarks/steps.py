"""What a run adds to the steps of a small transformer and of a CNN.

A shared machine's speed drifts by more than the 2% that are looked for. So the turns are short, and
the run stays open between them. A checkpoint is made early in a turn, so that its writing slows
only paceline. The run's clock stands still in the other's turns, so that it reports and looks for
commands as often, for each step, as it would alone.
"""

import tempfile
import time
from itertools import cycle, islice
from statistics import mean
from unittest.mock import patch

from benchmarks.timing import Table, in_turns, sized
from benchmarks.work import BARE, JOBS, fastest_loader
from paceline import Plan, Run

TURN, ROUND, ROUNDS = sized(5, 2), sized(20, 1), 8  # steps, turns, rounds
METHOD = (
    f"AdamW on Fashion-MNIST. paceline gathers each batch, logs each loss to disk, and saves every "
    f"{TURN * ROUND} steps. The bare updates get ready batches and do nothing else. A round is "
    f"{ROUND} turns of {TURN} steps, with one save."
)


def compare(job, folder):
    """Milliseconds for a step, in each round."""
    state = job.state()  # one model for both, as its speed depends on where it lies in memory
    ready = cycle(list(islice(fastest_loader(*job.arrays, job.batch_size), 500)))
    plan = Plan(job.arrays, batch_size=job.batch_size, epochs=10)
    with Run(folder, plan, state, checkpoint=f"{TURN * ROUND} steps", progress=False) as run:
        steps = run.take(TURN * (ROUND * ROUNDS + 1))

        def ours():
            for step in islice(steps, TURN):
                run.log(loss=job.update(step.batch, **state))

        def bare():
            nonlocal paused
            start = clock()
            for batch in islice(ready, TURN):
                job.update(batch, **state)
            paused += clock() - start

        clock, paused = time.monotonic, 0.0
        with patch("time.monotonic", lambda: clock() - paused):
            turns = in_turns({"paceline": ours, BARE: bare}, ROUND * ROUNDS, 1e3 / TURN)
        for _ in steps:
            pass
    starts = range(0, len(turns[BARE]), ROUND)
    return {name: [mean(own[at : at + ROUND]) for at in starts] for name, own in turns.items()}


def measure(data):
    for name, make in JOBS.items():
        with tempfile.TemporaryDirectory() as folder:
            costs = compare(make(data), folder)
        headline = f"A step of a small {name}, logged and saved"
        table = Table("A training step", METHOD, "ms", costs, case=name, headline=headline)
        table.at_most(1.02, BARE)
        yield table
