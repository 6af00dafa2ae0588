"""A run in stretches, each with new objects, against the unbroken one."""

from paceline import Run
from support import same
from support.training import make_plan, update


def assert_resumes(path, make, body=update, stops=(3, 4), rebuild=None, **options):
    """`make(plan)` gives the state, and `body(run, step)` trains it. Returns the last state."""

    def stretch(path, steps):
        state = make(plan := make_plan())
        grow = rebuild and (lambda step: rebuild(state, step))
        with Run(path, plan, state, progress=False, rebuild=grow, **options) as run:
            for step in run.take(steps):
                body(run, step)
        weights = {n: getattr(v, "full_tensor", v.clone)() for n, v in _weights(state["model"])}
        return state, (weights, run.history())

    _, expected = stretch(None, 99)
    for steps in (*stops, 99):
        state, found = stretch(path, steps)
    assert same(found, expected)
    return state


def _weights(model):
    return [*model.named_parameters(), *model.named_buffers()]
