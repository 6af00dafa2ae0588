from hypothesis import given
from hypothesis import strategies as st

from paceline.rerun.debug.history import History
from paceline.rerun.debug.search import fewest, result


@given(st.sets(st.integers(0, 255), max_size=5), st.sampled_from([2, 8]))
def test_just_the_culprits_are_found_and_bisection_takes_few_trials(culprits, parts):
    trials = []

    def suffice(replaced):
        yield from ()
        trials.append(culprits <= set(replaced))
        return trials[-1]

    assert result(fewest(range(256), suffice, parts=parts)) == sorted(culprits)
    if parts == 2:
        assert len(trials) <= 10 * len(culprits) + 1
    else:
        assert trials.count(False) <= 4 * len(culprits)


def test_a_batch_that_is_all_bad_takes_about_one_trial_a_sample():
    trials = []

    def suffice(replaced):
        yield from ()
        trials.append(replaced)
        return len(replaced) == 256

    assert result(fewest(range(256), suffice)) == list(range(256)) and len(trials) < 270


def test_a_value_that_is_infinite_until_it_is_first_set_is_no_fault():
    inf = float("inf")
    pairs = [(1.0, inf), (1.0, inf), (0.9, 0.5), (inf, 0.5)]
    history = History([dict(step=s, loss=a, best_loss=b) for s, (a, b) in enumerate(pairs)])
    assert history.not_finite(history.telling) == {3: ["loss"]}
