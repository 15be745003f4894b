"""Statistics across tasks, against SciPy, against values computed by hand, and by simulation."""

import numpy as np
import pytest
from scipy import stats

from rlwire.analysis.inference.stratified_bootstrap import (
    aggregate_scores,
    estimate_improvement_probability,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

THRESHOLDS = np.array([-1.0, 0.5, 1.0, 2.0])


@pytest.fixture(params=[(5, 10), (3, 7), (2, 1)], ids=str)
def agent_scores(request):
    """The scores of two agents, shaped (2, tasks, runs), with ties."""
    return np.random.default_rng(0).exponential(size=(2, *request.param)).round(1)


def test_aggregates_match_scipy(agent_scores):
    scores, _ = agent_scores
    iqm, mean, profile = aggregate_scores(list(scores), THRESHOLDS)
    assert iqm.mean == pytest.approx(stats.trim_mean(scores, 0.25, None))
    assert mean.mean == pytest.approx(scores.mean())
    assert profile[0] == pytest.approx([(scores > threshold).mean() for threshold in THRESHOLDS])


@pytest.mark.parametrize("is_paired", [False, True], ids=["independent", "paired"])
def test_improvement_probability_matches_mann_whitney(agent_scores, is_paired):
    first, second = agent_scores
    task_count, run_count = first.shape
    keys = ["seeds"] * task_count if is_paired else ()
    expected = stats.mannwhitneyu(first, second, axis=1).statistic.mean() / run_count**2
    estimate = estimate_improvement_probability(list(first), list(second), keys, keys)
    assert estimate.mean == pytest.approx(expected)


def test_tasks_have_equal_weight_with_unequal_run_counts():
    few_runs = np.array([0.0, 1.0, 2.0, 3.0])
    many_runs = np.repeat([10.0, 11.0, 12.0, 13.0], 3)
    iqm, mean, _ = aggregate_scores([few_runs, many_runs], THRESHOLDS)
    assert (iqm.mean, mean.mean) == pytest.approx(((2 + 3 + 10 + 11) / 4, 6.5))


@pytest.mark.slow
def test_intervals_cover_true_values():
    rng = np.random.default_rng(1)

    def sample_scores(run_count):
        return rng.gamma(3, size=(5, run_count)) + np.arange(5)[:, None]

    true_iqm = stats.trim_mean(sample_scores(200_000), 0.25, None)
    true_probability = (sample_scores(10**5) + 1 > sample_scores(10**5)).mean()
    iqm_hits = []
    probability_hits = []
    for _ in range(400):
        first = list(sample_scores(6))
        second = list(sample_scores(6) - 1)
        iqm = aggregate_scores(first, THRESHOLDS).iqm
        probability = estimate_improvement_probability(first, second)
        iqm_hits.append(iqm.low <= true_iqm <= iqm.high)
        probability_hits.append(probability.low <= true_probability <= probability.high)
    assert 0.92 <= np.mean(iqm_hits) <= 0.98
    assert 0.92 <= np.mean(probability_hits) <= 0.98


@pytest.mark.slow
@pytest.mark.parametrize(("correlation", "max_coverage"), [(0.5, 0.98), (0.99, 1)])
def test_paired_improvement_interval_covers_true_probability(correlation, max_coverage):
    """Both agents share the effect of each seed, on three variants of one environment.

    If that effect is nearly all of the variance, the interval is conservative.
    """
    rng = np.random.default_rng(2)
    gain = 0.2
    true_probability = stats.norm.cdf(gain / np.sqrt(2))
    keys = ["seeds"] * 3
    hits = []
    for _ in range(400):
        seed_effects = np.sqrt(correlation) * rng.normal(size=10)
        first, second = seed_effects + np.sqrt(1 - correlation) * rng.normal(size=(2, 3, 10))
        estimate = estimate_improvement_probability(list(first + gain), list(second), keys, keys)
        hits.append(estimate.low <= true_probability <= estimate.high)
    assert 0.92 <= np.mean(hits) <= max_coverage
