"""A kill, one EIO and a lasting ENOSPC at each file operation of a steered and forked run."""

import errno
import itertools
import os
import shutil
import signal
import sys
import traceback
import warnings
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import pytest
from support.processes import started
from support.training import send

import paceline
from paceline import Control, KeepBest, Plan, Run, Weighted
from paceline.store import environment, files
from paceline.store.branch import fork

READING = {"os.listdir", "os.scandir"}
NEEDING_ROOM = {"open", "os.mkdir", "os.fsync", "shutil.copyfile"}
EVENTS = READING | NEEDING_ROOM | {"os.rename", "os.remove", "os.rmdir", "os.truncate"}
SCORES = [5, 4, 1, 3, 0.5, 2]


class Faults:
    """Python's audit events show each open (and so each read and write), rename and removal."""

    def __init__(self, root):
        self.root, self.kind, self.has_struck = str(root), None, False
        sys.addaudithook(self.audit)
        os.fsync = lambda descriptor: self.audit("os.fsync", [self.root])  # and no wait for it

    def arm(self, kind, cut):
        self.kind, self.left, self.has_struck = kind, itertools.count(cut, -1), False
        self.readers = set()

    @contextmanager
    def held_off(self):
        kind, self.kind = self.kind, None
        yield
        self.kind = kind

    def audit(self, event, arguments):
        if self.kind is None or event not in EVENTS or isinstance(arguments[0], int):
            return
        if not os.fspath(arguments[0]).startswith(self.root):
            return
        reads = event in READING or (
            event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        )
        if (self.kind == "kill" and reads) or (
            self.kind == "ENOSPC" and (reads or event not in NEEDING_ROOM)
        ):
            return
        if reads:  # most are repeats, so each fails only once for the calls that lead to it
            calls = itertools.islice(traceback.walk_stack(sys._getframe()), 12)
            if (reader := tuple((f.f_code, line) for f, line in calls)) in self.readers:
                return
            self.readers.add(reader)
        left = next(self.left)
        if left == 0 or (left < 0 and self.kind == "ENOSPC"):
            self.has_struck = True
            if self.kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(number := getattr(errno, self.kind), os.strerror(number))


def script(path, steps=99, steer=lambda run, step: None, entered=lambda: None):
    mine = {"total": 0}
    plan = Plan(range(70), batch_size=24, epochs=2)
    with Run(path, plan, {"mine": mine}, checkpoint="3 steps", keep=1, progress=False) as run:
        entered()
        for step in run.take(steps):
            mine["total"] = mine["total"] * 7 + int(step.batch.sum()) * run.knob("gain", 1)
            run.log(total=mine["total"], score=SCORES[step.index])
            run.check(KeepBest("score", mode="min"))
            if step.index == 2:
                run.replan(sampler=Weighted(np.arange(70.0)))
            steer(run, step)


def outcome(path):
    """The last state and the best, the metrics and their CSV."""
    states = {at: {} for at in (None, "best")}
    steps = [paceline.load(path, {"mine": state}, at) for at, state in states.items()]
    return steps, states, Control(path).metrics(), (path / "metrics.csv").read_bytes()


def changes_in(path):
    entries = [e for e in Control(path).journal() if e["event"] in ("set", "rewind")]
    return tuple((entry["event"], entry["step"]) for entry in entries)


def sweep(root, kind):
    """Return the number of places at which the fault was tried."""
    warnings.simplefilter("ignore", UserWarning)
    warnings.simplefilter("error", paceline.NotExact)
    files._WAITS = (0, 60)  # one retry, at once
    for name in ("sources", "imported"):  # they are the same at each of a thousand starts
        setattr(environment, name, cache(getattr(environment, name)))
    faults = Faults(root)
    script(root / "start", 2)

    @cache
    def expected(changes):
        def steer(run, step):
            if ("set", step.index + 1) in changes:
                run.set(gain=3)
            if step.index == 2 and ("rewind", 5) in changes:
                run.skip(samples=[68, 69])

        script(path := root / f"expected {changes}", steer=steer)
        return outcome(path)

    def faulty(path, cut):
        """Return the answer to the command, and whether training reached its end."""
        answers, progress = [], []

        def steer(run, step):
            if step.index == 2 and not answers:
                with faults.held_off():
                    answers.append(send(run, "set", gain=3))
            if step.index == 4 and "rewound" not in progress:
                progress.append("rewound")
                run.skip(samples=[68, 69])
                run.rewind(3)

        faults.arm(kind, cut)
        with suppress(OSError):
            script(path, steer=steer, entered=lambda: progress.append("entered"))
            progress.append("ended")
            if not faults.has_struck:
                fork(path, path.with_suffix(".fork"), 6)
        faults.kind = None
        return answers[0]() if answers else {}, progress

    assert expected((("rewind", 5),)) != expected(())
    for cut in range(10_000):
        path = shutil.copytree(root / "start", root / str(cut))
        if kind == "kill":
            if not (child := os.fork()):
                faulty(path, cut)
                os._exit(0)
            faults.has_struck = os.waitpid(child, 0)[1] == signal.SIGKILL
        else:
            answer, progress = faulty(path, cut)
            assert kind != "EIO" or "ended" in progress or "entered" not in progress, cut
            assert ("step" in answer) == (
                ("set", answer.get("step", 3)) in changes_in(path)
            ) or not answer, cut
        if not faults.has_struck:
            return cut
        # Even before any repair, "best" is the best of the steps that the newest checkpoint has.
        saved = paceline.load(path, {})
        is_rewinding = Control(path).journal()[-1]["event"] in ("rewind", "failed")
        assert paceline.load(path, {}, "best") == np.argmin(SCORES[:saved]) + 1 or is_rewinding, cut
        for each in (path, *root.glob(f"{cut}.fork")):
            script(each)
            assert outcome(each) == expected(changes_in(path)), cut
            assert not [left for left in each.glob("*/.*") if left.is_dir()], cut
    raise AssertionError("the fault keeps striking")


@pytest.mark.parametrize("kind", ["kill", "EIO", "ENOSPC"])
def test_a_fault_at_any_file_operation_loses_nothing(tmp_path, kind):
    with started(lambda: sweep(tmp_path, kind)) as child:
        assert child.result() > 100
