"""Commands to a run that is not live, and what the folder says is still ahead."""

import time
from dataclasses import dataclass

import pytest
import torch
from support.training import Crash, crash, files_in, on_step, send, train

from paceline import (
    Control,
    InOrder,
    Mix,
    Plan,
    PlanChanged,
    Run,
    Stream,
    TokenBudget,
    Weighted,
    load_plan,
)
from paceline.run.between_steps import _POLL
from paceline.store import branch
from paceline.store.steering import events


def counting(**options):
    return Plan(torch.arange(60), **dict(batch_size=6, epochs=2, sampler=InOrder()) | options)


def sizes(path, steps=10**6, plan=None, then=lambda run, step: None):
    """Train on, and return the size of each batch."""
    seen = []
    with Run(path, plan or counting(), {}, checkpoint="2 steps", keep=None) as run:
        for step in run.take(steps):
            seen.append(len(step.batch))
            then(run, step)
    return seen


def test_a_rate_that_is_set_while_the_run_is_down_equals_one_set_while_it_ran(tmp_path):
    expected = train(tmp_path / "live", on_step(3, lambda run: run.set(lr=0.5)))
    train(tmp_path / "down", steps=4)
    assert Control(tmp_path / "down").set(lr=0.5) == 4
    assert Control(tmp_path / "down").status().settings == {"optimizer.lr": 0.5}
    assert train(tmp_path / "down")[1] == expected[1]


def test_a_fork_takes_settings_and_changes_before_its_script_has_started(tmp_path):
    train(tmp_path / "a", lambda run, step: run.knob("noise", 0.1), checkpoint="4 steps")
    branch.fork(tmp_path / "a", tmp_path / "b", 4)
    control = Control(tmp_path / "b")
    assert control.set(lr=0.5, noise=1) == control.replan(steps=9) == 4
    assert (control.status().status, control.status().total_steps) == ("new", 9)
    with pytest.warns(match="schedul"):
        rows = train(tmp_path / "b", lambda run, step: run.log(noise=run.knob("noise", 0.1)))[1]
    assert [(row["lr"], row["noise"]) for row in rows[4:]] == [(0.5, 1.0)] * 5


def test_a_finished_run_can_be_made_longer(tmp_path):
    sizes(tmp_path)
    assert Control(tmp_path).replan(epochs=3, batch_size=20) == 20
    status = Control(tmp_path).status()
    assert (status.status, status.total_steps) == ("stopped", 23)
    assert sizes(tmp_path) == [20] * 3


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        ("set", dict(lr=-1), "not negative"),
        ("set", dict(rl=1), "not a setting"),
        ("set", dict(url="https://me:hunter2@host/x"), "password or token"),
        ("replan", dict(steps=3), "would alter step 3"),
        ("replan", dict(batch_size=0), "at least 1"),
        ("replan", dict(weights={"code": 1}), "no source"),
        ("replan", dict(sampler=Weighted([1, 2], indices=[0, 30])), "has 30 samples"),
        ("skip", dict(steps=[12]), "no step 12"),
        ("rewind", dict(step=3), "no checkpoint"),
        ("rewind", dict(step=5, exact=True, skip_steps=[6]), "no checkpoint at step 5"),
        ("rewind", dict(step=4, skip_steps=[99]), "no step 99"),
    ],
)
def test_a_command_that_is_refused_changes_nothing(tmp_path, command, arguments, message):
    train(tmp_path, steps=4)
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match=message):
        getattr(Control(tmp_path), command)(**arguments)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    "make",
    [
        lambda: Plan(Stream(lambda epoch: range(12)), batch_size=3, epochs=2),
        lambda: Plan(torch.arange(12), sampler=TokenBudget([1] * 12, 3), epochs=2),
    ],
)
def test_where_only_the_script_can_count_the_total_is_unknown_until_it_starts(tmp_path, make):
    sizes(tmp_path, 2, make())
    Control(tmp_path).replan(epochs=3)
    assert Control(tmp_path).status().total_steps is None
    assert sizes(tmp_path, plan=make()) == [3] * 10


