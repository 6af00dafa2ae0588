import os
import random
import shutil
import signal

import pytest
import torch
from support import s3, until
from support.mirroring import in_process, job, reported, saves, wait_for  # noqa: F401
from support.processes import on_ranks, started
from support.training import make_plan, make_state, on_step, train

from paceline import Control
from paceline.cli import report
from paceline.run import followers


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with s3.serving(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def server(running, monkeypatch):
    for name, value in running.environment.items():
        monkeypatch.setenv(name, value)
    running.switch(on=True)
    return running


@pytest.fixture
def url(server, tmp_path):
    return f"s3://{s3.BUCKET}/{tmp_path.name}"


def test_a_killed_job_whose_folder_is_deleted_ends_the_same(tmp_path, server, url):
    path, environment = tmp_path / "run", server.environment

    def die(run):
        wait_for(run, checkpoint=8)
        os.kill(os.getpid(), signal.SIGKILL)

    def first_start():
        os.environ.update(environment)
        job(path, url, on_step(8, die), workers=1)  # forked while fsspec's event loop runs

    with started(first_start) as child:
        assert child.exit_code() == -signal.SIGKILL, child.outcome()[1]
    shutil.rmtree(path)
    steps = []
    weights, rows = job(path, url, lambda run, step: steps.append(step.index))
    expected, expected_rows = job(tmp_path / "plain", None)
    assert (steps[0], rows, saves(path)) == (8, expected_rows, saves(tmp_path / "plain"))
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    best = (torch.load(p / "snapshots/best/state.pt")["model"] for p in (path, tmp_path / "plain"))
    torch.testing.assert_close(*best, rtol=0, atol=0)


def test_a_503_changes_no_bit(tmp_path, server, url):
    def then(run, step):
        if step.index % 4 == 1:
            server.refuse_once()
            run.snapshot()
        if step.index % 4 == 2:
            wait_for(run, checkpoint=step.index)
        run.log(drawn=random.random())

    server.refuse_once()  # for the look at the mirror when the run starts
    found = job(tmp_path / "run", url, then)
    assert server.refusals() > 1
    expected = job(tmp_path / "plain", None, lambda run, _: run.log(drawn=random.random()))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.usefixtures("in_process")
def test_an_outage_is_shown_warned_of_and_outlasted(tmp_path, server, url, monkeypatch):
    def then(run, step):
        if step.index == 0:
            server.switch(on=False)
        if step.index == 4:
            wait_for(run, state="retrying")
            with monkeypatch.context() as patch, pytest.warns(match="taken nothing"):
                patch.setattr(followers, "_PATIENCE", 0.0)
                run._options.followers.status()
        if step.index == 5:
            until(
                lambda: (
                    run._session.between.write_report() or reported(tmp_path)["state"] == "retrying"
                )
            )
            shown = report.pairs(Control(tmp_path).status().mirror)
            assert "state=retrying" in shown and "error=PermissionError" in shown
            server.switch(on=True)

    job(tmp_path, url, then, steps=6, keep=1)
    assert reported(tmp_path) == {"url": url, "state": "current", "checkpoint": 6}


def test_with_no_local_run_a_mirror_out_of_reach_prevents_the_start(tmp_path, server, url):
    with pytest.raises(ConnectionError, match="FileNotFoundError"):
        job(tmp_path, "s3://no-such-bucket/run")
    server.switch(on=False)
    with pytest.raises(ConnectionError, match="does not start"):
        job(tmp_path, url)
    assert os.listdir(tmp_path) == ["lock"]


@pytest.mark.usefixtures("in_process")
def test_a_run_that_started_in_an_outage_leaves_a_mirror_that_is_ahead(tmp_path, server, url):
    job(tmp_path / "old", None, steps=1)
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    job(tmp_path / "new", url, steps=3, keep=1)
    server.switch(on=False)
    with pytest.warns(UserWarning) as given:
        job(tmp_path / "old", url, lambda run, step: server.switch(on=True), steps=1)
    assert "not being mirrored" in str(given[0].message)
    assert "is ahead of" in str(given[-1].message)
    job(tmp_path / "old", url, steps=0)
    assert saves(tmp_path / "old") == saves(tmp_path / "new")


def test_sharded_checkpoints_of_two_ranks_are_restored(tmp_path):
    def starts(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (2,))

        def go(name, mirror, steps=None):
            state = make_state(make_plan(), lambda model: fully_shard(model, mesh=mesh))
            seen = []
            options = dict(state=state, mirror=mirror, steps=steps)
            _, rows = train(tmp_path / name, lambda _, step: seen.append(step.index), **options)
            torch.distributed.barrier()
            return seen[0], rows, [p.full_tensor().tolist() for p in state["model"].parameters()]

        go("lost", str(tmp_path / "store"), steps=5)
        return go("restored", str(tmp_path / "store")), go("plain", None)

    for restored, plain in on_ranks(2, starts):
        assert restored == (5, *plain[1:])
    assert list((tmp_path / "restored/checkpoints/step-000005").glob("*.distcp"))
