import json
import shutil
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from support import TESTS, same
from support.datasets import Made
from support.formats import format_1_plan, format_1_state, format_2_run
from support.processes import on_ranks
from support.training import (
    Crash,
    X,
    crash,
    files_in,
    make_plan,
    make_state,
    on_step,
    send,
    train,
)
from torch.optim import lr_scheduler

import paceline
from paceline import Control, NotExact, Plan, PlanChanged, Run, Stream, Stretched, Weighted, by_step
from paceline.cli.main import main
from paceline.store.branch import fork, replay


def stretched_state(plan):
    state = make_state(plan)
    return state | {"scheduler": Stretched(state["scheduler"])}


def react(run, step):
    if step.index == 2:
        run.replan(batch_size=4)
    if step.ends_epoch:
        run.replan(sampler=Weighted(np.arange(30.0) + step.index))
    if step.index == 8:
        run.replan(epochs=4)


def reacting(path, then=react, **options):
    return train(path, then, state=stretched_state(make_plan()), **options)


def test_a_run_that_changes_its_plan_resumes_exactly_after_any_step(tmp_path):
    expected = reacting(None)
    assert len(expected[1]) == 6 + 3 * 8
    for stop in range(len(expected[1]) + 1):
        result = reacting(tmp_path, steps=1, workers=2 * (stop % 9 == 2))
    assert same(result, expected)
    assert [row["steps"] for row in Control(tmp_path).epochs()] == [6, 8]
    assert Control(tmp_path).status().plan["batch_size"] == 4


@pytest.mark.parametrize("workers", [0, 2])
def test_what_was_prefetched_is_discarded_and_the_plan_in_force_has_every_step(workers):
    plan, seen = Plan(Made(40, int), batch_size=2, epochs=2), []
    with Run(None, plan, {}, workers=workers) as run:
        for step in run:
            seen.append(step.batch.tolist())
            if step.index in (3, 9):
                run.replan(batch_size=step.index)
                assert len(run.plan.indices(step.index + 1)) == step.index
    assert seen == [batch.tolist() for batch in run.plan.loader()]
    assert sorted(sum(seen, [])) == sorted(2 * list(range(40)))  # noqa: RUF017
    assert plan.total_steps == 40 and "changed at steps 4, 10" in str(run.plan)


@pytest.mark.parametrize("length", [None, 10])
def test_a_streams_batch_size_and_end_can_change_and_resume(tmp_path, length):
    seen = []
    for _ in range(9):
        plan = Plan(Stream(lambda epoch: range(10 * epoch, 10 * epoch + 10), length), batch_size=2)
        with Run(tmp_path, plan, {}) as run:
            for step in run.take(1):
                seen.append(step.batch.tolist())
                if step.index == 1:
                    run.replan(batch_size=4, samples=25)
    assert sum(seen, []) == list(range(25))  # noqa: RUF017
    assert list(map(len, seen)) == [2, 2, 4, 2, 4, 4, 2, 4, 1] and run.status == "finished"


SCHEDULERS = {
    "one cycle": lambda o, n: lr_scheduler.OneCycleLR(o, 0.1, total_steps=n),
    "cosine": lambda o, n: lr_scheduler.CosineAnnealingLR(o, n),
    "lambda": lambda o, n: lr_scheduler.LambdaLR(o, lambda step: max(1 - step / n, 0)),
    "sequential": lambda o, n: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=2), lr_scheduler.CosineAnnealingLR(o, n - 2)], [2]
    ),
}


def rates(path, name, changes=(), *, every="step", wrap=True, epochs=8, steps=10**6, **options):
    plan = Plan(range(10), batch_size=2, epochs=epochs)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1, momentum=0.9)
    scheduler = SCHEDULERS[name](optimizer, plan.total_steps if every == "step" else plan.epochs)
    scheduler = Stretched(scheduler, every) if wrap else scheduler
    with Run(path, plan, dict(optimizer=optimizer, scheduler=scheduler), **options) as run:
        for step in run.take(steps):
            run.log(**run.rates())
            optimizer.step()
            if step.due(every):
                scheduler.step()
            if step.index in dict(changes):
                run.replan(**changes[step.index])
    return [row["lr"] for row in run.history()]