def test_the_weights_of_a_mix_can_be_changed_while_the_run_is_down(tmp_path):
    def plan():
        return Plan(Mix({"a": torch.zeros(20), "b": torch.ones(20)}), batch_size=4)

    sizes(tmp_path, 2, plan())
    Control(tmp_path).replan(weights={"a": 0})
    seen = []
    sizes(tmp_path, plan=plan(), then=lambda run, step: seen.extend(step.batch.tolist()))
    assert seen == [1.0] * 32


@pytest.mark.parametrize("is_live", [True, False])
def test_after_a_rewind_the_status_and_a_preview_show_what_is_ahead(tmp_path, is_live):
    control = Control(tmp_path)
    sizes(tmp_path, 6, then=lambda run, step: run.knob("noise", 0.1))
    control.replan(steps=15)
    control.set(noise=5)
    control.rewind(2)
    if is_live:
        with Run(tmp_path, counting(), {}) as run:
            answer = send(run, "preview", batch_size=12)
            list(run.take(0))
            status, preview = control.status(), answer()["found"]
    else:
        status, preview = control.status(), control._preview(batch_size=12)
    assert (status.next_step, status.total_steps, status.settings) == (2, 15, {})
    assert status.ahead == [
        {"step": 6, "event": "set", "values": {"noise": 5.0}},
        {"step": 6, "event": "replan", "values": {"end": {"steps": 15}}},
    ]
    assert sum(row["epochs"] * row["steps"] for row in control.epochs()) == 15
    assert sum(row["epochs"] * row["steps"] for row in preview["epochs"]) == 15
    control.set(noise=None)
    assert [each["event"] for each in control.status().ahead] == ["replan"]


def test_a_stale_preview_cannot_be_confirmed(tmp_path):
    sizes(tmp_path, 2)
    control = Control(tmp_path)
    revision = control._preview(batch_size=2)["revision"]
    control.replan(epochs=1)
    with pytest.raises(ValueError, match="preview it again"):
        control._replan({"batch_size": 2}, revision)
    assert control._replan({"batch_size": 2}, control._preview(batch_size=2)["revision"]) == 2


def test_a_run_that_is_down_goes_back_to_step_0_without_a_checkpoint(tmp_path):
    train(tmp_path, lambda run, step: run.show(note="first"), steps=4)
    assert Control(tmp_path).rewind(0, skip_steps=[1]) == 0
    assert Control(tmp_path).metrics() == Control(tmp_path).checkpoints() == []
    assert (tmp_path / "shown.jsonl").read_text() == ""
    assert (tmp_path / "abandoned/1-from-step-0/checkpoints/step-000004").is_dir()
    expected = train(None, on_step(0, lambda run: run.skip(steps=[1])))
    assert train(tmp_path)[1] == expected[1]


def test_load_plan_gives_the_batches_that_a_run_has_had_and_writes_nothing(tmp_path):
    seen = []

    def then(run, step):
        seen.append(step.batch.tolist())
        if step.index in (0, 4):  # the second after the last checkpoint
            run.replan(batch_size=step.index + 3)
            run.skip(samples=[20])
        if step.index == 6:
            crash(run)

    with pytest.raises(Crash), Run(tmp_path, counting(), {}, checkpoint="4 steps") as run:
        for step in run:
            then(run, step)
    before, plan = files_in(tmp_path), load_plan(tmp_path, counting())
    assert [plan.batch(step).tolist() for step in range(7)] == seen
    assert files_in(tmp_path) == before
    with pytest.raises(PlanChanged, match="seed was 0"):
        load_plan(tmp_path, counting(seed=1))


def test_a_new_command_needs_only_its_event(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "_KINDS", dict(events._KINDS))

    @dataclass(frozen=True, kw_only=True)
    class Mute(events.Command, event="mute"):
        knob: str
        works_offline = lasts = True

        def folded(self, steering):
            return steering.with_settings({self.knob: 0})

    def heard(steps, then=lambda run, step: None):
        knobs = []
        sizes(
            tmp_path,
            steps,
            then=lambda run, step: (
                knobs.append((run.knob("a", 1), run.knob("b", 1))) or then(run, step)
            ),
        )
        return knobs

    assert heard(
        2, lambda run, step: step.index or (send(run, "mute", knob="a"), time.sleep(_POLL))
    ) == [(1, 1), (0, 1)]
    assert Control(tmp_path)._send("mute", {"knob": "b"}) == 2
    assert heard(1) == [(0, 0)]
