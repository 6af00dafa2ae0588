import os
import random
import signal
import sqlite3
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch
from support import until
from support.processes import started

from paceline import Control, NotExact, Plan, Run
from paceline.run.reporting import generator_guard, sink_thread, sinks

pytestmark = pytest.mark.filterwarnings("error::UserWarning:paceline")


class Held:
    """A sink that takes no row until it is released."""

    def __init__(self, released=False):
        self.rows, self.threads, self.is_closed = [], set(), False
        self.called, self.released = threading.Event(), threading.Event()
        if released:
            self.released.set()

    def write(self, rows):
        self.called.set()
        self.released.wait()
        self.threads.add(threading.current_thread())
        self.rows += rows

    def close(self):
        self.is_closed = True


def running(path, *sinks, steps=20, **options):
    plan = Plan(torch.arange(steps), batch_size=1)
    return Run(path, plan, {}, sinks=sinks, progress=False, **options)


def log(run, steps):
    """Each step's row goes to the sinks by itself."""
    for _ in range(steps):
        for _ in run.take(1):
            run.log(drawn=random.random() + np.random.rand() + torch.rand(()))


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(sinks, "_FIRST_WAIT", 0.02)


@pytest.mark.parametrize("has_folder", [True, False])
def test_a_sink_that_is_far_behind_holds_up_nothing_and_gets_all(has_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sink_thread, "_MOST_ROWS", 5)
    monkeypatch.setattr(sink_thread, "_BATCH", 3)
    slow, quick = Held(), Held(released=True)
    with (
        pytest.warns(UserWarning, match="is 5 rows behind"),
        running(tmp_path if has_folder else None, slow, quick) as run,
    ):
        log(run, 20)
        until(lambda: list(run.take(0)) or len(quick.rows) == 20)
        assert not slow.rows
        slow.released.set()
    assert slow.rows == quick.rows == run.history() and slow.is_closed
    assert not (tmp_path / "unsent.json").exists()


def test_a_sink_that_is_behind_at_a_rewind_ends_with_the_new_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(sink_thread, "_MOST_ROWS", 8)
    sink = Held()
    with (
        pytest.warns(UserWarning, match="rows behind"),
        running(tmp_path, sink, checkpoint="4 steps", keep=None) as run,
    ):
        log(run, 15)
        run.rewind(4)
        for _ in run:
            run.log(again=1)
        sink.released.set()
    assert list({row["step"]: row for row in sink.rows}.values()) == run.history()


def test_a_sink_that_hangs_is_given_up_and_catches_up_at_the_next_start(tmp_path, monkeypatch):
    monkeypatch.setattr(sink_thread, "_PATIENCE", 0.05)
    monkeypatch.setattr(sink_thread, "_PATIENCE_PER_ROW", 0)
    hung = Held()
    with pytest.warns(UserWarning) as caught, running(tmp_path, hung) as run:
        log(run, 20)
    assert "may miss rows from step 0 on; start the run again" in str(caught[-1].message)
    monkeypatch.undo()
    hung.released.set()
    for expected in (run.history(), []):
        with running(tmp_path, sink := Held(released=True)):
            pass
        assert sink.rows == expected
    assert len(hung.rows) == 1 and not hung.is_closed


def ended(path, number, when):
    sinks._GRACE, sinks._FIRST_WAIT = 0.05, 0.02
    sink_thread._PATIENCE = 1000

    class Held:
        def write(self, rows):
            while when == "closing" and not left.wait(0.01):
                pass
            if when == "closing":
                time.sleep(0.2)
                os.kill(os.getpid(), number)
            threading.Event().wait()

    left = threading.Event()
    with running(path, Held(), checkpoint="4 steps") as run:
        log(run, 9)
        run.snapshot()
        if when == "training":
            os.kill(os.getpid(), number)
        log(run, 11)
        left.set()


