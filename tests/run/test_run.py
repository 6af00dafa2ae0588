import csv
import json
import math
import threading
import time

import numpy as np
import pytest
import torch
from support import same
from support.datasets import Made, noisy
from support.training import Crash, crash, make_plan, make_state, on_step, train
from torch import nn

from paceline import Control, InOrder, Plan, Run, every


def counting(size=10, **options):
    return Plan(torch.arange(size), **{"batch_size": 1, "sampler": InOrder(), **options})


def test_a_step_knows_where_it_is():
    plan = Plan(Made(5, noisy), batch_size=[2, 5], epochs=2)
    with Run(None, plan, {}) as run:
        steps = list(run)
    places = [(s.index, s.epoch, s.index_in_epoch, s.starts_epoch, s.ends_epoch) for s in steps]
    assert places == [
        (0, 0, 0, True, False),
        (1, 0, 1, False, False),
        (2, 0, 2, False, True),
        (3, 1, 0, True, True),
    ]
    assert same([step.batch for step in steps], list(plan.loader()))
    assert same([step.indices for step in steps], [plan.indices(n) for n in range(4)])
    assert [step.ends_plan for step in steps] == [False, False, False, True]
    assert (run.status, run.next_step) == ("finished", 4)


def test_nine_samples_in_microbatches_make_nine_steps_of_27_samples():
    with Run(None, counting(9, batch_size=4, epochs=3), {}, microbatch_size=2) as run:
        steps = [([(b.tolist(), w) for b, w in s.microbatches], s.batch.tolist()) for s in run]
    assert steps == 3 * [
        ([([0, 1], 0.5), ([2, 3], 0.5)], [0, 1, 2, 3]),
        ([([4, 5], 0.5), ([6, 7], 0.5)], [4, 5, 6, 7]),
        ([([8], 1.0)], [8]),
    ]


def test_microbatches_count_by_their_tokens_and_weightless_ones_are_skipped():
    tokens, mean_loss = torch.tensor([2, 0, 8]), torch.tensor([4.0, math.nan, 1.0])
    plan = Plan((tokens, mean_loss), batch_size=3)
    with Run(None, plan, {}, microbatch_size=1, weigh=lambda batch: batch[0].sum()) as run:
        (total,) = [sum(batch[1].item() * w for batch, w in step.microbatches) for step in run]
    assert total == pytest.approx(1.6)


def test_take_finishes_its_last_step_and_can_be_called_again(tmp_path):
    with Run(tmp_path, counting(5), {}) as run:
        assert [step.index for step in run.take(2)] == [0, 1]
        assert (run.next_step, list(run.take(0))) == (2, [])
        assert [step.index for step in run.take(9)] == [2, 3, 4]


def test_after_a_break_nothing_is_saved_and_the_loop_cannot_go_on(tmp_path):
    with Run(tmp_path, counting(), {}, checkpoint="3 steps") as run:
        for step in run:
            if step.index == 4:
                break
        with pytest.raises(RuntimeError, match=r"step 4 was left unfinished.*take"):
            next(iter(run))
    assert run.status == Control(tmp_path).status().status == "interrupted"
    assert [saved.step for saved in Control(tmp_path).checkpoints()] == [3]


def test_a_run_must_be_entered_and_only_once():
    run = Run(None, counting(), {})
    with pytest.raises(RuntimeError, match="with"):
        list(run)
    with run, pytest.raises(RuntimeError, match="only once"):
        run.__enter__()


def test_the_body_of_a_step_starts_with_keyed_generators():
    def draws(seed, meddle):
        with Run(None, counting(3, seed=seed), {}) as run:
            return [(noisy(0)[1:], meddle())[0] for _ in run]

    assert draws(0, lambda: None) == draws(0, lambda: noisy(0))
    assert len({value for seed in (0, 1) for step in draws(seed, list) for value in step}) == 18


def test_validation_and_saving_at_any_rate_leave_the_same_weights(tmp_path):
    def validating(interval):
        def then(run, step):
            if step.due(interval):
                run.evaluate(lambda b: {"out": run.state["model"](b[0]).sum()}, make_plan(epochs=1))

        return then

    expected = train(None)
    assert same(train(None, validating("step")), expected)
    assert same(train(tmp_path, validating("2/epoch"), checkpoint="step", workers=2), expected)


def test_evaluate_is_exact_and_restores_each_modules_mode():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(1).eval())
    values = Plan(torch.tensor([1.0, 1, 1, 1, 6]), batch_size=4, sampler=InOrder())

    def score(batch):
        return {
            "mean": batch.mean(),
            "training": model[0].training,
            "grad": torch.is_grad_enabled(),
        }

    with Run(None, counting(), {"model": model}) as run:
        assert run.evaluate(score, values) == {"mean": 2.0, "training": 0, "grad": 0}
        assert run.evaluate(score, values, grad=True)["grad"] == 1
        assert run.evaluate(score, values, weigh=torch.sum)["mean"] == 4.0
        with pytest.raises(TypeError, match="dict of batch means"):
            run.evaluate(torch.mean, values)
    assert [module.training for module in model.modules()] == [True, True, False]


