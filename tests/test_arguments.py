"""A wrong argument is refused at once, with its name."""

import inspect
import math

import pytest
import torch

import paceline
from paceline import Plan, Run

PLAN = Plan(range(8), batch_size=2)
LABELS = torch.arange(8) % 2
SOUND = {
    "Plan": dict(data=range(8), batch_size=2),
    "Run": dict(path=None, plan=PLAN, state={}),
    "Stream": dict(factory=range),
    "Weighted": dict(weights=[1, 2]),
    "TokenBudget": dict(lengths=[1, 2], max_tokens=4),
    "Episodes": dict(data=LABELS, labels=LABELS, ways=2, shots=1, queries=1),
    "Tasks": dict(labels=LABELS, classes_per_task=1),
    "RotatingFolds": dict(splits=[([0], [1])]),
    "holdout": dict(n=8, validation=2),
    "kfold": dict(n=8, k=2),
    "every": dict(steps=1),
    "per_epoch": dict(times=1),
    "at": dict(steps=1),
    "EarlyStopping": dict(metric="loss"),
    "Threshold": dict(metric="loss", below=1),
    "TimeLimit": dict(time=1),
    "RequireFinite": {},
    "KeepBest": dict(metric="loss"),
    "RewindOnSpike": {},
    "Control": dict(path="run"),
    "pad_collate": {},
    "Shuffle": {},
    "InOrder": {},
}
WRONG = [object(), "false", math.nan]
TEXTS = {"path", "metric", "name", "seed"}  # any text will do for these
ALLOWED = {("pad_value", math.nan)}


def cases():
    for name in SOUND:
        for argument in inspect.signature(getattr(paceline, name)).parameters:
            for wrong in WRONG:
                if not ((wrong == "false" and argument in TEXTS) or (argument, wrong) in ALLOWED):
                    yield name, argument, wrong


def test_every_argument_refuses_nonsense_and_is_named():
    accepted = []
    for name, argument, wrong in cases():
        try:
            getattr(paceline, name)(**SOUND[name] | {argument: wrong})
        except (TypeError, ValueError) as error:
            if argument not in str(error):
                accepted.append(f"{name}({argument}={wrong!r}): {error}")
        else:
            accepted.append(f"{name}({argument}={wrong!r}) is accepted")
    assert not accepted, "\n".join(accepted)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.check([]), "one by one"),
        (lambda run: run.log(big=10**400), "'big' is too large"),
        (lambda run: run.take("2"), "n is '2'"),
        (lambda run: run.evaluate(None, PLAN), "fn is None"),
        (lambda run: run.evaluate(dict, PLAN, grad="false"), "grad is 'false'"),
        (lambda run: run.evaluate(dict, PLAN, epoch="0"), "epoch is '0'"),
        (lambda run: run.knob(3, 1), "knob"),
        (lambda run: run.rewind("1"), "step is '1'"),
        (lambda run: PLAN.loader(worker_timeout=None), "worker_timeout is None"),
        (lambda run: Run(None, PLAN, {}, worker_timeout=None), "worker_timeout is None"),
        (lambda run: paceline.load("run", {}, at=1.5), "at is 1.5"),
    ],
)
def test_so_do_the_methods(call, message):
    with Run(None, PLAN, {}) as run:
        for _ in run.take(1):
            with pytest.raises((TypeError, ValueError), match=message):
                call(run)
