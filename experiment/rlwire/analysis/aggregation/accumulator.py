"""Accumulates one measure of every run into window means and curves, in bounded memory."""

from typing import NamedTuple

import numpy as np

from rlwire.analysis.aggregation.run_index import RunIndex
from rlwire.analysis.measure_names import Window, get_window_length
from rlwire.glue.arrays import Array, Floats

_MIN_BINS = 5
_MAX_BINS = 200
_MAX_CELLS = 500_000  # The total number of bins over all runs.


class Curves(NamedTuple):
    """The curves of a cohort's runs.

    Attributes:
        positions: The episode or step at the centre of each point.
        values: Shaped (runs, points).
        widths: The number of episodes or steps that each point covers.
        weights: The weight of each value in its run's mean, shaped like `values`.
    """

    positions: Floats
    values: Floats
    widths: Floats
    weights: Floats


class MeasureAccumulator:
    """Each run's weighted mean of one measure, in each window and in each bin of a curve.

    A value applies to a span of episodes or steps, from `start` (exclusive) to `end` (inclusive).
    Its weight is the length of that span, unless the caller specifies another.

    Args:
        index: The runs.
        horizons: The episode or step at which each run's curve ends.
        max_cells: The maximum number of bins over all runs.
        interpolate: Fill empty bins by linear interpolation. Use it for point measurements,
            such as evaluations.
    """

    def __init__(
        self,
        index: RunIndex,
        horizons: Array,
        max_cells: int = _MAX_CELLS,
        interpolate: bool = False,
    ) -> None:
        self._index = index
        self._horizons = horizons
        self._interpolate = interpolate
        run_count = len(index)
        affordable_bins = max(max_cells // max(run_count, 1), _MIN_BINS)
        bin_count = min(affordable_bins, _MAX_BINS, horizons.max(initial=0))
        self._bin_widths = np.maximum(-(-horizons // max(bin_count, 1)), 1)
        self._bin_count = bin_count + 1  # Bin 0 holds measurements from before training.
        self._bin_sums = np.zeros((run_count, self._bin_count))
        self._bin_lengths = np.zeros((run_count, self._bin_count))
        self._bin_weights: Floats | None = None  # None while the weights equal the lengths.
        self._position_sums = np.zeros((index.cohorts.max(initial=0) + 1, self._bin_count))
        self._window_sums = np.zeros((len(Window), run_count))
        self._window_weights = np.zeros((len(Window), run_count))
        self._minima = np.full(run_count, np.inf)
        self._maxima = np.full(run_count, -np.inf)

    def add_spans_to_windows(
        self, run_indices: Array, starts: Array, ends: Array, values: Floats, run_lengths: Array
    ) -> None:
        """Add each value to each window, weighted by the overlap of its span with that window."""
        for window, overlaps in compute_window_overlaps(starts, ends, run_lengths).items():
            self.add_to_window(window, run_indices, values, overlaps)

    @np.errstate(over="ignore", invalid="ignore")
    def add_to_window(
        self, window: Window, run_indices: Array, values: Floats, weights: Array
    ) -> None:
        """Add the `values` that have positive `weights` to their runs' means in `window`."""
        if window == Window.WHOLE:
            is_finite = np.isfinite(values)
            np.minimum.at(self._minima, run_indices, np.where(is_finite, values, np.inf))
            np.maximum.at(self._maxima, run_indices, np.where(is_finite, values, -np.inf))
        run_indices, values, weights = filter_columns(
            weights > 0, run_indices, values, weights.astype(float)
        )
        np.add.at(self._window_sums[window], run_indices, values * weights)
        np.add.at(self._window_weights[window], run_indices, weights)

    @np.errstate(over="ignore", invalid="ignore")
    def add_spans_to_curve(
        self,
        run_indices: Array,
        starts: Array,
        ends: Array,
        values: Floats,
        densities: Floats | None = None,
    ) -> None:
        """Add each value to the bins that its span overlaps.

        Args:
            run_indices: The run of each value.
            starts: The exclusive start of each span.
            ends: The inclusive end of each span. A point measurement is a span of length 1.
            values: The value of each span.
            densities: Each span's weight per unit of length. The default is 1. Pass it in every
                call on an accumulator, or in none.
        """
        ends = np.minimum(ends, self._horizons[run_indices])
        spans, run_indices, starts, ends = filter_columns(
            starts < ends, np.arange(len(values)), run_indices, starts, ends
        )
        widths = self._bin_widths[run_indices]
        bins = starts // widths + 1
        if (ends > bins * widths).any():  # Split each span at the bin edges.
            piece_counts = (ends - 1) // widths + 2 - bins
            sources = np.repeat(np.arange(len(spans)), piece_counts)
            first_pieces = np.cumsum(piece_counts) - piece_counts
            bins = np.arange(len(sources)) + (bins - first_pieces)[sources]
            spans = spans[sources]
            run_indices = run_indices[sources]
            widths = widths[sources]
            starts = np.maximum(starts[sources], (bins - 1) * widths)
            ends = np.minimum(ends[sources], bins * widths)

        lengths = (ends - starts).astype(float)
        cells = run_indices * self._bin_count + bins
        np.add.at(self._bin_lengths.ravel(), cells, lengths)
        weights = lengths
        if densities is not None:
            if self._bin_weights is None:
                self._bin_weights = np.zeros_like(self._bin_lengths)
            weights = lengths * densities[spans]
            np.add.at(self._bin_weights.ravel(), cells, weights)
        np.add.at(self._bin_sums.ravel(), cells, values[spans] * weights)
        cohort_cells = self._index.cohorts[run_indices] * self._bin_count + bins
        np.add.at(self._position_sums.ravel(), cohort_cells, (starts + 1 + ends) / 2 * lengths)

    def has_values(self, run_indices: Array) -> bool:
        """Return whether any of these runs has a value."""
        return bool(self._window_weights[Window.WHOLE, run_indices].any())

    def get_min_signed_value(self, run_indices: Array, sign: int) -> float:
        """Return the minimum of `sign * value` over these runs' finite values, or infinity."""
        if sign > 0:
            return float(self._minima[run_indices].min())
        return float(-self._maxima[run_indices].max())

    @np.errstate(invalid="ignore")
    def compute_means(self, run_indices: Array, window: Window) -> Floats:
        """Return each run's mean, or NaN if it has no value or was aborted within `window`."""
        weights = self._window_weights[:, run_indices]
        means: Floats = self._window_sums[window, run_indices] / weights[window]
        is_incomplete = self._index.is_aborted[run_indices]
        if window == Window.EARLY:
            is_incomplete &= weights[Window.WHOLE] <= weights[Window.EARLY]
        means[is_incomplete] = np.nan
        return means

    @np.errstate(invalid="ignore")
    def compute_curves(self, run_indices: Array) -> Curves:
        """Return the curves of one cohort, at the bins in which any of its runs has a value.

        An empty bin takes the run's next value, or an interpolated one. After its last value, a
        finished run keeps that value, and an aborted or partial run has NaN.
        """
        total_lengths = self._bin_lengths[run_indices].sum(axis=0)
        bins = np.flatnonzero(total_lengths)
        cells = np.ix_(run_indices, bins)
        lengths = self._bin_lengths[cells]
        weights = lengths if self._bin_weights is None else self._bin_weights[cells]
        means = self._bin_sums[cells] / weights
        cohort = self._index.cohorts[run_indices[0]]
        positions = self._position_sums[cohort, bins] / total_lengths[bins]

        has_value = lengths > 0
        points = np.where(has_value, np.arange(len(bins)), len(bins))
        next_points = np.minimum.accumulate(points[:, ::-1], axis=1)[:, ::-1]
        last_points = np.where(has_value, points, 0).max(axis=1, initial=0, keepdims=True)
        values = np.take_along_axis(means, np.minimum(next_points, last_points), axis=1)
        if self._interpolate:
            for row in np.flatnonzero(has_value.any(axis=1) & ~has_value.all(axis=1)):
                is_known = has_value[row]
                values[row] = np.interp(positions, positions[is_known], means[row, is_known])
        is_unfinished = (self._index.is_aborted | self._index.is_partial)[run_indices, None]
        values[is_unfinished & (next_points > last_points)] = np.nan

        widths = lengths.max(axis=0)
        if self._bin_weights is None:
            return Curves(positions, values, widths, np.broadcast_to(widths, values.shape))
        return Curves(positions, values, widths, np.where(has_value, weights, weights.max(axis=0)))


def compute_window_overlaps(starts: Array, ends: Array, run_lengths: Array) -> dict[Window, Array]:
    """Return the length of each span inside each window. It is at most 0 if they are disjoint."""
    window_lengths = get_window_length(run_lengths)
    return {
        Window.WHOLE: ends - starts,
        Window.EARLY: np.minimum(ends, window_lengths) - starts,
        Window.LATE: ends - np.maximum(starts, run_lengths - window_lengths),
    }


def filter_columns(mask: Array, *columns: Array) -> tuple[Array, ...]:
    """Index each column with `mask`, without copying if `mask` is all true."""
    return columns if mask.all() else tuple(column[mask] for column in columns)
