import json
import shutil
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from support import TESTS, same
from support.datasets import Made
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
from torch import nn
from torch.optim import lr_scheduler

import paceline
from paceline import Control, InOrder, Plan, PlanChanged, Run, Stream, TokenBudget, Weighted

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
        (dict(batch_size=[6, 8, 10]), "batch_size for epoch 2 was 12 and is now 10"),
        (dict(sampler=InOrder()), r"sampler for epoch 0 was Shuffle\(\) and is now InOrder"),
        (dict(drop_last=True), "drop_last was False"),
        (dict(epochs=2), "had 3 epochs and 12 steps"),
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


def test_an_edited_rate_is_never_ignored_in_silence(tmp_path, recwarn):
    for _ in range(2):
        train(tmp_path, steps=3, state=make_state(make_plan(), lr=1e-4))
    assert not recwarn.list
    with pytest.warns(
        UserWarning, match=r"checkpoint's value is used; `paceline set .* optimizer.lr=0.001`"
    ):
        train(tmp_path, state=make_state(make_plan(), lr=1e-3))


def test_a_new_optimizer_in_the_live_state_is_the_one_saved(tmp_path):
    def renew(run):
        run.state["optimizer"] = torch.optim.AdamW(
            run.state["model"].parameters(), betas=(0.5, 0.9)
        )

    train(tmp_path / "a", on_step(3, renew), steps=4)
    state = make_state(make_plan())
    paceline.load(tmp_path / "a", state)
    assert state["optimizer"].param_groups[0]["betas"] == (0.5, 0.9)


def test_plain_dicts_and_numpy_values_round_trip_in_place(tmp_path):
    values = {
        "array": np.arange(6, dtype=np.uint16).reshape(2, 3),
        "scalar": np.float64(0.1),
        "texts": np.array(["a", "bc"]),
        "nested": [(1, b"x"), {np.int64(3): None}, {"__paceline__": 1}],
        "collections": [{1, 2}, deque([1], maxlen=2), Counter("aab"), defaultdict(list, a=[1])],
        "generator": np.random.default_rng(1).bit_generator.state,
        "tensor": torch.ones(2, dtype=torch.bfloat16),
    }
    with Run(tmp_path, make_plan(), {"mine": values}):
        pass
    mine = {"stale": 1}
    with Run(tmp_path, make_plan(), {"mine": mine}):
        assert same(mine, values) and mine["collections"][1].maxlen == 2


def test_the_scripts_own_names_for_what_is_in_a_plain_dict_outlast_every_resume(tmp_path):
    def stretch(path, steps):
        seen, recent, tags, counts = [], deque(maxlen=2), set(), Counter()
        total, table, constant = torch.zeros(()), np.zeros(3), torch.ones(1).expand(3)
        named = dict(seen=seen, recent=recent, tags=tags, total=total, constant=constant)
        mine = {
            **named,
            "sparse": torch.eye(2).to_sparse(),
            "deep": {"counts": counts, "table": table},
        }
        with Run(path, make_plan(), {"mine": mine}) as run:
            for step in run.take(steps):
                seen.append(step.index)
                recent.append(step.index)
                tags.add(step.epoch)
                counts[step.epoch] += 1
                table[step.epoch] += total.add_(step.index).item()
        return [seen, recent, tags, counts, total, table]

    stretch(tmp_path, 2)
    stretch(tmp_path, 5)
    assert same(stretch(tmp_path, 99), stretch(None, 99))


def test_what_the_loop_replaced_in_a_plain_dict_is_not_written_into(tmp_path):
    for _ in range(3):
        first, classes = {"weight": torch.zeros(2)}, [0, 1]
        mine = {"best": first, "classes": classes, "weight": first["weight"]}
        with Run(tmp_path, make_plan(), {"mine": mine}) as run:
            assert same([first, classes], [{"weight": torch.zeros(2)}, [0, 1]])
            for step in run.take(1):
                mine["weight"] = mine["weight"] + 1
                mine["best"], mine["classes"] = {"weight": mine["weight"] * 2}, [step.index]
    assert same(mine["best"], {"weight": torch.full((2,), 6.0)})


