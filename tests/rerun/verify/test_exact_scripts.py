"""Scripts that are exact: no false alarm, and nothing of theirs is touched."""

import os

import pytest


def assert_exact(report, *phrases):
    assert report.exact, report.text
    for phrase in ("Exact:", *phrases):
        assert phrase in report.text, report.text


def test_a_correct_script_passes_and_leaves_nothing_behind(verified):
    before = """
        class Sink:
            def write(self, rows): open("sink", "w")
        options = dict(sinks=[Sink()], microbatch_size=3)
    """
    block = """
        try:
            for step in run:
                update(train(step))
        finally:
            open("after-the-loop", "w")
    """
    there = {*os.listdir(), "train.py"}
    assert_exact(
        verified(before, block=block),
        "Start 2: unbroken again, with workers=2 instead of 0 Start 3",
        "resumed at step 5, and interrupted before step 9 Start 6: resumed at step 9 Exact",
        "steps 0 to 11 of the first Run that trains, at train.py:",
    )
    assert set(os.listdir()) == there


def test_what_is_ignored_is_named_and_does_not_fail_a_script(verified):
    before = """
        from time import perf_counter as now, sleep
        began, mine["laps"] = now(), []
    """
    block = """
        first = run.next_step
        for step in run:
            update(train(step))
            sleep(0.01 * np.random.default_rng().random())
            mine["laps"].append(now() - began)
            # Like a count of whole seconds, `elapsed` is the same in two unbroken runs.
            run.log(x=4 / (now() - began), elapsed=step.index - first)
            if step.due("0.25 s"):
                run.log(since=step.since("0.25 s"))
    """
    report = verified(before, block=block, steps=5, ignore=["mine.laps", "x", "ela*"])
    ignored = "Ignored, and not the same: state['mine']['laps'][...], x and elapsed."
    assert_exact(report, ignored, "Intervals in time")


def test_a_copy_or_a_cache_outside_the_state_is_no_difference(verified):
    body = """
        update(loss := train(step))
        outputs, cache[step.index] = model(data), step.batch
        if step.index % 2:
            best = copy.deepcopy(model)
    """
    assert_exact(verified("import copy; cache = {}", body, steps=4))


def test_a_run_without_a_folder_and_with_a_short_plan_is_checked_to_its_end(verified):
    report = verified("path, planned = None, dict(steps=3)")
    assert_exact(report, "steps 0 to 2", "reaches the end of its plan", "has no folder")
    assert not os.path.exists("after-the-block")


@pytest.mark.parametrize(
    ("ending", "said"), [("run.stop()", "steps 0 to 2"), ("break", "leaves its loop")]
)
def test_a_run_that_ends_itself_is_checked_up_to_there(verified, ending, said):
    assert_exact(verified(body=f"update(train(step))\nif step.index == 2: {ending}"), said)
    assert not os.path.exists("after-the-block")


def test_stretches_that_a_resume_shifts_are_no_difference(verified):
    block = """
        for _ in range(2):
            run.log(before=model(data).numel() + run.next_step)
            for step in run.take(2):
                update(train(step))
            run.log(norm=model[0].weight.norm())
    """
    assert_exact(verified(block=block), "steps 0 to 3", "Stretches of run.take")


def test_of_several_runs_the_first_that_trains_is_checked(verified):
    before = """
        with Run("earlier", Plan(data, batch_size=4), {}) as run:
            run.evaluate(lambda x: dict(mean=x.mean()), run.plan)
    """
    body = """
        update(train(step))
        for folder in (None, f"inner-{step.index}"):
            with Run(folder, Plan(data, batch_size=10), {}) as inner:
                run.log(inner=len(list(inner)))
    """
    assert_exact(verified(before, body, steps=2), "steps 0 to 1", "no other Run was checked")
    assert not {"earlier", "inner-0"} & set(os.listdir())


def test_warnings_are_shown_once_though_the_script_hides_them(verified):
    before = "import warnings; warnings.simplefilter('ignore')"
    report = verified(before, "warnings.warn(f'odd at step {step.index}', NotExact)", steps=2)
    assert_exact(report, "NotExact warning: odd at step 0")
    assert report.text.count("NotExact warning") == 1


def test_data_that_cannot_be_read_by_workers_is_mentioned(verified):
    before = """
        import os
        parent = os.getpid()
        planned["transform"] = lambda x: x * (1 // (os.getpid() == parent))
    """
    assert_exact(verified(before, steps=2), "Not checked with workers=2", "ZeroDivisionError")


def test_a_config_passes_and_its_folder_is_not_made(verified):
    before = "from paceline.cli.main import main; main('train job.yaml run.device=cpu'.split())"
    assert_exact(verified(before, steps=3), "steps 0 to 2")
    assert not os.path.exists("runs")


def test_the_scripts_own_path_leads_to_the_scratch_folder(verified):
    body = """
        update(train(step))
        if step.index == 0:
            run.snapshot("best")
        else:
            run.log(best=load(path, state, at="best"), saved=len(Control(path).journal()) > 0)
    """
    assert_exact(verified(body=body, steps=3))
