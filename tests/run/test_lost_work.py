"""Races, storage that fails or lacks a feature, and endings between two steps."""

import errno
import fcntl
import json
import math
import os
import shutil
import signal
import time
import warnings

import pytest
import torch
from support import output_of, same, until
from support.datasets import Made
from support.processes import started
from support.training import Crash, files_in, make_plan, make_state, on_step, train, update

import paceline
from paceline import Control, InOrder, KeepBest, Plan, RequireFinite, Run
from paceline.store.branch import fork
from paceline.store.commands import SentCommand
from paceline.store.steering import events, settable


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_every_fork_of_a_live_run_equals_its_parent_up_to_there(tmp_path):
    def train_on():
        mine = {"step": 0, "ballast": torch.zeros(2**18)}
        with Run(
            tmp_path / "a", Plan(range(10**9), batch_size=1), {"mine": mine}, checkpoint="12 steps"
        ) as run:
            for step in run:
                mine["step"] = step.index + 1
                run.log(score=-((step.index + 1) // 5))
                run.check(KeepBest("score", mode="min"))
                time.sleep(0.002)

    with started(train_on):
        until(lambda: list(tmp_path.glob("a/checkpoints/step-*")))
        for number in range(25):
            wanted, path = Control(tmp_path / "a").checkpoints()[0].step, tmp_path / str(number)
            start, best = fork(tmp_path / "a", path, wanted), {}
            assert paceline.load(path, {}) == start <= wanted
            assert paceline.load(path, {"mine": best}, "best") == best["step"] == start // 5 * 5
            assert len(Control(path).metrics()) == start


def test_a_fork_finds_the_best_that_was_just_being_replaced(tmp_path):
    plan = Plan(range(9), batch_size=1)
    with Run(tmp_path / "a", plan, {}, checkpoint="4 steps", keep=9) as run:
        for step in run:
            run.log(score=-((step.index + 1) // 3))
            run.check(KeepBest("score", mode="min"))
    (earlier,) = tmp_path.glob("a/superseded/best@6-*")
    earlier.rename(tmp_path / "a/snapshots/.replaced-best")
    assert fork(tmp_path / "a", tmp_path / "b", 8) == 8
    assert paceline.load(tmp_path / "b", {}, "best") == 6


def test_a_rule_whose_best_snapshot_is_gone_takes_the_next_value_and_says_so(tmp_path, capsys):
    def rising(run, step):
        run.log(score=step.index)
        run.check(KeepBest("score", mode="min"))

    train(tmp_path, rising, steps=4)
    shutil.rmtree(tmp_path / "snapshots")
    train(tmp_path, rising)
    assert "is not in the folder" in capsys.readouterr().err
    assert paceline.load(tmp_path, {}, "best") == 5


def test_load_gives_the_newest_save_of_a_step(tmp_path):
    with Run(tmp_path, make_plan(), {"mine": (mine := {"averaged": False})}) as run:
        list(run)
        mine["averaged"] = True
        run.snapshot("swa")
    for at in (None, 12, "swa"):
        paceline.load(tmp_path, {"mine": (loaded := {})}, at)
        assert loaded == mine


def test_a_run_keeps_to_its_folder_when_another_takes_its_name(tmp_path):
    other = {}

    def move(run):
        (tmp_path / "a").rename(tmp_path / "old")
        train(tmp_path / "a", steps=2, plan=make_plan(seed=1))
        other.update(files_in(tmp_path / "a"))

    result = train(tmp_path / "a", on_step(4, move), checkpoint="2 steps")
    assert files_in(tmp_path / "a") == other
    assert same(result, train(None)) and Control(tmp_path / "old").status().status == "finished"


def test_a_run_whose_folder_is_deleted_ends_and_leaves_its_successor_alone(tmp_path):
    other = {}

    def replace(run):
        shutil.rmtree(tmp_path / "a")
        train(tmp_path / "a", steps=2)
        other.update(files_in(tmp_path / "a"))

    with pytest.raises(FileNotFoundError, match="was deleted"):
        train(tmp_path / "a", on_step(4, replace))
    assert files_in(tmp_path / "a") == other


def test_weights_that_a_finite_loss_has_ruined_are_never_saved(tmp_path):
    state = make_state(make_plan())
    state["model"].register_parameter("mask", torch.nn.Parameter(torch.tensor(-math.inf)))
    with (
        pytest.raises(FloatingPointError, match="not saved"),
        Run(tmp_path, make_plan(), state, checkpoint="step", keep=1) as run,
    ):
        for step in run:
            if step.index == 5:
                state["model"][0].weight.register_hook(lambda gradient: gradient * math.nan)
            update(run, step)
            run.check(RequireFinite("loss"))
    assert paceline.load(tmp_path, state) == 5 and state["model"][0].weight.isfinite().all()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sample_that_raises_ends_the_run_saved(tmp_path, workers):
    plan = Plan(Made(20, lambda index: 1 / (index - 13)), batch_size=2, sampler=InOrder())
    with (
        pytest.raises(ZeroDivisionError, match="skip_errors=100"),
        Run(tmp_path, plan, {}, workers=workers) as run,
    ):
        list(run)
    assert paceline.load(tmp_path, {}) == 6 and Control(tmp_path).status().status == "failed"


def test_an_error_between_steps_saves_unless_there_is_nothing_to_lose(tmp_path):
    for steps, saved in ((0, []), (3, [3])):
        with pytest.raises(Crash), Run(tmp_path, make_plan(), {}) as run:
            list(run.take(steps))
            raise Crash
        assert [each.step for each in Control(tmp_path).checkpoints()] == saved


@pytest.mark.parametrize("how", ["SIGTERM", "stop"])
def test_a_run_that_waits_for_a_hung_worker_saves_at_once(tmp_path, how):
    def hanging():
        plan = Plan(
            Made(20, lambda i: time.sleep(600 * (i == 9)) or i), batch_size=2, sampler=InOrder()
        )
        with Run(tmp_path / "run", plan, {}, workers=1) as run:
            for step in run:
                (tmp_path / str(step.index)).touch()

    with started(hanging) as child:
        until((tmp_path / "3").exists)
        time.sleep(0.3)
        if how == "stop":
            assert Control(tmp_path / "run").stop() == 4
        else:
            os.kill(child.pid, signal.SIGTERM)
        assert child.exit_code() == (0 if how == "stop" else 143)
    assert paceline.load(tmp_path / "run", {}) == 4


def test_training_outlasts_a_status_metrics_and_commands_that_keep_failing(tmp_path, monkeypatch):
    def outage(run, step):
        if step.index == 2:
            monkeypatch.setattr("paceline.run.between_steps._REPORT", 0)
            monkeypatch.setattr("paceline.run.run_folder._PATIENCE", 0)
            for name in ("os.listdir", "paceline.store.metrics.write_at", "os.replace"):
                monkeypatch.setattr(name, failing(errno.ESTALE))
            run.set(lr=None)
        if step.index == 9:
            monkeypatch.undo()

    with pytest.warns(UserWarning, match=r"Stale file handle.*training goes on") as caught:
        result = train(tmp_path, outage)
    assert len(caught) == 3 and same(result, train(None))


def test_a_sink_that_fails_to_close_costs_nothing(tmp_path):
    class Sink(list):
        write, close = list.extend, failing(errno.EIO)

    with pytest.warns(UserWarning, match="may miss rows"):
        assert same(train(tmp_path, sinks=[Sink()]), train(None))


def test_a_command_whose_sender_has_died_is_dropped_after_its_deadline(tmp_path):
    def abandoned(run):
        token = json.loads((run.path / "lock").read_text())["token"]
        sent.append(SentCommand(run.path / "commands", token, "stop", {}, 0.02))
        time.sleep(0.1)

    sent = []
    assert len(train(tmp_path, on_step(3, abandoned))[1]) == 12
    assert sent[0].answer() == {"expired": True}


def test_a_sender_learns_from_the_journal_what_a_killed_run_had_taken(tmp_path):
    def dying():
        paceline.store.commands.CommandDir.answer = lambda *_, **__: os.kill(os.getpid(), 9)
        train(tmp_path, on_step(3, Run.pause))

    with started(dying):
        until(
            lambda: (
                (tmp_path / "status.json").exists()
                and Control(tmp_path).status().status == "paused"
            )
        )
        assert Control(tmp_path).set(lr=0.5) == 4


def test_a_dead_run_tells_the_checkpoint_that_it_will_go_on_from(tmp_path):
    with started(lambda: train(tmp_path, on_step(6, Run.pause))) as child:
        until(
            lambda: (
                (tmp_path / "status.json").exists()
                and Control(tmp_path).status().status == "paused"
            )
        )
        assert Control(tmp_path).snapshot() == 7
        os.kill(child.pid, signal.SIGKILL)
        child.exit_code()
    status = Control(tmp_path).status()
    assert (status.status, status.checkpoint) == ("dead", 7)


JOINING = """
import resource, signal, sys
from pathlib import Path
from paceline.store.steering import events, settable
from paceline.store import metrics
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
writer = metrics.Writer(path := Path(sys.argv[1]), 0)
writer.append([{"step": 0, "loss": 1}])
resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 3,) * 2)
try:
    writer.append([{"step": 0, "accuracy": 2}])
except OSError:
    print(list(metrics.read(path)))
"""


def test_a_row_survives_a_failure_to_add_a_value_to_it(tmp_path):
    assert output_of("-c", JOINING, tmp_path / "metrics") == "[[{'step': 0, 'loss': 1}]]\n"


def test_a_copy_that_lacks_metrics_or_has_a_corrupt_snapshot_says_so(tmp_path):
    train(tmp_path, on_step(1, lambda run: run.snapshot("early")), steps=6)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "metrics.jsonl").write_text("".join(lines[:2]))
    (tmp_path / "snapshots/early/checkpoint.json").write_text("{")
    with pytest.warns(UserWarning) as caught:
        train(tmp_path)
    assert "early cannot be loaded" in str(caught[0].message)
    assert "lacks the steps from 2 to 5" in str(caught[1].message)


@pytest.mark.parametrize("path", ["s3://bucket/run", "gs://bucket/run"])
def test_a_url_is_no_folder(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    for given in (path, tmp_path.__class__(path)):
        with pytest.raises(ValueError, match=r"is a URL.*mirror="):
            train(given)
    assert not list(tmp_path.iterdir())


def test_a_file_system_without_flock_still_runs_and_steers(tmp_path, monkeypatch):
    def look(run):
        assert Control(tmp_path).status().status == "running"
        with pytest.raises(RuntimeError, match="is locked by process"):
            train(tmp_path)

    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    with warnings.catch_warnings(action="error"):
        train(tmp_path, on_step(2, look), steps=5)
        assert same(train(tmp_path), train(None))


def test_a_file_system_that_cannot_sync_a_folder_still_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    with pytest.warns(UserWarning, match="cannot fsync"):
        assert same(train(tmp_path, checkpoint="epoch"), train(None))


def test_a_finished_run_loads_from_a_folder_that_is_read_only(tmp_path):
    expected = train(tmp_path / "finished")
    train(tmp_path / "unfinished", steps=3)
    for path in [tmp_path, *tmp_path.rglob("*")]:
        path.chmod(0o555)

    def as_a_guest():
        train(None, steps=1)  # imports all that is needed, while it can be read
        paceline.load(tmp_path / "finished", {})
        descriptor = os.open(tmp_path, os.O_RDONLY)
        if os.geteuid() == 0:
            os.seteuid(65534)
        with pytest.raises(PermissionError, match="can only load a run that has ended"):
            train(f"/proc/self/fd/{descriptor}/unfinished")
        return train(f"/proc/self/fd/{descriptor}/finished")

    with started(as_a_guest) as child:
        assert same(child.result(), expected)


def test_folding_many_settings_compares_few_keys(monkeypatch):
    calls, covers = [], settable.covers
    monkeypatch.setattr(settable, "covers", lambda *keys: calls.append(0) or covers(*keys))
    sets = [events.Set(step=n, by="outside", values={"lr": n}) for n in range(3000)]
    ahead = events.fold([*sets, events.Set(step=10, by="outside", values={"lr": -1})])
    assert [each.values["lr"] for each in ahead.settings_ahead] == [*range(10), -1]
    assert len(calls) < 10_000


def test_a_save_does_not_read_the_earlier_snapshots(tmp_path, monkeypatch):
    read, real = [], paceline.store.checkpoints.read_json
    monkeypatch.setattr(
        "paceline.store.checkpoints.read_json", lambda path: read.append(path) or real(path)
    )
    with Run(tmp_path, Plan(range(30), batch_size=1), {}) as run:
        for step in run:
            run.snapshot(f"at {step.index}")
    assert len(read) < 30


def test_a_capped_stream_of_unknown_length_is_opened_once_for_each_epoch():
    opened = []

    def endless(epoch):
        opened.append(epoch)
        return range(10**12)

    plan = Plan(paceline.Stream(endless), batch_size=2, epochs=1000, max_steps_per_epoch=2)
    assert sum(1 for epoch in range(1000) for _ in plan.loader(epoch)) == 2000
    assert opened == list(range(1000)) and len(plan._timeline.segments) < 4
