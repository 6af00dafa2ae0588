"""The page in headless Chromium, on a real server and real runs."""

import re
import time
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from support.page import chart, enter, press, step_in
from support.processes import started

from paceline import Control, Plan, Run, Stream
from paceline.store.branch import fork

# The highest row of pixels that has a line's colour in it, as a share of the canvas's height.
TOP_OF_LINE = """(canvas, [from, to]) => {
  const [x, width] = [from * canvas.width, Math.floor((to - from) * canvas.width)];
  const { data } = canvas.getContext("2d").getImageData(x, 0, width, canvas.height);
  const first = data.findIndex((red, i) => i % 4 === 0 && data[i + 3] && data[i + 2] - red > 100);
  return first < 0 ? null : first / data.length;
}"""


def train(path):
    """It goes on until it is stopped."""
    x = torch.linspace(-1, 1, 64).unsqueeze(1)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    plan = Plan((x, 3 * x), batch_size=4, epochs=5000)
    with Run(path, plan, {"model": model, "optimizer": optimizer}, progress=False) as run:
        for step in run:
            inputs, targets = step.batch
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss, tries=run.knob("tries", 3), **run.rates())
            run.knob("augment", True)
            run.knob("note", "none")
            time.sleep(0.02)


def curves_after(page, action, query):
    with page.expect_response(re.compile(rf"page/curves.*{query}")) as response:
        action()
    return response.value.json()[0]["curves"]


def test_a_live_run_appears_and_is_steered_from_the_page(page, link, folder):
    page.goto(link)
    expect(page.get_by_text("No runs here yet")).to_be_visible()
    control, answer = Control(folder / "live"), page.locator("#answer")
    with started(lambda: train(folder / "live")) as process:
        latest = chart(page, "loss").locator(".legend small")
        expect(latest).to_contain_text("step")
        expect(latest).not_to_have_text(latest.inner_text())
        expect(page.locator("#empty")).to_be_hidden()

        press(page, "Pause")
        paused = step_in(answer, "Paused at")
        expect(page.locator("#status")).to_have_text("paused")
        expect(page.get_by_role("button", name="Resume")).to_be_focused()
        page.mouse.down(click_count=2)  # the late half of a double click
        page.mouse.up(click_count=2)
        assert (control.status().status, control.status().next_step) == ("paused", paused)

        for label, text in [
            ("Learning rate", "0.002"),
            ("Rate scale", "0.5"),
            ("Weight decay", "0.1"),
            ("tries", "5"),
            ("augment", "false"),
            ("note", "12"),
        ]:
            assert step_in(enter(page, label, text), f"{text} since") == paused
        expect(enter(page, "Learning rate", "-1")).to_contain_text("not negative")
        expect(enter(page, "tries", "many")).to_contain_text("must be an integer")
        scale = page.get_by_role("form", name="Rate scale")
        press(scale, "Lift")
        assert step_in(scale.locator("output"), "Lifted at") == paused
        assert control.status().settings == {
            "optimizer.lr": 0.002,
            "optimizer.weight_decay": 0.1,
            "tries": 5,
            "augment": False,
            "note": "12",
        }

        page.get_by_label("Snapshot name").fill("before")
        press(page, "Snapshot")
        assert step_in(answer, "Saved “before” at") == paused
        expect(page.locator(".save.kept")).to_have_text("before")

        press(page, "Resume")
        assert step_in(answer, "Resumed at") == paused
        expect(chart(page, "lr").locator(".legend strong")).to_have_text("0.002")
        assert [row["lr"] for row in control.metrics(paused - 1)[:2]] == [0.01, 0.002]
        expect(page.locator("#journal")).to_contain_text("optimizer.lr = 0.002")
        expect(chart(page, "loss").locator(".mark.change")).to_have_count(1)

        from_a_shell = control.set(weight_decay=0.2)
        decay = page.get_by_role("form", name="Weight decay").locator("output")
        assert step_in(decay, "0.2 since") == from_a_shell

        control.pause()  # as from another tab
        expect(answer).to_be_empty()

        page.once("dialog", lambda dialog: dialog.accept())
        press(page, "Stop")
        stopped = step_in(answer, "Stopped at")
        assert process.exit_code() == 0
        expect(page.locator("#ending")).to_contain_text(f"goes on from step {stopped:,}")


