import io
import sys

import pytest
import torch

from paceline import Plan, Run
from paceline.data.plan.plan import feed_of
from paceline.run.reporting.progress import Forecast


def shown(monkeypatch, terminal, **options):
    class Screen(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr(sys, "stderr", Screen())
    with Run(None, Plan(torch.arange(6), batch_size=2), {}, **options) as run:
        assert "\r" not in sys.stderr.getvalue()  # no bar yet for the script's prints to run into
        for _ in run:
            run.log(**{"a\x1b[2J": 0.5})
    return sys.stderr.getvalue()


def test_a_terminal_gets_a_bar_a_file_gets_plain_lines_and_names_stay_text(monkeypatch):
    bar, lines = shown(monkeypatch, True), shown(monkeypatch, False)
    assert "\r100%|" in bar and "\r" not in lines
    assert lines.splitlines()[-1].startswith("step 3/3  epoch 0")
    assert lines.endswith("a\\x1b[2J=0.5\n") and "\x1b" not in bar
    assert not shown(monkeypatch, True, progress=False)


@pytest.mark.parametrize(("per_step", "per_sample"), [(1, 0), (0, 1), (5, 0.25)])
def test_the_time_to_go_allows_for_the_batch_sizes_still_to_come(per_step, per_sample):
    plan = Plan(range(1024), batch_size=[4, 16, 64, 256], epochs=9)

    def seconds(step):
        return per_step * step + per_sample * plan.samples_before_step(step)

    forecast = Forecast()
    for step in range(0, 301, 10):
        left = forecast.observe(feed_of(plan).timeline, step, seconds(step))
    assert left == pytest.approx(seconds(plan.total_steps) - seconds(300))
