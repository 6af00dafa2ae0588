import csv
import json
import math
import statistics
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch

import paceline
from paceline import Control, Plan, Run

TEST = "data.test={_target_: my_code.load, split: test}"
BEST = "rules={_target_: paceline.KeepBest, metric: val_accuracy, mode: max}"


def logged(path, values, name="val_loss", **options):
    with Run(path, Plan(range(len(values)), batch_size=1), {}, **options) as run:
        for step in run:
            run.log(**{name: values[step.index]})


@pytest.fixture
def sweep():
    shared = {"width": 8}
    logged("runs/trial-10", [3, 1, 2], config={"optimizer": {"lr": 0.1}, **shared})
    logged("runs/trial-2", [math.nan, 4, 1], config={"optimizer": {"lr": 0.2}, **shared})
    logged("runs/old/a", [0.5, 9], config={"optimizer": {"lr": 0.2}, "note": "\x1b[2J", **shared})
    logged("runs/other", [7], "val_accuracy")


def test_compare_ranks_runs_and_shows_the_keys_that_differ(cli, sweep):
    assert cli("compare", "runs").out.splitlines() == [
        "name      status    best val_loss  step  optimizer.lr  note",
        r"old/a     finished  0.5            0     0.2           \x1b[2J",
        "trial-2   finished  1              2     0.2           -",
        "trial-10  finished  1              1     0.1           -",
        "other     finished  -              -     -             -",
    ]
    rows = json.loads(cli("compare", "runs/trial-2", "runs/trial-10", "--max", "--json").out)
    first = dict(name="trial-2", status="finished", best=4, step=1, path="runs/trial-2")
    assert rows[0] == first | {"config": {"optimizer.lr": 0.2}} and len(rows) == 2


def test_compare_says_what_it_leaves_out_or_may_have_got_wrong(cli, sweep):
    logged("runs/trial-2", [8], if_exists="restart")
    Path("runs/trial-10/run.json").write_text("{")
    result = cli("compare", "runs", "runs/other", "--json")
    statuses = {row["name"]: row["status"] for row in json.loads(result.out)}
    assert statuses["trial-10"] == "unreadable" and len(statuses) == 4
    assert "left out trial-2.old-1" in result.err and "trial-10 cannot be read" in result.err
    assert "did you mean 'val_loss'?" in cli("compare", "runs", "--by", "Val_los").err
    assert "there is no run in nowhere" in cli("compare", "runs", "nowhere").err


def test_compare_takes_the_direction_from_the_name_or_asks(cli):
    for name, values in dict(a=[0.2, 0.7], b=[0.9, 0.1]).items():
        logged(f"accuracy/{name}", values, "val_accuracy")
    logged("vague", [1, 2], "val_metric")
    for flags, expected in (([], [0.9, 0.7]), (["--min"], [0.1, 0.2])):
        rows = json.loads(cli("compare", "accuracy", "--json", *flags).out)
        assert [row["best"] for row in rows] == expected
    assert "add --max or --min" in cli("compare", "vague").err


def test_a_table_as_csv_or_markdown_keeps_users_text_as_text(cli):
    logged("runs/a|b", [1 / 3], config={"note": "=1+1", "shift": -1, "hub": {"token": "hunter2"}})
    logged("runs/c", [2], config={"note": "<b>_x_", "shift": 0.5})
    assert list(csv.reader(cli("compare", "runs", "--csv").out.splitlines())) == [
        ["name", "status", "best val_loss", "step", "note", "shift", "hub.token"],
        ["a|b", "finished", repr(1 / 3), "0", "'=1+1", "-1", "***"],
        ["c", "finished", "2.0", "0", "<b>_x_", "0.5", ""],
    ]
    assert cli("compare", "runs", "--markdown").out.splitlines() == [
        r"| name | status   | best val_loss | step | note       | shift | hub.token |",
        r"| ---- | -------- | ------------- | ---- | ---------- | ----- | --------- |",
        r"| a\|b | finished | 0.333333      | 0    | =1+1       | -1    | \*\*\*    |",
        r"| c    | finished | 2             | 0    | \<b\>\_x\_ | 0.5   | -         |",
    ]


