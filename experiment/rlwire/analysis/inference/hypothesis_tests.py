"""Tests of the difference between two configurations' mean scores."""

import math
import warnings
from typing import NamedTuple

import numpy as np

from rlwire.analysis.inference.intervals import (
    SIGNIFICANCE_LEVEL,
    compute_scale,
    compute_t_quantile,
    estimate_mean,
)
from rlwire.glue.arrays import Floats

RELATIVE_TOLERANCE = 1e-11  # Scores that differ by less than this fraction are equal.


class Difference(NamedTuple):
    """The first sample's mean minus the second's, with its 95% interval and two-sided p-value."""

    mean: float
    low: float
    high: float
    p_value: float


def compare_paired(first: Floats, second: Floats) -> Difference:
    """Apply the paired t-test, with the standard error widened for skewed differences.

    Each endpoint of the interval is Student's or the bootstrap's, whichever is further from the
    mean. The test uses the endpoint nearer zero, so p < 0.05 exactly when zero is outside.
    """
    from scipy.special import stdtr

    run_count = len(first)
    scale = float(compute_scale(np.concatenate([first, second])))
    first = first / scale
    second = second / scale
    tolerances = RELATIVE_TOLERANCE * np.maximum(np.abs(first), np.abs(second))
    differences = np.where(np.abs(first - second) > tolerances, first - second, 0.0)
    mean, low, high, std = estimate_mean(differences)
    if run_count < 2 or np.ptp(differences) <= tolerances[differences != 0].max(initial=0):
        sign_test_p_value = 2.0 ** (1 - run_count)
        return _build_constant_difference(mean * scale, sign_test_p_value, run_count)

    critical_value = compute_t_quantile(run_count - 1)
    student_half_width = critical_value * std / math.sqrt(run_count)
    lower_width = max(mean - low, student_half_width)
    upper_width = max(high - mean, student_half_width)
    t_statistic = critical_value * mean / (lower_width if mean > 0 else upper_width)
    return Difference(
        mean=mean * scale,
        low=(mean - lower_width) * scale,
        high=(mean + upper_width) * scale,
        p_value=2 * float(stdtr(run_count - 1, -abs(t_statistic))),
    )


def compare_unpaired(first: Floats, second: Floats) -> Difference:
    """Apply Welch's t-test, or a permutation test if both samples are constant."""
    min_run_count = min(len(first), len(second))
    scale = float(compute_scale(np.concatenate([first, second])))
    first = first / scale
    second = second / scale
    mean = float(first.mean() - second.mean())
    if abs(mean) <= RELATIVE_TOLERANCE:
        mean = 0.0
    if min_run_count < 2:
        return Difference(mean * scale, math.nan, math.nan, 1.0)
    if max(np.ptp(first), np.ptp(second)) <= RELATIVE_TOLERANCE:
        permutation_p_value = 2 / math.comb(len(first) + len(second), min_run_count)
        return _build_constant_difference(mean * scale, permutation_p_value, min_run_count)

    from scipy.stats import ttest_ind  # The import is slow, and most comparisons are paired.

    with warnings.catch_warnings():
        # SciPy warns if one sample is constant, but the other one then supplies the variance.
        warnings.filterwarnings("ignore", "Precision loss", RuntimeWarning)
        result = ttest_ind(first, second, equal_var=False)
    low, high = result.confidence_interval(1 - SIGNIFICANCE_LEVEL)
    return Difference(mean * scale, float(low) * scale, float(high) * scale, float(result.pvalue))


def apply_holm_correction(p_values: Floats) -> Floats:
    """Return p-values adjusted by Holm's method, which bounds the family-wise error rate."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1.0)


def _build_constant_difference(difference: float, p_value: float, run_count: int) -> Difference:
    """Describe a `difference` that has no variance. It has an interval only if it is certain."""
    if not difference:
        p_value = 1.0
    has_interval = run_count > 1 and (p_value < SIGNIFICANCE_LEVEL or not difference)
    endpoint = difference if has_interval else math.nan
    return Difference(difference, endpoint, endpoint, p_value)
