"""The table of runs, the link, and reading the charts, in headless Chromium."""

import math

import pytest
import torch
from playwright.sync_api import expect
from support.page import along, chart, press

from paceline import Plan, Run

COLORS = "rows => rows.map(row => getComputedStyle(row).getPropertyValue('--color'))"


def sweep(folder, trials):
    """The loss of trial n falls to |n - 3|, and then rises by n."""
    for n in trials:
        config = {"optimizer": {"lr": n / 1000}, "data": "digits"}
        plan = Plan(range(12), batch_size=4 if n % 2 else 2)
        with Run(folder / f"trial-{n}", plan, {}, config=config, progress=False) as run:
            for step in run:
                run.log(val_loss=[99, abs(n - 3)][step.index] if step.index < 2 else abs(n - 3) + n)


def test_the_table_ranks_searches_and_draws_runs_and_then_asks_for_little(page, link, folder):
    sweep(folder, range(1, 12))
    page.goto(link)
    names, heads = page.locator("#rows th"), page.locator("#columns th")
    expect(heads).to_have_text(
        ["Run", "Status", "Best", "At step", "Last", "optimizer.lr", "Steps", "Time"]
    )
    expect(page.locator(".leader > *")).to_contain_text(["trial-3", "finished", "0", "1", "3"])
    expect(names).to_have_text([f"trial-{n}" for n in (3, 2, 4, 1, *range(5, 12))])
    press(page, "Run")
    expect(names).to_have_text([f"trial-{n}" for n in range(1, 12)])
    press(page, "optimizer.lr")
    press(page, "optimizer.lr")
    expect(names).to_have_text([f"trial-{n}" for n in range(11, 0, -1)])
    page.get_by_label("Best is").select_option("max")
    expect(page.locator("td.best").first).to_have_text("99")

    page.get_by_label("Search runs").fill("lr=0.01")
    expect(names).to_have_text(["trial-10"])
    page.get_by_label("Search runs").fill("finished trial")
    page.get_by_label("Draw all listed runs").check()
    expect(chart(page, "val_loss")).to_contain_text("and 10 more")
    assert len(set(page.locator("#rows tr").evaluate_all(COLORS))) == 11

    for x, end in [("Samples", "12"), ("Epochs", "1"), ("Steps", "6")]:
        page.get_by_label("X axis").select_option(x)
        expect(page.get_by_label("To", exact=True)).to_have_attribute("placeholder", end)

    asked = []
    page.on("request", lambda request: asked.append(request))
    idle = page.wait_for_event("request")
    assert (asked, idle.response().status) == ([idle], 204)


def test_names_with_fractions_are_sorted_by_their_value(page, link, folder):
    names = ["lr0.001", "lr0.003", "lr0.01", "lr0.1", "lr0.1.old-1", "lr2", "v0.9.1", "v0.10.0"]
    for place, name in enumerate(names):
        with Run(folder / name, Plan(range(1), batch_size=1), {}, progress=False) as run:
            for _ in run:
                run.log(loss=-place)
    page.goto(link)
    expect(page.locator("#rows th")).to_have_text(names[::-1])
    press(page, "Run")
    expect(page.locator("#rows th")).to_have_text(names)


def test_the_link_keeps_the_runs_and_their_colours_and_back_undoes_a_click(page, link, folder):
    sweep(folder, [1, 2, 10])
    page.goto(f"{link}#run=trial-7")
    expect(page.locator("#missing")).to_contain_text("no run named “trial-7”")
    press(page, "Dismiss")
    expect(page.locator("#missing")).to_be_hidden()
    page.get_by_role("link", name="trial-1", exact=True).click()
    runs, legend = page.locator("#runs"), chart(page, "val_loss").locator(".legend li")
    expect(runs.locator("strong")).to_have_text(["trial-1", "trial-2", "trial-10"])
    runs.get_by_label("Draw trial-2").check()
    runs.get_by_label("Draw trial-10").check()
    runs.get_by_label("Draw trial-2").uncheck()
    expect(legend.locator("span")).to_have_text(["trial-1", "trial-10"])
    colors = legend.evaluate_all(COLORS)

    runs.get_by_role("link", name="trial-10").click()
    page.reload()
    expect(legend.locator("span")).to_have_text(["trial-10", "trial-1"])
    assert legend.evaluate_all(COLORS) == colors[::-1]
    page.go_back()
    expect(page.locator("#name")).to_have_text("trial-1")

    first, last = (page.get_by_label(label, exact=True) for label in ("From", "To"))
    for texts, words in [
        (("900", "100"), "must end after it starts"),
        (("0", "12345678901234567"), "12345678901234567 is too large"),
        (("soon", ""), "“soon” is not a number of steps"),
        (("1", "900"), "Nothing is logged beyond 6 steps"),
    ]:
        first.fill(texts[0])
        last.fill(texts[1])
        last.press("Enter")
        expect(page.locator("#range-fault")).to_contain_text(words)
        assert (first.input_value(), last.input_value()) == texts
    expect(page.get_by_role("alert")).to_be_hidden()


