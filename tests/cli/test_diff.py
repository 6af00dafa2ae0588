"""`paceline diff`."""

import json
import shutil
import subprocess
import sys

import pytest
from support.projects import Project
from support.reruns import Forked

from paceline import Control, Plan, Run
from paceline.store import branch
from paceline.store.diff import SECTIONS

COUNTED = set(SECTIONS) - {"command", "git"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("base")).train()


def edit(old, new):
    return lambda project: project.edit(old, new)


# The change, the sections beside the code that must name it, their words, and the first step.
PLANTED = {
    "eps": (edit("eps=1e-8", "eps=1e-3"), {"optimizers"}, "optimizer.eps  1e-08 -> 0.001", 1),
    "truncation": (edit("[:, :8]", "[:, :7]"), {"data"}, "int64[32, 7]", 0),
    "labels": (edit("% 2\n", "% 2\nlabels[::4] ^= 1\n"), {"data"}, "column 1  int64[32]", 0),
    "activation": (edit("ReLU", "Tanh"), {"modules"}, "model.1  ReLU() -> Tanh()", 0),
    "dropout": (edit("Dropout(0.1)", "Dropout(0.5)"), {"modules"}, "-> Dropout(p=0.5", 0),
    "package": (lambda p: p.install("1.1", 2), {"packages"}, "tiny-tokenizer  1.0 -> 1.1", 0),
    "threads": (edit("threads(1)", "threads(2)"), {"hardware"}, "threads  1 -> 2", None),
    "weights": (edit("manual_seed(0)", "manual_seed(1)"), {"weights"}, "model.0.weight", 0),
    "order": (edit("seed=0", "seed=1"), {"plan"}, "seed  0 -> 1", 0),
    "config": (edit('ing": 0.0', 'ing": 0.1'), {"config"}, "smoothing  0.0 -> 0.1", 0),
    "set": (
        edit("(loss=loss)\n", "(loss=loss)\n        step.index == 3 and run.set(lr=0.5)\n"),
        {"journal"},
        "set at step 4  none -> optimizer.lr=0.5",
        5,
    ),
    "loop": (edit("optimizer.zero_grad()", "pass"), set(), "-        optimizer.zero_grad()", 2),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_change_is_named_and_nothing_else(cli, base, tmp_path, name):
    change, sections, words, step = PLANTED[name]
    other = change(Project(tmp_path / "other")).train()
    text, data = cli("diff", base, other), json.loads(cli("diff", base, other, "--json").out)
    assert text.status == 1 and words in text.out
    assert {each for each in COUNTED if data[each]} - {"code"} == sections
    assert len(data["code"]) == (name != "package") and data["first_step"] == step
    if step is not None:
        assert f"first differ at step {step}: loss is" in text.out
        assert f"paceline debug {other} --step {step}" in text.out


def test_a_copy_of_the_project_with_another_script_name_and_folder_is_the_same(cli, base, tmp_path):
    project = Project(tmp_path / "copy")
    project.train("elsewhere", 3)
    result = cli("diff", base, project.train("elsewhere"))
    assert result.status == 0 and "have logged the same values." in result.out
    assert "The same: code, packages, hardware, modules, optimizers, config, plan" in result.out


def test_it_compares_the_starts_that_made_the_first_step_that_differs(cli, base, tmp_path):
    project = Project(tmp_path / "other")
    project.train(steps=4)
    project.edit("* tinytok.SCALE", "* 2").train(steps=2)
    out = cli("diff", base, other := project.edit("* 2", "* 3").train()).out
    assert "first differ at step 4" in out and "mean(1) * 2" in out and "* 3" not in out
    assert f"From step 6 of {other}, train.py is edited." in " ".join(out.split())


def test_one_run_is_compared_with_the_code_and_packages_of_now(cli, tmp_path):
    run = (project := Project(tmp_path / "own")).train(steps=1)
    sys.path.insert(0, str(project.path / "site"))
    assert cli("diff", run).status == 0
    project.edit("ReLU", "GELU").install("2.0", 1)
    result = cli("diff", run)
    assert result.status == 1 and "nn.GELU()" in result.out and "1.0 -> 2.0" in result.out


def test_a_steered_run_is_the_same_as_its_replay_and_its_fork(cli, tmp_path):
    project = Project(tmp_path / "own").edit(', "out": sys.argv[1]', "")
    project.edit("(loss=loss)\n", "(loss=loss)\n        run.set(lr=float(loss.detach()) / 9)\n")
    control = Control(run := project.train(steps=6))
    control.rewind(2), control.skip(steps=[3]), control.set(weight_decay=0.1)
    project.train()
    branch.replay(run, run.with_name("replay")), branch.fork(run, run.with_name("fork"), 4)
    for name in ("replay", "fork"):
        result = cli("diff", run, project.train(name))
        assert result.status == 0, result.out
    assert "skip from step 2  steps=[[3, 4]] -> none" in cli("diff", run, project.train("new")).out


def logged(path, **values):
    with Run(path, Plan(range(3), batch_size=1), {}) as run:
        for step in run:
            run.log(**{name: each[step.index] for name, each in values.items()})
    return path


def test_times_can_be_ignored_and_nan_equals_nan(cli, tmp_path):
    nan = float("nan")
    a = logged(tmp_path / "a", loss=[1, nan, nan], step_time=[1, 2, 3], **{"\x1b[2J": [0, 0, 0]})
    b = logged(tmp_path / "b", loss=[1, nan, nan], step_time=[1, 2, 3.0000001])
    out = cli("diff", a, b).out
    assert "step 2: step_time is 3 against 3.0000001" in out and "Nothing that is recorded" in out
    assert "has logged \\x1b[2J" in " ".join(out.split())
    assert cli("diff", a, b, "--ignore", "*_time").status == 0


def test_a_folder_without_a_run_or_a_record(cli, base, tmp_path):
    assert cli("diff", base, tmp_path / "nothing").status == 2
    shutil.copytree(base, old := tmp_path / "old")
    (old / "provenance.json").unlink()
    result = cli("diff", base, old)
    assert result.status == 0 and "Not recorded: code, packages" in result.out
    assert cli("diff", old).status == 2 and cli("export", old, "--code", "out").status == 1


def test_diff_imports_no_torch(base):
    code = (
        "import sys, paceline.cli.main as m; m.main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, "diff", base, base], check=True)


@pytest.mark.parametrize(
    "name, kind, words",
    [
        ("labels", "batch", "in step 0 is the batch"),
        ("activation", "output", "in step 0 is the output of model.1."),
        ("eps", "state", ".eps, which the step begins with"),
        ("loop", "gradient", "in step 1 is the gradient of model."),
    ],
)
def test_following_its_advice_names_the_first_thing_that_differs(
    cli, tmp_path, monkeypatch, name, kind, words
):
    projects = [Project(tmp_path / "a"), PLANTED[name][0](Project(tmp_path / "b"))]
    runs = [project.train() for project in projects]
    for _ in range(3):
        report = json.loads(cli("diff", *runs, "--json").out)
        for project, command in zip(projects, report["debug"], strict=False):
            monkeypatch.chdir(project.path), monkeypatch.syspath_prepend(project.path / "site")
            first, _, last = command[-1].partition("-")
            Forked(words=("train.py", "run", "99")).debug(range(int(first), int(last or first) + 1))
    assert not report["debug"] and report["origin"]["kind"] == kind
    assert words in cli("diff", *runs).out
