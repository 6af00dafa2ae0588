"""Kills, full disks, corrupt files and signals, with real processes."""

import os
import shutil
import signal
import sys
import threading
import time

import psutil
import pytest
import torch
from support import is_gone, output_of, same, until, with_tmpfs
from support.processes import started
from support.training import files_in, make_plan, make_state, on_step, reseal, train

import paceline
from paceline import Control, Plan, Run


def saved_steps(path):
    return [saved.step for saved in Control(path).checkpoints()]


FILLING = """
import os, sys, torch
from paceline import Control, Plan, Run
path, state = sys.argv[1] + "/run", {"big": {"x": torch.zeros(100_000)}}
try:
    with Run(path, Plan(torch.arange(9), batch_size=1), state, checkpoint="2 steps") as run:
        for step in run:
            run.log(x=1)
except OSError as error:
    print(error)
print(sorted(os.listdir(path + "/checkpoints")), Control(path).status().status)
"""


def test_a_full_disk_keeps_the_older_checkpoints_and_names_the_path_and_the_cause(tmp_path):
    if (prefix := with_tmpfs(tmp_path, "1100k")) is None:
        pytest.skip("needs unshare, to mount a small disk")
    assert output_of("-c", FILLING, tmp_path, before=prefix).splitlines() == [
        f"[Errno 28] No space left on device: '{tmp_path}/run/checkpoints/step-000006'",
        "['step-000002', 'step-000004'] failed",
    ]


def flip_a_bit(path):
    """One that matters: the middle of an index may be a time's 17th digit, which a float drops."""
    data = bytearray(path.read_bytes())
    data[data.index(b"6") if path.suffix == ".json" else len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_bit, os.unlink, lambda path: os.truncate(path, 40)])
@pytest.mark.parametrize("name", ["state.pt", "checkpoint.json"])
def test_a_corrupt_checkpoint_is_passed_over_with_a_warning_and_kept(tmp_path, damage, name):
    train(tmp_path, steps=6, checkpoint="3 steps")
    damage(tmp_path / "checkpoints/step-000006" / name)
    remains = set(files_in(tmp_path / "checkpoints/step-000006").values())
    with pytest.warns(UserWarning, match=f"step-000006 is corrupt: {name}.*using step 3"):
        result = train(tmp_path, checkpoint="3 steps", keep=1)
    assert same(result, train(None))
    assert remains <= set(files_in(tmp_path).values())


@pytest.mark.parametrize("damage", [lambda path: flip_a_bit(path / "state.pt"), shutil.rmtree])
def test_with_no_valid_checkpoint_a_run_is_refused_and_never_started_afresh(tmp_path, damage):
    train(tmp_path, steps=3)
    damage(tmp_path / "checkpoints/step-000003")
    before = files_in(tmp_path)
    with pytest.raises(
        (ValueError, FileNotFoundError), match=r"every checkpoint is corrupt|are gone"
    ):
        train(tmp_path)
    assert files_in(tmp_path) == before


def test_the_loop_goes_on_during_a_save_which_holds_the_state_of_its_own_step(
    tmp_path, monkeypatch
):
    loop_went_on, real_save = threading.Event(), torch.save

    def delayed_save(*arguments):
        assert loop_went_on.wait(60)
        real_save(*arguments)

    monkeypatch.setattr(torch, "save", delayed_save)
    train(tmp_path, on_step(8, lambda run: loop_went_on.set()), checkpoint="at steps 2")
    state = make_state(make_plan())
    paceline.load(tmp_path, state, at=3)
    assert same(dict(state["model"].state_dict()), train(None, steps=3)[0])


def test_loading_inside_the_loop_waits_for_the_snapshot_that_is_being_written(
    tmp_path, monkeypatch
):
    real_save, loaded = torch.save, []

    def slow_save(*arguments):
        time.sleep(0.1)
        real_save(*arguments)

    monkeypatch.setattr(torch, "save", slow_save)
    with Run(tmp_path, Plan(range(3), batch_size=1), {}) as run:
        for step in run:
            if step.index > 0:
                loaded.append(paceline.load(tmp_path, {}, at="best"))
            run.snapshot("best")
    assert loaded == [1, 2]


def test_opening_a_folder_runs_no_code_from_it(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    train(tmp_path / "run", steps=1)
    path = tmp_path / "run/checkpoints/step-000001"
    torch.save({"model": Trap()}, path / "state.pt")
    reseal(path)
    with pytest.raises(Exception, match="Weights only"):
        train(tmp_path / "run")
    assert not (tmp_path / "ran").exists()


def held_at(index, gate):
    """Inside step `index`, make the file `gate` and wait until it is gone."""

    def hold(run):
        gate.touch()
        until(lambda: not gate.exists())

    return on_step(index, hold)


def test_a_second_process_is_told_who_holds_the_run_until_that_one_dies(tmp_path):
    path, gate = tmp_path / "run", tmp_path / "gate"
    with started(lambda: train(path, held_at(5, gate), workers=2, checkpoint="2 steps")) as child:
        until(gate.exists)
        with pytest.raises(RuntimeError, match=f"locked by process {child.pid} on "):
            train(path)
        assert Control(path).status().status == "running"
        os.kill(child.pid, signal.SIGKILL)
        child.exit_code()
    assert Control(path).status().status == "dead"
    with pytest.raises(RuntimeError, match="is dead"):
        Control(path).pause()
    assert same(train(path), train(None))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_group_finishes_the_step_saves_and_exits(tmp_path, number):
    path, gate = tmp_path / "run", tmp_path / "gate"
    with started(lambda: train(path, held_at(5, gate), workers=2)) as child:
        until(gate.exists)
        workers = psutil.Process(child.pid).children()
        os.killpg(child.pid, number)
        gate.unlink()
        # multiprocessing turns KeyboardInterrupt into 1, where a script would die of SIGINT.
        assert child.exit_code() == (1 if number == signal.SIGINT else 128 + number)
        assert len(workers) == 2 and all(map(is_gone, workers))
    assert saved_steps(path) == [6] and Control(path).status().reason == number.name
    assert same(train(path), train(None))


def test_a_second_ctrl_c_exits_at_once(tmp_path):
    def twice(run):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        time.sleep(600)

    with started(lambda: train(tmp_path, on_step(1, twice))) as child:
        assert child.exit_code() == -signal.SIGINT


def test_in_a_notebook_ctrl_c_saves_and_leaves_the_kernel_alive(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, on_step(1, lambda run: signal.raise_signal(signal.SIGINT)))
    assert saved_steps(tmp_path) == [2]


@pytest.mark.parametrize(("earlier", "saved"), [(print, [12, 3]), (signal.SIG_IGN, [12])])
def test_sighup_takes_a_snapshot_unless_ignored_and_handlers_are_restored(tmp_path, earlier, saved):
    original = signal.signal(signal.SIGHUP, earlier)
    try:
        train(tmp_path, on_step(2, lambda run: signal.raise_signal(signal.SIGHUP)), keep=1)
        assert signal.getsignal(signal.SIGHUP) is earlier
    finally:
        signal.signal(signal.SIGHUP, original)
    assert saved_steps(tmp_path) == saved


def test_a_signal_on_the_last_step_still_ends_the_process(tmp_path):
    with pytest.raises(SystemExit, match="143"), Run(tmp_path, Plan([1], batch_size=1), {}) as run:
        for _ in run:
            signal.raise_signal(signal.SIGTERM)
    assert run.status == "finished"
