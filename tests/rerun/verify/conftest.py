"""`paceline verify` on a small script with holes to fill, started by quick forked processes."""

import os
import random
import runpy
import sys
import textwrap
import traceback
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from support.processes import started

from paceline.cli.verify.trials import check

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


def forked(given, output):
    folder = os.getcwd()

    def run():
        os.chdir(folder)
        os.environ.update(given.environment())
        sys.stdout = sys.stderr = output.open("w", buffering=1)
        torch.default_generator.seed(), np.random.seed(), random.seed()  # as in a new process
        for name in [name for name in sys.modules if name.startswith("support")]:
            del sys.modules[name]  # or their imports would pass for the script's
        try:
            runpy.run_path("train.py", run_name="__main__")
        except Exception:
            traceback.print_exc()
            os._exit(1)

    with started(run) as child:
        return child.exit_code()


@pytest.fixture
def verified(capsys):
    """Writes train.py and verifies it. `body` is the loop's, unless the whole `block` is given."""
    cloudpickle.register_pickle_by_value(sys.modules[__name__])

    def call(before="", body="update(train(step))", block=None, steps=12):
        loop = "for step in run:\n" + textwrap.indent(textwrap.dedent(body), "    ")
        block = textwrap.indent(textwrap.dedent(block or loop), "    ")
        Path("train.py").write_text(SCRIPT.format(before=textwrap.dedent(before), block=block))
        exact = check(forked, steps)
        return Report(exact, " ".join(capsys.readouterr().out.split()))

    return call
