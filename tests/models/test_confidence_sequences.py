import numpy as np
import pytest
from pytest import approx
from scipy import stats

from explorank.models.confidence_sequences import (
    ClusteredRatio,
    compute_difference_interval,
    compute_interval,
    has_sample_ratio_mismatch,
)


def build_ratio(numerators, denominators, is_rate=False):
    ratio = ClusteredRatio(is_rate)
    for y, x in zip(numerators, denominators, strict=True):
        ratio.add_user(y, x)
    return ratio


def test_variance_matches_a_bootstrap_over_users():
    rng = np.random.default_rng(0)
    counts = rng.geometric(0.2, 500)
    sums = counts * rng.normal(3, 1, 500)
    samples = rng.integers(500, size=(4000, 500))
    expected = np.var(sums[samples].sum(axis=1) / counts[samples].sum(axis=1))
    assert build_ratio(sums, counts).compute_variance() == approx(expected, rel=0.08)


def test_interval_ends_where_the_mixture_likelihood_ratio_reaches_twenty():
    ratio = build_ratio(np.random.default_rng(0).normal(size=1000), np.ones(1000))
    standard_error = ratio.compute_variance() ** 0.5
    distance = compute_interval(ratio)[1] - ratio.value
    mixture_sd = standard_error * (1 + 1000 / 250) ** 0.5
    assert stats.norm.pdf(distance, 0, mixture_sd) / stats.norm.pdf(distance, 0, standard_error) == approx(20)


def test_few_users_equal_ratings_and_few_choices_show_no_winner():
    assert compute_interval(build_ratio([1] * 29, [1] * 29)) is None
    low, high = compute_difference_interval(*(build_ratio([0.1] * n, [1] * n) for n in (50, 70)), 1)
    assert low <= 0 <= high
    without_choices = build_ratio([0] * 100, [1] * 100, is_rate=True)
    assert compute_interval(without_choices)[1] > 0.03  # the rule of three
    low, high = compute_difference_interval(
        without_choices, build_ratio([1] * 99 + [0] * 9900, [1] * 9999, True), 1
    )
    assert low < 0 < high


@pytest.mark.parametrize(
    ("user_counts", "shares", "expected"),
    [
        ([0, 0], [0.5, 0.5], False),
        ([5100, 4900], [0.5, 0.5], False),
        ([5300, 4700], [0.5, 0.5], True),
        ([900, 100], [0.9, 0.1], False),
        ([900, 20], [0.9, 0.1], True),
        ([1000, 0], [1.0, 1e-18], False),
    ],
)
def test_sample_ratio_mismatch(user_counts, shares, expected):
    assert has_sample_ratio_mismatch(user_counts, shares) is expected


def test_a_difference_of_rates_stays_between_minus_one_and_one():
    never, always = (build_ratio([count] * 50, [1] * 50, is_rate=True) for count in (0, 1))
    assert compute_difference_interval(never, always, 1)[0] == -1
    assert compute_difference_interval(always, never, 1)[1] == 1
