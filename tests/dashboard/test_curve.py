import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.dashboard.curve import Curve, View

NAN, INF = float("nan"), float("inf")


def curve(values, steps=None):
    steps = range(len(values)) if steps is None else steps
    return Curve(np.array(steps, np.int64), np.array(values, float))


def points(drawn, series="extremes"):
    return dict(zip(drawn[series]["steps"].tolist(), drawn[series]["values"].tolist(), strict=True))


def test_spikes_of_one_step_in_a_million_are_kept_at_their_own_steps():
    values = np.random.default_rng(0).random(10**6)
    values[[123_457, 765_431]] = 50, -50
    kept = points(curve(values).drawn(View(0, 10**6, 1000)))
    assert (kept[123_457], kept[765_431]) == (50, -50)
    assert len(kept) <= 2 * 1000 + 2


@given(
    logged=st.dictionaries(st.integers(0, 300), st.integers(-5, 5), min_size=1),
    first=st.integers(0, 300),
    span=st.integers(0, 300),
    width=st.integers(1, 40),
    smooth=st.integers(2, 50),
)
def test_each_bucket_keeps_its_extremes_and_means_are_of_all_points(
    logged, first, span, width, smooth
):
    steps, view = sorted(logged), View(first, first + span, width, smooth)
    drawn = curve([logged[step] for step in steps], steps).drawn(view)
    kept = points(drawn)
    assert list(kept) == sorted(kept)
    assert kept.items() <= logged.items()
    for step in (step for step in steps if view.first <= step <= view.last):
        near = [value for at, value in kept.items() if at // view.bucket == step // view.bucket]
        assert min(near) <= logged[step] <= max(near)
    for step, mean in points(drawn, "regular").items():
        window = [value for at, value in logged.items() if step - smooth < at <= step]
        assert mean == pytest.approx(np.mean(window))


def test_a_close_view_has_every_step_and_one_beyond_each_edge():
    drawn = curve(np.arange(10_000)).drawn(View(500, 510, 1000))
    assert list(points(drawn)) == list(points(drawn, "regular")) == list(range(499, 512))
    assert drawn["latest"] == {"step": 9999, "value": 9999}


def test_values_that_are_not_finite_are_listed_apart_and_spoil_no_mean():
    drawn = curve([1, NAN, 3, INF, -INF]).drawn(View(0, 4, 100, smooth=10))
    assert points(drawn, "regular") == pytest.approx({0: 1, 2: 2})
    assert list(points(drawn, "not_finite")) == [1, 3, 4]
    assert drawn["latest"]["value"] == -INF


def test_a_metric_that_was_never_finite_has_marks_and_no_line():
    drawn = curve([NAN, NAN]).drawn(View(0, 1, 100, smooth=5))
    assert points(drawn) == points(drawn, "regular") == {}
    assert list(points(drawn, "not_finite")) == [0, 1]


def test_a_huge_value_does_not_drown_the_means_after_it():
    drawn = curve([1e308, 1e308, 1, 2, 3]).drawn(View(0, 4, 100, smooth=2))
    assert drawn["regular"]["values"] == pytest.approx([1e308, 1e308, 5e307, 1.5, 2.5])
    assert drawn["latest"] == {"step": 4, "value": 2.5}