@pytest.mark.parametrize(
    ("number", "when", "code", "saved"),
    [
        (signal.SIGTERM, "training", 143, 9),
        (signal.SIGTERM, "closing", 143, 20),
        (signal.SIGKILL, "training", -9, 9),
    ],
)
def test_preemption_saves_and_exits_and_no_row_is_lost(number, when, code, saved, tmp_path):
    with started(partial(ended, tmp_path, number, when)) as process:
        assert process.exit_code() == code
    assert Control(tmp_path).status().checkpoint == saved
    with running(tmp_path, sink := Held(released=True)) as run:
        log(run, 20)
    assert sink.rows == run.history() and len(sink.rows) == 20


def test_a_failure_is_warned_of_once_on_the_loops_thread(recwarn):
    class Down:
        def write(self, rows):
            sys.exit("no connection")

    with running(None, Down()) as run:
        log(run, 20)
    (warning,) = recwarn
    assert "may miss rows: SystemExit: no connection" in str(warning.message)


@pytest.mark.parametrize(
    "draw",
    [random.random, lambda: random.uniform(0, 1), lambda: np.random.rand(), lambda: torch.rand(1)],
)
def test_a_sinks_draws_change_no_step_and_do_not_repeat(draw):
    class Drawing(list):
        def write(self, rows):
            in_step.wait()
            self.append(float(draw()))
            drawn.set()

    in_step, drawn, sink = threading.Event(), threading.Event(), Drawing()
    histories = []
    for given in ([sink], []):
        with running(None, *given, steps=4) as run:
            for _ in range(4):
                for _ in run.take(1):
                    in_step.set()
                    drawn.wait(0.02)
                    run.log(drawn=random.random() + np.random.rand() + torch.rand(()))
                    drawn.clear()
                    in_step.clear()
            in_step.set()
        histories.append(run.history())
    assert histories[0] == histories[1] and len(set(sink)) == len(sink) > 1


def test_a_draw_that_could_not_wait_any_longer_is_reported(monkeypatch):
    monkeypatch.setattr(generator_guard, "_LONGEST_WAIT", 0.01)

    class Drawing(list):
        def write(self, rows):
            in_step.wait()
            self.append(random.random())

    in_step = threading.Event()
    with pytest.warns(NotExact, match="global random"), running(None, sink := Drawing()) as run:
        log(run, 1)
        for _ in run.take(1):
            in_step.set()
            until(lambda: sink)


def test_a_draw_that_waits_for_a_long_step_is_no_hang(monkeypatch):
    monkeypatch.setattr(sink_thread, "_PATIENCE", 0.5)

    class Drawing(Held):
        def write(self, rows):
            self.called.wait()
            random.random()
            self.released.wait()

    with running(None, sink := Drawing()) as run:
        log(run, 1)
        for _ in run.take(1):
            sink.called.set()
            time.sleep(0.7)
        sink.released.set()


def test_a_sink_that_is_bound_to_the_loops_thread_stays_there():
    class Database:
        connection = sqlite3.connect(":memory:")
        connection.execute("CREATE TABLE steps (step)")

        def write(self, rows):
            self.connection.executemany("INSERT INTO steps VALUES (:step)", rows)

    asking = Held(released=True)
    asking.threaded = False
    with running(None, Database(), asking) as run:
        log(run, 20)
    assert [step for (step,) in Database.connection.execute("SELECT * FROM steps")] == [*range(20)]
    assert asking.threads == {threading.current_thread()} and asking.is_closed
    Database.connection.close()


def test_a_fork_waits_until_a_sink_has_imported_a_module(tmp_path, monkeypatch):
    (tmp_path / "slow_client.py").write_text("import time\ntime.sleep(0.2)\nready = True\n")
    monkeypatch.syspath_prepend(tmp_path)

    class Importing:
        def write(self, rows):
            __import__("slow_client")

    with running(None, Importing()) as run:
        log(run, 1)
        module = until(lambda: sys.modules.get("slow_client"))
        if not (child := os.fork()):
            os._exit(hasattr(module, "ready"))
    del sys.modules["slow_client"]
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
