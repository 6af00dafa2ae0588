"""Steering from the page. Most runs here are the test's own, and answer only when it lets them."""

import math
import re
import shutil
import signal
import time
from contextlib import contextmanager

import pytest
import torch
from playwright.sync_api import expect
from support.page import agreeing, along, chart, enter, field, press, serving, step_in
from support.processes import started_ranks

from paceline import Control, Mix, Plan, Run, Stream

PLAN = Plan(range(100), batch_size=1)


def waiting(run):
    return list((run.path / "commands").glob("*.command"))


@contextmanager
def answering(run, page):
    """Let the run take the command that the block sends."""
    yield
    deadline = time.monotonic() + 90
    while not waiting(run):
        assert time.monotonic() < deadline
        page.wait_for_timeout(10)
    list(run.take(0))


def test_on_two_ranks_a_spike_is_found_and_skipped_and_the_plan_is_changed(page, link, folder):
    mix = Mix({"web": torch.arange(900), "code": torch.arange(900, 1000)}, {"web": 3, "code": 1})
    plan = Plan(mix, batch_size=8, epochs=1)
    bad = plan.indices(17).tolist()

    def train(rank):
        seen, has_paused = {}, False
        with Run(folder / "a", plan, {}, checkpoint="10 steps", progress=False) as run:
            for step in run:
                seen[step.index] = step.batch.tolist()
                run.log(loss=9.0 if set(seen[step.index]) <= set(bad) else 1.0)
                if step.index == 24 and not has_paused:
                    has_paused = True
                    run.pause()
        return seen

    with started_ranks(2, train) as ranks:
        page.goto(link)
        expect(page.locator("#status")).to_have_text("paused")
        expect(chart(page, "loss").locator(".legend small")).to_have_text("step 24")
        plot = chart(page, "loss").locator(".u-over")
        plot.click(position=along(plot, 17 / 25))
        panel = page.get_by_role("dialog", name="Step 17")
        web, code = ([str(i) for i in bad if (i >= 900) == is_code] for is_code in (False, True))
        expect(panel.locator("#step-values, #step-samples").locator("code")).to_have_text(
            ["9", ", ".join(web), ", ".join(code)]
        )
        expect(panel.locator(".copyable span")).to_have_text(["loss", "web (6)", "code (2)"])

        with agreeing(page) as questions:
            press(panel, "Rewind and skip this step")
        assert "It stays paused" in questions[0]
        expect(panel.locator("output")).to_have_text("Rewound to step 10, to skip step 17")
        expect(panel).to_contain_text("skipped already")
        press(panel, "Close")
        expect(page.get_by_title("steps 10 to 25 were abandoned").first).to_be_visible()
        expect(page.locator("#changes .skip")).to_be_visible()

        press(page, "Change plan")
        form = page.get_by_role("form", name="Change plan")
        form.get_by_label("Batch size").fill("0")
        press(form, "Preview")
        expect(form.locator("output")).to_contain_text("batch_size is 0")
        form.get_by_label("Batch size").fill("4")
        form.get_by_label("Length").fill("30")
        form.get_by_label("Unit").select_option("steps")
        form.get_by_label("Weight of code").fill("0")
        press(form, "Preview")
        expect(form.locator("h3")).to_have_text(["Now 1 epoch, 125 steps", "New 1 epoch, 30 steps"])
        assert Control(folder / "a").status().total_steps == 125
        press(form, "Confirm")
        expect(page.locator("#plan-summary")).to_have_text("1 epoch, 30 steps")
        expect(page.locator("#changes .replan")).to_be_visible()
        press(page, "Resume")
        first, second = (rank.result() for rank in ranks)

    changed = plan.replan(10, batch_size=4, steps=30, weights={"code": 0})
    for step in range(30):
        is_as_planned = first[step] + second[step] == changed.indices(step).tolist()
        assert is_as_planned == (step != 17)


def test_a_waiting_command_stays_with_its_run_and_outlasts_a_reload(page, link, folder):
    with Run(folder / "slow", PLAN, {}) as slow, Run(folder / "other", PLAN, {}) as other:
        page.goto(f"{link}#run=slow")
        answer, name = page.locator("#answer"), page.get_by_label("Snapshot name")
        name.fill("kept")
        for _ in range(6):
            name.press("Enter")
        expect(answer).to_contain_text("Waiting")
        page.get_by_role("link", name="other").click()
        expect(page.get_by_role("link", name="slow")).to_contain_text("a command waits")
        expect(answer).to_be_empty()

        press(page, "Snapshot")
        expect(answer).to_contain_text("Waiting")
        press(page, "Cancel")
        expect(answer).to_have_text("snapshot was withdrawn before the run took it")
        assert (len(waiting(slow)), len(waiting(other))) == (1, 0)

        page.go_back()
        page.reload()
        expect(answer).to_contain_text("Waiting")
        list(slow.take(0))
        expect(answer).to_have_text("Saved “kept” at step 0")

        list(slow.take(3))
        name.fill("kept")
        with answering(slow, page), agreeing(page, lambda: waiting(slow)) as asked:
            name.press("Enter")
        assert asked == ["Replace the snapshot “kept” of step 0?", []]
        expect(answer).to_have_text("Saved “kept” at step 3")


