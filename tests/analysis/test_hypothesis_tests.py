"""Tests of a difference between two means, against SciPy and against values computed by hand."""

import numpy as np
import pytest
from scipy import stats

from rlwire.analysis.inference.hypothesis_tests import (
    apply_holm_correction,
    compare_paired,
    compare_unpaired,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def samples():
    return np.random.default_rng(2).normal([[0], [1]], [[1], [3]], (2, 12))


def assert_matches_scipy(difference, scipy_result):
    expected = (*scipy_result.confidence_interval(), scipy_result.pvalue)
    assert (difference.low, difference.high, difference.p_value) == pytest.approx(expected)


def test_paired_difference_matches_scipy(samples):
    first, second = samples[:, :7]
    assert_matches_scipy(compare_paired(first, second), stats.ttest_rel(first, second))


def test_unpaired_difference_matches_scipy(samples):
    first, second = samples
    expected = stats.ttest_ind(first, second[:7], equal_var=False)
    assert_matches_scipy(compare_unpaired(first, second[:7]), expected)


def test_unpaired_difference_accepts_one_constant_sample(samples):
    first, _ = samples
    assert_matches_scipy(
        compare_unpaired(first, np.full(5, 0.3)), stats.ttest_1samp(first - 0.3, 0)
    )


def test_constant_differences_use_exact_tests():
    assert compare_paired(np.ones(3), np.zeros(3)).p_value == 0.25
    assert compare_paired(np.ones(30), np.ones(30)).p_value == 1
    assert compare_unpaired(np.ones(2), np.zeros(2)).p_value == pytest.approx(1 / 3)


@pytest.mark.parametrize("compare", [compare_paired, compare_unpaired])
def test_rounding_error_is_not_significant(compare):
    scores = np.array([0.1 + 0.2, 0.3, 0.7 - 0.4])  # Equal except in their last digits.
    exact_p_value = compare(np.ones(3), np.zeros(3)).p_value
    assert compare(scores + 0.1, scores[::-1]).p_value == exact_p_value >= 0.1
    assert compare(np.full(30, 0.1 + 0.2), np.full(30, 0.3)) == (0, 0, 0, 1)


def test_constant_shift_of_varying_scores_uses_sign_test():
    scores = np.array([-131.7, -15.2, 1_003.9])
    assert compare_paired(scores + 0.1, scores).p_value == 0.25


def sample_score_pairs(run_count):
    rng = np.random.default_rng(run_count)
    for sample in (rng.lognormal, rng.exponential, lambda size: rng.integers(2, size=size)):
        for _ in range(150):
            yield sample(size=run_count) * rng.choice([1.0, 2.0]), sample(size=run_count) * 1.0


@pytest.mark.parametrize("compare", [compare_paired, compare_unpaired])
@pytest.mark.parametrize("run_count", [3, 10, 30])
def test_interval_excludes_zero_exactly_when_significant(compare, run_count):
    differences = [compare(first, second) for first, second in sample_score_pairs(run_count)]
    is_significant = [difference.p_value < 0.05 for difference in differences]
    excludes_zero = [difference.low > 0 or difference.high < 0 for difference in differences]
    assert excludes_zero == is_significant
    assert 0 < sum(is_significant) < len(differences)


@pytest.mark.parametrize("run_count", [3, 10, 30])
def test_paired_p_value_is_never_below_plain_t_test(run_count):
    pairs = [pair for pair in sample_score_pairs(run_count) if np.ptp(np.subtract(*pair))]
    p_values = np.array([compare_paired(first, second).p_value for first, second in pairs])
    plain_p_values = stats.ttest_rel(*np.swapaxes(pairs, 0, 1), axis=1).pvalue
    assert (p_values >= plain_p_values * (1 - 1e-9)).all()


def test_holm_correction_matches_hand_computation():
    corrected = apply_holm_correction(np.array([0.04, 0.01, 0.03, 0.5]))
    assert corrected == pytest.approx([0.09, 0.04, 0.09, 0.5])
