"""A user's own sinks, which are called between steps."""

import os
import random
import shutil
import signal
import sqlite3
import sys
import time

import numpy as np
import pytest
import torch
from support.mirroring import wait_for
from support.processes import started

from paceline import Plan, Run
from paceline.store.files import read_json

pytestmark = pytest.mark.filterwarnings("error::UserWarning:paceline")


def running(path, *sinks, **options):
    plan = Plan(torch.arange(12), batch_size=1)
    return Run(path, plan, {}, sinks=sinks, progress=False, **options)


def log(run, steps, device="cpu"):
    """Each step's row goes to the sinks by itself."""
    for _ in range(steps):
        for _ in run.take(1):
            run.log(drawn=random.random() + np.random.rand() + torch.rand((), device=device))


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_sinks_draws_change_no_step_and_do_not_repeat(device):
    class Drawing(list):
        def write(self, rows):
            beta = torch.distributions.Beta(*torch.ones(2, device=device)).sample()
            self.append(beta.item() + random.random() + np.random.normal())

    histories, sink = [], Drawing()
    for given in ([sink], []):
        with running(None, *given, device=device) as run:
            log(run, 12, device)
        histories.append(run.history())
    assert histories[0] == histories[1] and len(set(sink)) == 12


def test_a_slow_sink_loses_no_row_to_a_kill_and_a_restore_from_the_mirror(tmp_path):
    class Slow:
        def write(self, rows):
            time.sleep(0.05)
            with open(tmp_path / "steps", "a") as file:
                file.writelines(f"{row['step']}\n" for row in rows)

    def start(steps):
        with running(
            tmp_path / "run", Slow(), checkpoint="5 steps", mirror=tmp_path / "copy"
        ) as run:
            log(run, steps)
            if run.next_step == 5:
                wait_for(run, checkpoint=5)
                os.kill(os.getpid(), signal.SIGKILL)

    with started(lambda: start(5)) as process:
        assert process.exit_code() == -signal.SIGKILL
    shutil.rmtree(tmp_path / "run")
    start(7)
    assert (tmp_path / "steps").read_text().split() == [str(step) for step in range(12)]


def test_a_failure_is_warned_of_once(recwarn):
    class Down:
        def write(self, rows):
            sys.exit("no connection")

    with running(None, Down()) as run:
        log(run, 12)
    (warning,) = recwarn
    assert "may miss rows: SystemExit: no connection" in str(warning.message)


def test_a_sink_may_be_bound_to_the_loops_thread_and_needs_no_helper_process(tmp_path):
    class Database:
        connection = sqlite3.connect(":memory:")
        connection.execute("CREATE TABLE steps (step)")

        def write(self, rows):
            self.connection.executemany("INSERT INTO steps VALUES (:step)", rows)

        def close(self):
            self.steps = [step for (step,) in self.connection.execute("SELECT * FROM steps")]
            self.connection.close()

    with running(tmp_path, sink := Database()) as run:
        log(run, 12)
        assert read_json(tmp_path / "status.json")["helper_pid"] is None
    assert sink.steps == list(range(12))
