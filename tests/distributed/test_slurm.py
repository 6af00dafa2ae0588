import re
import signal
import subprocess

import pytest
import torch
from support import TESTS

from paceline import Control, Plan, PlanChanged, Run
from paceline.cli import report
from paceline.store.control import Status

STAND_INS = """
srun() { echo "$@"; SHOWN=$AFTER; return 3; }
scontrol() { echo "$@"; }
paceline() { echo "$SHOWN"; }
"""


def requeues(before, after, restarts=0):
    manual = (TESTS.parent / "docs/ranks.md").read_text()
    (script,) = re.findall(r"^#!/bin/bash\n.*?(?=^```)", manual, re.S | re.M)
    env = {
        "PATH": "/usr/bin:/bin",
        "SHOWN": report.as_json(before) if before else "",
        "AFTER": report.as_json(after),
        "SLURM_JOB_ID": "7",
        "SLURM_CPUS_PER_TASK": "64",
        "SLURM_RESTART_COUNT": str(restarts),
    }
    done = subprocess.run(
        ["bash", "-c", STAND_INS + script], env=env, capture_output=True, text=True
    )
    assert done.stdout.startswith("--cpus-per-task 64 torchrun") and done.returncode == 3
    return done.stdout.count("requeue 7")


@pytest.mark.parametrize(
    ("status", "restarts", "times"),
    [
        ("interrupted", 50, 1),
        ("dead", "", 1),
        ("dead", 10, 0),
        ("running", 0, 1),
        ("finished", 0, 0),
        ("failed", 0, 0),
    ],
)
def test_the_manuals_script_requeues_a_run_that_can_go_on(status, restarts, times):
    assert requeues(None, Status(status, 1, 2), restarts) == times


def test_a_start_that_is_refused_is_not_requeued(tmp_path):
    def preempted(error, seed):
        plan = Plan(torch.arange(8), batch_size=2, seed=seed)
        with pytest.raises(error), Run(tmp_path, plan, {}) as run:
            for _ in run:
                signal.raise_signal(signal.SIGTERM)
        return Control(tmp_path).status()

    first, second = preempted(SystemExit, 0), preempted(SystemExit, 0)
    assert (requeues(first, second), requeues(second, preempted(PlanChanged, 1))) == (1, 0)
