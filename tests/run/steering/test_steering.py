import os
import random
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
import torch
from support import same, until
from support.processes import started
from support.training import Crash, crashing_at, make_plan, make_state, train
from torch.optim import SGD, lr_scheduler

import paceline
from paceline import Control, Plan, Run, Stream
from paceline.store.branch import fork, replay

SCHEDULERS = {
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=12, cycle_momentum=False),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 12),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1, factor=0.5),
}


@contextmanager
def outside(path, commands):
    """Gives a `then` that, at the end of each step in `commands`, lets it call a Control."""
    with ThreadPoolExecutor(1) as pool:
        answers = []

        def then(run, step):
            if step.index in commands:
                run.pause()
                answers.append(pool.submit(while_paused, commands[step.index]))

        def while_paused(command):
            control = Control(path)
            until(lambda: control.status().status == "paused")
            try:
                return command(control)
            finally:
                if control.status().status == "paused":
                    control.resume()

        yield then
        for answer in answers:
            answer.result()


def rates_used(path, scheduler, then=lambda run, step: None):
    """The rate of each step, read off a weight whose gradient is always 1."""
    weight = torch.zeros((), dtype=torch.float64, requires_grad=True)
    optimizer = SGD([weight], lr=0.1)
    scheduler, used = SCHEDULERS[scheduler](optimizer), {}
    state = dict(optimizer=optimizer, scheduler=scheduler)
    with Run(path, make_plan(), state, checkpoint="at steps 1", progress=False) as run:
        for step in run:
            weight.data.zero_()
            weight.grad = torch.ones_like(weight)
            optimizer.step()
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
            used[step.index] = -weight.item()
            then(run, step)
    return used, {row["step"]: row["lr"] for row in run.history()}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_rate_from_outside_holds_under_any_scheduler_and_after_a_crash(tmp_path, scheduler):
    commands = {
        2: lambda control: control.set(lr_scale=0.5),
        4: lambda control: control.set(lr=0.007),
        6: lambda control: control.set(lr=None),
        8: lambda control: control.set(lr_scale=None),
    }
    with pytest.raises(Crash), outside(tmp_path, commands) as then:
        rates_used(tmp_path, scheduler, crashing_at(10, then))
    free, _ = rates_used(None, scheduler)
    overridden = {step: free[step] / 2 for step in (3, 4, 7, 8)} | {5: 0.007, 6: 0.007}
    used, logged = rates_used(tmp_path, scheduler)
    assert used == {step: (free | overridden)[step] for step in range(2, 12)}
    assert logged == overridden


def test_a_new_setting_supersedes_those_that_are_still_ahead(tmp_path):
    first = {6: lambda control: control.set(**{"optimizer.0.lr": 0.3})}
    with pytest.raises(Crash), outside(tmp_path, first) as then:
        rates_used(tmp_path, "cosine", crashing_at(9, then))
    with pytest.raises(Crash), outside(tmp_path, {3: lambda control: control.set(lr=0.2)}) as then:
        rates_used(tmp_path, "cosine", crashing_at(9, then))
    assert rates_used(tmp_path, "cosine")[1] == dict.fromkeys(range(4, 12), 0.2)


@contextmanager
def two_optimizers():
    a, b, c = (torch.ones((), requires_grad=True) for _ in range(3))
    state = dict(opt_g=SGD([a], lr=0.1), opt_d=SGD([{"params": [b]}, {"params": [c]}], lr=0.2))
    with Run(None, make_plan(), state) as run:
        run.knob("mix", 0.5)
        run.knob("count", 2)
        yield run, (a, b, c)


def test_a_key_names_one_optimizer_or_one_group():
    with two_optimizers() as (run, weights):
        run.set(**{"opt_d.lr": 0.5, "opt_d.1.lr": 0.25, "opt_g.weight_decay": 1})
        assert run.rates() == {"opt_g.lr": 0.1, "opt_d.lr": 0.5, "opt_d.1.lr": 0.25}
        sum(weights).backward()
        run.state["opt_g"].step()
        run.state["opt_d"].step()
        assert [weight.item() for weight in weights] == pytest.approx([0.8, 0.5, 0.75])
        assert run.state["opt_d"].param_groups[0]["lr"] == 0.2
        run.set(**{"opt_d.lr": None})
        assert run.rates() == {"opt_g.lr": 0.1, "opt_d.lr": 0.2, "opt_d.1.lr": 0.2}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"lr": 0.1}, "ambiguous.*opt_g.lr or opt_d.lr"),
        ({"opt_x.lr": 0.1}, "names no optimizer"),
        ({"opt_d.2.lr": 0.1}, "names no optimizer or group"),
        ({"mx": 0.1}, "did you mean 'mix'"),
        ({"opt_g.lr": -1}, "not negative"),
        ({"opt_g.lr": float("nan")}, "finite"),
        ({"opt_g.lr": "fast"}, "finite number"),
        ({"opt_g.lr": True}, "finite number"),
        ({"count": 2.5}, "integer"),
        ({"count": "two"}, "integer"),
    ],
)
def test_a_senseless_setting_is_refused_and_changes_nothing(values, message):
    with two_optimizers() as (run, _):
        with pytest.raises(ValueError, match=message):
            run.set(mix=0.9, **values)
        assert run.knob("mix", 0.5) == 0.5


