"""The recipes of docs/integrations.md, taken from the page and pressed harder than it does."""

import re
from contextlib import chdir, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from paceline import Run

PAGE = Path(__file__).parents[2] / "docs" / "integrations.md"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    names = {}
    with chdir(tmp_path_factory.mktemp("page")):
        for block in re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL):
            exec(block, names)
    return SimpleNamespace(**names)


def test_the_sqlite_sink_holds_each_step_once_after_a_failure(page, tmp_path):
    sink = page.SQLiteSink(tmp_path / "metrics.db")
    for attempt, rows in ((1, 13), (2, 17)):
        run = Run(tmp_path / "run", page.plan, {}, checkpoint="10 steps", sinks=[sink])
        with suppress(KeyError), run:
            for step in run:
                if (attempt, step.index) == (1, 13):
                    raise KeyError
                run.log(attempt=attempt)
        held = sink.database.execute("SELECT step, value FROM metrics WHERE name = 'attempt'")
        assert held.fetchall() == [(step, 1 if step < 10 else attempt) for step in range(rows)]


def test_ignite_resumes_exactly_after_every_step(page, tmp_path):
    whole, _ = page.train_with_ignite(tmp_path / "whole.pt")
    ends = []
    for stop_at in range(1, 19):  # the last finds the run finished
        weight, epoch_ends = page.train_with_ignite(tmp_path / "parts.pt", stop_at)
        ends += epoch_ends
    assert ends == [10, 15, 17]
    assert torch.equal(weight, whole)


def test_a_language_model_resumes_exactly_after_every_step(page, tmp_path):
    whole = page.train_language_model(tmp_path / "whole", 6)
    for _ in range(6):
        resumed = page.train_language_model(tmp_path / "parts", 1)
    assert all(map(torch.equal, whole.parameters(), resumed.parameters()))


def test_token_weights_give_a_language_model_the_gradient_of_the_whole_batch(page):
    model = page.train_language_model(None, 0).eval()
    parameters = list(model.parameters())
    expected = torch.autograd.grad(model(**page.text_plan.batch(0)).loss, parameters)
    with Run(None, page.text_plan, {}, microbatch_size=2, weigh=page.predicted_tokens) as run:
        for step in run.take(1):
            loss = sum(model(**batch).loss * weight for batch, weight in step.microbatches)
    torch.testing.assert_close(torch.autograd.grad(loss, parameters), expected)
