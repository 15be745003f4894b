"""Intervals for a mean, against SciPy and by simulation. `pytest -s` prints the coverage."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from rlwire.analysis.inference.intervals import estimate_column_means, estimate_mean

# Each distribution's sampling function and true mean.
DISTRIBUTIONS = {
    "normal": (lambda rng, size: rng.normal(size=size), 0),
    "uniform": (lambda rng, size: rng.random(size), 0.5),
    "exponential": (lambda rng, size: rng.exponential(size=size), 1),
    "log-normal": (lambda rng, size: rng.lognormal(size=size), np.exp(0.5)),
    "heavy tails": (lambda rng, size: rng.standard_t(3, size), 0),
    "a tenth fail": (
        lambda rng, size: rng.normal(-150, 20, size) - 850 * (rng.random(size) < 0.1),
        -235,
    ),
    "win rate": (lambda rng, size: rng.binomial(20, 0.5, size) / 20, 0.5),
}


def measure_coverage(sample, true_mean, run_count=30):
    _, low, high, _ = estimate_column_means(sample(np.random.default_rng(0), (run_count, 5_000)))
    coverage = np.mean((low <= true_mean) & (true_mean <= high))
    print(f"coverage with {run_count} runs: {coverage:.1%}")
    return coverage


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_interval_covers_true_mean_with_30_runs(distribution):
    assert 0.92 <= measure_coverage(*DISTRIBUTIONS[distribution]) <= 0.98


def test_interval_is_conservative_for_bernoulli_scores():
    assert measure_coverage(lambda rng, size: 1.0 * (rng.random(size) < 0.5), 0.5) >= 0.95


def test_interval_matches_scipy_studentised_bootstrap():
    scores = np.random.default_rng(1).gamma(4, size=30)

    def compute_t_statistic(sample, axis):
        return (sample.mean(axis) - scores.mean()) / stats.sem(sample, axis)

    result = stats.bootstrap(
        [scores], compute_t_statistic, method="percentile", n_resamples=50_000, rng=0
    )
    high, low = scores.mean() - np.array(result.confidence_interval) * stats.sem(scores)
    estimate = estimate_mean(scores)
    assert (estimate.low, estimate.high) == pytest.approx((low, high), abs=0.05 * (high - low))
    assert estimate.std == pytest.approx(scores.std(ddof=1))


def test_interval_is_deterministic():
    scores = np.random.default_rng(1).gamma(4, size=30)
    assert estimate_mean(scores) == estimate_mean(scores)


@pytest.mark.parametrize("run_count", [*range(2, 8), 1_001])
def test_interval_is_student_outside_bootstrap_range(run_count):
    scores = np.random.default_rng(run_count).normal(size=run_count)
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    estimate = estimate_mean(scores)
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected))


@pytest.mark.filterwarnings("error")
@given(st.lists(st.floats(-1e300, 1e300), min_size=2, max_size=40))
def test_interval_contains_mean_for_any_scores(scores):
    mean, low, high, std = estimate_mean(np.array(scores))
    assert low <= mean <= high
    assert 0 <= std < np.inf
