import pytest
from PIL import Image

POISONED = [37, 62, 87]  # of 125 steps


@pytest.fixture(scope="module")
def unbroken(example, fashion):
    return example("loss_spikes", fashion, first="guarded")


def test_the_poison_ruins_only_the_unguarded_run(unbroken):
    assert unbroken.printed("unguarded") < 0.3
    assert unbroken.printed("clean") > 0.9
    assert unbroken.printed("guarded") == pytest.approx(unbroken.printed("clean"), abs=0.02)


def test_the_guard_finds_just_the_poisoned_steps_and_every_step_is_trained_once(unbroken):
    assert f"spikes at steps {POISONED}" in unbroken.output
    assert [row["step"] for row in unbroken.rows] == list(range(125))


def test_the_losses_are_drawn(unbroken):
    with Image.open(unbroken.folder.parent / "losses.png") as picture:
        assert picture.size == (900, 280)


def test_a_run_that_crashes_on_a_spike_resumes_to_the_same_end(example, fashion, unbroken):
    example("loss_spikes", fashion, crash_at=POISONED[1], first="guarded").assert_equals(unbroken)
