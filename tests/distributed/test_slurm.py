import re
import subprocess

import pytest
from support import TESTS

from paceline.cli import report
from paceline.store.control import Status


@pytest.mark.parametrize(
    ("status", "restarts", "requeues"),
    [
        ("interrupted", 50, 1),
        ("dead", "", 1),
        ("dead", 10, 0),
        ("finished", 0, 0),
        ("failed", 0, 0),
    ],
)
def test_the_manuals_script_requeues_a_run_that_can_go_on(status, restarts, requeues):
    (script,) = re.findall(
        r"^#!/bin/bash\n.*?(?=^```)", (TESTS.parent / "docs/ranks.md").read_text(), re.S | re.M
    )
    stand_ins = (
        'srun() { echo "$@"; return 3; }; scontrol() { echo "$@"; }; paceline() { echo "$SHOWN"; }'
    )
    env = {
        "PATH": "/usr/bin:/bin",
        "SHOWN": report.as_json(Status(status, 1, 2)),
        "SLURM_JOB_ID": "7",
        "SLURM_CPUS_PER_TASK": "64",
        "SLURM_RESTART_COUNT": str(restarts),
    }
    done = subprocess.run(
        ["bash", "-c", f"{stand_ins}\n{script}"], env=env, capture_output=True, text=True
    )
    assert done.stdout.startswith("--cpus-per-task 64 torchrun") and done.returncode == 3
    assert done.stdout.count("requeue 7") == requeues