def test_a_command_that_waits_is_withdrawn_when_the_server_is_ended(page, tmp_path):
    with serving(tmp_path) as server, Run(tmp_path / "slow", PLAN, {}) as run:
        try:
            page.goto(server.stdout.readline().split()[-1])
            press(page, "Pause")
            expect(page.locator("#answer")).to_contain_text("Waiting")
        finally:
            server.send_signal(signal.SIGTERM)
        expect(page.locator("#answer")).to_contain_text("withdrawn")
        server.wait()
        assert not waiting(run)


def test_the_fields_of_an_optimizer_and_its_groups_tell_what_is_in_use(page, link, folder):
    groups = [{"params": [torch.nn.Parameter(torch.ones(1))]} for _ in range(2)]
    with Run(folder / "a", PLAN, {"opt": torch.optim.SGD(groups, 0.1)}) as run:
        run.set(**{"opt.lr_scale": 0.5, "opt.1.lr_scale": 0.1})
        page.goto(link)
        scale, rate = field(page, "Rate scale"), field(page, "Learning rate")
        expect(scale.locator(".notes")).to_have_text("Group 1: 0.1 (set for this group)")
        page.get_by_label("Optimizer or group").select_option("opt.1")
        with answering(run, page):
            press(scale, "Lift")
        expect(scale.locator(".notes")).to_have_text("Exempt from the 0.5 of opt")
        expect(scale.get_by_role("textbox")).to_have_attribute("placeholder", "1")
        expect(scale.get_by_role("textbox")).to_be_focused()
        list(run.take(1))
        assert run.rates() == Control(run.path).status().rates == {"lr": 0.05, "opt.1.lr": 0.1}

        page.get_by_label("Optimizer or group").select_option("opt")
        expect(rate.locator(".notes")).to_have_text("Group 0: 0.05 Group 1: 0.1")
        run.set(lr=0.3)
        expect(scale.locator(".notes")).to_have_text(
            "Group 1: 1 (exempt) Ignored in group 0 while the rate is set"
        )


def test_knobs_are_set_as_typed_and_a_new_one_disturbs_no_typing(page, link, folder):
    with Run(folder / "a", PLAN, {}) as run:
        knobs = {"clip": 1.0, "seed": 0, "prompt": "hello", "limit": math.inf}
        for _ in run.take(1):
            assert [run.knob(*knob) for knob in knobs.items()]
        page.goto(link)
        limit = field(page, "limit").get_by_role("textbox")
        limit.fill("2.")
        for _ in run.take(1):
            run.knob("late", True)
        expect(field(page, "late")).to_be_visible()
        page.keyboard.type("5")
        with answering(run, page):
            page.keyboard.press("Enter")
        expect(limit).to_have_value("")
        for name, text in [("clip", "inf"), ("seed", "9007199254740993"), ("prompt", "")]:
            with answering(run, page):
                output = enter(page, name, text)
            assert step_in(output, f"{text or '“”'} since") == 2
    with Run(folder / "a", PLAN, {}) as run:
        for _ in run.take(1):
            assert [run.knob(*knob) for knob in knobs.items()] == [math.inf, 2**53 + 1, "", 2.5]


def test_a_setting_that_is_still_ahead_is_shown_and_can_be_lifted_or_superseded(page, link, folder):
    with Run(folder / "a", PLAN, {}, checkpoint="2 steps") as run:
        for _ in run.take(3):
            run.knob("depth", 1)
        page.goto(link)
        with answering(run, page):
            enter(page, "depth", "5")
        run.rewind(2)
        entry = page.locator("#journal li", has_text="depth = 5")
        expect(entry).to_contain_text("still ahead")
        expect(field(page, "depth").locator(".notes")).to_have_text("5 from step 3")
        with answering(run, page):
            press(field(page, "depth"), "Lift")
        expect(field(page, "depth").locator(".notes")).to_be_empty()
        expect(entry).to_contain_text("superseded")
        with answering(run, page):
            enter(page, "depth", "7")
        assert [run.knob("depth", 1) for _ in run.take(5)] == [7] * 5
        expect(field(page, "depth").locator("output")).to_have_text("7 since step 2")


