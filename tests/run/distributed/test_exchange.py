"""Ranks agree between steps without waiting for each other."""

import json
import signal
import time
import warnings
from functools import partial
from itertools import count

import pytest
import torch
import torch.distributed as dist
from support import until
from support.processes import on_ranks
from tqdm import tqdm

from paceline import Control, EarlyStopping, InOrder, Plan, Run, fit
from paceline.run.distributed import meetings
from paceline.store import branch


def plan(data=None):
    return Plan(torch.arange(20.0) if data is None else data, batch_size=2, sampler=InOrder())


def ask(run, method, *arguments, **values):
    """As a hook might, of which the loop's code shows nothing."""
    getattr(run, method)(*arguments, **values)


def test_a_rank_starts_its_next_step_while_another_is_still_in_the_last(tmp_path):
    def loop(rank):
        for name, data, workers in (("arrays", None, 0), ("workers", list(range(20)), 1)):
            with Run(tmp_path / name, plan(data), {}, workers=workers) as run:
                for step in run:
                    started = tmp_path / f"{name}-{step.index}"
                    run.log(rank=rank)
                    if rank == 0:
                        started.touch()
                    elif 3 <= step.index < 8:
                        until((tmp_path / f"{name}-{step.index + 1}").exists)
        return [row["rank"] for row in run.history()]

    assert on_ranks(2, loop) == [[0.5] * 10] * 2


def test_an_unforeseen_request_lands_in_its_own_step_unless_only_some_ranks_make_it(tmp_path):
    def loop(rank):
        with warnings.catch_warnings(record=True) as caught, Run(tmp_path, plan(), {}) as run:
            warnings.simplefilter("always")
            for step in run:
                time.sleep(0.003 * (rank == step.index % 3))
                if step.index == 1:
                    ask(run, "snapshot", "all")
                if step.index == 3:
                    run.evaluate(lambda x: {"mean": x.mean()}, plan())
                    ask(run, "snapshot", "evaluated") if rank == 2 else None
                if step.index == 5 and rank == 1:
                    ask(run, "snapshot", "one")
                if step.index == 7 and rank == 0:
                    ask(run, "stop")
        return run.next_step, [str(each.message) for each in caught]

    ends, warned = zip(*on_ranks(3, loop), strict=True)
    saved = {each.name: each.step for each in Control(tmp_path).checkpoints()}
    assert ends == (9, 9, 9) and saved == {"all": 2, "evaluated": 4, "one": 7, None: 9}
    assert [len(each) for each in warned] == [0, 1, 0]
    assert "run.snapshot and another rank did not" in warned[1][0]


@pytest.mark.filterwarnings("ignore::paceline.NotExact")
def test_a_late_request_is_not_lost_to_a_checkpoint_between_its_two_steps(tmp_path):
    def stretch(path, steps, rank):
        with Run(path, plan(), {}, checkpoint="step", keep=None) as run:
            for step in run.take(steps):
                run.log(knob=run.knob("knob", 0))
                if step.index == 3 and rank == 1:
                    ask(run, "set", knob=1)
        return [row["knob"] for row in run.history()]

    whole, fork = tmp_path / "whole", tmp_path / "fork"
    expected = on_ranks(2, partial(stretch, whole, 10))
    assert expected == [[0] * 5 + [1] * 5] * 2
    assert [each.step for each in Control(whole).checkpoints()] == [10, 9, 8, 7, 6, 5, 3, 2, 1]
    branch.fork(whole, fork, 4)
    assert on_ranks(2, partial(stretch, fork, 10)) == expected


def test_rows_reach_the_folder_while_the_ranks_never_meet(tmp_path):
    def loop(rank):
        with Run(tmp_path, Plan(range(10**9), batch_size=2), {}) as run:
            for _ in run:
                time.sleep(0.01)
                run.log(rank=rank)
                if rank == 0 and (rows := Control(tmp_path).metrics()):
                    ask(run, "stop")
        return rows if rank == 0 else None

    rows = on_ranks(2, loop)[0]
    assert rows and rows == [{"step": n, "epoch": 0, "rank": 0.5} for n in range(len(rows))]


def test_where_steps_are_slow_a_preemption_does_not_wait_for_another(tmp_path):
    def loop(rank):
        meetings._SLOW = 0.02
        with pytest.raises(SystemExit), Run(tmp_path, plan(), {}) as run:
            for step in run:
                time.sleep(0.03)
                if (step.index, rank) == (4, 1):
                    signal.raise_signal(signal.SIGTERM)
        return run.next_step

    assert on_ranks(2, loop) == [5, 5]


def test_fit_waits_for_no_rank_to_check_a_rule_on_validation(tmp_path):
    def loop(rank):
        model, steps = torch.nn.Linear(1, 1), count()

        def loss(x):
            if model.training:
                (tmp_path / f"{rank}-{(step := next(steps))}").touch()
                if rank == 1 and step in (1, 2):
                    until((tmp_path / f"0-{step + 1}").exists)
            return model(x[:, None]).mean() * 0

        state = dict(model=model, optimizer=torch.optim.SGD(model.parameters()))
        with Run(None, plan(), state) as run:
            rules = [EarlyStopping("val_loss", patience=1)]
            fit(run, loss, validation=plan(), validate="4 steps", rules=rules)
        return run.status, run.next_step

    assert on_ranks(2, loop) == [("stopped", 8)] * 2


def stop_at_3(run, step, *_):
    if (step.index, dist.get_rank()) == (3, 1):
        run.stop()


class Trainer:
    def train(self, run):
        for step in run:
            self.after(run, step)

    def after(self, run, step):
        stop_at_3(run, step)


def by_function(run):
    for step in tqdm(run, disable=True):
        stop_at_3(run, step)


def by_callback(run):
    fit(run, lambda x: run.state["model"](x[:, None]).mean(), callback=partial(stop_at_3))


def by_hook(run):
    for step in run:
        for hook in HOOKS:
            hook(run, step)


HOOKS = [stop_at_3]


def test_what_the_loops_code_asks_of_one_rank_lands_in_its_own_step(tmp_path):
    def end(path, train):
        model = torch.nn.Linear(1, 1)
        state = dict(model=model, optimizer=torch.optim.SGD(model.parameters()))
        with Run(path, plan(), state) as run:
            train(run)
        return run.next_step

    end(old := tmp_path / "old", lambda run: list(run.take(1)))
    manifest = json.loads((old / "run.json").read_text())
    (old / "run.json").write_text(json.dumps(manifest | {"versions": {"paceline": "0.1.0"}}))

    def ends(rank):
        loops = by_function, Trainer().train, by_callback, by_hook
        return [*(end(None, train) for train in loops), end(old, by_hook)]

    assert on_ranks(2, ends) == [[4, 4, 4, 5, 4]] * 2
