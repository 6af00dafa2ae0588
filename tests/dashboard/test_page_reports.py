"""Provenance, diffs and the reports of `paceline debug`, in headless Chromium."""

from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.page import agreeing, press
from support.reruns import Forked

from paceline import Control, Plan, Run

MARKUP = "<img src=x onerror=alert(1)>"
SCRIPT = f"""
import sys
import torch
from paceline import Plan, Run

sys.orig_argv = ["python", *sys.argv]  # as if it were not forked
torch.manual_seed(0)
images = torch.rand(12, 1, 9, 9)
images[7, 0, 0, 0] = float("nan")
data = [{{"image": image, "caption": "{MARKUP}"}} for image in images]
model = torch.nn.Linear(9, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
state = {{"model": model, "optimizer": optimizer}}
with Run(sys.argv[1], Plan(data, batch_size=3, seed=1), state, progress=False) as run:
    for step in run:
        loss = model(step.batch["image"]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(loss=loss)
"""


def trained(path, script, *words):
    Path("train.py").write_text(script)
    command = Forked(words=("train.py", str(path), *words))
    assert command.train() == 0
    return command


def test_a_nan_leads_to_its_sample_and_to_how_a_healthy_run_differs(
    page, link, folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    trained(folder / "good", SCRIPT.replace('float("nan")', "0.5"))
    command = trained(folder / "bad", SCRIPT, "--api-key", "hunter2")
    step = Control(folder / "bad").status().not_finite_since
    replies = []
    page.on("requestfinished", lambda request: replies.append(request.response()))
    page.goto(f"{link}#run=bad")
    expect(page.locator("#runs li").first).to_contain_text(f"not finite since step {step}")
    expect(page.locator("#provenance code")).to_contain_text("--api-key '***'")
    page.locator("#provenance").get_by_text("Modules").click()
    expect(page.locator("#provenance").get_by_text("Linear(in_features=9")).to_be_visible()

    press(page, "Open that step")
    panel = page.get_by_role("dialog", name=f"Step {step}")
    typed = f"paceline debug {folder / 'bad'} --step {step}"
    expect(panel.locator("#step-debug code")).to_have_text(typed)
    command.debug(range(step, step + 1), folder / "bad")
    sample = panel.get_by_role("figure", name="Sample 7")
    expect(sample).to_contain_text(MARKUP)
    expect(sample.get_by_role("img")).to_have_js_property("naturalWidth", 9)
    expect(panel.locator(".copyable", has_text="paceline skip")).to_contain_text("--samples 7")
    press(panel, "Close")

    page.get_by_label("Draw good").check()
    diff = page.get_by_role("region", name="Differences")
    expect(diff).to_contain_text(f"bad and good first differ at step {step}")
    expect(diff.locator("del, ins")).to_have_text(
        ['-images[7, 0, 0, 0] = float("nan")', "+images[7, 0, 0, 0] = 0.5"]
    )
    assert not [
        reply.url for reply in replies if reply.status == 200 and b"hunter2" in reply.body()
    ]

    press(page, f"The loss is NaN at step {step}.")
    expect(panel.get_by_text("has gone back")).to_be_hidden()
    with agreeing(page) as asked:
        press(panel, "Rewind and skip this step")
    assert asked[0].startswith("Rewind bad to its very start, step 0?")
    expect(panel.get_by_text("has gone back")).to_be_visible()
    expect(page.locator("#not-finite")).to_be_hidden()


def test_a_failed_run_leads_to_the_command_that_debugs_its_step(page, link, folder):
    plan = Plan(range(9), batch_size=1)
    with pytest.raises(ZeroDivisionError), Run(folder / "a", plan, {}) as run:
        for step in run:
            run.log(loss=1 / (3 - step.index))
    page.goto(link)
    press(page, "Open that step")
    expect(page.locator("#step-debug code")).to_contain_text("--step 3")