def test_the_plan_shows_a_change_that_is_still_ahead_and_a_stale_preview_is_refused(
    page, link, folder
):
    plan, path = Plan(range(20_000), batch_size=2), folder / "a"
    with Run(path, plan, {}, checkpoint="4 steps") as run:
        list(run.take(8))
    (control := Control(path)).replan(steps=50)
    control.rewind(4)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(link)
    expect(page.locator("#facts")).to_contain_text("Step 4 of 50")
    expect(page.locator("#plan-summary")).to_have_text("1 epoch, 50 steps")
    press(page, "Change plan")
    form = page.get_by_role("form", name="Change plan")
    form.get_by_label("Batch size").fill("1")
    press(form, "Preview")
    expect(form.locator("h3")).to_have_text(["Now 1 epoch, 50 steps", "New 1 epoch, 50 steps"])
    assert form.locator("pre").evaluate("text => text.scrollWidth <= text.clientWidth")

    # The page has not heard of this change yet when Confirm is pressed.
    page.route(re.compile(r"page/runs?\?"), lambda route: route.abort())
    control.replan(steps=60)
    press(form, "Confirm")
    expect(page.locator("#plan .answer output")).to_contain_text("preview")
    page.unroute_all()
    press(form, "Preview")
    expect(form.locator("#new-plan h3")).to_contain_text("60 steps")
    control.replan(steps=70)
    expect(form.locator("output")).to_contain_text("has changed since the preview")
    expect(form.get_by_role("button", name="Confirm")).to_be_hidden()
    assert not any("batch_size" in entry.get("values", ()) for entry in control.journal())

    form.get_by_label("Length").fill("10,000")
    form.get_by_label("Unit").select_option("steps")
    press(form, "Preview")
    press(form, "Confirm")
    expect(page.locator("#plan-summary")).to_have_text("1 epoch, 10,000 steps")
    expect(form).to_be_hidden()
    with Run(path, plan, {}) as run:
        assert {len(step.batch) for step in run.take(9)} == {1}
        assert run.plan.total_steps == 10_000


def test_a_rewind_says_what_it_will_do_and_goes_just_there_or_nowhere(page, link, folder):
    with Run(folder / "a", PLAN, {}, checkpoint="4 steps", keep=9) as run:
        for step in run.take(14):
            run.log(loss=step.index)
            if step.index == 11:
                run.snapshot("late")
    with Run(folder / "stream", Plan(Stream(lambda epoch: range(9)), batch_size=1), {}) as stream:
        list(stream.take(2))
    control, panel = Control(folder / "a"), page.get_by_role("dialog")
    button = panel.get_by_role("button", name="Rewind and skip")
    for view, why in [("stream&step=1", "a stream has no other"), ("a&step=50", "not run yet")]:
        page.goto(f"{link}#run={view}")
        expect(panel.locator("#step-note")).to_contain_text(why)
        expect(button).to_be_hidden()

    page.goto(f"{link}#run=a&step=9")
    pruned = next(saved.path for saved in control.checkpoints() if saved.step == 8)
    with agreeing(page, lambda: shutil.rmtree(pruned)) as asked:
        button.click()
    assert "checkpoint at step 8?" in asked[0]
    expect(panel.locator("output")).to_have_class("refused")
    assert not {"skip", "rewind"} & {entry["event"] for entry in control.journal()}

    with agreeing(page) as asked:
        button.click()
    assert asked == [
        "Rewind a to its checkpoint at step 4?\n\nStarted again, it trains from there, with other "
        "samples in step 9. Its later metrics and checkpoints, with the snapshot “late”, move to "
        "the folder “abandoned”."
    ]
    expect(panel.locator("output")).to_have_text("Rewound to step 4, to skip step 9")
    expect(panel.locator("output")).to_be_in_viewport()
    expect(button).to_be_hidden()
    assert control.status().next_step == 4


def test_finished_steps_show_while_a_long_one_runs(page, link, folder):
    with Run(folder / "a", PLAN, {}) as run:
        for step in run.take(31):
            if step.index == 30:
                page.goto(link)
                expect(chart(page, "loss").locator(".legend small")).to_have_text("step 29")
                expect(page.locator("#facts")).to_contain_text("Step 30 of")
                with page.expect_download() as download:
                    page.get_by_text("Download CSV").click()
                assert len(download.value.path().read_text().splitlines()) == 1 + 30
            run.log(loss=step.index)


def test_a_preview_warns_of_a_schedule_that_will_not_follow(page, link, folder):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    with Run(folder / "a", PLAN, {"optimizer": optimizer, "scheduler": scheduler}) as run:
        page.goto(link)
        press(page, "Change plan")
        with answering(run, page):
            page.keyboard.type("2\n")
        expect(page.locator("#plan-warnings")).to_contain_text("Stretched(scheduler)")
        page.keyboard.type("0")
        expect(page.get_by_role("button", name="Confirm")).to_be_hidden()
        for _ in run:
            optimizer.step()
            scheduler.step()
    rate = field(page, "Learning rate")
    expect(rate.get_by_role("textbox")).to_have_attribute("placeholder", "0")
    expect(rate.locator(".notes")).to_have_text("Configured as 0.1")
    assert scheduler.get_last_lr() == pytest.approx([0])