def test_mean_over_gives_a_row_for_each_config_and_names_what_is_amiss(cli):
    def trial(lr, fold, seed, name="", steps=2, plan_seed=None):
        plan = Plan(range(2), batch_size=1, seed=seed if plan_seed is None else plan_seed)
        config = dict(lr=lr, fold=fold, seed=seed)
        with Run(f"runs/{lr}-{fold}-{seed}{name}", plan, {}, config=config) as run:
            for step in run.take(steps):
                run.log(val_loss=lr + fold + seed / 4 - step.index)

    for cell in ((1, 0, 0), (1, 0, 1), (1, 1, 0), (1, 1, 1), (5, 0, 0)):
        trial(*cell)
    trial(5, 0, 0, "-again")
    trial(5, 0, 1, plan_seed=0)
    trial(5, 1, 0, steps=1)
    result = cli("compare", "runs", "--mean-over", "fold, seed", "--json", "--plot", "a.svg")
    rows = [(r["config"], r["mean"], r["std"], r["n"]) for r in json.loads(result.out)]
    assert rows == [
        ({"lr": 1}, 0.625, pytest.approx(statistics.stdev([0, 0.25, 1, 1.25])), 4),
        ({"lr": 5}, 4.125, pytest.approx(statistics.stdev([4, 4.25])), 2),
    ]
    repeated, unfinished, missing, shared = result.err.splitlines()
    assert "5-0-0-again repeats 5-0-0" in repeated and "5-1-0 is unfinished" in unfinished
    assert missing.endswith("missing for lr=5: fold=1 seed=1")
    assert "5-0-0, 5-0-1 share a fold and the plan's seed (0)" in shared
    assert "lr=1 (mean ± std of 4)" in Path("a.svg").read_text()
    assert "did you mean 'seed'?" in cli("compare", "runs", "--mean-over", "sed").err


def test_mean_over_names_a_run_that_has_diverged(cli, train):
    train("scheduler=null", "optimizer.lr=1e30", folder="runs/a")
    result = cli("compare", "runs", "--by", "loss", "--mean-over", "plan.seed")
    assert "a counts, but its weights are not finite from step 1" in result.err


def test_compare_needs_no_torch(sweep):
    code = "import sys, paceline.cli.main as m; m.main(['compare', 'runs']); print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_train_records_its_config_and_restarts(cli, train):
    train("model.hidden=4")
    assert "--restart starts it anew" in cli("train", "run/config.yaml").err
    train("model.hidden=8", "--restart")
    rows = json.loads(cli("compare", "run", "run.old-1", "--json").out)
    configs = {row["name"]: row["config"] for row in rows}
    assert configs == {"run": {"model.hidden": 8}, "run.old-1": {"model.hidden": 4}}


def test_test_scores_the_best_model_and_leaves_the_folder_alone(cli, train):
    accuracies = train(TEST, BEST).column("val_accuracy")
    step, files = max(accuracies, key=accuracies.get), sorted(Path("run").rglob("*"))
    losses = {row["step"]: row.get("val_loss") for row in Control("run").metrics()}
    scores = dict(test_loss=pytest.approx(losses[step]), test_accuracy=accuracies[step])
    assert json.loads(cli("test", "run", "--json").out) == dict(at="best", step=step + 1, **scores)
    last = json.loads(cli("test", "run", "--at", "last", "--json").out)
    assert step != 13 and (last["step"], last["test_loss"]) == (14, pytest.approx(losses[13]))
    assert not cli("test", "run").err
    assert cli("test", "run", "--at", "13").out.startswith("run at step 13: test_loss=")
    assert "no checkpoint or snapshot 'bset'" in cli("test", "run", "--at", "bset").err
    assert sorted(Path("run").rglob("*")) == files


def test_test_writes_the_predictions_in_the_order_of_the_data(cli, train):
    train()
    import my_code

    paceline.load("run", {"model": (model := my_code.Net(128))})
    x, y = my_code.load("test")
    for name in ("out.pt", "OUT.CSV"):
        assert "its last model is tested" in cli("test", "run", TEST, "--predictions", name).err
    expected = {"prediction": model(x).argmax(1), "target": y, "output": model(x).detach()}
    torch.testing.assert_close(torch.load("out.pt"), expected)
    header, *rows = csv.reader(Path("OUT.CSV").read_text().splitlines())
    assert header == ["index", "prediction", "target", *(f"output_{n}" for n in range(4))]
    table = torch.tensor([list(map(float, row)) for row in rows])
    torch.testing.assert_close(table, torch.column_stack([torch.arange(40), *expected.values()]))