def test_a_killed_run_is_shown_as_dead_and_can_be_set_for_its_next_start(page, link, folder):
    with started(lambda: train(folder / "doomed")):
        page.goto(link)
        expect(chart(page, "loss")).to_be_visible()
    expect(page.locator("#status")).to_have_text("dead")
    expect(page.locator("#ending")).to_contain_text("vanished")
    expect(page.locator("#toggle")).to_be_hidden()
    expect(enter(page, "Learning rate", "0.5")).to_contain_text("0.5 since step")
    assert Control(folder / "doomed").status().settings == {"optimizer.lr": 0.5}


def test_each_optimizer_and_group_has_its_own_fields(page, link, folder):
    weights = [torch.nn.Parameter(torch.ones(1)) for _ in range(3)]
    groups = [{"params": weights[1:2]}, {"params": weights[2:], "lr": 0.3}]
    state = {"opt_g": torch.optim.SGD(weights[:1], 0.1), "opt_d": torch.optim.SGD(groups, 0.2)}
    with Run(folder / "gan", Plan(torch.arange(4), batch_size=1), state) as run:
        run.set(**{"opt_d.0.lr": 0.05})
        page.goto(link)
        for target, rate in [("opt_g", "0.1"), ("opt_d.1", "0.3"), ("opt_d.0", "0.05")]:
            page.get_by_label("Optimizer or group").select_option(target)
            field = page.get_by_role("form", name="Learning rate")
            expect(field.get_by_role("textbox")).to_have_attribute("placeholder", rate)
        page.reload()
        expect(field.locator("output")).to_have_text("0.05 since step 0")


def test_the_timeline_has_epochs_and_checkpoints_at_their_true_places(page, link, folder, record):
    record(folder / "a")
    page.goto(link)
    expect(page.locator(".epoch small")).to_have_text(["batch 2", "batch 4"])
    expect(page.locator("#status")).to_have_text("finished")
    first, second = (epoch.bounding_box() for epoch in page.locator(".epoch").all())
    assert first["width"] / second["width"] == pytest.approx(10 / 5, abs=0.01)
    saved = page.get_by_title("checkpoint at step 10").bounding_box()
    assert saved["x"] + saved["width"] / 2 == pytest.approx(second["x"], abs=1)

    for axis, ends in [("samples", ["20", "40"]), ("epochs", ["1", "2"]), ("steps", ["10", "14"])]:
        page.get_by_label("X axis").select_option(axis)
        page.locator(".epoch").last.click()
        for label, end in zip(("From", "To"), ends, strict=True):
            expect(page.get_by_label(label, exact=True)).to_have_value(end)
        expect(page.get_by_label("X axis")).to_have_value(axis)
    with page.expect_download() as download:
        page.get_by_text("Download CSV").click()
    assert Path(download.value.path()).read_bytes() == (folder / "a/metrics.csv").read_bytes()


def test_a_stream_with_no_length_and_no_metrics_says_so(page, link, folder):
    plan = Plan(Stream(lambda epoch: range(10)), batch_size=2)
    with Run(folder / "stream", plan, {}, progress=False) as run:
        list(run.take(2))
    page.goto(link)
    expect(page.locator("#plan-summary")).to_have_text("of unknown length")
    expect(page.locator("#no-charts")).to_contain_text("Nothing has been logged yet")


def test_a_spike_shows_and_zooming_fetches_every_step_around_it(page, link, folder, record):
    def row(step):
        return {"loss": 9 if step == 4321 else 1 + step % 7 / 10}

    record(folder / "a", row, samples=6000, batch_size=1, epochs=1)
    (whole,) = curves_after(page, lambda: page.goto(link), "first=0")
    assert len(whole["extremes"]["steps"]) < 2000
    canvas, plot = (chart(page, "loss").locator(part) for part in ("canvas", ".u-over"))
    assert canvas.evaluate(TOP_OF_LINE, [0.6, 0.9]) < 0.2
    assert canvas.evaluate(TOP_OF_LINE, [0.1, 0.6]) > 0.6

    def drag():
        box = plot.bounding_box()
        page.mouse.move(box["x"] + 0.70 * box["width"], box["y"] + 80)
        page.mouse.down()
        page.mouse.move(box["x"] + 0.74 * box["width"], box["y"] + 80, steps=3)
        page.mouse.up()

    (close,) = curves_after(page, drag, r"first=4\d\d\d")
    assert set(range(4250, 4400)) <= set(close["extremes"]["steps"])
    assert curves_after(page, plot.dblclick, "first=0") == [whole]