def test_a_partial_validation_is_fixed_or_fresh_each_epoch():
    def first(batch):
        return {"first": batch[0]}

    fresh = Plan(torch.arange(1000), batch_size=2, epochs=3, max_steps_per_epoch=1)
    with Run(None, counting(), {}) as run:
        assert [run.evaluate(first, fresh, epoch=e)["first"] for e in range(3)] == [
            fresh.indices(step)[0] for step in range(3)
        ]
        with pytest.raises(ValueError, match="several epochs"):
            run.evaluate(first, fresh)


def test_any_number_under_any_name_round_trips(tmp_path):
    names = ["self", "a,b", 'x},{"step":', "line\nbreak", "größe\u2028", "=cmd()"]
    values = [math.inf, -math.inf, np.float32(0.5), torch.tensor(3), True, 10**30]
    with Run(tmp_path, counting(2), {}) as run:
        for _ in run:
            run.log(**dict(zip(names, values, strict=True)))
            run.log(nan=torch.tensor(math.nan, requires_grad=True))
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    for row in [*run.history(), *map(json.loads, lines)]:
        assert [row[name] for name in names] == values and math.isnan(row["nan"])
    with open(tmp_path / "metrics.csv", newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["step", "epoch", *names[:-1], "'=cmd()", "nan"]
    assert rows[1] == ["1", "0", "inf", "-inf", "0.5", "3", "1", str(10**30), "nan"]


@pytest.mark.parametrize(
    "values", [{"x": torch.ones(2)}, {"x": "high"}, {"x": None}, {"step": 9}, {"x\udc80": 1}]
)
def test_what_could_not_be_written_is_refused_by_name(values):
    with (
        Run(None, counting(), {}) as run,
        pytest.raises((TypeError, ValueError), match=r"'x|step"),
    ):
        run.log(**values)


def test_a_metric_first_logged_late_gets_a_column_that_is_empty_above(tmp_path):
    with Run(tmp_path, counting(502), {}) as run:
        for step in run:
            run.log(loss=1, **{"late": 2} if step.index == 500 else {})
    lines = (tmp_path / "metrics.csv").read_text().splitlines()
    assert [lines[0], *lines[500:]] == ["step,epoch,loss,late", "499,0,1,", "500,0,1,2", "501,0,1,"]


@pytest.mark.parametrize("on_disk", [False, True])
def test_values_logged_after_the_loop_join_the_last_row_once(tmp_path, on_disk):
    for _ in range(1 + on_disk):  # a requeued job logs them again
        with Run(tmp_path if on_disk else None, counting(2), {}) as run:
            for step in run:
                run.log(a=step.index)
                assert run.history()[-1]["a"] == step.index
            run.log(test=0.5)
        assert run.history() == [
            {"step": 0, "epoch": 0, "a": 0},
            {"step": 1, "epoch": 0, "a": 1, "test": 0.5},
        ]


def test_an_interval_in_time_follows_the_clock_across_a_restart(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    fired = []
    for _ in range(2):
        with Run(tmp_path, counting(12), {}, checkpoint=None) as run:
            for step in run.take(6):
                now[0] += 4
                if step.due("10 s") and step.due("10 s"):
                    fired.append(
                        (step.index, step.since("10 s"), step.due(every(seconds=10, limit=3)))
                    )
        now[0] += 1000
    assert fired == [(3, 4, True), (5, 2, True), (8, 3, True), (10, 2, False)]


def test_a_run_works_in_a_thread(tmp_path):
    results = []
    thread = threading.Thread(target=lambda: results.append(train(tmp_path, workers=1)))
    thread.start()
    thread.join()
    assert same(results, [train(None)])


def test_a_sink_gets_every_row_and_its_failure_does_not_end_the_run():
    class Listening(list):
        write = list.extend

    class Down:
        def write(self, rows):
            raise ConnectionError

    rows = Listening()
    with pytest.warns(UserWarning, match="ConnectionError"):
        _, history = train(None, sinks=[Down(), rows])
    assert rows == history and len(rows) == 12


def test_an_error_in_the_loop_marks_the_run_as_failed(tmp_path):
    with pytest.raises(Crash):
        train(tmp_path, on_step(3, crash))
    status = Control(tmp_path).status()
    assert (status.status, status.next_step, status.reason) == ("failed", 3, "Crash")


@pytest.mark.parametrize("state", [{"count": 3}, {"list": []}, {1: {}}, nn.Linear(1, 1)])
def test_a_state_that_cannot_be_restored_in_place_is_refused(state):
    with pytest.raises(TypeError, match="state"):
        Run(None, counting(), state)


def test_no_folder_means_nothing_on_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(None, on_step(2, Run.snapshot), state=make_state(make_plan()), checkpoint="step")
    assert not list(tmp_path.iterdir())
