"""The recipes for other libraries, taken from the docs and pressed harder than they are there."""

from contextlib import chdir, suppress
from types import SimpleNamespace

import pytest
import torch
from support import TESTS
from support.docs import blocks

from paceline import Plan, Run

DOCS = TESTS.parent / "docs"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    names = {}
    with chdir(tmp_path_factory.mktemp("page")):
        for block in blocks(DOCS / "integrations.md"):
            exec(block, names)
    return SimpleNamespace(**names)


def test_the_sqlite_sink_holds_each_step_once_after_a_failure(tmp_path):
    (block,) = (block for block in blocks(DOCS / "trackers.md") if "class SQLiteSink" in block)
    plan = Plan(torch.arange(100), batch_size=[10, 20, 50], epochs=3)
    with chdir(tmp_path):
        exec(block, names := {"Run": Run, "plan": plan})
    sink = names["SQLiteSink"](tmp_path / "attempts.db")
    for attempt, rows in ((1, 13), (2, 17)):
        run = Run(tmp_path / "run", plan, {}, checkpoint="10 steps", sinks=[sink])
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
