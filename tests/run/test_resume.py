import json
import shutil

import numpy as np
import pytest
import torch
from support import TESTS, same
from support.datasets import Made
from support.formats import format_1_run
from support.training import (
    Crash,
    X,
    Y,
    crash,
    crashing_at,
    files_in,
    make_plan,
    make_state,
    on_step,
    train,
    update,
)
from torch.optim import lr_scheduler

import paceline
from paceline import Control, InOrder, Plan, PlanChanged, Run, Stream, Weighted

PLANS = {
    "arrays": make_plan,
    "span": lambda: make_plan(span_epochs=True, batch_size=8, drop_last=True),
    "weighted": lambda: make_plan(sampler=Weighted(range(30))),
    "stream": lambda: Plan(
        Stream(lambda e: zip(X, Y, strict=True), 30, shuffle=9), batch_size=8, epochs=3
    ),
}


@pytest.mark.parametrize("kind", PLANS)
def test_stopping_after_any_step_gives_the_unbroken_run(tmp_path, kind):
    expected = train(None, plan=PLANS[kind]())
    for stop in range(len(expected[1]) + 1):
        train(tmp_path / str(stop), steps=stop, plan=PLANS[kind]())
        assert same(train(tmp_path / str(stop), plan=PLANS[kind]()), expected)


def test_a_chain_of_resumes_with_other_workers_gives_the_unbroken_run(tmp_path):
    for workers in (4, 2, 0, 1):
        result = train(tmp_path, steps=3, workers=workers)
    assert same(result, train(None))


def test_the_log_rewinds_so_that_each_step_appears_once(tmp_path, capsys):
    def validate(run, step):
        if step.due("5 steps"):
            run.log(validated=1)

    plan = make_plan(epochs=4)
    with pytest.raises(Crash):
        train(tmp_path, crashing_at(13, validate), plan=plan, checkpoint="10 steps")
    assert Control(tmp_path).metrics()[-1]["step"] == 13
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"step":14,"ep')
    _, history = train(tmp_path, validate, plan=plan)
    assert "resuming at step 10" in capsys.readouterr().err
    assert [row["step"] for row in history] == list(range(15))
    assert [row["step"] for row in history if "validated" in row] == [4, 9, 14]


def test_resuming_at_step_900_reads_no_earlier_sample(tmp_path):
    for steps in (900, 100):
        data = Made(1000, int)
        with Run(tmp_path, Plan(data, batch_size=1, sampler=InOrder()), {}) as run:
            list(run.take(steps))
    assert data.read == list(range(900, 1000))


def test_a_run_that_finished_or_stopped_itself_yields_no_step_until_reopened(tmp_path):
    stopped = train(tmp_path, on_step(4, Run.stop))
    assert len(stopped[1]) == 5
    assert same(train(tmp_path, lambda *_: crash(None)), stopped)
    finished = train(tmp_path, reopen=True)
    assert same(finished, train(None))
    assert same(train(tmp_path, lambda *_: crash(None), reopen=True), finished)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (dict(seed=1), "seed was 0 and is now 1"),
        (dict(batch_size=[6, 9, 12]), "epoch 1 was 8 and is now 9; step 5 is finished"),
        (dict(sampler=InOrder()), r"sampler for epoch 0 was Shuffle\(\) and is now InOrder"),
        (dict(span_epochs=True, batch_size=7), "span_epochs was False"),
        (dict(epochs=1), "had 3 epochs and 12 steps.*step 5 is finished"),
        (dict(max_steps_per_epoch=4), "max_steps_per_epoch for epoch 0.*step 4 is finished"),
        (dict(epochs=4, batch_size=5), "batch_size for epoch 0"),
    ],
)
@pytest.mark.parametrize("reopen", [False, True])
def test_a_changed_plan_is_named_and_the_folder_is_untouched(tmp_path, changes, named, reopen):
    train(tmp_path, steps=7)
    before = files_in(tmp_path)
    with pytest.raises(PlanChanged, match=named):
        train(tmp_path, plan=make_plan(**changes), reopen=reopen)
    assert files_in(tmp_path) == before


