"""What a start records of itself, and what it says of the start before."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
from support.processes import on_ranks
from support.projects import Project
from torch import nn

from paceline import Control, NotExact, Plan, Run
from paceline.store import branch, environment, provenance, sources
from paceline.store.diff import diff
from paceline.store.folder import Folder


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


def steps_of(run):
    return [record["step"] for record in Control(run).provenance()]


def test_a_start_is_recorded_once_and_a_resume_adds_nothing(project, capsys):
    project.train(steps=2)
    (record,) = Control(project.train(steps=2)).provenance()
    assert "since the last start" not in capsys.readouterr().err
    assert record["command"] == ["python", "train.py", "run", "2"]
    assert record["folder"] == str(project.path) and record["script"] == "train.py"
    assert {"train.py", "nets.py"} <= record["sources"].keys()
    assert not any(name.startswith(("tinytok", "paceline", "torch")) for name in record["sources"])
    assert record["packages"]["numpy"] == importlib.metadata.version("numpy")
    assert record["packages"]["tiny-tokenizer"] == "1.0" and "ruff" not in record["packages"]
    assert record["hardware"]["threads"] == 1 and record["modules"]["model.1"] == "ReLU()"
    assert len(record["weights"]) == 3 and len(record["data"]) == 2


def test_a_file_that_is_imported_within_the_run_counts_once_both_have_imported_it(project):
    def train(folder, steps, text):
        (project.path / "scoring.py").write_text(text)
        os.utime(project.path / "scoring.py", (0, 0))
        try:
            return project.train(folder, steps)
        finally:
            sys.modules.pop("scoring", None)

    project.edit("run.log(loss=loss)", "run.log(loss=loss); step.index and __import__('scoring')")
    early, a, b = train("early", 1, "K = 1"), train("a", 2, "K = 1"), train("b", 2, "K = 2")
    assert "+K = 2" in diff(a, b)["code"][0]["diff"] == diff(a, None)["code"][0]["diff"]
    assert diff(early, a)["same"]
    assert steps_of(train("a", 2, "K = 1")) == [0] and steps_of(train("a", 2, "K = 3")) == [0, 4]


def test_a_start_after_an_edit_names_the_file_in_one_line(project, capsys):
    project.train(steps=2)
    run = project.edit("def make", "# A note.\ndef make").train()
    assert "paceline: since the last start, nets.py is edited\n" in capsys.readouterr().err
    first, second = Control(run).provenance()
    assert second["step"] == 2 and second["weights"] == first["weights"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("ReLU", "Tanh", r"model.1 was ReLU\(\) and is now Tanh\(\)"),
        ("threads(1)", "threads(2)", "threads was 1 and is now 2"),
    ],
)
def test_a_resume_that_computes_otherwise_is_not_exact(project, old, new, cause):
    project.train(steps=2)
    with pytest.warns(NotExact, match=f"from step 2 on, .*{cause}"):
        project.edit(old, new).train(steps=2)
    project.train()


@pytest.mark.parametrize(("section", "name"), [("packages", "torch"), ("hardware", "device")])
def test_a_resume_on_another_torch_or_device_is_not_exact(project, section, name):
    file = project.train(steps=2) / "provenance.json"
    recorded = json.loads(file.read_text())
    recorded["starts"][0][section][name] = "another"
    file.write_text(json.dumps(recorded))
    with pytest.warns(NotExact, match=f"{name} was another and is now"):
        project.train()


def test_wrapping_or_sharding_a_model_is_no_change(tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def train(rank):
        warnings.simplefilter("error", NotExact)
        mesh = init_device_mesh("cpu", (2,))
        sharded = lambda model: fully_shard(model, mesh=mesh)  # noqa: E731
        for number, wrap in enumerate((nn.parallel.DistributedDataParallel, sharded)):
            model = wrap(nn.Sequential(nn.Linear(2, 2)))
            with Run(tmp_path / str(number), Plan(range(4), batch_size=2), {"model": model}):
                pass

    on_ranks(2, train)
    expected = {"model": "Sequential()", "model.0": repr(nn.Linear(2, 2))}
    for number in "01":
        (record,) = Control(tmp_path / number).provenance()
        assert record["modules"] == expected and record["hardware"]["ranks"] == 2
        assert list(record["weights"]) == ["model.0.weight", "model.0.bias"]


def test_each_step_belongs_to_the_start_that_made_it_after_a_fork_or_a_rewind(project):
    project.train(steps=4)
    project.edit("(loss=loss)\n", "(loss=loss)\n        sys.argv[3:] and run.rewind(2)\n")
    run = project.train("run", 1, "--rewind")
    assert steps_of(run) == [0, 4, 2]
    records = Control(run).provenance()
    assert [provenance.at(records, step) for step in (1, 2, 5)] == [records[0], *records[2:] * 2]
    branch.fork(run, fork := run.with_name("fork"), 2)
    assert steps_of(fork) == [0, 2] and sources.read(Folder(fork)) == sources.read(Folder(run))


def test_a_replay_says_where_it_first_differs_from_its_parent_or_that_it_does_not(project, capsys):
    run = project.train()
    for name in ("same", "other"):
        branch.replay(run, run.with_name(name))
    project.train("same")
    assert f"up to step 7, this replay has logged the same as {run}" in capsys.readouterr().err
    project.edit("* tinytok.SCALE", "* (1 + (step.index > 4))").train("other")
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "replay" in line)
    assert "first differs from its parent at step 5: loss is" in line
    assert "(train.py is edited)" in line and f"paceline diff {run} " in line


def test_no_secret_is_recorded_and_ordinary_code_stays_as_it_is(project, monkeypatch):
    plain = 'token = nets.make\nurl = f"https://host/a?id={token}"\npad_token = "<pad>"\n'
    secret = (
        'a = "https://me:hunter2@host/a.tar"\nb = {"api_key": "hunter2"}\npassword = \'hunter2\'\n'
    )
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    project.edit("draws =", f"{plain}{secret}# s3://me:hunter2@b\ndraws =")
    run = project.train("run", 1, "--hf-token", "hunter2", "s3://key:hunter2@bucket")
    (record,) = Control(run).provenance()
    text = sources.read(Folder(run))[record["sources"]["train.py"]]
    assert plain in text and "hunter2" not in text + json.dumps(record)


def test_the_text_of_python_dash_c_is_not_in_the_command(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["-c", "fast"])
    monkeypatch.setattr(sys, "orig_argv", ["python", "-u", "-c", "import train", "fast"])
    assert environment.command() == ["python", "-u", "-c", "...", "fast"]


def test_a_file_past_the_limit_has_only_its_checksum(project):
    (project.path / "nets.py").write_text(
        (project.path / "nets.py").read_text() + "#" * sources.LIMIT
    )
    (record,) = Control(run := project.train(steps=0)).provenance()
    kept = sources.read(Folder(run))
    assert record["sources"]["train.py"] in kept and record["sources"]["nets.py"] not in kept


def test_a_process_keeps_the_text_that_it_imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "swept").mkdir()
    (file := tmp_path / "swept/sizes.py").write_text("WIDTH = 1")
    module = importlib.import_module("swept.sizes")
    try:
        texts = []
        for change in (lambda: None, lambda: file.write_text("WIDTH = 22"), None):
            change() if change else importlib.reload(module)
            texts.append(environment.sources()[1]["swept/sizes.py"].content)
    finally:
        del sys.modules["swept"], sys.modules["swept.sizes"]
    assert texts == [b"WIDTH = 1", b"WIDTH = 1", b"WIDTH = 22"]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_commit_is_recorded_with_whether_the_tree_was_clean(project):
    def git(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@b", *words]
        return subprocess.check_output(command, cwd=project.path, text=True).strip()

    git("init", "-q"), git("add", "."), git("commit", "-qm", "Begin")
    project.train(steps=1)
    run = project.edit("def make", "\ndef make").train(steps=1)
    commit = git("rev-parse", "HEAD")
    expected = [{"commit": commit, "clean": clean} for clean in (True, False)]
    assert [record["git"] for record in Control(run).provenance()] == expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_and_its_flags_are_recorded(tmp_path):
    with Run(tmp_path, Plan(range(2), batch_size=1), {"model": nn.Linear(2, 2).cuda()}):
        pass
    hardware = Control(tmp_path).provenance()[0]["hardware"]
    assert hardware["device"] == torch.cuda.get_device_name() and "cudnn.benchmark" in hardware
