"""The helper process, with real kills."""

import os
import signal
import sys
import tempfile
import time

import psutil
import pytest
import torch
from support import followed, is_gone, until
from support.mirroring import helper_of
from support.processes import started

from paceline import Control, Plan, Run
from paceline.integrations.tensorboard import TensorBoardSink
from paceline.run import followers

pytestmark = pytest.mark.filterwarnings("error::UserWarning:paceline")


def running(root, sink=TensorBoardSink, **options):
    defaults = dict(path=root / "run", mirror=root / "mirror", checkpoint="4 steps", progress=False)
    plan = Plan(torch.arange(24), batch_size=1)
    return Run(plan=plan, state={}, sinks=[sink(root / "board")], **defaults | options)


def log(run, steps, value=0):
    for step in run.take(steps):
        run.log(value=step.index + value)


def wait_until_sent(run, root):
    sent = (run.next_step - 1, "value")
    until(
        lambda: (
            list(run.take(0)) or sent in [e[:2] for e in followed.in_tensorboard(root / "board")]
        )
    )


def check(root):
    followed.check(root / "run", root / "board", root / "mirror")


def test_it_imports_no_torch_is_restarted_and_ends_with_the_run(tmp_path):
    with running(tmp_path) as run:
        log(run, 10)
        wait_until_sent(run, tmp_path)
        first = helper_of(run)
        assert not any("libtorch" in each.path for each in first.memory_maps())
        first.suspend()  # so it never hears of the rewind
        run.rewind(4)
        log(run, 10, value=100)
        first.kill()
        wait_until_sent(run, tmp_path)
        second = helper_of(run)
        second.terminate()  # as a scheduler does to every process of a job
        log(run, 10)
        assert helper_of(run) == second != first
    assert is_gone(second)
    check(tmp_path)


def test_steps_that_were_abandoned_while_it_was_away_go_at_the_next_start(tmp_path):
    def killed():
        with running(tmp_path) as run:
            log(run, 10)
            wait_until_sent(run, tmp_path)
            helper_of(run).suspend()
            run.rewind(4)
            log(run, 10, value=100)
            run.snapshot()
            helper_of(run).kill()
            os.kill(os.getpid(), signal.SIGKILL)

    with started(killed) as process:
        assert process.exit_code() == -signal.SIGKILL
    with running(tmp_path) as run:
        log(run, 10)
    check(tmp_path)


def test_it_ends_with_a_killed_run_whose_child_lives_on_and_leaves_nothing(tmp_path):
    def killed():
        tempfile.tempdir = str(tmp_path)
        with running(tmp_path, path=None, mirror=None) as run:
            log(run, 3)
            wait_until_sent(run, tmp_path)
            (helper,) = psutil.Process().children()
            if not (child := os.fork()):
                time.sleep(200)
                os._exit(0)
            (tmp_path / "pids").write_text(f"{helper.pid} {child}")
            assert list(tmp_path.glob("paceline-*"))
            os.kill(os.getpid(), signal.SIGKILL)

    with started(killed) as process:
        helper, child = until(
            lambda: [*tmp_path.glob("pids")] and (tmp_path / "pids").read_text()
        ).split()
        try:
            until(
                lambda: not psutil.pid_exists(int(helper)) or is_gone(psutil.Process(int(helper)))
            )
        finally:
            os.kill(int(child), signal.SIGKILL)
        assert process.exit_code() == -signal.SIGKILL
    assert not list(tmp_path.glob("paceline-*"))


def test_one_that_hangs_holds_up_neither_the_loop_nor_the_end(tmp_path, monkeypatch):
    with (
        monkeypatch.context() as patch,
        pytest.warns(UserWarning) as given,
        running(tmp_path) as run,
    ):
        (helper := helper_of(run)).suspend()
        log(run, 24)
        patch.setattr(followers, "_PATIENCE", 0.05)
    assert "may be behind (it took too long); start the run again" in str(given[-1].message)
    assert is_gone(helper) and Control(run.path).status().mirror["state"] == "behind"
    with running(tmp_path):
        pass
    check(tmp_path)


def test_preemption_saves_and_does_not_wait_for_a_tracker_that_hangs(tmp_path):
    def preempted():
        followers._GRACE, followers._PATIENCE = 0.05, 1000
        with running(tmp_path, mirror=None) as run:
            helper_of(run).suspend()
            log(run, 9)
            os.kill(os.getpid(), signal.SIGTERM)
            log(run, 9)

    with started(preempted) as process:
        assert process.exit_code() == 143
    assert Control(tmp_path / "run").status().checkpoint == 9


def test_a_tracker_that_fails_is_tried_again_and_holds_up_no_other(tmp_path):
    (tmp_path / "board").touch()
    with (
        pytest.warns(UserWarning, match="will be tried again: FileExists"),
        running(tmp_path) as run,
    ):
        log(run, 8)
        until(lambda: list(run.take(0)) or Control(run.path).status().mirror.get("checkpoint") == 8)
        (tmp_path / "board").unlink()
        wait_until_sent(run, tmp_path)
    check(tmp_path)


def test_where_it_cannot_start_the_work_is_done_between_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.warns(UserWarning, match="helper process cannot start"), running(tmp_path) as run:
        log(run, 24)
    check(tmp_path)


def test_a_subclass_is_called_in_this_process_and_still_catches_up(tmp_path):
    class Noting(TensorBoardSink):
        def write(self, rows):
            steps.extend(row["step"] for row in rows)
            super().write(rows)

    steps = []
    with Run(tmp_path / "run", Plan(torch.arange(24), batch_size=1), {}) as run:
        log(run, 8)
    with running(tmp_path, Noting, mirror=None) as run:
        log(run, 16)
    assert steps == list(range(24))
    followed.check(tmp_path / "run", tmp_path / "board")


def test_it_follows_a_folder_that_is_moved(tmp_path):
    with running(tmp_path, path=tmp_path / "before") as run:
        log(run, 4)
        wait_until_sent(run, tmp_path)
        (tmp_path / "before").rename(tmp_path / "run")
        log(run, 20)
    check(tmp_path)
