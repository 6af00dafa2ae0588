"""Random sequences of steps, kills, commands, snapshots and forks, against a model of the run.

A kill is a copy of the live folder, from which the next process goes on. At the end, the fold of
the journal must predict the steps that are then made.

To add a command, give it a strategy in `ACTIONS`, and a method of that name in `Driver`.
"""

import shutil
import warnings
import zlib
from contextlib import ExitStack, suppress
from itertools import count

import numpy as np
import pytest
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.datasets import Made, noisy
from support.processes import on_ranks
from support.training import send

import paceline
from paceline import Control, KeepBest, Plan, Run, Weighted
from paceline.store.branch import fork, replay
from paceline.store.control import _as_json
from paceline.store.folder import Folder
from paceline.store.steering.offline import StoredRun

SIZE = 70
KNOBS, STEPS = st.integers(2, 9), st.integers(0, 12)
CHANGES = st.one_of(
    st.fixed_dictionaries({"batch_size": st.integers(5, 30)}),
    st.fixed_dictionaries({"epochs": st.integers(1, 9)}),
    st.fixed_dictionaries({"steps": st.integers(5, 40)}),
    st.fixed_dictionaries({"samples": st.integers(100, 500)}),
    st.fixed_dictionaries({"sampler": st.integers(1, 3)}),
)
ACTIONS = st.one_of(
    st.tuples(st.just("steps"), st.integers(1, 6)),
    st.tuples(st.just("steps"), st.integers(1, 3)),
    st.tuples(st.just("kill")),
    st.tuples(st.just("restart")),
    st.tuples(st.just("snapshot"), st.sampled_from([None, "a"])),
    st.tuples(st.just("set"), KNOBS),
    st.tuples(st.just("replan"), CHANGES),
    st.tuples(st.just("skip"), st.integers(-3, 3), st.lists(st.integers(0, SIZE - 1), max_size=3)),
    st.tuples(st.just("rewind"), st.integers(0, 8)),
    st.tuples(st.just("fork"), st.integers(0, 8)),
    st.tuples(st.just("while_down"), st.just("set"), st.fixed_dictionaries({"knob": KNOBS})),
    st.tuples(st.just("while_down"), st.just("replan"), CHANGES),
    st.tuples(st.just("while_down"), st.just("rewind"), st.fixed_dictionaries({"step": STEPS})),
)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def on_rank_0(action):
    if not dist.is_initialized():
        return action()
    dist.barrier()
    result = [action() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(result)
    return result[0]


def make_plan():
    return Plan(Made(SIZE, noisy), batch_size=9, epochs=4)


def as_sent(change):
    if "sampler" not in change:
        return change
    return {"sampler": _as_json(Weighted(np.arange(1.0, SIZE + 1) ** change["sampler"]))}


def checksum(*values):
    return zlib.crc32(repr(values).encode())


class Model:
    """A run is its finished steps, each a pair (the global batch, the knob), and its saves."""

    def __init__(self):
        self.steps, self.kept, self.best = [], set(), None
        self.again = []  # steps that a kill has taken, and that must come back the same

    def finish(self, record):
        if self.again:
            assert self.again.pop(0) == record
        self.steps.append(record)

    def go_back(self, step, *, repeats):
        self.again = self.steps[step:] + self.again if repeats else []
        del self.steps[step:]
        self.kept = {at for at in self.kept if at <= step}

    def totals(self):
        totals = [0]
        for record in self.steps:
            totals.append(checksum(totals[-1], record))
        return totals


class Driver:
    def __init__(self, root, workers):
        self.folders, self.workers = (root / str(number) for number in count()), workers
        self.model, self.stack = Model(), ExitStack()
        self.enter(next(self.folders))

    def enter(self, path):
        self.mine, plan = {"total": 0}, make_plan()
        options = dict(checkpoint="3 steps", keep=2, progress=False, workers=self.workers)
        self.run = self.stack.enter_context(Run(path, plan, {"mine": self.mine}, **options))
        self.run.knob("knob", 1)

    def steps(self, count):
        for step in self.run.take(count):
            parts = [list(zip(*(column.tolist() for column in step.batch), strict=True))] * 2
            if dist.is_initialized():
                dist.all_gather_object(parts, parts[0] if step.weight else [])
            record = parts[0] + parts[1] * dist.is_initialized(), self.run.knob("knob", 1)
            self.mine["total"] = checksum(self.mine["total"], record)
            self.run.log(total=self.mine["total"])
            self.run.check(KeepBest("total", mode="min"))
            self.model.finish(record)

    def command(self, name, /, **arguments):
        """The step at which it took effect, or None if it was refused."""
        if self.run.status != "running":
            return None
        answers = []
        on_rank_0(lambda: answers.append(send(self.run, name, **arguments)))
        self.steps(0)
        if name == "snapshot":
            on_rank_0(lambda: paceline.load(self.run.path, {}))  # waits for the save
        return on_rank_0(lambda: answers[0]().get("step"))

    def changed(self, at):
        if at is not None:
            assert at == len(self.model.steps)
            self.model.again = []

    def set(self, value):
        self.changed(self.command("set", knob=value))

    def replan(self, change):
        self.changed(self.command("replan", **as_sent(change)))

    def skip(self, ahead, samples):
        step = max(self.run.next_step + ahead, 0)
        self.changed(self.command("skip", steps=[[step, step + 1]], samples=samples))

    def snapshot(self, name):
        if self.command("snapshot", name=name) is not None and name is None:
            self.model.kept.add(len(self.model.steps))

    def rewind(self, back):
        wanted = max(self.run.next_step - back, 0)
        if (at := self.command("rewind", step=wanted)) is not None:
            self.arrive(at, wanted, repeats=False)

    def arrive(self, at, wanted, *, repeats):
        assert max([0, *(step for step in self.model.kept if step <= wanted)]) <= at <= wanted
        self.model.go_back(at, repeats=repeats)

    def restart(self):
        self.stack.close()
        self.enter(self.run.path)

    def kill(self):
        path, reached = next(self.folders), self.run.next_step
        with suppress(FileNotFoundError):
            paceline.load(self.run.path, {})  # a copy is no instant, so let the save end
        on_rank_0(lambda: shutil.copytree(self.run.path, path))
        self.stack.close()
        self.enter(path)
        assert self.run.next_step > reached - 3
        self.arrive(self.run.next_step, reached, repeats=True)

    def fork(self, back):
        path, wanted = next(self.folders), max(self.run.next_step - back, 0)
        self.stack.close()
        if min(each.step for each in Control(self.run.path).checkpoints()) > wanted:
            self.enter(self.run.path)
            return
        at = on_rank_0(lambda: fork(self.run.path, path, wanted))
        self.model.again = []
        del self.model.steps[wanted:]
        self.arrive(at, wanted, repeats=True)
        self.model.kept &= {at}
        self.enter(path)

    def while_down(self, name, arguments):
        def command():
            with suppress(ValueError):
                return getattr(Control(self.run.path), name)(**as_sent(arguments))

        self.stack.close()
        at = on_rank_0(command)
        self.enter(self.run.path)
        if name == "rewind" and at is not None:
            self.arrive(at, arguments["step"], repeats=False)
        else:
            self.changed(at)

    def predicted(self):
        """The indices and the knob of each step that is to come, from the folder alone."""
        self.steps(0)  # brings the status up to date
        with suppress(FileNotFoundError):
            paceline.load(self.run.path, {})  # waits for a save

        def read():
            path, stored = self.run.path, StoredRun(Folder.at(self.run.path))
            plan, steering, steps = paceline.load_plan(path, make_plan()), stored.steering, []
            for step in range(stored.step, plan.total_steps):
                steering = steering.settings_due(step)
                steps.append((plan.indices(step).tolist(), steering.settings.get("knob", 1)))
            timeline = stored.timeline()
            assert timeline is None or timeline.total_steps == plan.total_steps
            assert Control(path).status().total_steps == plan.total_steps
            return stored.step, steps

        return on_rank_0(read)

    def check(self):
        plan, steps = self.run.plan, self.model.steps
        assert (self.run.next_step, self.mine["total"]) == (len(steps), self.model.totals()[-1])
        for step, (batch, _) in list(enumerate(steps))[-4:]:
            assert plan.indices(step).tolist() == [sample[0] for sample in batch]
        assert plan.samples_before_step(len(steps)) == sum(len(batch) for batch, _ in steps)

    def finish(self):
        """Train to the end, and return what the folder then holds."""
        first, predicted = self.predicted()
        self.steps(10**6)
        self.check()
        made = [([sample[0] for sample in batch], knob) for batch, knob in self.model.steps]
        assert made[first:] == predicted
        self.stack.close()
        totals, path = self.model.totals(), self.run.path
        assert self.run.plan.total_steps == len(self.model.steps)
        assert [row["total"] for row in Control(path).metrics()] == totals[1:]
        assert paceline.load(path, {"mine": (best := {})}, "best") == np.argmin(totals[1:]) + 1
        assert best["total"] == min(totals[1:])
        return self.model.steps


def drive(root, actions, workers=0):
    warnings.filterwarnings("ignore", "the sampler given at|the journal's change at")
    driver = Driver(root / "run", workers)
    driver.steps(1)
    for name, *arguments in actions:
        getattr(driver, name)(*arguments)
        driver.check()
    steps = driver.finish()
    on_rank_0(lambda: replay(driver.run.path, root / "replay/0"))
    assert Driver(root / "replay", 0).finish() == steps


@settings(max_examples=25, phases=[Phase.generate])  # shrinking would take minutes
@given(st.lists(ACTIONS, min_size=4, max_size=16))
def test_a_run_follows_its_model_and_equals_its_replay(tmp_path_factory, actions):
    drive(tmp_path_factory.mktemp("model"), actions)


def test_a_fork_from_a_checkpoint_with_a_replan_of_its_own_step_equals_its_replay(tmp_path):
    drive(tmp_path, [("replan", {"batch_size": 22}), ("snapshot", None), ("steps", 1), ("fork", 1)])


@settings(max_examples=3, phases=[Phase.generate])  # shrinking would take minutes
@given(st.lists(ACTIONS, min_size=14, max_size=20))
def test_so_does_one_on_workers(tmp_path_factory, actions):
    drive(tmp_path_factory.mktemp("model"), actions, workers=2)


@settings(max_examples=3, phases=[Phase.generate])  # shrinking would take minutes
@given(st.lists(ACTIONS, min_size=14, max_size=20))
def test_so_does_one_on_two_ranks(tmp_path_factory, actions):
    root = tmp_path_factory.mktemp("model")
    on_ranks(2, lambda rank: drive(root, actions))