def warm_cosine(plan):
    state = make_state(plan)
    optimizer = state["optimizer"] = torch.optim.AdamW(state["model"].parameters())
    warm = plan.total_steps // 4
    parts = [
        lr_scheduler.LinearLR(optimizer, total_iters=warm),
        lr_scheduler.CosineAnnealingLR(optimizer, plan.total_steps - warm),
    ]
    return state | {"scheduler": lr_scheduler.SequentialLR(optimizer, parts, [warm])}


@pytest.mark.parametrize("make_state", [make_state, warm_cosine])
def test_a_longer_plan_needs_reopen_and_stretches_the_schedule(tmp_path, make_state):
    train(tmp_path, state=make_state(make_plan()))
    with pytest.raises(PlanChanged, match="reopen=True"):
        train(tmp_path, plan=make_plan(epochs=5))
    rates = {"reopened": [], "whole": []}
    for path, name in ((tmp_path, "reopened"), (None, "whole")):
        plan = make_plan(epochs=5)
        with Run(path, plan, make_state(plan), reopen=True) as run:
            for step in run:
                rates[name].append(run.rates()["lr"])
                update(run, step)
    assert rates["reopened"] == rates["whole"][12:]


def test_a_longer_plan_may_not_refill_a_short_batch_that_is_finished(tmp_path):
    train(tmp_path, plan=make_plan(batch_size=8, span_epochs=True))
    with pytest.raises(PlanChanged, match="step 11 is finished"):
        train(tmp_path, plan=make_plan(batch_size=8, span_epochs=True, epochs=4), reopen=True)


def test_keep_prunes_checkpoints_but_no_snapshot_and_a_name_is_replaced(tmp_path):
    def then(run, step):
        if step.index in (1, 4):
            run.snapshot("best")
        if step.index == 2:
            run.snapshot()

    train(tmp_path, then, checkpoint="step", keep=2)
    held = [(saved.step, saved.name) for saved in Control(tmp_path).checkpoints()]
    assert held == [(12, None), (11, None), (5, "best"), (3, None)]
    for at, step in (("best", 5), (3, 3), (None, 12)):
        model = make_state(make_plan())["model"]
        assert paceline.load(tmp_path, {"model": model}, at=at) == step
        assert same(dict(model.state_dict()), train(None, steps=step)[0])
    with pytest.raises(FileNotFoundError, match="it has: 12, 11, 'best', 3"):
        paceline.load(tmp_path, {}, at=4)


@pytest.mark.parametrize("name", ["../out", "a/b", "", ".hidden", "x" * 61, "a\n", 3])
def test_a_snapshots_name_cannot_be_a_path(tmp_path, name):
    with Run(tmp_path, make_plan(), {}) as run, pytest.raises(ValueError, match="cannot name"):
        run.snapshot(name)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("thesis.tex", "", "something other than a paceline run"),
        ("run.json", '{"accuracy": 1}', "not written by paceline"),
        ("run.json", '{"format": 4}', "format 4, which is newer"),
    ],
)
def test_a_folder_that_holds_something_else_is_refused_untouched(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises((FileExistsError, ValueError), match=message):
        train(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_folder_of_format_1_resumes_to_the_same_sample_order(tmp_path, recwarn):
    shutil.copytree(TESTS / "fixtures/format-1", tmp_path / "run")
    expected = json.loads((TESTS / "fixtures/format-1-expected.json").read_text())
    assert Control(tmp_path / "run").status().next_step == 3
    order, seen, logged = format_1_run(tmp_path / "run", 99)
    assert (order, seen) == (expected["order"], expected["seen"])
    assert np.allclose(logged, expected["logged"], rtol=1e-12, atol=0)
    assert not recwarn.list