def test_test_prepares_its_data_as_validation_does(cli, train):
    train(TEST, "validate={transform: my_code.jitter, every: epoch}")
    score = json.loads(cli("test", "run", "--json").out)["test_loss"]
    assert score == pytest.approx(Control("run").metrics()[-1]["val_loss"])
    unvalidated = cli("test", "run", "validate=null", "plan.transform=my_code.jitter")
    assert "is missing" in unvalidated.mistakes["test.transform"]
    plain = cli("test", "run", "test.transform=null", "--json")
    assert json.loads(plain.out)["test_loss"] != pytest.approx(score)


def test_test_takes_folders_and_gives_means_and_out_of_fold_predictions(cli, train):
    keys = "data={validation: null, folds: 2, groups: {_target_: my_code.patients}}", TEST
    for seed, fold in product(range(2), range(2)):
        own = f"data.fold={fold}", f"plan={{seed: {seed}, epochs: 1}}"
        train(*keys, *own, folder=f"runs/seed={seed}-{fold}")
    logged = [Control(path).metrics()[-1]["val_loss"] for path in sorted(Path("runs").iterdir())]
    on_validation = "test", "runs", "--on", "validation"
    rows = json.loads(cli(*on_validation, "--json", "--predictions", "oof.csv").out)
    assert [row["val_loss"] for row in rows] == pytest.approx(logged)
    rows = list(csv.DictReader(Path("oof.csv").read_text().splitlines()))
    assert [(r["plan.seed"], int(r["index"])) for r in rows] == list(product("01", range(100)))
    assert len({(int(row["index"]) % 23, row["data.fold"]) for row in rows}) == 23

    (row,) = json.loads(cli(*on_validation, "--mean-over", "data.fold,plan.seed", "--json").out)
    found = row["mean"]["val_loss"], row["std"]["val_loss"], row["n"]
    assert found == pytest.approx((statistics.mean(logged), statistics.stdev(logged), 4), 1e-4)
    header, *lines = cli("test", "runs", "--mean-over=data.fold", "--csv").out.splitlines()
    assert header.startswith("plan.seed,mean test_loss,std test_loss,mean test_acc")
    assert len(lines) == 2

    regrouped = f"data.groups={[n % 7 for n in range(100)]}"
    assert "the split has changed" in cli(*on_validation, regrouped).mistakes["data"]
    resumed = cli("train", "runs/seed=0-0/config.yaml", regrouped)
    assert "split or the sampler has changed" in resumed.err


def test_predictions_name_the_samples_and_classes_of_a_hugging_face_dataset(cli, train):
    Path("hub.py").write_text("""
import datasets, my_code, torch

def load():
    x, y = my_code.load()
    rows = datasets.Dataset.from_dict({"id": [f"=s{n}" for n in range(100)], "x": x, "label": y})
    return rows.cast_column("label", datasets.ClassLabel(names=list("abcd")))

def pair(row):
    return torch.tensor(row["x"]), row["label"]
""")
    holdout = "{_target_: sklearn.model_selection.StratifiedKFold, n_splits: 10}"
    data = f"data={{train: {{_target_: hub.load}}, validation: null, holdout: {holdout}}}"
    train(data, "plan={transform: hub.pair, epochs: 1}", "validate={transform: hub.pair}")
    cli("test", "run", "--on", "validation", "--predictions", "out.csv")
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [row["name"] for row in rows[-2:]] == ["'=s80", "'=s90"]
    assert "".join(row["target_name"] for row in rows) == "aaaaaaabcd"
    assert all(row["prediction_name"] == "abcd"[int(row["prediction"])] for row in rows)


def test_test_names_what_it_lacks(cli, train):
    train()
    assert "is missing" in cli("test", "run").mistakes["data.test"]
    assert "must end in .csv or .pt" in cli("test", "run", TEST, "--predictions", "a.txt").err
    objective = "loss=null", "objective=my_code.objective"
    assert "test_margin=" in cli("test", "run", TEST, *objective).out
    assert "run.predict" in cli("test", "run", TEST, *objective, "--predictions", "a.pt").err
    assert "not the one that was trained" in cli("test", "run", TEST, "model.hidden=3").err
    with pytest.warns(paceline.NotExact, match="scores can differ.*Dropout"):
        cli("test", "run", TEST, "model.dropout=0.5")
    logged("script", [1])
    assert "was not made by `paceline train`" in cli("test", "script").err


def test_a_run_from_before_hyperparameters_were_recorded_has_those_of_its_config(train):
    train(f"run.mirror={Path('mirror').absolute().as_uri()}")
    recorded = Control("run").config()
    Path("run/hyperparameters.json").unlink()
    assert Control("run").config() == recorded and recorded["plan"]["epochs"] == 4
    assert "mirror" not in recorded["run"]
