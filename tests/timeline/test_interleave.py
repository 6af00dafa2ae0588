import numpy as np
import pytest

from paceline.timeline.interleave import Interleave


def shares_of(kind, rng, count):
    weights = {
        "even": lambda: rng.random(count),
        "skewed": lambda: 10 ** rng.uniform(-6, 0, count),
        "groups": lambda: (10 ** rng.uniform(-4, 0, 8))[rng.geometric(0.6, count).clip(max=7)],
        "some off": lambda: np.maximum(rng.random(count) - 0.6, np.eye(count)[rng.integers(count)]),
    }[kind]()
    return weights / weights.sum()


@pytest.mark.parametrize("kind", ["even", "skewed", "groups", "some off"])
@pytest.mark.parametrize("start", [0, 10**6 - 7, 10**12 + 3])
def test_counts_follow_the_turns_and_stay_within_2_of_their_shares(kind, start):
    shares = shares_of(kind, np.random.default_rng(start), 100)
    turns = Interleave(shares).turns(start, start + 700)
    counts = Interleave(shares).counts(start) + np.eye(100, dtype=int)[turns].cumsum(0)
    assert counts[-1].tolist() == Interleave(shares).counts(start + 700).tolist()
    assert abs(counts - np.arange(start + 1, start + 701)[:, None] * shares).max() < 2
    assert shares[turns].all()


@pytest.mark.parametrize(("kind", "count"), [("some off", 3), ("skewed", 30)])
def test_thousands_of_changes_add_up_no_error(kind, count):
    rng = np.random.default_rng(0)
    interleave = Interleave(shares := shares_of(kind, rng, count))
    errors = np.zeros(count)
    for length in rng.integers(1, 9, 2000).tolist():
        errors += np.bincount(interleave.turns(0, length), minlength=count) - length * shares
        assert abs(errors).max() < 2
        interleave = interleave.followed_by(shares := shares_of(kind, rng, count), length)


def test_the_turns_are_those_of_stored_runs():
    interleave = Interleave([0.6, 0.3, 0.07, 0.03])
    assert "".join(map(str, interleave.turns(0, 30))) == "010010201001030100100102010010"
    assert (
        "".join(map(str, interleave.turns(10**12 - 15, 10**12 + 15)))
        == "100100102010010010010201001030"
    )


@pytest.mark.parametrize("kind", ["even", "groups", "some off"])
def test_the_turns_do_not_depend_on_how_many_are_asked_for_at_once(kind):
    shares = shares_of(kind, np.random.default_rng(0), 5)
    whole, piecemeal = Interleave(shares).turns(0, 3000), Interleave(shares)
    for start, stop in [(0, 1), (1, 30), (250, 260), (2900, 3000), (255, 256), (256, 2000)]:
        assert piecemeal.turns(start, stop).tolist() == whole[start:stop].tolist()
        for at in (start // 2, stop, 3000):
            assert piecemeal.counts(at).tolist() == np.bincount(whole[:at], minlength=5).tolist()
