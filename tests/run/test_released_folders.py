"""Folders that releases wrote, with what the format has gained since its first fixtures."""

import shutil
from functools import partial

import pytest
from support import TESTS
from support.formats import experiment_run, two_ranks_run
from support.processes import on_ranks

import paceline
from paceline import Control
from paceline.store import shown
from paceline.store.folder import Folder


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_each_rank_gets_its_own_state_back(tmp_path, release):
    path = shutil.copytree(TESTS / f"fixtures/two-ranks-{release}", tmp_path / "run")
    assert on_ranks(2, partial(two_ranks_run, path, 9)) == [
        [6, 1, 3, 11, 8, 10],
        [5, 0, 7, 4, 2, 9],
    ]


def test_an_experiment_has_its_config_its_ranking_and_what_it_showed(tmp_path):
    def best():
        return [paceline.load(path, {}, at=name) for name in ("best", "best-2")]

    path = shutil.copytree(TESTS / "fixtures/experiment-0.2", tmp_path / "run")
    assert best() == [2, 3] and Control(path).config() == {"lr": 0.1}
    experiment_run(path, 9)
    notes = [each["text"] for each in shown.read(Folder(path)) if "text" in each]
    assert best() == [5, 2] and notes == ["5", "1", "0", "3", "4", "2"]
    assert len(shown.images(Folder(path), 1)) == 1
