import os
import shutil

import pytest
import torch
from support.page import serving

from paceline import Plan, Run

PATIENCE = 15_000  # ms; it is only ever used up by a test that fails


@pytest.fixture
def record():
    """Makes a finished run that logs `row(step)`: 10 + 5 steps, unless the plan is changed."""

    def record(path, row=lambda step: {"loss": 1 / (step + 1)}, samples=20, **plan):
        plan = Plan(torch.arange(samples), **{"batch_size": [2, 4], "epochs": 2} | plan)
        with Run(path, plan, {}, checkpoint="epoch", progress=False) as run:
            for step in run:
                run.log(**row(step.index))
        return path

    return record


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="session")
def link(root):
    """That of a real server, on `root`."""
    with serving(root) as server:
        yield server.stdout.readline().split()[-1]
        server.kill()


@pytest.fixture
def folder(root):
    """The served folder, empty at the start of each test."""
    yield root
    for entry in root.iterdir():
        shutil.rmtree(entry)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which(os.environ.get("PACELINE_BROWSER", "chromium"))
    if chromium is None:
        give_up = pytest.fail if os.environ.get("PACELINE_REQUIRE_BROWSER") == "1" else pytest.skip
        give_up("no browser: put chromium on PATH, or set PACELINE_BROWSER to its path")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A page that fails its test if a script throws, or breaks the content security policy."""
    errors = []

    def record_violation(message):
        if "Content Security" in message.text:
            errors.append(message.text)

    with browser.new_page(viewport={"width": 1400, "height": 900}) as page:
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", record_violation)
        yield page
    assert not errors
