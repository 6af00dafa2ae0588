"""A config's scores and gradients, against scikit-learn and against one whole batch."""

import json
import math
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score
from support.processes import started
from support.scores import assert_scores_are_of_the_whole_set
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import paceline
from paceline import Control, Plan
from paceline.cli.main import main

BASE = """
model: {_target_: torch.nn.Linear, _args_: [8, 2]}
data:
  train: {_target_: my_code.noisy}
  validation: {_target_: my_code.noisy, split: test}
  test: {_target_: my_code.noisy, split: test}
plan: {epochs: 2, batch_size: 50}
loss: {_target_: torch.nn.CrossEntropyLoss, weight: [1, 9]}
optimizer: {_target_: torch.optim.SGD, lr: 0.5}
validate: {every: epoch, batch_size: 33}  # the last batch leaves a rank without a sample
run: {device: cpu, microbatch_size: 7}
"""
METRICS = """
metrics:
  auroc: {_target_: torchmetrics.AUROC, task: multiclass, num_classes: 2}
  macro_f1: {_target_: torchmetrics.F1Score, task: multiclass, num_classes: 2, average: macro}
  f1: my_code.f1
"""
GAPS = "data.train.split=gaps", "data.validation.split=gaps", "loss.ignore_index=7"
WEIGHT = torch.tensor([1.0, 9.0])
JOBS = {
    "metrics": ["metrics.yaml"],
    "gaps": ["base.yaml", *GAPS],
    "ema": ["base.yaml", "ema=0.6"],
    "sharded": ["base.yaml", "ema=0.6", "parallel=fsdp"],
}


def data(split):
    import my_code

    return my_code.noisy(split)


def by_hand(split):
    """Whole batches in one process: the model, its EMA, and each step's accuracy."""
    torch.manual_seed(0)
    model, accuracies = torch.nn.Linear(8, 2), []
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.6))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for x, y in Plan(data(split), batch_size=50, epochs=2).loader():
        accuracies.append(accuracy(model(x), y))
        optimizer.zero_grad()
        cross_entropy(model(x), y, WEIGHT, ignore_index=7).backward()
        optimizer.step()
        ema.update_parameters(model)
    return model, ema.module, accuracies


def accuracy(output, y):
    return (output.argmax(1) == y)[y != 7].float().mean().item()


def commands(project, rank, size):
    """Train every job, and test two of them, as one of so many ranks."""
    os.chdir(project)
    lines = [["train", *job, "--dir", f"runs/{name}"] for name, job in JOBS.items()]
    for number, line in enumerate([*lines, ["test", "runs/metrics", "runs/ema", "--json"]]):
        meeting = ["--rendezvous", f"file://{project}/meeting-{number}"] * (size > 1)
        with open(f"out-{rank}", "w") as out, pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "stdout", out)
            main([*line, *meeting])


def as_rank(project, rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="3", GLOO_SOCKET_IFNAME="lo")
    commands(project, rank, 3)
    torch.distributed.init_process_group("gloo", f"file://{project}/own", rank=rank, world_size=3)
    assert_scores_are_of_the_whole_set()
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("ranks", [1, 3])
def test_scores_are_of_the_whole_set_and_gradients_of_the_whole_batch(project, ranks):
    Path("base.yaml").write_text(BASE)
    Path("metrics.yaml").write_text(BASE + METRICS)
    sys.path.insert(0, str(project))
    if ranks == 1:
        commands(project, 0, 1)
    else:
        with ExitStack() as stack:
            children = [started(lambda rank=rank: as_rank(project, rank)) for rank in range(3)]
            for child in list(map(stack.enter_context, children)):
                child.result()
        assert not Path("out-1").read_text()
    tested = {row["name"]: row for row in json.loads(Path("out-0").read_text())}

    for name in JOBS:
        split = "gaps" if name == "gaps" else "train"
        model, ema, accuracies = by_hand(split)
        paceline.load(f"runs/{name}", {"model": (trained := torch.nn.Linear(8, 2))})
        torch.testing.assert_close(trained.state_dict(), model.state_dict())

        x, y = data("gaps" if name == "gaps" else "test")
        output = (ema if name in ("ema", "sharded") else model)(x).detach()
        expected = {"loss": cross_entropy(output, y, WEIGHT, ignore_index=7).item()}
        rows = Control(f"runs/{name}").metrics()
        if name == "metrics":
            expected["auroc"] = roc_auc_score(y, output.softmax(1)[:, 1])
            expected["macro_f1"] = f1_score(y, output.argmax(1), average="macro")
            expected["f1"] = f1_score(y, output.argmax(1))
        else:
            expected["accuracy"] = accuracy(output, y)
            assert [row["accuracy"] for row in rows] == pytest.approx(accuracies)
        assert {key: rows[-1][f"val_{key}"] for key in expected} == pytest.approx(expected, 1e-5)
        if name in tested:
            scores = {key: tested[name][f"test_{key}"] for key in expected}
            assert scores == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("maker", ["weighted_loss", "weighted_function", "WeightedLoss"])
def test_class_weights_count_also_in_a_loss_that_the_users_code_makes(project, maker):
    Path("base.yaml").write_text(BASE)
    Path("made.yaml").write_text(f"extends: base.yaml\nloss: {{_target_: my_code.{maker}}}")
    main(["train", "made.yaml", "--dir", "run"])
    model, *_ = by_hand("train")
    paceline.load("run", {"model": (trained := torch.nn.Linear(8, 2))})
    torch.testing.assert_close(trained.state_dict(), model.state_dict())
    x, y = data("test")
    expected = cross_entropy(model(x), y, WEIGHT).item()
    assert Control("run").metrics()[-1]["val_loss"] == pytest.approx(expected, 1e-5)


def test_a_summed_loss_is_validated_whole_and_never_split(cli, train):
    run = train("loss.reduction=sum", "validate={every: epoch, batch_size: 7}", "plan.epochs=1")
    import my_code

    paceline.load("run", {"model": (model := my_code.Net(128))})
    x, y = my_code.load("test")
    total = cross_entropy(model(x), y, reduction="sum").item()
    assert run.rows[-1]["val_loss"] == pytest.approx(total, 1e-5)
    split = cli("train", "job.yaml", "loss.reduction=sum", "run.microbatch_size=4")
    assert "must be mean" in split.mistakes["loss.reduction"]


def test_a_model_that_has_diverged_has_no_accuracy(train):
    last = train("scheduler=null", "optimizer.lr=1e30").rows[-1]
    assert math.isnan(last["accuracy"]) and math.isnan(last["val_accuracy"])


def test_a_metric_for_each_class_is_not_added_up(train):
    by_class = "{_target_: torchmetrics.F1Score, task: multiclass, num_classes: 4, average: none}"
    with pytest.raises(TypeError, match=r"'f1' is a Tensor of shape \(4,\)"):
        train(f"metrics={{f1: {by_class}}}", "validate=null")


def test_a_validation_must_say_which_transform_it_gets(cli, train):
    advice = cli("train", "job.yaml", "plan.transform=my_code.jitter").mistakes
    example = advice["validate.transform"].split("'")[1]
    assert example == "validate={every: 3/epoch, transform: null}"
    train("plan.transform=my_code.jitter", example, "plan.epochs=1")
    named = "validate={quick: epoch, full: {transform: my_code.jitter}}"
    mistakes = cli("plan", "job.yaml", "plan.transform=my_code.jitter", named).mistakes
    assert list(mistakes) == ["validate.quick.transform"]
