"""`KeepBest(k=)`, whose snapshots change their names as better ones come."""

import math
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import paceline
from paceline import Control, KeepBest, Plan, Run
from paceline.store import branch

VALUES = [5, 3, 4, 9, 1, 3, 2, 7]


def train(path, values=VALUES, steps=99, then=None, mirror=None, **rule):
    state = {"at": {}}
    plan = Plan(torch.arange(len(values)), batch_size=1)
    with Run(path, plan, state, checkpoint="2 steps", keep=None, mirror=mirror) as run:
        for step in run.take(steps):
            state["at"]["step"] = step.index
            run.log(error=values[step.index])
            for _ in range(2):
                run.check(KeepBest(**{"metric": "error", "mode": "min", "k": 3} | rule))
            if then:
                then(run, step)


def kept(path):
    """The step whose state each snapshot holds. The links must lead to the same."""
    found = {}
    for name in sorted(each.name for each in Control(path).checkpoints() if each.name):
        paceline.load(path, state := {"at": {}}, at=name)
        found[name] = state["at"]["step"]
        assert torch.load(path / "snapshots" / name / "state.pt")["at"] == state["at"]
    return found


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from([1, 2, 3, 4, math.nan]), min_size=2, max_size=8),
    st.integers(2, 4),
    st.sampled_from(["min", "max"]),
    st.integers(1, 7),
)
def test_the_k_best_are_kept_in_order_across_a_resume(tmp_path_factory, values, k, mode, stop):
    path = tmp_path_factory.mktemp("run")
    for steps in (stop, 99):
        train(path, values, steps, k=k, mode=mode)
    finite = [step for step, value in enumerate(values) if value == value]
    best = sorted(finite, key=lambda step: values[step] * (1 if mode == "min" else -1))[:k]
    assert kept(path) == dict(zip(["best", "best-2", "best-3", "best-4"], best, strict=False))


def test_a_fork_and_a_rewind_have_the_ranking_of_their_time(tmp_path):
    train(run := tmp_path / "run")
    last, then = {"best": 4, "best-2": 6, "best-3": 1}, {"best": 1, "best-2": 2, "best-3": 0}
    assert kept(run) == last
    branch.fork(run, fork := tmp_path / "fork", 4)
    Control(run).rewind(4)
    assert kept(fork) == kept(run) == then
    train(fork), train(run)
    assert kept(fork) == kept(run) == last


def test_the_ranking_comes_back_from_a_mirror_and_from_a_copy_that_followed_the_links(tmp_path):
    train(run := tmp_path / "run", steps=5, mirror=(url := (tmp_path / "mirror").as_uri()))
    shutil.copytree(run, copy := tmp_path / "copy")
    shutil.rmtree(run)
    train(run, mirror=url), train(copy)
    assert kept(run) == kept(copy) == {"best": 4, "best-2": 6, "best-3": 1}


def test_the_newer_of_a_snapshot_and_a_rank_has_the_name(tmp_path):
    train(tmp_path / "a", steps=2, name="other", then=lambda run, step: run.snapshot("best"))
    train(tmp_path / "a")
    assert kept(tmp_path / "a").items() >= {"best": 4, "best-2": 6, "best-3": 5}.items()
    train(tmp_path / "b", then=lambda run, step: step.index == 7 and run.snapshot("best-3"))
    assert kept(tmp_path / "b").items() >= {"best": 4, "best-3": 7}.items()


def test_k_can_change_on_a_resume_but_not_from_one(tmp_path):
    train(tmp_path / "a", steps=3, k=2)
    train(tmp_path / "a", k=3)
    assert kept(tmp_path / "a") == {"best": 4, "best-2": 6, "best-3": 1}
    train(tmp_path / "b", steps=3, k=1)
    with pytest.raises(ValueError, match="has kept only one 'best' so far"):
        train(tmp_path / "b")
    assert kept(tmp_path / "b") == {"best": 1}


@pytest.mark.parametrize("k", [0, 1.5, "3"])
def test_k_is_a_count(k):
    with pytest.raises((TypeError, ValueError), match="k is"):
        KeepBest("loss", k=k)
