import pytest
from sentiment import build_vocabulary, ngrams


@pytest.fixture(scope="module", params=[[], ["--stream"]], ids=["in memory", "stream"])
def arguments(request, sst):
    return ["sentiment", sst, "--epochs", 2, *request.param]


@pytest.fixture(scope="module")
def unbroken(example, arguments):
    return example(*arguments)


def test_it_learns_over_several_epochs(unbroken):
    assert unbroken.rows[-1]["epoch"] == 1
    assert unbroken.printed("test accuracy") > 0.62


def test_the_weights_that_are_tested_are_the_best_on_validation(unbroken):
    best = max(row.get("val_accuracy", 0) for row in unbroken.rows)
    assert unbroken.printed("validation accuracy") == round(best, 4)


def test_a_run_resumed_in_mid_epoch_equals_the_unbroken_one(example, arguments, unbroken):
    example(*arguments, crash_at=unbroken.rows[-2]["step"]).assert_equals(unbroken)


def test_the_vocabulary_holds_the_ngrams_of_the_given_sentences_only():
    vocabulary = build_vocabulary([(["not", "bad"], 1)])
    encoded = vocabulary.encode(ngrams(["not", "bad", "fun"]), is_pretokenized=True)
    assert encoded.tokens == ["not", "bad", "<unk>", "not bad", "<unk>"]
