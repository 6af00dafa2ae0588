"""Skipping and rewinding, which together get a run past a bad batch."""

import csv
import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import same, until
from support.datasets import Made, noisy
from support.processes import on_ranks
from support.training import Crash, crash, make_plan, make_state, on_step, train
from torch.nn.parallel import DistributedDataParallel

import paceline
from paceline import (
    Control,
    EarlyStopping,
    InOrder,
    KeepBest,
    NotExact,
    Plan,
    RequireFinite,
    RewindOnSpike,
    Run,
    Shuffle,
    Stream,
    TokenBudget,
)
from paceline.cli.main import main
from paceline.store.branch import fork, replay


def order(plan, path=None, **skipped):
    with Run(path, plan, {}) as run:
        run.skip(**skipped)
        found = [step.indices.tolist() for step in run]
    assert found == [run.plan.indices(step).tolist() for step in range(plan.total_steps)]
    return found


@pytest.mark.parametrize(
    "options", [{}, dict(span_epochs=True), dict(sampler=Shuffle(range(0, 50, 2)))]
)
def test_a_skip_keeps_every_count_and_changes_only_what_it_names(options):
    plan = Plan(range(50), batch_size=6, epochs=3, **options)
    planned, skipped = order(plan), order(plan, steps=[1, 8], samples=[4, 10, 12])
    for step, (before, after) in enumerate(zip(planned, skipped, strict=True)):
        assert len(after) == len(before) and not {4, 10, 12} & set(after)
        assert set(after) <= set(sum(planned, []))  # noqa: RUF017
        if step in (1, 8):
            assert not set(before) & set(after) and len(set(after)) == len(after)
        else:
            assert all(a == b for a, b in zip(before, after, strict=True) if a not in (4, 10, 12))


def test_substitutes_are_the_same_in_every_release():
    plan = Plan(range(50), batch_size=4, steps=2, sampler=InOrder(), seed=7)
    assert order(plan, steps=0, samples=6) == [[23, 40, 42, 19], [4, 5, 27, 7]]


def test_substitutes_stay_within_a_token_budget():
    lengths = torch.arange(1, 201)
    plan = Plan(lengths, sampler=TokenBudget(lengths, 400, indices=torch.randperm(199)))
    steps = [step for step in range(plan.total_steps) if plan.batch(step).min() > 60][:5]
    for indices in order(plan, steps=steps, samples=range(0, 200, 7)):
        assert lengths[indices].max() * len(indices) <= 400 and all(i % 7 for i in indices)


@pytest.mark.parametrize(
    ("plan", "skipped", "message"),
    [
        (Plan(range(8), batch_size=4), dict(steps=[2]), "there is no step 2"),
        (Plan(range(8), batch_size=4), dict(samples=[8]), "there is no sample 8"),
        (Plan(range(8), batch_size=4), dict(samples=[-1]), "must not be negative"),
        (Plan(range(8), batch_size=4), dict(samples=torch.ones(8) > 0), "flatnonzero"),
        (Plan(range(8), batch_size=8), dict(steps=[0]), "no other sample"),
        (Plan(Stream(lambda epoch: range(8)), batch_size=4), dict(steps=[1]), "a stream has no"),
    ],
)
def test_a_skip_that_cannot_be_made_is_refused(plan, skipped, message):
    with Run(None, plan, {}) as run:
        with pytest.raises((ValueError, TypeError), match=message):
            run.skip(**skipped)
        assert run.plan is plan


def test_skipping_a_finished_step_without_a_rewind_changes_nothing_and_says_so():
    with pytest.warns(NotExact, match=r"step 3 was finished.*run.rewind\(3\)"):
        result = train(None, on_step(3, lambda run: run.skip(steps=[3])))
    assert same(result, train(None))


def corrupt(index):
    if index in (3, 17, 18):
        raise OSError(f"image {index} is truncated")
    return noisy(index)


