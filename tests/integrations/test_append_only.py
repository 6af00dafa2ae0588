"""What MLflowSink and WandbSink both promise, read back from where their real clients write."""

import json
import math
import os
import random
import shutil
import signal
import sys
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import mlflow
import pytest
import torch
import wandb
from support import TESTS, until
from support.command_line import PROJECT
from support.mirroring import helper_of
from support.processes import started
from support.trackers import wandb_server
from support.training import Crash
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from paceline import Control, InOrder, Plan, Run
from paceline.cli.main import main
from paceline.followers import task
from paceline.integrations import wandb_files
from paceline.integrations.mlflow import MLflowSink
from paceline.integrations.wandb import WandbSink
from paceline.run import followers
from paceline.store import branch

pytestmark = [
    pytest.mark.usefixtures("trackers"),
    pytest.mark.filterwarnings("error::UserWarning:paceline"),
]

PLAN = Plan(torch.arange(12), batch_size=1, sampler=InOrder())


@pytest.fixture(autouse=True)
def in_process(request, monkeypatch):
    """A helper process takes seconds to import the clients, so only the tests of kills have one."""
    if "kill" not in request.node.name:
        monkeypatch.setattr(followers, "_is_portable", lambda sink: False)


@dataclass
class Tracked:
    name: str
    config: dict
    values: dict  # by name, (step, value)


def mlflow_runs():
    names = [os.environ["MLFLOW_EXPERIMENT_NAME"]]
    return mlflow.search_runs(experiment_names=names, output_format="list")[::-1]


def in_mlflow():
    history = mlflow.MlflowClient().get_metric_history
    return [
        Tracked(
            run.info.run_name,
            run.data.params,
            {
                name: sorted((each.step, each.value) for each in history(run.info.run_id, name))
                for name in run.data.metrics
            },
        )
        for run in mlflow_runs()
    ]


