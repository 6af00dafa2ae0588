"""Scripts that are not exact: the step, the value and the cause that the report names."""

import pytest

COUNT = "total += 1\n"


def assert_found(report, *phrases):
    assert not report.exact, report.text
    for phrase in phrases:
        assert phrase in report.text, report.text


@pytest.mark.parametrize(
    ("body", "differs"),
    [
        ("update(train(step) * total)", "state['model']['0.weight']"),
        ("update(train(step)); mine['total'] = total", "state['mine']['total'] is 1, not 2"),
        ("update(train(step)); run.log(total=total)", "the logged value 'total' is 1, not 2"),
    ],
)
def test_a_running_total_that_is_left_out_of_the_state_is_named(verified, body, differs):
    # The loop leaves gradients behind and reads the clock. Neither is to blame.
    report = verified("import time; total = 0; began = time.time()", COUNT + body)
    assert_found(
        report,
        "first difference is at step 1. Run: resumed at step 1",
        f"Differs: {differs}",
        "left out of the state",
        "not restored at step 1: total (is 0, should be 1). ",
    )


def test_a_scheduler_that_is_left_out_of_the_state_is_named(verified):
    report = verified(
        "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)",
        "update(train(step)); scheduler.step()",
    )
    assert_found(report, "at step 2.", "['param_groups'][0]['lr']", "at step 1: scheduler. ")


def test_an_unseeded_initialisation_differs_before_the_first_step(verified):
    report = verified("torch.default_generator.seed(); model[2].reset_parameters()")
    assert_found(
        report, "before step 0", "Differs: state['model']['2.weight']", "unseeded initialisation"
    )


@pytest.mark.parametrize(("seed", "step"), [("0", 1), ("", 0)])
def test_a_module_level_generator_in_a_transform_is_found(verified, project, seed, step):
    (project / "noise.py").write_text(f"import numpy\nrng = numpy.random.default_rng({seed})")
    report = verified("""
        import sys; sys.path.insert(0, ".")
        def jitter(x):
            import noise
            return x + noise.rng.random()
        planned["transform"] = jitter
    """)
    assert_found(report, f"at step {step}.", "Differs: the batch", "a module-level one")


def test_gradients_that_are_never_zeroed_are_found(verified):
    report = verified(body="train(step).backward(); optimizer.step()", steps=2)
    assert_found(report, "at step 1.", "['0.weight']", "Gradients are carried")


def test_gradient_accumulation_over_steps_is_not_blamed_for_another_fault(verified):
    body = """
        (train(step) * (total := total + 1)).backward()
        if step.index % 2:
            optimizer.step()
            optimizer.zero_grad()
    """
    assert_found(verified("total = 0", body, steps=2), "total (is 0, should be 1)")


def test_a_dataset_that_the_loop_changes_is_found_under_workers(verified):
    before = """
        class Scaled:
            level, rows = 1, data
            def __len__(self): return 20
            def __getitem__(self, index): return self.rows[index] / self.level
        data, options["workers"] = Scaled(), 1
    """
    report = verified(before, "update(train(step)); data.level += step.ends_epoch")
    assert_found(report, "at step 5.", "workers=0 instead of 1", "the batch", "run.reload_data()")


def test_a_value_that_is_lost_only_after_an_epoch_is_found(verified):
    body = """
        update(train(step) * scale)
        scale = 0.5 if step.ends_epoch else scale
    """
    assert_found(verified("scale = 1", body), "at step 5.", "scale (is 1, should be 0.5)")


def test_a_stop_that_a_resume_puts_off_is_a_difference(verified):
    report = verified("total = 0", COUNT + "if total == 4: run.stop()")
    assert_found(report, "at step 3.", "goes on, where the unbroken one stops itself")


def test_an_entry_that_is_not_loaded_is_told_from_one_that_is_not_saved(verified):
    before = """
        class Counter:
            n = 0
            def state_dict(self): return dict(n=self.n)
            def load_state_dict(self, saved): pass
        counter = state["counter"] = Counter()
    """
    assert_found(verified(before, "counter.n += 1"), "['counter']['n']", "does not restore it")


def test_logging_before_the_loop_is_found(verified):
    block = """
        run.log(first=run.next_step)
        for step in run:
            update(train(step))
    """
    assert_found(verified(block=block), "at step 0.", "'first'", "logs before its loop")


def test_an_unseeded_logged_value_is_found(verified):
    report = verified(body="run.log(draw=np.random.default_rng().random())", steps=2)
    assert_found(report, "at step 0.", "logged value 'draw'", "something unseeded", "--ignore draw")


def test_a_counter_is_found_though_it_is_logged_under_the_name_of_a_time(verified):
    report = verified("import time; total = 0", COUNT + "run.log(episode_duration=total)", steps=2)
    assert_found(report, "'episode_duration' is 1, not 2", "total (is 0, should be 1)")


def test_an_ema_that_is_left_out_of_the_state_is_named(verified):
    before = "ema = torch.optim.swa_utils.AveragedModel(model)"
    report = verified(before, "update(train(step)); ema.update_parameters(model)", steps=3)
    assert_found(report, "Differs: the variable ema", "The loop changes ema")


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        ("options['if_exists'] = 'restart'", 'if_exists="restart", so after a kill'),
        ("import time; path = f'runs/{time.time()}'", "another folder at each start"),
    ],
)
def test_a_script_that_never_resumes_is_not_exact(verified, before, cause):
    assert_found(verified(before, steps=2), "it never resumes", cause)


def test_an_ignored_time_that_feeds_the_weights_is_not_excused(verified):
    body = "mine['time'] = time.time() % 1; update(train(step) * mine['time'])"
    report = verified("import time", body, steps=2, ignore=["time"])
    assert_found(report, "at step 0.", "Differs: state['model']")


def test_a_script_that_fails_only_when_resumed_is_not_exact(verified):
    report = verified(body="if step.index == 0: first = 1\nrun.log(first=first)")
    assert_found(report, "NOT EXACT: when resumed at step 1", "NameError", "| Traceback")