def read_all(path, rank=0, *, make=corrupt, skipped=(), steps=99, **options):
    with Run(path, Plan(Made(30, make), batch_size=6, epochs=2), {}, **options) as run:
        run.skip(samples=skipped)
        return [[part.tolist() for part in step.batch] for step in run.take(steps)]


@pytest.mark.parametrize("workers", [0, 2])
def test_samples_that_cannot_be_read_are_skipped_journalled_and_replayed(tmp_path, workers):
    with pytest.warns(UserWarning, match="could not be read") as caught:
        batches = read_all(tmp_path / "a", steps=2, skip_errors=3, workers=workers)
        batches += read_all(tmp_path / "a", skip_errors=3, workers=workers)
    # From 3.12 on, Python itself warns when a process with threads forks.
    texts = [text for each in caught if "use of fork()" not in (text := str(each.message))]
    assert len(texts) == 3 and "is truncated" in texts[0]
    assert batches == read_all(None, skipped=[3, 17, 18])
    entries = [entry for entry in Control(tmp_path / "a").journal() if entry["event"] == "skip"]
    assert sorted(entry["samples"] for entry in entries) == [[3], [17], [18]]
    replay(tmp_path / "a", tmp_path / "b")
    assert read_all(tmp_path / "b", make=noisy) == batches  # the files have been repaired since


@pytest.mark.filterwarnings("ignore:sample .* could not be read")
def test_one_error_too_many_ends_the_run_saved_and_restarts_do_not_reset_the_count(tmp_path):
    for _ in range(2):
        with pytest.raises(OSError, match="skip_errors=2 are used up"):
            read_all(tmp_path, skip_errors=2)
    status = Control(tmp_path).status()
    assert status.status == "failed" and status.checkpoint == status.next_step > 0


def test_an_evaluation_never_substitutes():
    with (
        Run(None, make_plan(), {}, skip_errors=9) as run,
        pytest.raises(OSError, match="truncated"),
    ):
        run.evaluate(lambda batch: {}, Plan(Made(30, corrupt), batch_size=6))


def test_all_ranks_skip_what_one_cannot_read_or_else_all_save(tmp_path):
    late = Plan(range(30), batch_size=6).indices(2)[-1]

    def both(rank):
        with pytest.raises((OSError, RuntimeError), match="is truncated"):
            read_all(tmp_path / "strict", make=lambda index: corrupt(3 * (index == late)))
        return read_all(tmp_path / "lenient", skip_errors=3)

    halves, whole = on_ranks(2, both), read_all(None, skipped=[3, 17, 18])
    assert [a[0] + b[0] for a, b in zip(*halves, strict=True)] == [batch[0] for batch in whole]
    status = Control(tmp_path / "strict").status()
    assert status.checkpoint == status.next_step == 2


def once(index, action):
    done = []

    def then(run, step):
        if step.index == index and not done:
            done.append(step.index)
            action(run)

    return then


@pytest.mark.parametrize("workers", [0, 2])
def test_a_rewind_repeats_the_steps_exactly_and_keeps_the_abandoned_ones(tmp_path, workers):
    class Sink(list):
        write = list.extend

    sink, rewinding = Sink(), once(9, lambda run: run.rewind(5))
    result = train(tmp_path, rewinding, checkpoint="4 steps", workers=workers, sinks=[sink])
    assert same(result, train(None))
    assert [row["step"] for row in sink] == [*range(10), *range(4, 12)]
    with open(tmp_path / "metrics.csv") as file:
        assert [int(row["step"]) for row in csv.DictReader(file)] == list(range(12))
    (aside,) = (tmp_path / "abandoned").iterdir()
    rows = [json.loads(line) for line in (aside / "metrics.jsonl").read_text().splitlines()]
    assert rows == result[1][4:10] and (aside / "checkpoints/step-000008/state.pt").exists()


