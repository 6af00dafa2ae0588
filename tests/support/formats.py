"""The scripts that made the run folders in tests/fixtures.

Those stand for users' runs, so a released one is never made again.
"""

import numpy as np

from paceline import (
    InOrder,
    KeepBest,
    Plan,
    Run,
    Shuffle,
    Stretched,
    TokenBudget,
    Weighted,
    by_step,
)
from support.training import X, Y, make_state, send

LENGTHS = [3 + n % 5 for n in range(30)]


def format_1_plan():
    samplers = [Shuffle(), Weighted(range(30)), TokenBudget(LENGTHS, 40), InOrder(range(9))]
    return Plan((X, Y), batch_size=[7, 8, None, 4], sampler=samplers, epochs=4, seed=3)


def format_1_state():
    return make_state(format_1_plan()) | {"mine": {"seen": np.zeros(30, int)}}


def format_1_run(path, steps):
    state, order = format_1_state(), []
    with Run(path, format_1_plan(), state, checkpoint="2 steps", keep=1, progress=False) as run:
        for step in run.take(steps):
            order.append(step.indices.tolist())
            state["mine"]["seen"][step.indices] += 1
            run.log(rate=run.rates()["lr"], knob=run.knob("knob", 1))
            state["optimizer"].step()
            state["scheduler"].step()
            run.check(KeepBest("knob", mode="min"))
    logged = [[row["rate"], row["knob"]] for row in run.history()]
    return order, state["mine"]["seen"].tolist(), logged


def format_2_run(path, steps, *, first=False):
    """The `first` process skips and rewinds, and leaves a change ahead of its checkpoint."""
    plan = Plan(range(100), batch_size=by_step({0: 20, 2: 30}), samples=400, seed=3)
    state, order = make_state(plan), []
    state["scheduler"] = Stretched(state["scheduler"])
    with Run(path, plan, state, checkpoint="3 steps", keep=1, progress=False) as run:
        for step in run.take(steps):
            order.append(step.indices.tolist())
            run.log(rate=run.rates()["lr"], falling=-step.index)
            state["optimizer"].step()
            state["scheduler"].step()
            if step.index == 1:
                run.replan(sampler=Weighted(np.arange(100.0) ** 2), epochs=4)
            if step.index in (0, 3):
                run.check(KeepBest("falling"))
            if first and step.index == 4:
                send(run, "replan", batch_size=25)
                run.snapshot("late")
            if first and step.index == 5:
                run.skip(steps=[4, 9], samples=range(30, 100))
                run.rewind(4)
    return order, [row["rate"] for row in run.history()]


def format_3_run(path, steps):
    """An update comes every second step. The state has a generator, and one list in two places.

    Its first process made 5 steps. Then came, from a shell, `skip --steps 6 --samples 4`,
    `set lr=0.5 knob=7` and `replan epochs=3`.
    """

    def batches(epoch):
        return np.random.default_rng(epoch).permutation(30).reshape(6, 5).tolist()

    plan = Plan((X, Y), sampler=batches, epochs=2, seed=3)
    state, order, seen = make_state(plan), [], []
    state["scheduler"] = Stretched(state["scheduler"])
    state["mine"] = mine = {"seen": seen, "again": [seen], "generator": np.random.default_rng(0)}
    with Run(path, plan, state, keep=1, config={"lr": 0.05}, progress=False) as run:
        for step in run.take(steps):
            order.append(step.indices.tolist())
            mine["seen"].append(int(mine["generator"].integers(100)))
            state["model"][-1].bias.sum().backward()
            run.log(knob=run.knob("knob", 1), gradient=state["model"][-1].bias.grad[0])
            if step.index % 2:
                state["optimizer"].step()
                state["optimizer"].zero_grad()
                state["scheduler"].step()
    return order, mine["again"][0], run.history()


def two_ranks_run(path, steps, rank):
    """Each rank has a list of its own in the state."""
    mine = {"seen": [], "shared": np.arange(3)}
    with Run(path, Plan(range(12), batch_size=2, seed=3), {"mine": mine}, progress=False) as run:
        for step in run.take(steps):
            mine["seen"] += step.indices.tolist()
    return mine["seen"]


def experiment_run(path, steps):
    state, plan = {"at": {}}, Plan(range(6), batch_size=1, seed=3)
    with Run(path, plan, state, config={"lr": 0.1}, progress=False) as run:
        for step in run.take(steps):
            state["at"]["step"] = step.index
            run.log(error=[5, 3, 4, 9, 1, 6][step.index])
            run.show(note=str(step.indices[0]), image=np.zeros((2, 2)))
            run.check(KeepBest("error", k=2))
