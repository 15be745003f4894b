"""Smooths learning curves by averaging each run over wider, non-overlapping bins.

Unlike a moving average, this does not shift values in time, and it preserves a curve's mean.
"""

import math
from collections.abc import Sequence

import numpy as np

from rlwire.analysis.aggregation.accumulator import Curves
from rlwire.glue.arrays import Floats

_TARGET_NOISE = 0.015  # As a fraction of the range of the mean curves.
_MIN_POINTS = 20
_MERGE_FACTORS = (10, 5, 4, 2, 1)


def measure_point_spacing(all_curves: Sequence[Curves]) -> float:
    """Return the median distance between the points of the line that has the most points."""
    positions = max((curves.positions for curves in all_curves), key=len, default=np.empty(0))
    return float(np.median(np.diff(positions))) if len(positions) > 1 else 1.0


def choose_merge_factor(all_curves: Sequence[Curves]) -> int:
    """Return how many points to merge to bring the noisiest mean curve to the target noise."""
    complete = [curves.values[:, ~np.isnan(curves.values).any(axis=0)] for curves in all_curves]
    complete = [values for values in complete if values.shape[1] >= 2 * _MIN_POINTS]
    if not complete:
        return 1
    value_range = np.ptp(np.concatenate([values.mean(axis=0) for values in complete]))
    if not value_range:
        return 1
    noise_ratio = max(map(_estimate_noise, complete)) / value_range / _TARGET_NOISE
    required_factor = math.ceil(min(noise_ratio, max(_MERGE_FACTORS)) ** 2)
    allowed_factor = min(values.shape[1] for values in complete) // _MIN_POINTS
    limit = max(min(required_factor, allowed_factor), 1)
    return next(factor for factor in _MERGE_FACTORS if factor <= limit)


def merge_bins(curves: Curves, bin_width: int) -> Curves:
    """Return each run's weighted means over bins of `bin_width` episodes or steps."""
    if not len(curves.positions):
        return curves
    starts = np.flatnonzero(np.diff(np.ceil(curves.positions / bin_width), prepend=-1))
    widths = np.add.reduceat(curves.widths, starts)
    positions = np.add.reduceat(curves.positions * curves.widths, starts) / widths
    is_known = ~np.isnan(curves.values)
    weights = np.add.reduceat(is_known * curves.weights, starts, axis=1)
    with np.errstate(invalid="ignore"):
        weighted_values = np.where(is_known, curves.values * curves.weights, 0)
        means = np.add.reduceat(weighted_values, starts, axis=1) / weights
    return Curves(positions, means, widths, weights)


def _estimate_noise(values: Floats) -> float:
    """Estimate the error in a point of the mean curve, excluding each run's constant offset."""
    # Second differences cancel the trend. For white noise, their mean magnitude is √(12/π) σ.
    second_differences = np.diff(values.mean(axis=0), 2)
    white_noise = float(np.abs(second_differences).mean()) / math.sqrt(12 / math.pi)
    if len(values) == 1:
        return white_noise
    # If an episode spans several points, its noise is correlated, but it still varies by run.
    std_between_runs = (values - values.mean(axis=1, keepdims=True)).std(axis=0, ddof=1)
    return max(white_noise, float(std_between_runs.mean()) / math.sqrt(len(values)))