@pytest.mark.parametrize("every", ["step", "epoch"])
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(
    "changes",
    [
        {12: dict(epochs=20)},
        {12: dict(epochs=5)},
        {3: dict(batch_size=5), 9: dict(batch_size=1), 30: dict(steps=77)},
        {39: dict(epochs=10)},
        {4: dict(steps=6)},
    ],
    ids=str,
)
def test_a_stretched_schedule_keeps_its_course_and_ends_on_its_final_rate(name, every, changes):
    plain, stretched = (
        rates(None, name, every=every, wrap=False),
        rates(None, name, changes, every=every),
    )
    assert rates(None, name, every=every) == plain
    assert stretched[: min(changes) + 1] == plain[: min(changes) + 1] and stretched[-1] == plain[-1]
    course = iter(plain)
    assert all(rate in course for rate in dict.fromkeys(stretched))  # in order, and no other


def test_a_stretched_schedule_has_no_jump_and_resumes(tmp_path):
    changes = {12: dict(steps=100), 50: dict(steps=70)}
    plain, stretched = rates(None, "cosine"), rates(None, "cosine", changes)
    assert np.abs(np.diff(stretched)).max() <= np.abs(np.diff(plain)).max()
    for _ in range(10):
        resumed = rates(tmp_path, "cosine", changes, steps=7)
    assert resumed == stretched


def test_a_bare_scheduler_warns_and_is_never_overrun():
    with pytest.warns(NotExact, match=r"from step 4 .*state\['scheduler'\].*Stretched"):
        assert rates(None, "cosine", {3: dict(steps=9)}, wrap=False) == rates(None, "cosine")[:9]
    for name in ("one cycle", "cosine", "sequential"):
        with pytest.raises(ValueError, match="ends after 40 steps, and the plan would have 45"):
            rates(None, name, {3: dict(epochs=9)}, wrap=False)
    assert len(rates(None, "cosine", {4: dict(batch_size=1)}, wrap=False, every="epoch")) == 75


def test_fit_stretches_the_schedule_by_itself_and_resumes(tmp_path):
    def fitted(path, changes, stop=None):
        def steer(run, step, stats):
            if step.index in changes:
                run.replan(**changes[step.index])
            if step.index == stop:
                raise Crash

        state = make_state(make_plan())
        with Run(path, make_plan(), state, checkpoint="2 steps") as run:
            paceline.fit(
                run, lambda batch: state["model"](batch[0]).square().mean(), callback=steer
            )
        return run.history()

    changes = {4: dict(epochs=6)}
    longer = fitted(None, changes)
    assert len(longer) == 21 and longer[-1]["lr"] == fitted(None, {})[-1]["lr"]
    with pytest.raises(Crash):
        fitted(tmp_path, changes, stop=15)
    assert fitted(tmp_path, changes) == longer


@pytest.mark.parametrize("name", SCHEDULERS)
def test_reopening_gives_the_rates_of_the_new_plans_schedule(tmp_path, name):
    rates(tmp_path, name, wrap=False, epochs=4)
    assert rates(tmp_path, name, wrap=False, reopen=True)[20:] == rates(None, name)[20:]


def test_reopening_a_run_with_a_transformers_schedule_wastes_no_step(tmp_path, monkeypatch):
    from transformers import get_linear_schedule_with_warmup

    monkeypatch.setitem(SCHEDULERS, "linear", lambda o, n: get_linear_schedule_with_warmup(o, 3, n))
    rates(tmp_path, "linear", wrap=False, epochs=4)
    rates(tmp_path, "linear", wrap=False, reopen=True, steps=0)  # and no more, before a restart
    assert rates(tmp_path, "linear", wrap=False)[20:] == rates(None, "linear")[20:]


