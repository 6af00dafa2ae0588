"""A batch of a mixture of arrays, and finding a sample's steps in a very large plan."""

import time
from functools import partial
from itertools import count

import torch

from benchmarks.timing import Table, drain, in_turns, sized
from paceline import Mix, Plan

ROWS, BATCH, EPOCHS = 30_000, 64, sized(5, 1)


def one_batch(data):
    """Of a new plan, so that no part of the order is left over from an earlier turn."""
    plan = Plan(data, batch_size=BATCH, epochs=EPOCHS)
    start = time.perf_counter()
    drain(plan.loader())
    return (time.perf_counter() - start) / plan.total_steps


def arrays():
    x, y = torch.randn(ROWS, 32), torch.arange(ROWS)
    thirds = dict(zip("abc", zip(x.chunk(3), y.chunk(3), strict=True), strict=True))
    data = {
        "paceline": Mix(thirds),
        "paceline, per_batch": Mix(thirds, per_batch=True),
        "one source": (x, y),
    }
    table = Table(
        "A batch of a Mix of arrays",
        f"{BATCH} rows of 32 floats with their labels, from three sources or from one that holds "
        f"all {ROWS:,}. Working out the order is included.",
        "µs",
        in_turns({name: partial(one_batch, each) for name, each in data.items()}, 25, 1e6),
        headline="A batch of a `Mix` of arrays",
    )
    table.at_most(4, "one source")
    return table


def steps_of():
    plan, indices = Plan(range(10**9), batch_size=1024, epochs=10), count(0, 7_654_321)
    table = Table(
        "The steps that hold a sample",
        "`plan.steps_of(index)` for 10^9 shuffled samples and 10 epochs.",
        "ms",
        in_turns({"paceline": lambda: plan.steps_of(next(indices))}, 25, 1e3),
    )
    table.under(1000)
    return table


def measure(data):
    yield arrays()
    yield steps_of()
