"""Confidence intervals for the mean score of independent runs."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rlwire.glue.arrays import Array, Floats

SIGNIFICANCE_LEVEL = 0.05
MIN_RELIABLE_RUNS = 10  # With fewer runs, the output warns that intervals are unreliable.
RESAMPLE_COUNT = 1_999

# Fewer runs have too few distinct resamples. With more, the bootstrap gives Student's interval.
_BOOTSTRAP_RUN_COUNTS = range(8, 1_001)
# Bounds on the distance from the mean to an endpoint, in standard errors. Without them, a single
# outlier moves one endpoint arbitrarily far from the mean, and the other too close to it.
_HALF_WIDTH_BOUNDS = (1.8, 4.0)
_MAX_BATCH_CELLS = 100_000
# `stdtrit` for the run counts below `_BOOTSTRAP_RUN_COUNTS`, by degrees of freedom. Importing
# scipy.special for these would add more than 50 ms to the summary of every short experiment.
_T_QUANTILES = {
    1: 12.706204736174694,
    2: 4.302652729749462,
    3: 3.1824463052837078,
    4: 2.7764451051977934,
    5: 2.5705818356363146,
    6: 2.4469118511449786,
}


class Estimate(NamedTuple):
    """A mean, its 95% interval and the standard deviation between runs. NaN means unknown."""

    mean: float
    low: float = math.nan
    high: float = math.nan
    std: float = math.nan


def estimate_mean(scores: Floats) -> Estimate:
    """Estimate the mean of `scores`, which has one value for each run."""
    return Estimate(*estimate_column_means(scores[:, None])[:, 0].tolist())


def estimate_column_means(scores: Floats) -> Floats:
    """Estimate the mean of each column, with a studentised bootstrap interval.

    That interval keeps its coverage on skewed returns, where the percentile and BCa intervals
    are too narrow.

    Args:
        scores: Shaped (runs, columns).

    Returns:
        An array shaped (4, columns), with one row for each field of `Estimate`.
    """
    run_count, column_count = scores.shape
    if run_count < 2:
        unknown = np.full(column_count, np.nan)
        return np.array([scores[0] if run_count else unknown, unknown, unknown, unknown])
    if column_count > 1 and scores.size > _MAX_BATCH_CELLS:
        halves = np.array_split(scores, 2, axis=1)
        return np.hstack([estimate_column_means(half) for half in halves])

    scale = compute_scale(scores)
    scores = scores / scale
    mean = scores.mean(axis=0)
    std = scores.std(axis=0, ddof=1)
    standard_error = std / math.sqrt(run_count)
    if run_count in _BOOTSTRAP_RUN_COUNTS:
        lower_quantile, upper_quantile = _bootstrap_t_quantiles(scores - mean)
        low = mean - upper_quantile.clip(*_HALF_WIDTH_BOUNDS) * standard_error
        high = mean + (-lower_quantile).clip(*_HALF_WIDTH_BOUNDS) * standard_error
        low = np.clip(low, scores.min(axis=0), mean)
        high = np.clip(high, mean, scores.max(axis=0))
    else:
        half_width = compute_t_quantile(run_count - 1) * standard_error
        low = mean - half_width
        high = mean + half_width
    with np.errstate(over="ignore"):
        return np.array([mean * scale, low * scale, high * scale, std * scale])


def compute_scale(scores: Floats) -> Floats:
    """Return a power of two near each column's largest magnitude.

    Dividing by it is exact, and keeps the squares of a diverging agent's scores from overflowing.
    """
    _, exponents = np.frexp(np.abs(scores).max(axis=0))
    scale: Floats = np.ldexp(1.0, exponents - 1)
    return scale


def compute_t_quantile(degrees_of_freedom: int) -> float:
    """Return the 97.5% quantile of Student's t distribution."""
    if degrees_of_freedom in _T_QUANTILES:
        return _T_QUANTILES[degrees_of_freedom]
    from scipy.special import stdtrit  # scipy.stats takes ten times as long to import.

    return float(stdtrit(degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL / 2))


def _bootstrap_t_quantiles(centred_scores: Floats) -> Floats:
    """Return the 2.5% and 97.5% quantiles of the resampled t statistic, shaped (2, columns)."""
    run_count = len(centred_scores)
    weights = _sample_run_counts(run_count) / run_count
    means = centred_scores.T @ weights
    variances = np.maximum(centred_scores.T**2 @ weights - means**2, 1e-200)
    t_statistics = np.sort(means / np.sqrt(variances / (run_count - 1)), axis=1)
    tail_count = round((RESAMPLE_COUNT + 1) * SIGNIFICANCE_LEVEL / 2)
    return t_statistics[:, [tail_count - 1, -tail_count]].T


@lru_cache(maxsize=4)
def _sample_run_counts(run_count: int) -> Array:
    """Return how often each run occurs in each resample, shaped (runs, resamples).

    One matrix product with these counts resamples every point of a curve.
    """
    rng = np.random.default_rng(run_count)
    counts = np.empty((RESAMPLE_COUNT, run_count), np.uint8)
    for resample in counts:
        drawn_runs = (rng.random(run_count) * run_count).astype(int)
        resample[:] = np.bincount(drawn_runs, minlength=run_count)
    return counts.T
