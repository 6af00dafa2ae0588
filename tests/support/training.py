"""A small training run with everything that makes resuming hard."""

import json
import random
from copy import deepcopy

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import OneCycleLR

from paceline import Plan, Run
from paceline.store import checkpoints
from paceline.store.checkpoints.writer import seal, staging_for
from paceline.store.commands import SentCommand

_GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(30, 6, generator=_GENERATOR)
Y = torch.randint(3, (30,), generator=_GENERATOR)


def augment(sample):
    return sample[0] + 0.1 * torch.randn(6) + np.random.normal(0, 0.1) * random.random(), sample[1]


def make_plan(**changes):
    """5 + 4 + 3 = 12 steps."""
    options = dict(batch_size=[6, 8, 12], epochs=3, transform=augment) | changes
    return Plan((X, Y), **options)


def make_state(plan, wrap=lambda model: model, lr=0.05):
    torch.manual_seed(0)
    layers = [nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3)]
    model = wrap(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = OneCycleLR(optimizer, lr, total_steps=plan.total_steps)
    return dict(model=model, optimizer=optimizer, scheduler=scheduler)


def update(run, step):
    state = run.state
    for (x, y), weight in step.microbatches:
        loss = cross_entropy(state["model"](x), y)
        (loss * weight).backward()
    state["optimizer"].step()
    state["scheduler"].step()
    state["optimizer"].zero_grad()
    run.log(loss=loss)


def train(path, then=lambda run, step: None, steps=None, plan=None, state=None, **options):
    """Train, calling `then` at the end of each step. Return the weights and the metrics."""
    plan = plan or make_plan()
    state = state or make_state(plan)
    with Run(path, plan, state, progress=False, **options) as run:
        for step in run if steps is None else run.take(steps):
            update(run, step)
            then(run, step)
    return dict(deepcopy(state["model"].state_dict())), run.history()


class Crash(Exception):
    pass


def on_step(index, action):
    """A `then` for `train` that calls `action(run)` at the end of one step."""

    def then(run, step):
        if step.index == index:
            action(run)

    return then


def crashing_at(index, then):
    """A `then` for `train` that calls the given one, and crashes at the end of one step."""

    def then_crash(run, step):
        then(run, step)
        if step.index == index:
            raise Crash

    return then_crash


def crash(run):
    raise Crash


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def reseal(path):
    """Give a checkpoint whose files were edited the checksums of what they now hold."""
    index = checkpoints.read_index(path)
    path.rename(staging_for(path))
    seal(path, index)
    staging_for(path).rename(path)


def send(run, command, **arguments):
    """Leave a command from outside for a run of this process. Return what reads its answer."""
    token = json.loads((run.path / "lock").read_text())["token"]
    return SentCommand(run.path / "commands", token, command, arguments, 60).answer