def test_pointing_gives_the_exact_value_and_finds_a_spike_of_one_step(page, link, folder, record):
    exact = {2000: 37.123456, 4000: 0.99996, 6000: 12345777, 8000: math.nan}

    def row(step):
        spike = 9 if step == 7321 else 1 + step % 7 / 10
        return {"loss": spike} | ({"rare": exact[step]} if step in exact else {})

    record(folder / "a", row, samples=10_000, batch_size=1, epochs=1)
    page.goto(link)
    plot = chart(page, "rare").locator(".u-over")
    for step, text in zip(exact, ["37.123456", "0.99996", "12345777", "NaN"], strict=True):
        plot.hover(position=along(plot, step / 10_000))
        expect(plot.locator(".tip strong")).to_have_text(text)

    plot = chart(page, "loss").locator(".u-over")
    plot.hover(position=along(plot, 0.7321 + 3 / plot.bounding_box()["width"]))
    expect(plot.locator(".tip > *")).to_have_text(["", "step 7,321", "9"])
    chart(page, "loss").get_by_role("button", name="Inspect").press("Enter")
    panel = page.get_by_role("dialog")
    expect(panel.locator("h2")).to_have_text("Step 7,321")
    press(panel, "Next step")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    press(panel, "Copy loss")
    expect(panel).to_contain_text("Copied")
    assert float(page.evaluate("navigator.clipboard.readText()")) == row(7322)["loss"]


def test_text_and_images_follow_the_run_until_their_slider_is_moved(page, link, folder):
    with Run(folder / "a", Plan(range(9), batch_size=1), {}, checkpoint="2 steps") as run:

        def train(steps, word):
            for step in run.take(steps):
                run.show(story=f"{word} {step.index}", picture=torch.rand(3, 8, 8 + step.index))

        train(3, "first")
        page.goto(link)
        story, picture = chart(page, "story"), chart(page, "picture")
        expect(picture.get_by_role("img")).to_have_js_property("naturalWidth", 10)
        picture.get_by_role("slider").fill("0")
        run.rewind(2)
        train(2, "second")
        expect(story).to_have_text("storystep 3second 3")
        expect(picture.get_by_role("img")).to_have_js_property("naturalWidth", 8)
        story.get_by_role("slider").press("ArrowLeft")
        expect(story.locator("pre")).to_have_text("second 2")


def test_on_a_phone_names_are_whole_and_apart_and_controls_easy_to_hit(page, link, folder):
    name = "a-very-long-name-that-only-differs-from-its-neighbours-at-the-very-end-seed-2"
    with Run(folder / name, Plan(range(9), batch_size=1, epochs=11), {}) as run:
        for step in run.take(3):
            run.log(loss=run.knob("noise", 0.5))
            run.snapshot(f"close-together-{step.index}")
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto(link)
        label = chart(page, "loss").locator(".legend span")
        assert label.evaluate("label => label.scrollWidth <= label.clientWidth")
        tops = [each.bounding_box()["y"] for each in page.locator(".save span").all()]
        assert tops == pytest.approx([tops[0] + 15 * lane for lane in range(3)])
        controls = page.locator(":is(button, select, .button, .tick, .field input):visible").all()
        assert min(control.bounding_box()["height"] for control in controls) >= 44
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.locator("#epochs").evaluate("row => row.scrollWidth <= row.clientWidth + 1")
