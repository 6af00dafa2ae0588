"""Every step ends with one exchange, so what one rank knows alone lands in that step."""

import signal
import time
from itertools import pairwise

import pytest
import torch
from support import until
from support.processes import on_ranks

from paceline import Control, InOrder, Plan, Run
from paceline.distributed.ranks import Ranks


def plan(samples=20):
    return Plan(torch.arange(float(samples)), batch_size=2, sampler=InOrder())


def test_a_request_or_a_signal_of_one_rank_lands_in_its_own_step(tmp_path):
    def ends(rank):
        with (runs := [Run(tmp_path / "stopped", plan(), {})])[0] as run:
            for step in run:
                if (step.index, rank) == (3, 1):
                    runs[0].stop()  # however the loop comes by the run
        with pytest.raises(SystemExit), Run(tmp_path / "preempted", plan(), {}) as preempted:
            for step in preempted:
                if (step.index, rank) == (4, 1):
                    signal.raise_signal(signal.SIGTERM)
        return run.next_step, preempted.next_step

    assert on_ranks(2, ends) == [(4, 5)] * 2


def test_a_plain_step_has_one_exchange(monkeypatch):
    def exchanges(rank):
        calls, gather = [], Ranks.gather
        monkeypatch.setattr(Ranks, "gather", lambda *given: calls.append(1) or gather(*given))
        monkeypatch.setattr("paceline.run.between_steps._REPORT", 1e9)
        with Run(None, plan(), {}) as run:
            counts = [run.log(rank=rank) or len(calls) for _ in run]
        return [after - before for before, after in pairwise(counts)]

    assert on_ranks(2, exchanges) == [[1] * 9] * 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_rows_of_quick_steps_reach_the_folder_during_a_long_one(tmp_path, ranks):
    def loop(rank):
        with Run(tmp_path, plan(100), {}) as run:
            for step in run:
                run.log(rank=rank)
                time.sleep(0.001)
                if step.index == 27:
                    until(lambda: Control(tmp_path).status().next_step == 27)
                    rows = Control(tmp_path).metrics()
        return rows

    expected = [{"step": step, "epoch": 0, "rank": (ranks - 1) / 2} for step in range(27)]
    assert (on_ranks(2, loop) if ranks == 2 else [loop(0)]) == [expected] * ranks
