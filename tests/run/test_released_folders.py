"""Folders that releases wrote, with what the format has gained since its first fixtures."""

import json
import shutil
from functools import partial

import pytest
from support import TESTS
from support.formats import experiment_run, format_3_run, two_ranks_run
from support.processes import on_ranks
from support.training import files_in

import paceline
from paceline import Control
from paceline.cli.main import main
from paceline.store import media_log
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
    notes = [each["text"] for each in media_log.read(Folder(path)) if "text" in each]
    assert best() == [5, 2] and notes == ["5", "1", "0", "3", "4", "2"]
    assert len(media_log.images(Folder(path), 1)) == 1


@pytest.mark.filterwarnings("ignore::paceline.NotExact")  # of another CPU or torch
def test_a_folder_of_format_3_resumes_with_what_was_changed_while_it_was_down(tmp_path):
    path = shutil.copytree(TESTS / "fixtures/format-3", tmp_path / "run")
    expected = json.loads((TESTS / "fixtures/format-3-expected.json").read_text())
    assert Control(path).provenance()[0]["command"] == ["python", "train.py"]
    assert format_3_run(path, 99) == (expected["order"], expected["seen"], expected["history"])


@pytest.mark.parametrize("name", ["format-1", "format-2", "experiment-0.2", "format-3"])
def test_looking_at_a_folder_never_changes_it(tmp_path, name):
    path = shutil.copytree(TESTS / "fixtures" / name, tmp_path / "run")
    before = files_in(path)
    for line in ("status RUN", "export RUN", "diff RUN RUN", f"replay RUN {tmp_path / 'new'}"):
        main([word.replace("RUN", str(path)) for word in line.split()])
    assert paceline.load(path, {}) == Control(path).checkpoints()[0].step
    assert files_in(path) == before
