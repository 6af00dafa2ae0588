"""A run's config, starting over, predictions, sums, and what is shown."""

import argparse
import dataclasses
import enum
import json
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import same
from support.processes import on_ranks
from torch import nn

from paceline import (
    Control,
    InOrder,
    NotExact,
    Plan,
    Run,
    Shuffle,
    Stream,
    Sum,
    Threshold,
    TokenBudget,
    fit,
)
from paceline.run.reporting.log import Mean
from paceline.store import branch, configs, media_log
from paceline.store.folder import Folder


def train(path, steps=99, body=lambda run, step: run.log(at=step.index), **options):
    with Run(path, Plan(torch.arange(8), batch_size=2), {}, **options) as run:
        for step in run.take(steps):
            body(run, step)
    return run


class Kind(enum.Enum):
    WIDE = "wide"


@dataclasses.dataclass
class Options:
    lr: float = 0.1
    sizes: tuple = (np.int64(1), 2)
    kind: Kind = Kind.WIDE
    data: Path = Path("data")
    activation: type = nn.ReLU


@pytest.mark.parametrize("make", [lambda o: o, vars, lambda o: argparse.Namespace(**vars(o))])
def test_a_config_is_recorded_as_plain_data_and_resumes_without_a_word(tmp_path, make):
    train(tmp_path, 2, config=make(Options()))
    train(tmp_path, config=Options())
    expected = dict(lr=0.1, sizes=[1, 2], kind="wide", data="data", activation="ReLU")
    assert Control(tmp_path).config() == expected


def test_another_config_is_named_and_kept_only_on_request(tmp_path):
    train(tmp_path, 1, config={"optimizer": {"lr": 0.1}, "width": 8})
    new = {"optimizer": {"lr": 0.2}, "width": 8}
    with pytest.warns(NotExact, match=r"in optimizer.lr \(0.1, now 0.2\); .*keeps the first"):
        train(tmp_path, 1, config=new)
    train(tmp_path, 1)
    assert Control(tmp_path).config()["optimizer"] == {"lr": 0.1}
    with pytest.warns(NotExact, match="records the new config"):
        train(tmp_path, config=new, reopen=True)
    assert Control(tmp_path).config() == new


class Aug:
    def __init__(self, p):
        self._p, self.modes = p, {"flip", "crop", "blur"}