def test_what_the_loop_sets_along_with_a_rewind_holds_from_there_and_is_replayed(tmp_path):
    def retreat(run):
        run.rewind()
        run.set(lr_scale=0.5)
        run.skip(steps=[6])

    def from_the_start(run):
        run.set(lr_scale=0.5)
        run.skip(steps=[6])

    expected = train(None, on_step(3, from_the_start))
    assert same(train(tmp_path / "a", once(6, retreat), checkpoint="4 steps"), expected)
    replay(tmp_path / "a", tmp_path / "b")
    assert same(train(tmp_path / "b"), expected)


def test_a_rewind_with_nowhere_to_go_is_refused_at_once(tmp_path):
    for path, message in ((None, "without a folder"), (tmp_path, "no checkpoint at or before")):
        with Run(path, make_plan(), {}, checkpoint="4 steps") as run:
            list(run.take(5))
            with pytest.raises(ValueError, match=message):
                run.rewind(3)
            assert len(list(run)) == 7


def spiky(path, values, rules, *, skipped=(), stop=None, **options):
    """A run whose logged loss is `values[step]` for the planned batch, and else its real loss."""
    plan = make_plan(epochs=8)

    def then(run, step):
        is_planned = run.plan.indices(step.index).tolist() == plan.indices(step.index).tolist()
        loss = values[step.index] if step.index in values and is_planned else 1 - step.index / 100
        run.log(watched=loss)
        run.check(*rules)
        if step.index == stop:
            crash(run)
        if step.index == 0:
            run.skip(steps=skipped)

    return train(path, then, plan=plan, **options)


def test_rewinding_on_spikes_equals_skipping_them_from_the_start(tmp_path):
    values = {3: 50.0, 11: math.nan, 12: math.inf, 26: 3.0}
    others = [
        RequireFinite("watched"),
        KeepBest("watched", mode="max"),
        EarlyStopping("watched", 1, mode="min"),
    ]
    rules = [*others, RewindOnSpike("watched", window=5)]
    expected = spiky(tmp_path / "clean", values, others, skipped=list(values))
    with pytest.raises(Crash):
        spiky(tmp_path / "a", values, rules, stop=13, checkpoint="5 steps")
    assert same(spiky(tmp_path / "a", values, rules, checkpoint="5 steps", workers=2), expected)
    assert paceline.load(tmp_path / "a", {}, at="best") == 1
    replay(tmp_path / "a", tmp_path / "b")
    assert same(spiky(tmp_path / "b", values, rules), expected)
    assert not (tmp_path / "b/abandoned").exists()


def test_two_ranks_rewind_together(tmp_path):
    def guarded(rank):
        rules = [RewindOnSpike("watched")]
        a, b = (make_state(make_plan(epochs=8), DistributedDataParallel) for _ in "ab")
        rewound = spiky(
            tmp_path / "a", {6: 50.0} if rank else {}, rules, checkpoint="4 steps", state=a
        )
        return same(rewound, spiky(tmp_path / "b", {}, [], skipped=[6], state=b))

    assert on_ranks(2, guarded)[0]


def test_spikes_that_skipping_does_not_cure_raise_after_so_many_tries(tmp_path):
    with pytest.raises(FloatingPointError, match="at step 13, after 3 rewinds"):
        spiky(tmp_path / "a", dict.fromkeys(range(10, 20), 9.0), [RewindOnSpike("watched")])
    with pytest.raises(FloatingPointError, match="nothing to go back to"):
        spiky(tmp_path / "b", {0: math.nan}, [RewindOnSpike("watched")])
    with pytest.raises(ValueError, match="has no folder"):
        spiky(None, {}, [RewindOnSpike("watched")])


def best_of(path, values, **options):
    def then(run, step):
        run.log(score=values[step.index])
        run.check(KeepBest("score", mode="min"))

    return train(path, then, **options)


