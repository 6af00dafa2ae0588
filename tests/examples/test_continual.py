import numpy as np
import pytest
import torch
from continual import forgetting, summary
from PIL import Image

SMALL = ("--epochs-per-task", 6)  # more than usual, for there are fewer samples
EVERYTHING = (*SMALL, "--replay", 50, "--reset-optimizer")


@pytest.fixture(scope="module")
def plain(example, fashion):
    return example("continual", fashion, *SMALL)


@pytest.fixture(scope="module")
def replayed(example, fashion):
    return example("continual", fashion, *EVERYTHING)


def test_without_replay_only_the_last_task_is_remembered(plain):
    assert plain.rows[-1]["current_task"] > 0.8
    assert plain.printed("test accuracy") < 0.25
    assert plain.printed("forgetting") > 0.5


def test_replay_keeps_the_earlier_tasks(replayed):
    assert replayed.printed("test accuracy") > 0.55
    assert replayed.printed("forgetting") < 0.3


def test_with_a_head_for_each_task_the_first_task_is_still_known(example, fashion):
    outcome = example("continual", fashion, "--incremental", "task")
    assert outcome.rows[-1]["first_task"] > 0.7
    assert outcome.printed("test accuracy") > 0.8


def test_a_reset_restarts_the_optimizer_but_not_the_schedule(replayed):
    last_task = [row for row in replayed.rows if row["task"] == 4]
    assert replayed.state["optimizer"]["state"][0]["step"] == len(last_task)
    rates = torch.tensor([row["lr"] for row in replayed.rows])
    assert (rates.diff() < 0).all()
    assert rates[-1] == pytest.approx(1e-4, rel=0.01)


def test_a_run_resumed_in_mid_task_equals_the_unbroken_one(example, fashion, replayed):
    inside_task_2 = next(row["step"] for row in replayed.rows if row["epoch"] == 14)
    resumed = example("continual", fashion, *EVERYTHING, crash_at=inside_task_2 + 1)
    resumed.assert_equals(replayed)


def test_a_growing_head_and_a_teacher_resume_exactly(example, fashion):
    options = ("--epochs-per-task", 1, "--replay", 50, "--grow-head", "--distill")
    unbroken = example("continual", fashion, *options)
    assert [len(unbroken.state[name]["7.bias"]) for name in ("teacher", "model")] == [8, 10]
    in_task_3 = next(row["step"] for row in unbroken.rows if row["task"] == 3) + 1
    example("continual", fashion, *options, crash_at=in_task_3).assert_equals(unbroken)


def test_the_matrix_is_drawn(plain):
    with Image.open(plain.folder / "matrix.png") as picture:
        assert picture.size == (400, 400)


def test_forgetting_is_measured_from_the_best_score_since_a_task_was_learnt():
    matrix = np.array([[0.8, 1.0, 0.0], [0.9, 0.7, 0.0], [0.5, 0.6, 1.0]])
    assert forgetting(matrix) == pytest.approx((0.4 + 0.1) / 2)


def test_visited_tasks_leave_out_those_still_to_come():
    views = {"current_task": 1.0, "first_task": 0.5, "visited_tasks": 0.75, "all_tasks": 0.5}
    assert summary([0.5, 1.0, 0.0], task=1) == views