class Noise(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.p, self.scale = p, nn.Parameter(torch.rand(()))


@pytest.mark.parametrize(
    "make",
    [
        Aug,
        Noise,
        lambda p: nn.Sequential(Noise(p), nn.ReLU()),
        lambda p: Aug([Aug(p)]),
        lambda p: Noise(p).forward,
        lambda p: partial(train, lambda: 0, body=Aug(p)),
    ],
)
def test_an_object_in_a_config_counts_by_its_settings_and_not_by_its_address(make):
    objects = [make(p) for p in (0.1, 0.1, 0.9)]
    first, again, other = (configs.as_data({"aug": each}) for each in objects)
    assert configs.changes(first, again) == ""
    assert "0.1" in configs.changes(first, other) and "0.9" in configs.changes(first, other)


@pytest.mark.parametrize(
    "recorded, same, other",
    [
        ("partial(max, (1,), {'default': 2})", *(partial(max, 1, default=n) for n in (2, 3))),
        ("ReLU()", nn.ReLU(), nn.GELU()),
        ("Sequential(\n  (0): Tanh()\n)", nn.Sequential(nn.Tanh()), nn.Sequential(nn.ELU())),
        ("<__main__.Aug object>", Aug(0.1), Noise(0.1)),
    ],
)
def test_an_object_that_0_2_recorded_in_less_detail_is_no_change(tmp_path, recorded, same, other):
    train(tmp_path, 1)
    (tmp_path / "provenance.json").unlink()
    (tmp_path / "hyperparameters.json").write_text(json.dumps({"parts": [recorded]}))
    with pytest.raises(NotExact, match="the config differs"):
        train(tmp_path, 1, config={"parts": [other]})
    for _ in range(2):
        train(tmp_path, 1, config={"parts": [same]})


def test_a_config_holds_no_secrets(tmp_path):
    client = Aug(0.1)
    client.api_key = client._unnamed = "hunter2"
    config = {"data": "https://me:hunter2@host/a.tar", "hf_token": "hunter2", "client": client}
    train(tmp_path, 1, config=config)
    train(tmp_path, 1, config=config)
    assert "hunter2" not in (tmp_path / "hyperparameters.json").read_text()


@pytest.mark.parametrize("text", ["lr: 1", "a: !!python/tuple [1]", "just text"])
def test_a_scripts_own_config_files_in_the_folder_are_left_alone(tmp_path, text):
    train(tmp_path, 1)
    for name in ("config.yaml", "config.json"):
        (tmp_path / name).write_text(text)
    train(tmp_path, 1, config={"lr": 2})
    assert Control(tmp_path).config() == {"lr": 2}
    assert (tmp_path / "config.json").read_text() == text


def test_a_config_that_is_no_mapping_or_holds_data_is_refused(tmp_path):
    with pytest.raises(TypeError, match="config is a str"):
        train(tmp_path, config="job.yaml")
    with pytest.raises(ValueError, match="give only hyperparameters"):
        train(tmp_path, config={"data": torch.zeros(10**6)})


def test_a_finished_run_says_so_and_a_restart_keeps_it(tmp_path, capsys):
    train(path := tmp_path / "run", config={"try": 1})
    capsys.readouterr()
    train(path)
    assert 'nothing to train; if_exists="restart" starts it anew' in capsys.readouterr().err
    with pytest.raises(FileExistsError, match="holds a run already"):
        train(path, if_exists="error")
    for number in (2, 3):
        assert train(path, 1, config={"try": number}, if_exists="restart").next_step == 1
    tries = {each.name: Control(each).config()["try"] for each in tmp_path.iterdir()}
    assert tries == {"run.old-1": 1, "run.old-2": 2, "run": 3}
    assert len(Control(tmp_path / "run.old-1").metrics()) == 4


def test_a_restart_moves_neither_a_live_run_nor_other_files(tmp_path):
    def restart(run, step):
        with pytest.raises(RuntimeError, match="is locked by process"):
            train(run.path, if_exists="restart")

    train(tmp_path / "run", 1, restart)
    with pytest.raises(FileExistsError, match="something other"):
        train(tmp_path, if_exists="restart")
    assert [each.name for each in tmp_path.iterdir()] == ["run"]


def test_a_restart_warns_where_a_requeued_job_would_lose_its_work(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    train(tmp_path / "run", 1, if_exists="restart")
    with pytest.warns(NotExact, match="SLURM_RESTART_COUNT"):
        train(tmp_path / "run", if_exists="restart")


def test_a_random_search_draws_as_if_no_run_came_between():
    def draws(between):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        for _ in range(3):
            yield torch.rand(()).item(), np.random.randn(), random.random()
            between()

    assert list(draws(lambda: train(None))) == list(draws(lambda: None))


def predicted(fn, plan, **options):
    with Run(None, Plan(range(9), batch_size=3), {}, **options) as run:
        return run.predict(fn, plan)


def test_predictions_and_sums_are_those_of_one_process_on_any_ranks(tmp_path):
    def outputs(x):
        return {"x": x, "pair": (x[:, None], -x), "text": [str(n) for n in x.tolist()]}

    def measure(rank):
        model = nn.Dropout(0.9)
        data = torch.arange(7.0)
        shuffled = Plan(data, batch_size=3)  # its last batch leaves two ranks without a sample
        with Run(tmp_path, shuffled, {"model": model}, workers=1) as run:
            for step in run:
                run.log(samples=Sum(len(step.batch) * bool(step.weight)), ones=1)
                for value, weight in ((rank, rank), (torch.nan, 0), (rank + 3, rank)):
                    run.log(own=Mean(torch.tensor(value), weight))
            rows = run.predict(lambda x: outputs(model(x)), shuffled)
            totals = run.evaluate(lambda x: {"total": Sum(x.sum()), "mean": x.mean()}, shuffled)
        assert same(rows, outputs(data)) and model.training
        assert run.history()[0]["own"] == pytest.approx(np.average([1, 4, 2, 5], 0, [1, 1, 2, 2]))
        return totals, [(row["samples"], row["ones"]) for row in run.history()]

    expected = {"total": 21, "mean": pytest.approx(3)}, [(3, 1), (3, 1), (1, 1)]
    assert on_ranks(3, measure) == [expected] * 3


@pytest.mark.parametrize(
    "sampler",
    [
        InOrder([7, 2, 5]),
        Shuffle([7, 2, 5]),
        TokenBudget([1, 2, 1], 2, [7, 2, 5]),
        [7, 2, 5],
        np.array([7, 2, 5]),
        torch.utils.data.SubsetRandomSampler([7, 2, 5]),
    ],
)
def test_predictions_are_in_the_order_of_the_listed_indices(sampler):
    size = None if isinstance(sampler, TokenBudget) else 2
    subset = Plan(torch.arange(9) * 10, batch_size=size, sampler=sampler)
    assert predicted(lambda x: x, subset).tolist() == [70, 20, 50]


def test_predictions_of_a_stream_or_of_repeated_indices_are_in_their_order():
    stream = Plan(Stream(lambda epoch: [5, 3, 4]), batch_size=2)
    assert predicted(lambda x: x, stream).tolist() == [5, 3, 4]
    twice = Plan(torch.arange(9), batch_size=2, sampler=InOrder([7, 2, 7]))
    assert predicted(lambda x: x, twice).tolist() == [7, 2, 7]


def test_predictions_join_text_and_ragged_rows():
    def generate(x):
        texts = [f"#{n}" for n in x.tolist()]
        ragged = [torch.arange(n) for n in x.tolist()]
        return ragged, {"list": texts, "tuple": tuple(texts), "array": np.array(texts)}

    ragged, texts = predicted(generate, Plan(torch.arange(5), batch_size=2))
    assert [row.tolist() for row in ragged] == [list(range(n)) for n in range(5)]
    assert list(texts.values()) == [["#0", "#1", "#2", "#3", "#4"]] * 3


def test_predictions_that_miss_samples_warn_or_are_refused_if_that_shifts_the_rest():
    first = Plan(torch.arange(5), batch_size=2, drop_last=True, sampler=InOrder())
    with pytest.warns(NotExact, match="only 4 of 5 samples"):
        assert predicted(lambda x: x, first).tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match=r"only 30 of 50 samples.*beside the wrong samples"):
        predicted(lambda x: x, Plan(torch.arange(50), batch_size=30, drop_last=True))


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: x.float().mean(), "a row for each"),
        (lambda x: {"text": str(x)}, r"output\['text'\] is a str"),
        (lambda x: x.repeat(len(x), 1), "pad them"),
        (lambda x: [x, x, x], "a list of 3 for a batch of 2"),
    ],
)
def test_what_is_no_row_for_each_sample_is_refused(fn, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        predicted(fn, Plan(torch.arange(5), batch_size=2))


def test_a_value_that_is_logged_several_times_in_a_step_is_their_mean_or_sum():
    def body(run, step):
        for value in (1, torch.tensor(2.0), np.float32(6)):
            run.log(loss=value * (step.index + 1), seen=Sum(value), rate=0.1)
            run.check(Threshold("loss", above=99))  # which reads the values so far

    rows = train(None, 2, body).history()
    assert [(r["loss"], r["seen"], r["rate"]) for r in rows] == [(3, 9, 0.1), (6, 9, 0.1)]
    with pytest.raises(TypeError, match="both as a Sum"):
        train(None, 1, lambda run, step: (run.log(n=1), run.log(n=Sum(1))))


def test_fit_adds_a_sum_up_over_microbatches_and_validation_batches():
    model, plan = nn.Linear(1, 1), Plan(torch.ones(10, 1), batch_size=5)
    state = dict(model=model, optimizer=torch.optim.SGD(model.parameters()))
    with Run(None, plan, state, microbatch_size=2) as run:
        fit(run, lambda x: {"loss": model(x).mean(), "seen": Sum(len(x))}, validation=plan)
    assert [(row["seen"], row.get("val_seen")) for row in run.history()] == [(5, None), (5, 10)]


def contents(path):
    return [tuple(each.values()) for each in media_log.read(Folder(path))]


def test_what_is_shown_appears_once_after_a_crash_and_goes_with_a_fork(tmp_path):
    def body(run, step):
        run.show(note=f"<b>{step.index}</b>")
        run.snapshot("early") if step.index == 0 else None
        if step.index == crash_at:
            raise MemoryError

    crash_at = 2
    with pytest.raises(MemoryError):
        train(tmp_path / "run", body=body)
    crash_at = None
    train(tmp_path / "run", body=body)
    branch.fork(tmp_path / "run", tmp_path / "fork", 1)
    expected = [(step, "note", f"<b>{step}</b>") for step in range(4)]
    assert contents(tmp_path / "run") == expected and contents(tmp_path / "fork") == expected[:1]


def test_images_are_taken_in_the_usual_forms(tmp_path):
    from matplotlib.figure import Figure

    images = dict(
        grey=torch.rand(5, 7),
        channels_first=torch.randn(3, 5, 7).bfloat16(),
        channels_last=np.zeros((5, 7, 3), np.uint8),
        pil=Image.new("RGB", (7, 5)),
        figure=Figure(figsize=(1, 1)),
        batch=torch.rand(3, 1, 5, 7),
    )
    train(tmp_path, 1, lambda run, step: run.show(**images))
    sizes = {name: Image.open(tmp_path / "shown" / png).size for _, name, png in contents(tmp_path)}
    assert sizes.pop("figure")[0] > 10 and sizes.pop("batch") == (18, 14)
    assert set(sizes.values()) == {(7, 5)} and len(sizes) == 4
    with pytest.raises((TypeError, ValueError), match="loss"):
        train(None, 1, lambda run, step: run.show(loss=torch.tensor(0.5)))
