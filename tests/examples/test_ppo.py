from pathlib import Path

import pytest
from support.reruns import Forked

from paceline.rerun.verify.check import verify

pytest.importorskip("gymnasium")

SCRIPT = Path(__file__).parents[2] / "examples" / "ppo.py"


@pytest.fixture(scope="module")
def unbroken(example):
    return example("ppo", "--steps", 7)


def test_it_learns(unbroken):
    assert unbroken.rows[0]["score"] < 30 and unbroken.printed("score") > 50


def test_a_run_that_resumes_in_mid_episode_equals_the_unbroken_one(example, unbroken):
    example("ppo", "--steps", 7, crash_at=5).assert_equals(unbroken)


def test_it_passes_verify(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert verify(Forked(words=(str(SCRIPT),)), 2)
