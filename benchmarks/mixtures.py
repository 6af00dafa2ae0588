"""Any step of a very large mixture, its shares on 1,024 ranks, and a mixture of arrays."""

import numpy as np
import torch

from benchmarks.timing import Table, Target, drain, in_turns
from paceline import Mix, Plan
from paceline.data.plan.plan import feed_of

RANKS = 1024


def huge(**options):
    sources = {f"source {n}": range(10**10) for n in range(100)}
    weights = {name: 1 / (n + 1) for n, name in enumerate(sources)}
    return Plan(Mix(sources, weights, **options), batch_size=4100)


def any_step():
    plans = {"paceline": huge(), "with per_batch": huge(per_batch=True)}
    contenders = {
        name: lambda plan=plan: plan.indices(np.random.randint(plan.total_steps))
        for name, plan in plans.items()
    }
    table = Table(
        "Any step of a mixture of 100 sources and 10^12 samples",
        "The 4,100 indices of a random step. The shares of ranks are simulated in one process.",
        "ms",
        in_turns(contenders, 39, 1e3),
    )
    table.under(50)
    (spec,) = feed_of(plans["paceline"]).specs(10**8, 10**8 + 1)
    shares = [spec.for_rank(rank, RANKS).own.indices for rank in range(RANKS)]
    sizes, distinct = sorted(set(map(len, shares))), len(set(np.concatenate(shares)))
    table.targets.append(
        Target(
            f"{RANKS:,} ranks get even, disjoint shares",
            f"{sizes[0]} to {sizes[-1]} samples each, {distinct:,} distinct",
            sizes[-1] - sizes[0] <= 1 and distinct == len(spec.items),
        )
    )
    return table


def arrays():
    x, y = torch.randn(30_000, 32), torch.arange(30_000)
    thirds = dict(zip("abc", zip(x.chunk(3), y.chunk(3), strict=True), strict=True))
    plans = {
        "one source": Plan((x, y), batch_size=64),
        "a Mix of three": Plan(Mix(thirds), batch_size=64),
        "with per_batch": Plan(Mix(thirds, per_batch=True), batch_size=64),
    }
    contenders = {name: lambda plan=plan: drain(plan.loader()) for name, plan in plans.items()}
    scale = 1e6 / plans["one source"].total_steps
    return Table(
        "A batch of a mixture of arrays",
        "64 rows of 32 floats, with their labels, over an epoch of 30,000.",
        "µs",
        in_turns(contenders, 9, scale),
    )


def measure(data):
    yield any_step()
    yield arrays()
