import pytest
import torch

from paceline import Control, Plan, Run
from paceline.dashboard.caches import MetricsCache

PLAN = Plan(torch.arange(10), batch_size=1)


def logged(cache):
    return {
        name: dict(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))
        for name, curve in cache.curves().items()
    }


def test_curves_equal_the_rows_however_their_names_come_and_go(tmp_path, record):
    def row(step):
        every = {"loss": 1, "val": 7, "late": 2999}
        return {name: step / 3 for name, gap in every.items() if step % gap == gap - 1}

    control = Control(record(tmp_path, row, samples=4000, batch_size=1, epochs=1))
    assert logged(MetricsCache(control)) == {
        name: {row["step"]: row[name] for row in control.metrics() if name in row}
        for name in ("loss", "val", "late")
    }


def test_only_new_rows_and_the_last_one_are_read_again(tmp_path, monkeypatch):
    control, asked = Control(tmp_path), []
    cache, read = MetricsCache(control), control.columns

    def recording_read(since):
        asked.append(since)
        return read(since)

    monkeypatch.setattr(control, "columns", recording_read)
    with Run(tmp_path, PLAN, {}) as run:
        for step in run.take(3):
            run.log(loss=step.index)
        assert logged(cache) == {"loss": {0: 0, 1: 1, 2: 2}}
        run.log(loss=7, score=8)
        for step in run.take(1):
            run.log(loss=step.index)
        assert logged(cache) == {"loss": {0: 0, 1: 1, 2: 7, 3: 3}, "score": {2: 8}}
    assert asked == [0, 2]


def test_rows_that_a_resume_took_back_are_forgotten(tmp_path):
    cache = MetricsCache(Control(tmp_path))
    with pytest.raises(KeyError), Run(tmp_path, PLAN, {}, checkpoint="4 steps") as run:
        for _ in run.take(7):
            run.log(loss=1)
        assert len(logged(cache)["loss"]) == 7
        for _ in run:
            raise KeyError
    with Run(tmp_path, PLAN, {}) as run:
        for _ in run:
            run.log(loss=2)
    assert list(logged(cache)["loss"].values()) == [1] * 4 + [2] * 6