def in_wandb():
    runs = {}
    for path in sorted(Path().glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        for record in wandb_files.records(path):
            if record.HasField("run"):
                config = {
                    each.key: json.loads(each.value_json) for each in record.run.config.update
                }
                config.pop("_wandb", None)
                new = Tracked(record.run.display_name, config, defaultdict(list))
                run = runs.setdefault(record.run.run_id, new)
            for item in record.history.item:
                point = record.history.step.num, json.loads(item.value_json)
                run.values[item.key or ".".join(item.nested_key)].append(point)
    return list(runs.values())


def train(path, then=lambda run, step: None, *, after=None, sinks=None, **options):
    sinks = sinks or [MLflowSink(), WandbSink()]
    with Run(path, PLAN, {}, checkpoint="4 steps", sinks=sinks, progress=False, **options) as run:
        for step in run:
            run.log(sample=step.batch[0], drawn=random.random())
            then(run, step)
        run.log(**after or {})
    return run


def points(run, name):
    return [(row["step"], row[name]) for row in run.history() if name in row]


def has_sent(run, step):
    """Wait, between two steps, until both trackers have the rows up to this step."""

    def is_sent():
        list(run.take(0))
        files = list(run.path.glob("sent-*.jsonl"))
        return len(files) == 2 and all(f'"step":{step},' in file.read_text() for file in files)

    until(is_sent)


def test_kills_of_the_helper_and_the_run_leave_one_run_with_each_step_once(monkeypatch):
    def killed(environment, folder):
        os.environ.update(environment)
        os.chdir(folder)
        sinks = [MLflowSink(), WandbSink()]
        with Run("run", PLAN, {}, checkpoint="4 steps", sinks=sinks, config=config) as run:
            for steps in (4, 3):
                for step in run.take(steps):
                    run.log(sample=step.batch[0], drawn=random.random())
                    run.show(**{"image": torch.zeros(3, 4, 5)} if step.index == 2 else {})
                has_sent(run, run.next_step - 1)
                helper = helper_of(run)
                assert not any("libtorch" in each.path for each in helper.memory_maps())
                for process in helper.children() if steps == 3 else ():
                    process.kill()  # W&B's, with all that it has buffered
                helper.kill()
            os.kill(os.getpid(), signal.SIGKILL)

    config, environment, folder = {"optimizer": {"lr": 0.1}}, dict(os.environ), os.getcwd()
    with started(lambda: killed(environment, folder)) as process:
        assert process.exit_code() == -signal.SIGKILL
    assert len(in_mlflow()[0].values["drawn"]) == 7
    train("run", after={"test": 0.5}, config=config)
    monkeypatch.setattr(followers, "_is_portable", lambda sink: False)
    run = train("run", after={"test": 0.5}, config=config)  # which has finished
    (flow,), (biases,) = in_mlflow(), in_wandb()
    assert flow.config == {"optimizer.lr": "0.1"} and biases.config == config
    for tracked in (flow, biases):
        assert tracked.name == "run" and tracked.values["test"] == [(11, 0.5)]
        assert tracked.values["drawn"] == points(run, "drawn")
    assert biases.values["image.width"] == [(2, 5)]
    assert run.status == "finished" and mlflow_runs()[0].info.status == "FINISHED"


def crash_at_6(run, step):
    if step.index == 6:
        raise Crash


def test_repeated_steps_appear_once_and_a_value_can_join_a_finished_run():
    with pytest.raises(Crash):
        train("run", crash_at_6, config={"lr": 1})
    assert mlflow_runs()[0].info.status == "FAILED"
    with pytest.warns(UserWarning, match="lr"):
        train("run", config={"lr": 2}, reopen=True)
    with pytest.warns(UserWarning, match="closed step 11, so 'test' went to its summary"):
        run = train("run", after={"test": 0.5}, config={"lr": 2})
    (flow,), (biases,) = in_mlflow(), in_wandb()
    assert flow.values["drawn"] == biases.values["drawn"] == points(run, "drawn")
    assert flow.values["test"] == [(11, 0.5)]
    assert flow.config == {"lr": "1"} and mlflow_runs()[0].data.tags["lr"] == "2"


@pytest.mark.parametrize("skips", [False, True])
def test_a_rewind_to_other_values_keeps_the_first_and_says_so(skips):
    sinks = [MLflowSink(), WandbSink()]
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        Run("run", PLAN, {}, checkpoint="4 steps", sinks=sinks) as run,
    ):
        for step in run.take(7):
            run.log(sample=step.batch[0], gap=math.nan)
        has_sent(run, 6)
        run.rewind(4)
        run.skip(steps=[5] * skips)
        for step in run:
            run.log(sample=step.batch[0], gap=math.nan)
    said = [str(each.message) for each in caught if each.category is UserWarning]
    assert len(said) == 2 * skips and all("at step 5: it has sample=5 there" in s for s in said)
    for (tracked,) in (in_mlflow(), in_wandb()):
        assert tracked.values["sample"] == [(step, step) for step in range(12)]
        assert [step for step, value in tracked.values["gap"] if math.isnan(value)] == [*range(12)]


def test_a_restart_a_fork_and_a_run_with_no_folder_are_new_runs_with_all_their_steps():
    sinks = [MLflowSink(), WandbSink()]  # which can be used again
    train("run", sinks=sinks)
    train("run", sinks=sinks, if_exists="restart")
    branch.fork("run", "fork", 8)
    for path in ("fork", None):
        run = train(path, sinks=sinks)
    for tracked in (in_mlflow(), in_wandb()):
        assert [each.name for each in tracked[:3]] == ["run", "run", "fork"]
        assert [each.values["drawn"] for each in tracked] == [points(run, "drawn")] * 4


def test_refused_names_are_changed_and_texts_and_images_arrive():
    names = {"acc@1": 1, "acc#1": 2, "../up": 3, "x" * 300: 4, "_step": 5, "big": 2**70}

    def log(run, step):
        if step.index in (2, 7):
            run.log(**names)
            run.show(text="<b>", image=torch.zeros(3, 4, 5))

    with pytest.warns(UserWarning, match="cannot take the name") as caught:
        run = train("run", log)
    (flow,), (biases,) = in_mlflow(), in_wandb()
    assert len([each for each in caught if each.category is UserWarning]) == 5
    for tracked in (flow, biases):
        assert tracked.values["drawn"] == points(run, "drawn")
        assert all([(2, v), (7, v)] in tracked.values.values() for v in names.values())
    shown = mlflow_runs()[0].info.artifact_uri + "/shown"
    assert mlflow.artifacts.load_text(f"{shown}/text/step-000007.txt") == "<b>"
    assert mlflow.artifacts.load_image(f"{shown}/image/step-000002.png").size == (5, 4)
    assert biases.values["image.width"] == [(2, 5), (7, 5)]
    assert "&lt;b&gt;" in next(Path().glob("wandb/offline*/files/media/html/*")).read_text()


