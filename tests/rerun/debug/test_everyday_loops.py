"""Loops as people write them: with totals and counters outside the state, guards and own files."""

from pathlib import Path

import pytest
from support.planted import STEP, A
from support.reruns import Forked

from paceline import Control

LOOP = """
import math, sys, time
def train():
    total = 0.0
    for count, step in enumerate(run, 1):
        loss = loss_of(step.batch)
        {before}
        loss.backward()
        if {updates}:
            optimizer.step(), optimizer.zero_grad()
            total += loss.item()
            {after}
"""
NAN, UNSAVED = "x[A, 0, 3, 4] = nan\n", "options['checkpoint'] = None\n"


def loop(before="", after="run.log(loss=loss)", updates="True"):
    return LOOP.format(before=before, after=after, updates=updates)


FOUND = {
    "a running mean beside": loop(after="run.log(avg_loss=total / count, batch_loss=loss)"),
    "only a running mean": UNSAVED + loop(after="run.log(loss=total / count)"),
    "another name, and a time": loop(after="run.log(nll=loss, now=time.time())"),
    "gradient accumulation": loop(updates="step.index % 5 == 4"),
    "sys.exit": loop(before="if math.isnan(loss.item()): sys.exit(1)"),
    "a break": loop(after="run.log(loss=loss)\n            if loss.isnan(): break"),
    "a limit on the count": UNSAVED + loop(before="if count == 18: break"),
}


@pytest.mark.parametrize("name", FOUND)
def test_the_sample_is_found(planted, name):
    planted(NAN + FOUND[name])
    report = Forked().debug()
    assert (report["step"], report["samples"], report["origin"]["phase"]) == (STEP, [A], "batch")


def test_a_break_before_the_loss_is_logged_leads_to_its_step(planted):
    planted(NAN + loop(before="if loss.isnan(): break"))
    assert Forked().debug()["next"] == [f"paceline debug run --step {STEP}"]
    assert Forked().debug(range(STEP, STEP + 1))["samples"] == [A]


def test_a_break_at_a_sound_step_is_no_fault(planted):
    planted(loop(before="if step.index == STEP: break"))
    report = Forked().debug(range(STEP, STEP + 1))
    assert (report["repeats"], report["problem"], report["samples"]) == (True, None, [])


def test_no_sample_is_blamed_for_a_fault_of_a_counter(planted):
    planted(UNSAVED + loop(before="1 / (count - 14)"))
    report = Forked().debug()
    assert (report["step"], report["samples"], report["blame"]) == (STEP, [], "unsteady")


def test_what_is_logged_after_a_take_is_in_the_report(planted):
    planted("""
        def train():
            while run.status == "running":
                for step in run.take(5):
                    update(step)
                run.log(val_loss=nan if run.next_step == 15 else 1.0)
    """)
    report = Forked().debug()
    assert report["repeats"] and report["headline"].startswith("val_loss is NaN at step 14")


def test_the_scripts_own_files_in_the_folder_outlast_the_rerun(planted):
    planted(NAN + loop(after="run.log(loss=loss), torch.save(count, 'run/last.pt')"))
    before = Path("run/last.pt").read_bytes()
    assert Forked().debug()["samples"] == [A] and Control("run").status().status == "finished"
    assert Path("run/last.pt").read_bytes() == before
    assert Path("run/debug/written/last.pt").read_bytes() != before