@pytest.mark.parametrize(
    "changes",
    [
        dict(epochs=2),
        dict(epochs=None, steps=7),
        dict(epochs=None, samples=50),
        dict(batch_size=[6, 8, 3]),
        dict(batch_size=by_step({0: 6, 5: 8, 7: 2})),
        dict(sampler=[None, None, Weighted(range(30))]),
        dict(max_steps_per_epoch=[None, 3]),
    ],
    ids=str,
)
def test_reopen_takes_any_plan_whose_finished_steps_are_unchanged(tmp_path, changes):
    def order(path, plan, steps=99, **options):
        with Run(path, plan, {}, **options) as run:
            return [step.indices.tolist() for step in run.take(steps)]

    first = order(tmp_path, make_plan(), 7)
    with pytest.raises(PlanChanged, match="no finished step would change, so reopen=True"):
        order(tmp_path, make_plan(**changes))
    assert first + order(tmp_path, make_plan(**changes), reopen=True) == order(
        None, make_plan(**changes)
    )
    (entry,) = [entry for entry in Control(tmp_path).journal() if entry["event"] == "reopen"]
    assert entry["step"] == 7 and not order(tmp_path, make_plan(**changes))


def test_reopening_a_changed_run_moves_its_end_and_keeps_its_batch_size(tmp_path):
    with Run(tmp_path, Plan(range(12), batch_size=2), {}) as run:
        list(run.take(3))
        run.replan(batch_size=6, epochs=2)
        assert len(list(run)) == 3
    with Run(tmp_path, Plan(range(12), batch_size=2, epochs=3), {}, reopen=True) as run:
        assert [len(step.batch) for step in run] == [6, 6]
    with pytest.raises(PlanChanged, match="epochs=1 would alter step 7"):
        Run(tmp_path, Plan(range(12), batch_size=2), {}, reopen=True).__enter__()


def test_a_replay_or_fork_of_a_reopened_run_has_the_plan_that_held_then(tmp_path, capsys):
    a, short, long = tmp_path / "a", partial(make_plan, epochs=2), partial(make_plan, epochs=4)
    first = train(a, plan=short(), checkpoint="3 steps", keep=None)
    final = train(a, plan=long(), checkpoint="3 steps", keep=None, reopen=True)
    main(["replay", str(a), str(tmp_path / "replay")])
    main(["fork", str(a), str(tmp_path / "early"), "--step", "7"])
    assert capsys.readouterr().out.count("reopened with another at step 9") == 2
    for name in ("replay", "early"):
        assert same(train(tmp_path / name, plan=short()), first)
        assert same(train(tmp_path / name, plan=long(), reopen=True), final)
    for step in (9, 12):
        fork(a, tmp_path / str(step), step)
        assert same(train(tmp_path / str(step), plan=long()), final)


def test_a_change_from_outside_survives_a_kill_and_is_replayed_and_forked(tmp_path):
    a, answers = tmp_path / "a", []

    def steer(run, step):
        if step.index == 2:
            sampler = json.loads(
                json.dumps(Weighted(range(30))._as_data(), default=np.ndarray.tolist)
            )
            answers.append(send(run, "replan", batch_size=5, sampler=sampler, epochs=4))
            answers.append(send(run, "replan", steps=1))
            run.pause()
            answers.append(send(run, "resume"))
        if step.index == 4:
            crash(run)

    with pytest.raises(Crash):
        reacting(a, steer, checkpoint="2 steps, limit 1")
    assert answers[0]() == {"step": 3} and "would alter step 2" in answers[1]()["refused"]
    expected = reacting(
        None,
        on_step(2, lambda run: run.replan(batch_size=5, sampler=Weighted(range(30)), epochs=4)),
    )
    replay(a, tmp_path / "b")
    fork(a, tmp_path / "c", 4)
    for name in "abc":
        assert same(reacting(tmp_path / name, lambda *_: None), expected)


def test_arrays_are_files_that_are_pruned_when_nothing_needs_them(tmp_path):
    def mining(steps):
        with Run(
            tmp_path, Plan(range(100), batch_size=20, epochs=4), {}, checkpoint="step", keep=1
        ) as run:
            for step in run.take(steps):
                run.replan(sampler=Weighted(np.arange(100.0) ** (1 + step.index)))
                seen.append(step.indices.tolist())
        return run

    seen = []
    mining(8)
    plan = mining(99).plan
    assert [plan.indices(step).tolist() for step in range(20)] == seen
    assert len(list((tmp_path / "arrays").iterdir())) <= 3 + 2  # of three epochs, and the last two
    assert (tmp_path / "journal.jsonl").stat().st_size < 10_000
    for path in (tmp_path / "arrays").iterdir():
        np.save(path, np.ones(100))
    with pytest.raises(ValueError, match="missing or corrupt"):
        mining(0).plan.indices(7)