def test_the_log_scale_and_smoothing_change_the_chart_and_outlast_a_reload(
    page, link, folder, record
):
    record(folder / "a", lambda step: {"loss": 10.0**-step})
    page.goto(link)
    loss = chart(page, "loss")
    assert loss.locator("canvas").evaluate(TOP_OF_LINE, [0.45, 0.55]) > 0.75
    press(loss, "Log scale")
    expect(loss.get_by_role("button", pressed=True)).to_be_visible()
    assert 0.3 < loss.locator("canvas").evaluate(TOP_OF_LINE, [0.45, 0.55]) < 0.55

    (smoothed,) = curves_after(page, lambda: page.get_by_role("slider").fill("1"), "smooth=2")
    assert smoothed["regular"]["values"][:2] == pytest.approx([1, 0.55])
    page.reload()
    expect(page.locator("#smooth-steps")).to_have_text("2 steps")
    expect(loss.get_by_role("button", pressed=True)).to_be_visible()
    expect(loss.locator(".legend li > *")).to_have_text(["a", "mean up to step 14", "5.5e-14"])


def test_a_fork_opens_beside_its_parent_and_others_can_join(page, link, folder, record):
    record(folder / "other")
    fork(record(folder / "parent"), folder / "forks" / "child", 12)
    page.goto(link)
    page.get_by_role("link", name="forks/child").click()
    names = chart(page, "loss").locator(".legend span")
    expect(names).to_have_text(["forks/child", "parent"])
    expect(page.locator("#ending output")).to_have_text(
        "This fork has not been started. Its metrics so far are those of parent. Run your script "
        "on this folder, and it starts from step 10. Up to step 12 it repeats that run."
    )
    page.locator("#runs").get_by_label("Draw parent").click()
    page.reload()
    expect(names).to_have_text(["forks/child"])
    page.locator("#runs").get_by_label("Draw other").click()
    expect(names).to_have_text(["forks/child", "other"])


def test_markup_in_names_is_shown_as_text(page, link, folder):
    markup = "<img src=x onerror=alert(1)>"
    plan = Plan(torch.arange(4), batch_size=1)
    with Run(folder / markup, plan, {}, config={markup: markup}) as run:
        for _ in run:
            run.show(**{markup: markup})
            run.log(**{markup: 1, "__proto__": 2})
            run.knob(markup, markup)
            run.stop(markup)
    page.goto(link)
    expect(page.locator(".chart h2")).to_have_text([markup, "__proto__"])
    for place in ("#name", "#runs", "#fields", "#journal", "#ending", "#config", "#gallery"):
        expect(page.locator(place)).to_contain_text(markup)
    page.get_by_role("link", name="All runs").click()
    expect(page.locator("#rows")).to_contain_text(markup)
    expect(page.locator("img[src=x]")).to_have_count(0)


def test_a_diverged_run_is_drawn_on_either_scale_and_fits_a_phone(page, link, folder, record):
    wild = [0, -1, 1e-320, 1e308, -1e308, float("inf"), *[float("nan")] * 9]
    record(folder / "a", lambda step: {"wild": wild[step], "zero": 0, "none": wild[-1], "one": 1})
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(link)
    expect(chart(page, "wild").locator(".legend strong")).to_have_text("NaN")
    expect(chart(page, "wild").locator(".mark.broken")).to_have_count(10)
    page.goto(f"{link}#run=a&log=wild&log=zero&log=none&log=one&smooth=5")
    expect(page.get_by_role("button", pressed=True)).to_have_count(4)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_page_keeps_what_it_knew_while_the_server_is_away(page, link, folder, record):
    record(folder / "a")
    page.goto(link)
    expect(chart(page, "loss")).to_be_visible()
    page.route("**/page/**", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    expect(chart(page, "loss")).to_be_visible()
    page.unroute_all()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_the_page_follows_a_rewind_and_a_changed_plan(page, link, folder):
    with Run(folder / "a", Plan(torch.arange(40), batch_size=2), {}, checkpoint="4 steps") as run:
        for step in run.take(7):
            run.log(loss=99 if step.index == 6 else step.index)
        page.goto(link)
        latest = chart(page, "loss").locator(".legend strong")
        expect(latest).to_have_text("99")
        run.skip(steps=[6, 7], samples=[3])
        run.rewind()
        run.replan(batch_size=8)
        list(run.take(0))
        expect(latest).to_have_text("3")
        for text in ("skip steps 6-7 and sample 3", "rewind to step 4", "batch_size = 8"):
            expect(page.locator("#journal")).to_contain_text(text)
