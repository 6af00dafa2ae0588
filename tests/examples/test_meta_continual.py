import pytest

SHORT = ("--steps", 30, "--orders", 1)


@pytest.fixture(scope="module")
def unbroken(example, omniglot):
    return example("meta_continual", omniglot, *SHORT)


def test_meta_training_beats_the_untrained_network(unbroken):
    assert unbroken.printed("meta-trained") > unbroken.printed("untrained") + 0.1


def test_alphabets_that_are_in_both_parts_are_not_tested(unbroken):
    assert f"on {2 * 6} unseen characters" in unbroken.output


def test_a_resumed_run_equals_the_unbroken_one(example, omniglot, unbroken):
    example("meta_continual", omniglot, *SHORT, crash_at=27).assert_equals(unbroken)
