import pytest

ARGUMENTS = "--steps", 70, "--labels", 10


@pytest.fixture(scope="module")
def unbroken(example, fashion):
    return example("semi_supervised", fashion, *ARGUMENTS)


def test_it_learns_and_comes_to_use_unlabelled_images(unbroken):
    assert unbroken.printed("test accuracy") > 0.6
    assert unbroken.rows[0]["confident"] == 0 < unbroken.rows[-1]["confident"]


def test_a_resumed_run_equals_the_unbroken_one(example, fashion, unbroken):
    example("semi_supervised", fashion, *ARGUMENTS, crash_at=55).assert_equals(unbroken)


def test_the_baseline_starts_alike_and_reads_no_unlabelled_image(example, fashion, unbroken):
    baseline = example("semi_supervised", fashion, *ARGUMENTS, "--labelled-only")
    assert "unlabelled" in unbroken.output and "unlabelled" not in baseline.output
    assert baseline.rows[0]["loss"] == unbroken.rows[0]["loss"]
