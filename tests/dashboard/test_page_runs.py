"""The table of runs, the link, and reading the charts, in headless Chromium."""

import math
import re

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from support.page import along, chart, press

from paceline import Control, Plan, Run

COLORS = "rows => rows.map(row => getComputedStyle(row).getPropertyValue('--color'))"

# The share of a canvas that has a faint colour.
SHADED = """canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const alphas = data.filter((_, i) => i % 4 === 3);
  return alphas.filter(alpha => alpha > 40 && alpha < 50).length / alphas.length;
}"""


def sweep(folder, trials):
    """The loss of trial n falls to |n - 3|, and then rises by n."""
    for n in trials:
        config = {"optimizer": {"lr": n / 1000, "min_lr": 0.01}, "data": "digits"}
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

    for search, found in [("lr=0.01", [10]), ("lr = 2e-3 data=digits", [2]), ("data=dig", [])]:
        page.get_by_label("Search runs").fill(search)
        expect(names).to_have_text([f"trial-{n}" for n in found])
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


def test_groups_are_ranked_and_drawn_with_a_band_and_a_replaced_run_does_not_count(
    page, link, folder
):
    for lr, seed, low in [(1, 0, -9), (1, 0, 5), (1, 1, 7), (2, 0, 1), (2, 1, 3)]:
        config = {"lr": lr, "seed": seed} | {f"a_long_key_{n}": lr for n in range(11)}
        plan = Plan(range(2), batch_size=1, seed=seed)
        with Run(folder / f"{lr}-{seed}", plan, {}, config=config, if_exists="restart") as run:
            for step in run:
                run.log(val_loss=low + 1 - step.index)
    page.set_viewport_size({"width": 1280, "height": 900})
    page.goto(link)
    names = page.locator("#rows th")
    expect(names).to_have_text(["2-0", "2-1", "1-0", "1-1", "1-0.old-1"])
    expect(page.locator("#rows tr").last).to_contain_text("replaced by a restart")
    page.locator("td.time").first.scroll_into_view_if_needed()
    assert page.locator(".scrolled").evaluate("table => table.scrollLeft") > 100
    expect(names.first).to_be_in_viewport(ratio=1)

    page.get_by_text("Mean over").click()
    page.get_by_label("seed", exact=True).check()
    legend = chart(page, "val_loss").locator(".legend strong")
    expect(legend).to_have_text(["2.0 ± 1.4", "6.0 ± 1.4"])
    page.reload()
    expect(page.locator(".leader td")).to_have_text(["", "2", "2.0 ± 1.4", "2-0, 2-1"])
    expect(legend).to_have_text(["2.0 ± 1.4", "6.0 ± 1.4"])
    assert 0.1 < chart(page, "val_loss").locator("canvas").evaluate(SHADED) < 0.6
    names.first.get_by_role("link").click()
    expect(chart(page, "val_loss").locator(".legend span")).to_have_text(["2-0", "2-1"])


def test_the_legend_gives_two_noisy_runs_at_one_step_as_they_are_drawn(page, link, folder, record):
    noise = 1 + np.random.default_rng(0).normal(0, 0.1, (2, 4000))
    for name, own in zip("ab", noise, strict=True):
        record(
            folder / name, lambda step, own=own: {"loss": own[step]}, 4000, batch_size=1, epochs=1
        )
    loss = chart(page, "loss")
    for window in (1, 200):
        page.mouse.move(0, 0)
        page.goto(f"{link}#with=a&with=b&smooth={window}")
        expect(loss.locator(".legend strong").first).to_have_attribute(
            "title", re.compile(str(noise[0, -window:].mean())[:9])
        )
        for share in (0.3, 0.5, 0.7):
            loss.locator(".u-over").hover(position=along(loss.locator(".u-over"), share))
            expect(loss.locator(".tip")).to_be_visible()
            (step,) = {
                int(re.sub(r"\D", "", s)) for s in loss.locator(".legend small").all_inner_texts()
            }
            values = [float(text) for text in loss.locator(".legend strong").all_inner_texts()]
            assert step == pytest.approx(4000 * share, abs=30)
            assert values == pytest.approx(noise[:, step + 1 - window : step + 1].mean(1), abs=1e-4)


def test_names_with_fractions_are_sorted_by_their_value(page, link, folder):
    names = ["lr0.001", "lr0.003", "lr0.01", "lr0.1", "lr0.1.b", "lr2", "v0.9.1", "v0.10.0"]
    for index, name in enumerate(names):
        with Run(folder / name, Plan(range(1), batch_size=1), {}, progress=False) as run:
            for _ in run:
                run.log(loss=-index)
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
    page.get_by_role("link", name="trial-1", exact=True).press("Enter")
    expect(page.locator("#name")).to_be_focused()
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
        expect(story).to_contain_text("step 3second 3")
        expect(picture.get_by_role("img")).to_have_js_property("naturalWidth", 8)
        story.get_by_role("slider").press("ArrowLeft")
        expect(story.locator("pre")).to_have_text("second 2")
    page.reload()
    expect(story.locator("pre")).to_have_text("second 2")

    held = []
    expect(picture).to_contain_text("step 0")
    page.route("**/page/image*", lambda route: held.append(route))
    with page.expect_request("**/page/image*"):
        picture.get_by_role("slider").fill("1")
    expect(picture.get_by_text("Loading")).to_be_visible()
    expect(picture).to_contain_text("step 0")
    held[0].continue_()
    expect(picture).to_contain_text("step 1")
    expect(picture.get_by_text("Loading")).to_be_hidden()
    with page.expect_popup() as popup:
        picture.get_by_role("img").click()
    expect(popup.value.get_by_role("img")).to_have_js_property("naturalWidth", 9)
    popup.value.close()

    Control(folder / "a").rewind(2)
    expect(story.locator("pre")).to_have_text("first 1")
    expect(story.get_by_role("slider")).to_have_attribute("max", "1")


def test_the_filter_of_metrics_outlasts_a_reload(page, link, folder, record):
    record(folder / "a", lambda step: {f"layer {n}": n for n in range(8)})
    page.goto(link)
    page.get_by_label("Filter metrics").fill("r 3")
    page.reload()
    expect(page.locator(".chart:visible h2")).to_have_text(["layer 3"])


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
