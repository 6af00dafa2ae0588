"""`paceline verify` on a small script with holes to fill, started by quick forked processes."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.reruns import Forked

from paceline.rerun.verify.check import verify

# 5 steps an epoch, so that of 12 steps the run is interrupted before 1, 5 and 9.
SCRIPT = """
import numpy as np, torch
from paceline import *
torch.manual_seed(0)
data = torch.randn(20, 3)
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
state = dict(model=model, optimizer=optimizer, mine=(mine := dict()))
path, planned, options = "own", dict(epochs=4), dict()

def update(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

{before}

def train(step):
    loss = model(step.batch).square().mean()
    run.log(loss=loss)
    return loss

with Run(path, Plan(data, batch_size=4, **planned), state, **options) as run:
{block}
open("after-the-block", "w")
"""


@dataclass
class Report:
    exact: bool
    text: str  # on one line


@pytest.fixture
def verified(capsys):
    """Writes train.py and verifies it. `body` is the loop's, unless the whole `block` is given."""

    def call(before="", body="update(train(step))", block=None, steps=12, ignore=()):
        loop = "for step in run:\n" + textwrap.indent(textwrap.dedent(body), "    ")
        block = textwrap.indent(textwrap.dedent(block or loop), "    ")
        Path("train.py").write_text(SCRIPT.format(before=textwrap.dedent(before), block=block))
        exact = verify(Forked(), steps, ignore)
        return Report(exact, " ".join(capsys.readouterr().out.split()))

    return call