def test_a_change_that_would_do_nothing_says_so():
    with Run(None, Plan(range(10), batch_size=4, epochs=2, drop_last=True), {}) as run:
        list(run.take(1))
        with pytest.warns(NotExact, match="ends_epoch was not true"):
            run.replan(batch_size=7)
        assert [step.due("epoch") for step in run] == [True]
        with pytest.raises(ValueError, match="the run is finished"):
            run.replan(epochs=3)
    with Run(None, Plan(range(10), batch_size=4), {}) as run:
        list(run.take(1))
        with pytest.warns(NotExact, match="no epoch starts after it"):
            run.replan(sampler=Weighted(range(10)))


def test_all_ranks_change_at_the_same_step_and_must_agree_on_how(tmp_path):
    def sizes(rank):
        with Run(tmp_path / "a", Plan(range(200), batch_size=4, steps=5), {}) as run:
            seen = []
            for step in run:
                seen.append(len(step.batch))
                if (step.index, rank) == (1, 1):
                    run.replan(batch_size=8)
                if step.index == 2:
                    run.replan(steps=4)
        with (
            pytest.raises(ValueError, match="ranks 0 and 1 called"),
            Run(None, make_plan(), {}) as run,
        ):
            for _ in run:
                run.replan(sampler=Weighted(np.arange(30) + rank))
        return seen

    assert on_ranks(2, sizes) == [[2, 2, 4, 4]] * 2


def format_of(path):
    return json.loads((path / "run.json").read_text())["format"]


def test_an_unknown_event_is_refused_unless_it_is_only_history(tmp_path):
    train(tmp_path, steps=2)
    with open(tmp_path / "journal.jsonl", "a") as file:
        file.write('{"step": 2, "event": "comment", "affects_training": false}\n')
    train(tmp_path, steps=2)
    with open(tmp_path / "journal.jsonl", "a") as file:
        file.write('{"step": 4, "event": "reverse"}\n')
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match=r"'reverse' at step 4.*upgrade"):
        train(tmp_path)
    assert files_in(tmp_path) == before and Control(tmp_path).status().next_step == 4


def test_a_folder_of_format_1_can_be_resumed_and_then_changed(tmp_path):
    def stretch(steps, then=lambda run, step: None):
        state = format_1_state()
        state["scheduler"] = Stretched(state["scheduler"])
        with Run(tmp_path / "run", format_1_plan(), state) as run:
            for step in run.take(steps):
                order.append(step.indices.tolist())
                then(run, step)
        return run.plan

    shutil.copytree(TESTS / "fixtures/format-1", tmp_path / "run")
    expected, order = (
        json.loads((TESTS / "fixtures/format-1-expected.json").read_text())["order"],
        [],
    )
    stretch(2)
    assert order == expected[:2] and format_of(tmp_path / "run") == 3
    stretch(2, on_step(5, lambda run: run.replan(batch_size=11)))
    plan = stretch(99)
    assert order[:3] == expected[:3] and len(order[3]) == 11
    assert order == [plan.indices(step).tolist() for step in range(3, plan.total_steps)]


def test_a_folder_of_format_2_resumes_to_the_same_sample_order(tmp_path):
    shutil.copytree(TESTS / "fixtures/format-2", tmp_path / "run")
    expected = json.loads((TESTS / "fixtures/format-2-expected.json").read_text())
    with warnings.catch_warnings(action="error", category=UserWarning):
        order, logged = format_2_run(tmp_path / "run", 99)
    assert order == expected["order"]
    assert np.allclose(logged, expected["logged"], rtol=1e-12, atol=0)


def test_fit_lets_a_stream_of_unknown_length_change_its_batch_size():
    def grow(run, step, stats):
        if step.index == 0:
            run.replan(batch_size=12)

    state = make_state(make_plan())
    state["scheduler"] = lr_scheduler.ExponentialLR(state["optimizer"], 0.5)
    with Run(None, Plan(Stream(lambda epoch: X), batch_size=6), state) as run:
        paceline.fit(run, lambda batch: state["model"](batch).square().mean(), callback=grow)
    assert run.next_step == state["scheduler"].last_epoch == 3