def test_a_scale_never_compounds_and_reaches_an_optimizer_made_in_mid_step():
    class Child(SGD):
        def step(self):
            super().step()

    weight = torch.zeros((), requires_grad=True)
    with Run(None, make_plan(), {"optimizer": SGD([weight], lr=1)}) as run:
        run.set(lr_scale=0.5)
        for _ in run.take(3):
            run.state["optimizer"] = Child([weight], lr=1)
            weight.grad = torch.ones(())
            run.state["optimizer"].step()
            run.log(lr=1)
    assert weight.item() == -1.5
    assert run.history()[0] == {"step": 0, "epoch": 0, "lr": 1, "lr_used": 0.5}


@contextmanager
def live(path):
    """An endless run in a process of its own."""

    def loop():
        with Run(path, Plan(range(10**9), batch_size=1), {}, progress=False) as run:
            for _ in run:
                run.log(knob=run.knob("knob", 0))
                time.sleep(0.002)

    with started(loop) as child:
        until(lambda: (path / "run.json").exists() and Control(path).status().pid == child.pid)
        until(lambda: Control(path).status().knobs)
        yield Control(path), child


def test_a_paused_run_idles_and_still_answers_commands_and_signals(tmp_path):
    with live(tmp_path) as (control, child):
        at = control.pause()
        assert (control.status().status, control.status().next_step) == ("paused", at)
        assert control.set(knob=7) == control.snapshot("held") == control.pause() == at
        assert paceline.load(tmp_path, {}, at="held") == at
        assert control.status().settings == {"knob": 7}
        until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_SLEEPING)
        assert control.resume() == at
        until(lambda: control.metrics(since=at))
        assert [row["knob"] for row in control.metrics(since=at - 1)[:2]] == [0, 7]
        later = control.pause()
        os.kill(child.pid, signal.SIGTERM)
        assert child.exit_code() == 143
    assert (control.status().status, paceline.load(tmp_path, {})) == ("interrupted", later)


def test_clients_at_once_each_get_their_own_answer(tmp_path):
    def ask(value):
        try:
            return Control(tmp_path).set(knob=value)
        except ValueError as error:
            return str(error)

    with live(tmp_path) as (control, _), ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(ask, [1, "a", 2, "b", 3, "c"]))
    entries = [entry for entry in control.journal() if entry["event"] == "set"]
    assert {e["values"]["knob"]: e["step"] for e in entries} == dict(enumerate(answers[::2], 1))
    assert all(
        f"knob is {value!r}" in text for value, text in zip("abc", answers[1::2], strict=True)
    )


def test_malformed_commands_are_refused_and_training_goes_on(tmp_path):
    with live(tmp_path) as (control, child):
        for number, text in enumerate(
            [b"", b"\xff\x00", b"[1]", b'{"command": "stop"}', b"[" * 10**5]
        ):
            (tmp_path / f"commands/{number}.command").write_bytes(text)
        for command, arguments in (("explode", {}), ("set", {}), ("snapshot", {"name": "../x"})):
            with pytest.raises(ValueError, match="was refused"):
                control._send(command, arguments)
        assert len(list(tmp_path.glob("commands/*.answer"))) == 5
        at = control.stop()
        assert child.exit_code() == 0
    assert (control.status().status, paceline.load(tmp_path, {})) == ("stopped", at)


def test_a_sender_gets_a_true_answer_from_a_run_whose_disk_is_full(tmp_path):
    def loop():
        with Run(tmp_path, Plan(range(10**9), batch_size=1), {}, progress=False) as run:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # no file can grow any more
            (tmp_path / "full").touch()
            for _ in run:
                run.knob("knob", 0)
                time.sleep(0.002)

    with started(loop):
        until((tmp_path / "full").exists)
        with pytest.raises(ValueError, match="set was refused"):  # it cannot be journalled
            Control(tmp_path).set(knob=1)
        assert Control(tmp_path).pause() == Control(tmp_path).resume() > 0


def test_a_command_that_timed_out_or_was_left_over_stops_nothing(tmp_path):
    with live(tmp_path) as (control, child), ThreadPoolExecutor(1) as pool:
        os.kill(child.pid, signal.SIGSTOP)
        with pytest.raises(TimeoutError, match="withdrawn"):
            Control(tmp_path, timeout=0.05).stop()
        assert not list(tmp_path.glob("commands/*"))
        waiting = pool.submit(control.stop)
        (letter,) = until(lambda: list(tmp_path.glob("commands/*.command")))
        text = letter.read_text()
        os.kill(child.pid, signal.SIGKILL)
        with pytest.raises(RuntimeError, match="dead"):
            waiting.result()
    letter.write_text(text)  # as if its sender had been killed too
    with live(tmp_path) as (control, _):
        assert until(control.metrics) and control.status().status == "running"


