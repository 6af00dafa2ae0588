import hard_examples
import pytest

SHORT = ("--epochs", 4)


@pytest.fixture(scope="module", autouse=True)
def quick_plateaus():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hard_examples, "FIRST_BATCH_SIZE", 256)
        patch.setattr(hard_examples, "LEAST_GAIN", 0.5)  # only the first epoch gains as much
        yield


@pytest.fixture(scope="module")
def unbroken(example, fashion):
    return example("hard_examples", fashion, *SHORT)


@pytest.fixture(scope="module")
def fixed(example, fashion):
    return example("hard_examples", fashion, *SHORT, "--fixed")


def batch_sizes(outcome):
    return [row["batch_size"] for row in outcome.rows if "batch_size" in row]


def test_the_batch_size_doubles_on_a_plateau_up_to_its_limit(unbroken, fixed):
    assert batch_sizes(unbroken) == [256, 256, 512, 512]
    assert batch_sizes(fixed) == [256] * 4


def test_the_sampler_changes_after_the_first_epoch_and_the_mlp_learns(unbroken, fixed):
    def loss(outcome, epoch):
        return sum(row["loss"] for row in outcome.rows if row["epoch"] == epoch)

    assert loss(unbroken, 0) == loss(fixed, 0)
    assert loss(unbroken, 1) != loss(fixed, 1)
    assert unbroken.printed("test accuracy") > 0.9


def test_the_shortened_run_ends_on_the_final_rate(unbroken):
    assert "steps: 180 (the first plan had 240)" in unbroken.output
    final_rate = unbroken.printed("OneCycleLR's final rate")
    assert unbroken.printed("last step's rate") == final_rate == pytest.approx(2e-3 / 25 / 1e4)


@pytest.mark.parametrize("crash_at", [70, 160])
def test_a_resumed_run_equals_the_unbroken_one(example, fashion, unbroken, crash_at):
    example("hard_examples", fashion, *SHORT, crash_at=crash_at).assert_equals(unbroken)