def test_an_id_that_holds_another_runs_steps_gets_a_warning():
    train("first")
    os.environ["MLFLOW_RUN_ID"] = mlflow_runs()[0].info.run_id
    given = json.loads(Path("first/run.json").read_text())["id"]
    with pytest.warns(UserWarning, match="already holds steps up to 11 from another") as caught:
        train("second", sinks=[MLflowSink(), WandbSink(id=given)])
    assert len(caught) == 2 and len(in_mlflow()) == len(in_wandb()) == 1


def test_mlflow_catches_up_after_an_outage(database, monkeypatch):
    monkeypatch.setattr(task, "_FIRST_REST", 0)
    log_batch, failures = mlflow.MlflowClient.log_batch, []

    def fails_once(client, run_id, metrics=(), **options):
        if metrics and not failures:
            failures.append(log_batch(client, run_id, metrics[:4], **options))
            raise ConnectionError("the answer was lost")
        log_batch(client, run_id, metrics, **options)

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", fails_once)
    sink = MLflowSink(database, "other", "named", tags={"seed": 1})
    with (
        pytest.warns(UserWarning, match="will be tried again: ConnectionError") as caught,
        Run(None, Plan(torch.arange(9), batch_size=1), {}, sinks=[sink]) as run,
    ):
        for step in run:
            run.log(index=step.index)
        until(lambda: list(run.take(0)) or (failures and sink._held.get("index") == 8))
    os.environ["MLFLOW_EXPERIMENT_NAME"] = "other"
    (flow,) = in_mlflow()
    assert flow.name == "named" and flow.values["index"] == points(run, "index")
    assert len([each for each in caught if each.category is UserWarning]) == 1


def test_online_wandb_is_asked_what_it_holds_and_cannot_keep_the_run_from_ending(tmp_path):
    with wandb_server() as server:
        os.environ.update(WANDB_MODE="online", WANDB_BASE_URL=server.url, WANDB_API_KEY="x" * 40)
        os.environ["NETRC"] = str(tmp_path / "netrc")
        with pytest.raises(Crash):
            train("run", crash_at_6, sinks=[WandbSink()])
        (rows,) = server.runs.values()
        del rows[2:]  # as if the upload had been cut off
        shutil.rmtree("wandb")
        run = train("run", sinks=[WandbSink()])
        assert [(row["_step"], row["drawn"]) for row in rows] == points(run, "drawn")

        class CutOff(WandbSink):
            def write(self, rows):
                server.answers.clear()
                super().write(rows)

        with pytest.warns(UserWarning, match=r"may be behind \(TimeoutError"):
            train("other", sinks=[CutOff(settings={"finish_timeout": 0.1})])
        server.answers.set()
        wandb.teardown()


def test_a_config_can_name_all_three_sinks(tmp_path, monkeypatch):
    shutil.copytree(PROJECT, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_code", raising=False)
    page = (TESTS.parent / "docs/trackers.md").read_text("utf-8")
    Path("sinks.yaml").write_text("extends: job.yaml\n" + page.split("```yaml")[1].split("```")[0])
    main(["train", "sinks.yaml", "--dir", "run", "run.device=cpu", "plan.steps=5", "validate=null"])
    del sys.modules["my_code"]
    os.environ["MLFLOW_EXPERIMENT_NAME"] = "digits"
    losses = [(row["step"], row["loss"]) for row in Control("run").metrics()]
    (flow,), (biases,) = in_mlflow(), in_wandb()
    board = EventAccumulator("tensorboard/digits").Reload().Scalars("loss")
    assert flow.values["loss"] == biases.values["loss"] == losses and len(losses) == 5
    assert [(each.step, each.value) for each in board] == losses
    assert flow.config["optimizer.lr"] == "0.1" and biases.config["optimizer"]["lr"] == 0.1
    assert biases.config["run"].keys() == {"checkpoint", "workers", "device"}  # and no sink's URL


def test_a_keyword_that_wandb_lacks_is_refused_at_once():
    with pytest.raises(TypeError, match="'run_name', which is no keyword of wandb"):
        WandbSink(run_name="a")
