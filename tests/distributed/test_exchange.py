"""Ranks agree between steps without waiting for each other."""

import json
import signal
import sys
import time
import warnings
from itertools import count

import pytest
import torch
import torch.distributed as dist
from support import until
from support.processes import on_ranks
from tqdm import tqdm

from paceline import Control, EarlyStopping, InOrder, Plan, Run, TimeLimit, fit
from paceline.distributed import meetings
from paceline.distributed.loop_code import may_make_requests
from paceline.distributed.ranks import Ranks
from paceline.run.session import Session


def plan(data=None):
    return Plan(torch.arange(20.0) if data is None else data, batch_size=2, sampler=InOrder())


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


def test_quick_steps_send_few_messages_and_rows_and_signals_still_arrive(tmp_path):
    def loop(rank):
        posts, post, rows = [], Ranks.post, []
        Ranks.post = lambda *numbers: posts.append(numbers) or post(*numbers)
        meetings._GAP = 60
        with pytest.raises(SystemExit), Run(tmp_path, plan(torch.arange(10**5)), {}) as run:
            for step in run:
                time.sleep(0.002)
                run.log(rank=rank)
                if rank == 1 and step.index > 300 and not rows:
                    rows, signalled = Control(tmp_path).metrics(), step.index
                    rows and signal.raise_signal(signal.SIGTERM)
        steps = run.next_step  # pytest would hand the run on, to explain an assertion about it
        assert len(posts) < steps / 5
        assert rows == [{"step": n, "epoch": 0, "rank": 0.5} for n in range(len(rows))]
        assert rank == 0 or (rows and steps <= signalled + 17)
        return steps

    assert len(set(on_ranks(2, loop))) == 1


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


class Holder:
    def train(self, path, state):
        self.run = Run(path, plan(), state)
        with self.run as run:
            for step in run:
                stop_at_3(self.run, step)
        return run


def by_name(run):
    for step in tqdm(run, disable=True):
        if (step.index, dist.get_rank()) == (3, 1):
            run.stop()


def by_callback(run):
    fit(run, lambda x: run.state["model"](x[:, None]).mean(), callback=stop_at_3)


def by_rule(run):
    for step in run:
        run.check(*[TimeLimit(1e-9)] * (step.index == 3))


def unseen(path, state):
    with (runs := [Run(path, plan(), state)])[0] as run:
        for step in run:
            stop_at_3(runs[0], step)
    return run


def test_a_request_from_one_rank_lands_in_its_own_step_or_is_warned_of(tmp_path):
    def end(train, path=None):
        model = torch.nn.Linear(1, 1)
        state = dict(model=model, optimizer=torch.optim.SGD(model.parameters()))
        with warnings.catch_warnings(record=True, action="always") as caught:
            if train is unseen or train.__qualname__.startswith("Holder"):
                run = train(path, state)
            else:
                with Run(path, plan(), state) as run:
                    train(run)
        return run.next_step, [str(each.message)[:29] for each in caught]

    end(lambda run: list(run.take(1)), old := tmp_path / "old")
    manifest = json.loads((old / "run.json").read_text())
    (old / "run.json").write_text(json.dumps(manifest | {"versions": {"paceline": "0.1.0"}}))

    def ends(rank):
        loops = by_name, Trainer().train, Holder().train, by_callback, by_rule
        assert [*map(end, loops), end(unseen, old)] == [(4, [])] * 6
        return end(unseen)

    assert on_ranks(2, ends) == [(5, []), (5, ["run.stop was called in step 3"])]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["for step in run: run.log(a=1); pass"], False),
        (["for n, step in enumerate(run): pass"], False),
        (["def train(a, run):\n for step in run: pass\ntrain(1, run)"], False),
        (["for step in run: print(run.next_step, set())"], False),
        (["for step in run: pass\nid(run)"], sys.version_info >= (3, 12)),
        (["steps = iter(run)\nwhile next(steps, None): run.stop()"], True),
        (["for step in run: run.stop()"], True),
        (["for step in run: id(run)"], True),
        (["stop = getattr(run, 'stop')\nfor step in run: pass"], True),
        (["def train(run, then):\n for step in run: pass\ntrain(run, lambda: run.stop())"], True),
        (["def later(): run.stop()", "for step in run: pass"], True),
        (["def train(run):\n for step in run: pass\nkept = [run]\ntrain(run)"], True),
    ],
)
def test_only_a_loop_that_plainly_makes_no_request_is_spared_the_wait(cells, expected, monkeypatch):
    found = set()
    with Run(None, plan(), {}) as run:
        names = {"run": run}
        monkeypatch.setattr(
            Session,
            "start_loop",
            lambda _, run: found.add(may_make_requests(run, sys._getframe(1))),
        )
        del run
        for number, cell in enumerate(cells):
            exec(compile(cell, f"cell {number}", "exec"), names)
    assert found == {expected}