def test_the_best_snapshot_of_its_time_comes_back_in_a_rewind_and_a_fork(tmp_path):
    values = [5, 1, 3, 3, 3, 3, 0.5, 3, 0.2, 3, 3, 3]
    best_of(tmp_path / "a", values, checkpoint="4 steps")
    fork(tmp_path / "a", tmp_path / "b", 5)
    assert Control(tmp_path / "a").rewind(5) == 4
    for name in "ab":
        model = make_state(make_plan())["model"]
        assert paceline.load(tmp_path / name, {"model": model}, at="best") == 2
        assert same(dict(model.state_dict()), train(None, steps=2)[0])
        best_of(tmp_path / name, [2] * 12, checkpoint="4 steps", keep=1)
        assert paceline.load(tmp_path / name, {}, at="best") == 2
        assert not (tmp_path / name / "superseded").exists()


def test_a_run_that_is_not_live_can_be_skipped_in_and_rewound(tmp_path, capsys):
    train(tmp_path, checkpoint="4 steps")
    main(["skip", str(tmp_path), "--steps", "5-6,9", "--samples", "7"])
    assert f"paceline rewind {tmp_path} --step 5" in capsys.readouterr().out
    main(["rewind", str(tmp_path), "--step", "5"])
    status = Control(tmp_path).status()
    assert (status.status, status.next_step, len(Control(tmp_path).metrics())) == ("stopped", 4, 4)
    skipping = on_step(3, lambda run: run.skip(steps=[5, 6, 9], samples=[7]))
    assert same(train(tmp_path), train(None, skipping))
    main(["status", str(tmp_path)])
    assert "skipped steps: 3, skipped samples: 1" in capsys.readouterr().out
    for wrong in (
        ["--steps", "12"],
        ["--samples", "30"],
        ["--steps", "9-5"],
        ["--steps", "4,000"],
        [],
    ):
        with pytest.raises(SystemExit):
            main(["skip", str(tmp_path), *wrong])


def test_a_live_run_is_changed_skipped_in_and_rewound_from_the_command_line(tmp_path, capsys):
    def steer():
        until(lambda: (tmp_path / "status.json").exists() and control.status().status == "paused")
        main(["skip", str(tmp_path), "--steps", "5"])
        main(["rewind", str(tmp_path), "--step", "5"])
        main(["replan", str(tmp_path), "steps=10"])
        with pytest.raises(ValueError, match="no checkpoint at or before step 2"):
            control.rewind(2)
        control.resume()

    def expected(run):
        run.skip(steps=[5])
        run.replan(steps=10)

    control, stretched = Control(tmp_path), make_state(make_plan())
    states = [
        s | {"scheduler": paceline.Stretched(s["scheduler"])}
        for s in (stretched, make_state(make_plan()))
    ]
    with ThreadPoolExecutor(1) as pool:
        steering = pool.submit(steer)
        result = train(tmp_path, once(8, Run.pause), checkpoint="4 steps", state=states[0])
        steering.result()
    assert (
        "rewound to step 4\nchanged steps=10 at step 4; the plan has 10 steps"
        in capsys.readouterr().out
    )
    assert same(result, train(None, on_step(3, expected), state=states[1]))


def test_substitutes_come_from_no_skipped_step_nearby_or_before():
    plan = Plan(range(2000), batch_size=50, sampler=InOrder())
    skipped = order(plan, steps=[*range(10, 20), 38])
    assert not {index // 50 for step in (*range(10, 20), 38) for index in skipped[step]} & {
        *range(10, 20)
    }


def test_substitutes_that_are_bad_as_well_are_drawn_again(tmp_path):
    data = torch.ones(400)
    data[40:48] = data[298] = math.nan  # step 5, and one of its first substitutes

    def losses(path):
        with Run(path, Plan(data, batch_size=8, sampler=InOrder()), {}) as run:
            for step in run:
                run.log(loss=step.batch.mean(), first=step.indices[0])
                run.check(RewindOnSpike(window=5, tries=9))
        return run.history()

    history = losses(tmp_path / "a")
    replay(tmp_path / "a", tmp_path / "b")
    assert [row["loss"] for row in history] == [1] * 50 and losses(tmp_path / "b") == history
    assert any("draw" in entry for entry in Control(tmp_path / "a").journal())