def test_a_run_stopped_from_outside_goes_on_when_started_again(tmp_path):
    with outside(tmp_path, {4: Control.stop}) as then:
        assert len(train(tmp_path, then)[1]) == 5
    assert same(train(tmp_path), train(None))


def steerable(path, delay=0.0, **options):
    def then(run, step):
        run.state["model"][3].p = run.knob("dropout", 0.2)
        run.state["mine"]["p"] = run.state["model"][3].p
        time.sleep(delay)

    plan = make_plan(epochs=60)
    state = make_state(plan) | {"mine": {"p": 0.2}}
    state["model"].register_forward_pre_hook(lambda m, _: setattr(m[3], "p", state["mine"]["p"]))
    return train(path, then, plan=plan, state=state, checkpoint="25 steps", keep=None, **options)


def test_a_run_steered_at_any_moments_and_killed_is_replayed_and_forked_bit_for_bit(tmp_path):
    a, chance = tmp_path / "a", random.Random(0)
    for _ in range(2):
        with started(lambda: steerable(a, delay=0.05)) as child:
            until(lambda: (a / "run.json").exists() and Control(a).status().pid == child.pid)
            until(lambda: Control(a).status().knobs)
            for key in ("lr", "dropout", "weight_decay", "lr_scale"):
                time.sleep(chance.uniform(0, 0.2))
                last = Control(a).set(**{key: chance.uniform(0, 0.1)})
    expected = steerable(a)
    assert not same(expected, steerable(None))
    replay(a, tmp_path / "b")
    assert Control(tmp_path / "b").status().status == "new"
    assert same(steerable(tmp_path / "b"), expected)
    assert fork(a, tmp_path / "c", 110) == 100 > last
    assert Control(tmp_path / "c").metrics() == expected[1][:100]
    assert same(steerable(tmp_path / "c"), expected)


def test_a_fork_has_the_settings_before_its_step_still_ahead_and_no_later_ones(tmp_path):
    commands = {3: lambda control: control.set(lr=0.3), 5: lambda control: control.set(lr=0.5)}
    with outside(tmp_path / "a", commands) as then:
        rates_used(tmp_path / "a", "cosine", then)
    assert fork(tmp_path / "a", tmp_path / "b", 6) == 2
    assert rates_used(tmp_path / "b", "cosine")[1] == dict.fromkeys(range(4, 12), 0.3)
    with pytest.raises(FileExistsError, match="not empty"):
        fork(tmp_path / "a", tmp_path / "b", 6)
    with pytest.raises(ValueError, match=r"no checkpoint at or before step 1 \(it has: 2, 12\)"):
        fork(tmp_path / "a", tmp_path / "c", 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_a_fork_has_the_named_snapshots_that_were_taken_before_it(tmp_path):
    def snapshots(run, step):
        if step.index in (2, 8):
            run.snapshot("best" if step.index == 2 else "late")

    train(tmp_path / "a", snapshots, checkpoint="6 steps")
    assert fork(tmp_path / "a", tmp_path / "b", 7) == 6
    saved = Control(tmp_path / "b").checkpoints()
    assert [(each.step, each.name) for each in saved] == [(6, None), (3, "best")]
    assert paceline.load(tmp_path / "b", {}, at="best") == 3


def test_questions_are_answered_and_leave_no_trace_in_the_run(tmp_path):
    plan, found = make_plan(), {}

    def ask(control):
        control.skip(steps=[6])
        found.update({step: control._ask("samples", {"step": step}) for step in (0, 6)})
        found["plan"] = control._ask("preview", {"steps": 7})
        with pytest.raises(ValueError, match="there is no step 999"):
            control._ask("samples", {"step": 999})

    seen = {}
    with outside(tmp_path, {4: ask}) as then, Run(tmp_path, plan, {}, progress=False) as run:
        for step in run:
            seen[step.index] = step.indices.tolist()
            then(run, step)
    for step in (0, 6):
        assert (found[step]["sources"], found[step]["skipped"]) == ([["", seen[step]]], step == 6)
    assert sum(row["epochs"] * row["steps"] for row in found["plan"]["epochs"]) == 7
    assert len(seen) == plan.total_steps
    events = [entry["event"] for entry in Control(tmp_path).journal()]
    assert events == ["start", "pause", "skip", "resume", "finished"]


def test_a_stream_says_that_it_has_no_indices_and_trains_on(tmp_path):
    def ask(control):
        with pytest.raises(ValueError, match="a stream has no indices"):
            control._ask("samples", {"step": 0})
        assert "4 steps" in control._ask("preview", {"steps": 4})["text"]

    plan = Plan(Stream(lambda epoch: range(6)), batch_size=1)
    with outside(tmp_path, {1: ask}) as then, Run(tmp_path, plan, {}, progress=False) as run:
        assert [(then(run, step), int(step.batch))[1] for step in run] == list(range(6))
