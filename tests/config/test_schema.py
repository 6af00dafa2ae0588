import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
from support.docs import blocks

from paceline import Control
from paceline.cli.main import commands
from paceline.config import schema
from paceline.config.files import load

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLES = [*blocks(DOCS / "configs.md", "yaml"), *blocks(DOCS / "folds.md", "yaml")]


def test_all_mistakes_are_reported_together_each_once_and_nothing_is_started(cli):
    Path("bad.yaml").write_text("""
model: {_target_: my_code.Net, hiden: 128}
data:
  train: {_target_: my_code.laod}
  validation: {_target_: mycode.load}
plan: {Epochs: 4, batch_size: [16, 0]}
loss: {_target_: torch.nn.CrossEntropyLoss}
optimiser: {_target_: torch.optim.SGD}
scheduler: {_target_: torch.optim.lr_scheduler.OneCycleLR, maxlr: 0.1}
run: {checkpoint: 1 epcoh, workers: -1}
seed: 3
""")
    expected = {
        "model.hiden": "did you mean 'hidden'?",
        "data.train._target_": "did you mean 'load'?",
        "data.validation._target_": "did you mean 'my_code'?",
        "plan.batch_size.1": "1 or more",
        "plan.Epochs": "did you mean 'epochs'?",
        "optimiser": "did you mean 'optimizer'?",
        "scheduler.maxlr": "did you mean 'max_lr'?",
        "run.workers": "0 or more",
        "run.checkpoint": "is not an interval",
        "seed": "did you mean 'plan.seed'?",
    }
    mistakes = cli("train", "bad.yaml").mistakes
    assert list(mistakes) == list(expected)
    assert all(expected[key] in text for key, text in mistakes.items()), mistakes
    assert not Path("runs").exists()


def test_a_file_that_another_module_hides_is_named(cli):
    Path("select.py").write_text("from my_code import Net")
    mistakes = cli("train", "job.yaml", "model._target_=select.Net").mistakes
    assert "select.py is hidden by <module 'select'" in mistakes["model._target_"]


@pytest.mark.parametrize(
    ("overrides", "key", "why"),
    [
        ("model=null", "model", "is missing"),
        ("model=my_code.Net", "model", "write it like {_target_: my_code.Net}"),
        ("'model={_target_: torch.nn.Linear}'", "model", "needs in_features, out_features"),
        ("'model={_target_: my_code.load}'", "model", "must return a torch.nn.Module"),
        ("'plan.collate={target: a.b}'", "plan.collate", "is 'target' meant to be it?"),
        ("'plan.transform={_target_: my_code.jitter}'", "plan.transform", "add `_partial_: true`"),
        ("loss=torch.nn", "loss", "is a module"),
        ("loss=null", "loss", "is missing"),
        ("objective=my_code.objective", "objective", "takes the place of loss"),
        ("data.train=patients.csv", "data.train", 'my_code.load, path: "patients.csv"}'),
        ("ema=1.5", "ema", "a decay between 0 and 1"),
        ("data=null", "data.train", "is missing"),
        ("data=7", "data", "must be a mapping"),
        ("plan.epochs=true", "plan.epochs", "an integer"),
        ("plan.epochs=2.5", "plan.epochs", "an integer"),
        ("plan.steps=10,000", "plan.steps", "an integer"),
        ("plan.batch_size=[]", "plan.batch_size", "is an empty list"),
        ("'plan={seed: 0,1}'", "plan.1", "a comma in a number"),
        ("'validate={quick: {evry: epoch}}'", "validate.quick.evry", "did you mean 'every'?"),
        ("'validate={batch_size: 0}'", "validate.batch_size", "1 or more"),
        ("plan.batch_size=null", "plan.batch_size", "is missing"),
        ("plan.batch_size=101 plan.drop_last=true", "plan", "epoch 0 would be empty"),
        ("optimizer.lr=0,1", "optimizer.lr", "is the string '0,1'"),
        ("'optimizer={lr: 0,1}'", "optimizer.1", "a comma in a number"),
        ("'plan={epochs:4}'", "plan.epochs:4", "a space after the colon"),
        ("optimizer.lr=fast", "optimizer.lr", "is the string 'fast'"),
        ("optimizer.lr=-1", "optimizer", "Invalid learning rate"),
        ("scheduler=None", "scheduler", "null for none"),
        ("validate=100", "validate", "give it a unit"),
        ("data.validation=null", "validate", "has no data"),
        ("data.holdout=0.2", "data", "both validation and holdout"),
        ("data.validation=null data.holdout=20%", "data.holdout", "a fraction such as 0.2"),
        ("data.validation=null data.folds=3", "data.folds", "needs either data.fold"),
        ("data.validation=null data.folds=3 data.fold=3", "data.fold", "folds are 0 to 2"),
        ("data.fold=0", "data.fold", "needs data.folds"),
        ("precision=half", "precision", "fp32, bf16, fp16"),
        ("run.device=gpu", "run.device", "such as cpu or cuda"),
        ("run.device=cuda:99", "run.device", "cuda devices"),
        ("'rules={_target_: paceline.TimeLimit, time: 3 steps}'", "rules", "must be a time"),
    ],
)
def test_a_mistake_is_reported_once_with_its_key_and_cause(cli, overrides, key, why):
    mistakes = cli("train", "job.yaml", *shlex.split(overrides)).mistakes
    assert list(mistakes) == [key]
    assert why in mistakes[key]


@pytest.mark.parametrize("key", ["model", "data", "loss", "plan"])
def test_a_misspelt_key_is_not_also_reported_as_missing(cli, key):
    Path("own.yaml").write_text(Path("job.yaml").read_text().replace(f"{key}:", f"{key}s:"))
    assert list(cli("plan", "own.yaml").mistakes) == [f"{key}s"]


def test_null_is_none_where_that_is_allowed_and_otherwise_the_default():
    overrides = "run={keep: null, workers: null}", "plan.seed=null", "precision=null"
    config = schema.read(load(Path("job.yaml"), overrides))
    assert (config.run.keep, config.run.workers) == (None, 0)
    assert (config.plan.seed, config.precision) == (0, "fp32")


def test_a_users_key_cannot_steer_the_terminal(cli):
    Path("own.yaml").write_text('extends: job.yaml\n"\\e[2J[b]": 1')
    assert list(cli("plan", "own.yaml").mistakes) == ["\\x1b[2J[b]"]


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_each_example_in_the_manual_trains(cli, example):
    Path("weights.txt").write_text("1\n" * 100)
    Path("own.yaml").write_text(
        example
        if "model:" in example[:6] or "extends:" in example
        else f"extends: job.yaml\n{example}"
    )
    result = cli("train", "own.yaml", "--dir", "run", "run.device=cpu")
    assert result.status == 0, result.err
    assert Control("run").metrics()


def test_the_manual_names_every_key_command_and_option():
    sections = schema.Config, schema.Data, schema.PlanKeys, schema.Validation, schema.RunKeys
    configs, cli = (DOCS / "configs.md").read_text(), (DOCS / "cli.md").read_text()
    keys = [field.name for section in sections for field in fields(section)]
    assert [key for key in keys if not re.search(rf"[`.]{key}`", configs)] == []
    for name, command in commands.commands.items():
        options = [flag for each in command.params for flag in each.opts if flag.startswith("--")]
        assert [word for word in [f"paceline {name}", *options] if word not in cli] == []
