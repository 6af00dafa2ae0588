import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline import Control, Plan, Run
from paceline.store import branch, metrics
from paceline.store.folder import Folder
from paceline.store.metrics import columns
from paceline.store.metrics.log import MetricsLog


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(columns, "_BLOCK", 10)


def listed(found):
    return [(name, list(zip(*column, strict=True))) for name, column in found.items()]


def by_hand(folder, since=0):
    found = {}
    for row in (row for rows in metrics.read(folder.metrics, since) for row in rows):
        for name in list(row)[2:]:
            found.setdefault(name, []).append((row["step"], row[name]))
    return list(found.items())


def recorded(path):
    with Run(path, Plan(torch.arange(20), batch_size=1), {}, checkpoint="4 steps") as run:
        for step in run:
            run.log(loss=1 / (step.index + 1), **{"val\0é": 7} if step.due("3 steps") else {})
    return Folder(path)


WRITES = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 6), st.sampled_from("abc")))


@given(st.lists(st.tuples(st.integers(0, 9), WRITES), max_size=4), st.integers(0, 20))
def test_columns_equal_the_rows_through_any_rewinds_and_additions(
    tmp_path_factory, stretches, since
):
    folder, step, value = Folder(tmp_path_factory.mktemp("run")), 0, 0
    for back, writes in stretches:
        step = max(step - back, 0)
        log = MetricsLog(folder, step)
        for gap, count, name in writes:
            first, value = max(step - 1 + gap, 0), value + 1  # no gap adds to the last row
            steps = range(first, step := first + count)
            log.append([{"step": at, "epoch": 0, name: value} for at in steps])
    assert listed(columns.read(folder, since)) == by_hand(folder, since)


def test_a_run_and_its_fork_are_read_from_their_blocks(tmp_path):
    recorded(tmp_path / "run")
    branch.fork(tmp_path / "run", tmp_path / "fork", 16)
    for folder in (Folder(tmp_path / "run"), Folder(tmp_path / "fork")):
        expected = by_hand(folder)
        folder.metrics.write_text(folder.metrics.read_text().replace(":0.5}", ":0.7}"))
        assert listed(Control(folder.path).columns()) == expected
        shutil.rmtree(folder.columns)
        assert listed(Control(folder.path).columns()) == by_hand(folder) != expected


def test_a_block_that_is_cut_short_or_corrupt_anywhere_changes_nothing(tmp_path):
    folder = recorded(tmp_path)
    expected, block = by_hand(folder), min(folder.columns.iterdir())
    whole = block.read_bytes()
    for at in range(0, len(whole), 7):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            block.write_bytes(data)
            assert listed(columns.read(folder)) == expected


def test_a_cache_that_cannot_be_written_does_not_stop_the_run(tmp_path):
    with Run(tmp_path, Plan(torch.arange(20), batch_size=1), {}) as run:
        (tmp_path / "columns").touch()
        for step in run:
            run.log(loss=step.index)
    assert Control(tmp_path).columns()["loss"][1].tolist() == list(range(20))