def test_parameters_in_a_plain_dict_stay_those_of_the_optimizer(tmp_path):
    for _ in range(2):
        mine = {"scale": nn.Parameter(torch.zeros(())), "more": [nn.Parameter(torch.zeros(()))]}
        optimizer = torch.optim.SGD([mine["scale"], *mine["more"]], lr=1)
        with Run(tmp_path, make_plan(), {"mine": mine, "optimizer": optimizer}) as run:
            for _ in run.take(3):
                (mine["scale"] - mine["more"][0]).backward()
                optimizer.step()
                optimizer.zero_grad()
    assert (mine["scale"].item(), mine["more"][0].item()) == (-6, 6)


def test_a_value_that_could_not_be_loaded_fails_at_the_first_save(tmp_path):
    state = make_state(make_plan()) | {"mine": {"files": [Path("x")]}}
    with pytest.raises(TypeError, match=r"state\['mine'\]\['files'\]\[0\] is a \w*Path"):
        train(tmp_path, state=state, checkpoint="2 steps")
    assert Control(tmp_path).status().next_step == 2


@pytest.mark.parametrize(
    "names", [["model", "optimizer"], ["model", "optimizer", "scheduler", "x"]]
)
def test_a_state_with_other_entries_is_refused(tmp_path, names):
    train(tmp_path, steps=2)
    state = make_state(make_plan())
    with pytest.raises(KeyError, match=r"'scheduler', which the state lacks|state has 'x'"):
        train(tmp_path, state={name: state.get(name, {}) for name in names})


def test_weights_load_without_paceline_and_whether_or_not_they_were_wrapped(tmp_path):
    def wrapped(model):
        model[0] = torch.compile(model[0], backend="eager")
        return torch.compile(nn.DataParallel(model), backend="eager")

    plain, dressed = make_state(make_plan()), make_state(make_plan(), wrapped)
    weights, _ = train(tmp_path / "plain")
    paceline.load(tmp_path / "plain", {"model": dressed["model"]})
    with Run(tmp_path / "dressed", make_plan(), dressed):
        pass
    saved = torch.load(tmp_path / "dressed/checkpoints/step-000000/state.pt", weights_only=True)
    plain["model"].load_state_dict(saved["model"])
    assert same(dict(plain["model"].state_dict()), weights)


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
        ("run.json", '{"format": 2}', "format 2, which is newer"),
    ],
)
def test_a_folder_that_holds_something_else_is_refused_untouched(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises((FileExistsError, ValueError), match=message):
        train(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def format_1_run(path, steps):
    """Made tests/fixtures/format-1, which is never to be made again: it stands for users' runs."""
    lengths = [3 + n % 5 for n in range(30)]
    samplers = [
        paceline.Shuffle(),
        Weighted(range(30)),
        TokenBudget(lengths, 40),
        InOrder(range(9)),
    ]
    plan = Plan((X, Y), batch_size=[7, 8, None, 4], sampler=samplers, epochs=4, seed=3)
    state = make_state(plan) | {"mine": {"seen": np.zeros(30, int)}}
    order = []
    with Run(path, plan, state, checkpoint="2 steps", keep=1, progress=False) as run:
        for step in run.take(steps):
            order.append(step.indices.tolist())
            state["mine"]["seen"][step.indices] += 1
            run.log(rate=run.rates()["lr"], knob=run.knob("knob", 1))
            state["optimizer"].step()
            state["scheduler"].step()
            run.check(paceline.KeepBest("knob"))
    return (
        order,
        state["mine"]["seen"].tolist(),
        [[row["rate"], row["knob"]] for row in run.history()],
    )


def test_a_folder_of_format_1_resumes_to_the_same_sample_order(tmp_path, recwarn):
    shutil.copytree(TESTS / "fixtures/format-1", tmp_path / "run")
    expected = json.loads((TESTS / "fixtures/format-1-expected.json").read_text())
    assert Control(tmp_path / "run").status().next_step == 3
    order, seen, logged = format_1_run(tmp_path / "run", 99)
    assert (order, seen) == (expected["order"], expected["seen"])
    assert np.allclose(logged, expected["logged"], rtol=1e-12, atol=0)
    assert not recwarn.list
