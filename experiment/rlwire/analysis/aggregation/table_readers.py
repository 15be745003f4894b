"""Streams each table into accumulators. These functions define how rows become a run's score."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rlwire.analysis.aggregation.accumulator import (
    MeasureAccumulator,
    compute_window_overlaps,
    filter_columns,
)
from rlwire.analysis.aggregation.run_index import RunIndex
from rlwire.analysis.measure_names import (
    STEP_WEIGHTED_COLUMNS,
    Axis,
    Window,
    get_window_length,
    is_evaluation,
)
from rlwire.experiment.storage.tables import EPISODES, EVALUATION, METRICS
from rlwire.glue.arrays import Array, Floats

# `unfinished_steps` is the length of a last episode that the step budget interrupted, if that
# episode is scored with its own partial return.
_RUN_TOTALS = np.dtype(
    [("steps", "i8"), ("reward", "f8"), ("unfinished_steps", "i8"), ("abandoned_episodes", "i8")]
)
_MAX_METRIC_CELLS = 200_000  # Lower than the default, because there can be many metrics.

type Accumulators = dict[str, MeasureAccumulator]


class _EpisodeSpans(NamedTuple):
    """A chunk of episodes, as spans on the episode axis or the step axis.

    Attributes:
        run_indices: The run of each episode.
        starts: The exclusive start of each span.
        ends: The inclusive end of each span.
        densities: The fraction of an episode in each unit of its span.
        window_counts: Whether each episode counts in the mean over episodes of each window.
    """

    run_indices: Array
    starts: Array
    ends: Array
    densities: Floats | None
    window_counts: dict[Window, Array]


class EpisodeReader:
    """Reads episodes.csv into accumulators and per-run totals.

    A measure named after a column is its mean over episodes. A step-weighted measure counts each
    episode once for each of its steps.

    A step budget interrupts the last episode, whose return is then unknown. While that episode is
    no longer than the previous one, it takes the previous one's values. Otherwise it keeps its own
    partial values, so that an agent that is stuck is scored as stuck. A mean over episodes includes
    it only if it covers at least a fifth of the budget.

    Args:
        index: The runs.
        measures: The names to accumulate, from `EPISODE_MEASURES`.
        uses_step_axis: Whether each run's spans are measured in steps, not in episodes.
        horizons: The length of each run's curve and windows, on that axis.
        curve_measures: The subset of `measures` whose curves are needed.

    Attributes:
        accumulators: The accumulator of each measure.
        totals: Each run's `steps`, `reward`, `unfinished_steps` and `abandoned_episodes`.
    """

    def __init__(
        self,
        index: RunIndex,
        measures: Collection[str],
        uses_step_axis: Array,
        horizons: Array,
        curve_measures: Collection[str],
    ) -> None:
        self._uses_step_axis = uses_step_axis
        self._horizons = horizons
        self._curve_measures = curve_measures
        self._columns = {name: STEP_WEIGHTED_COLUMNS.get(name, name) for name in measures}
        # The values of each run's most recent complete episode.
        self._previous = {
            column: np.zeros(len(index)) for column in {"steps", *self._columns.values()}
        }
        self.accumulators = {name: MeasureAccumulator(index, horizons) for name in measures}
        self.totals = np.zeros(len(index), _RUN_TOTALS)
        for chunk in index.results.read_chunks(
            EPISODES, {"discounted_return"} - self._previous.keys()
        ):
            self._add_chunk(chunk, index.results.get_run_indices(chunk))

    def _add_chunk(self, chunk: Array, run_indices: Array) -> None:
        steps = chunk["steps"]
        is_unfinished = chunk["outcome"] == "budget"
        is_abandoned = chunk["outcome"] == "abandoned"
        np.add.at(self.totals["abandoned_episodes"], run_indices[is_abandoned], 1)
        is_scored = (chunk["outcome"] != "diverged") & ~is_abandoned
        is_complete = is_scored & ~is_unfinished
        for column, previous in self._previous.items():
            previous[run_indices[is_complete]] = chunk[column][is_complete]
        is_imputed = is_unfinished & (steps <= self._previous["steps"][run_indices])
        values_by_column = {
            column: np.where(is_imputed, previous[run_indices], chunk[column])
            for column, previous in self._previous.items()
        }

        spans = self._build_spans(chunk, run_indices, is_unfinished, is_imputed)
        for measure, column in self._columns.items():
            self._add_values(measure, spans, values_by_column[column], is_scored)

        np.add.at(self.totals["steps"], run_indices, steps)
        with np.errstate(over="ignore", invalid="ignore"):
            np.add.at(self.totals["reward"], run_indices, chunk["return"])
        keeps_partial_return = is_unfinished & ~is_imputed
        unfinished_steps = steps[keeps_partial_return]
        self.totals["unfinished_steps"][run_indices[keeps_partial_return]] = unfinished_steps

    def _build_spans(
        self, chunk: Array, run_indices: Array, is_unfinished: Array, is_imputed: Array
    ) -> _EpisodeSpans:
        steps = chunk["steps"]
        starts = chunk["episode"]
        ends = starts + 1
        densities = None
        if self._uses_step_axis.any():
            uses_steps = self._uses_step_axis[run_indices]
            end_steps = self.totals["steps"][run_indices] + _accumulate_by_run(run_indices, steps)
            starts = np.where(uses_steps, end_steps - steps, starts)
            ends = np.where(uses_steps, end_steps, ends)
            full_lengths = np.where(is_imputed, self._previous["steps"][run_indices], steps)
            densities = np.where(uses_steps, 1 / np.maximum(full_lengths, 1), 1.0)

        run_lengths = self._horizons[run_indices]
        is_counted = ~is_unfinished | (ends - starts >= get_window_length(run_lengths))
        window_counts = {
            window: is_counted & (overlaps > 0)
            for window, overlaps in compute_window_overlaps(starts, ends, run_lengths).items()
        }
        window_counts[Window.WHOLE] &= ~is_imputed  # That would count the previous episode twice.
        return _EpisodeSpans(run_indices, starts, ends, densities, window_counts)

    def _add_values(
        self, measure: str, spans: _EpisodeSpans, values: Floats, is_scored: Array
    ) -> None:
        accumulator = self.accumulators[measure]
        is_step_weighted = measure in STEP_WEIGHTED_COLUMNS
        if is_step_weighted:
            is_scored = is_scored & self._uses_step_axis[spans.run_indices]
        run_indices, starts, ends, values = filter_columns(
            is_scored, spans.run_indices, spans.starts, spans.ends, values
        )
        densities = None
        if is_step_weighted:
            run_lengths = self._horizons[run_indices]
            accumulator.add_spans_to_windows(run_indices, starts, ends, values, run_lengths)
        else:
            for window, counts in spans.window_counts.items():
                accumulator.add_to_window(window, run_indices, values, counts[is_scored])
            if spans.densities is not None:
                densities = spans.densities[is_scored]
        if measure in self._curve_measures:
            accumulator.add_spans_to_curve(run_indices, starts, ends, values, densities)


def read_evaluation_returns(index: RunIndex, axis: Axis) -> MeasureAccumulator:
    """Read the returns in evaluation.csv, with curves against training episodes or steps."""
    position_column = "trained_steps" if axis == "step" else "episode"
    first_steps = np.full(len(index), np.iinfo(np.int64).max)
    last_steps = np.zeros(len(index), np.int64)
    last_positions = np.zeros(len(index), np.int64)
    for run_indices, chunk in _iter_evaluation_chunks(index, ["return", "discounted_return"]):
        np.minimum.at(first_steps, run_indices, chunk["trained_steps"])
        np.maximum.at(last_steps, run_indices, chunk["trained_steps"])
        np.maximum.at(last_positions, run_indices, chunk[position_column])

    horizons = index.compute_cohort_max(last_positions)
    accumulator = MeasureAccumulator(index, horizons, interpolate=True)
    for run_indices, chunk in _iter_evaluation_chunks(index, ["discounted_return"]):
        returns = chunk["return"]
        is_first = chunk["trained_steps"] == first_steps[run_indices]
        is_last = chunk["trained_steps"] == last_steps[run_indices]
        accumulator.add_to_window(Window.WHOLE, run_indices, returns, np.ones(len(returns)))
        accumulator.add_to_window(Window.EARLY, run_indices, returns, is_first)
        accumulator.add_to_window(Window.LATE, run_indices, returns, is_last)
        positions = chunk[position_column]
        accumulator.add_spans_to_curve(run_indices, positions - 1, positions, returns)
    return accumulator


def read_metrics(
    index: RunIndex, run_lengths: Array, required_names: Collection[str], max_other_names: int
) -> tuple[Accumulators, set[str]]:
    """Read metrics.csv.

    Args:
        index: The runs.
        run_lengths: The length of each run, in steps.
        required_names: The metrics that are always read.
        max_other_names: The maximum number of other metrics to read.

    Returns:
        The accumulator of each metric that was read, and the names that exceeded the limit.
    """

    def read_chunks(chunks: Iterable[Array]) -> tuple[Accumulators, set[str]]:
        readers: dict[str, _MetricReader] = {}
        skipped_names = set()
        for chunk in chunks:
            names = sorted(set(chunk["name"].tolist())) if max_other_names else required_names
            for name in names:
                is_at_limit = len(readers.keys() - required_names) >= max_other_names
                if is_at_limit and name not in readers and name not in required_names:
                    skipped_names.add(name)
                elif (mask := chunk["name"] == name).any():
                    if name not in readers:
                        readers[name] = _MetricReader(index, run_lengths, is_evaluation(name))
                    readers[name].add_chunk(chunk[["config", "run", "step", "value"]], mask)
        return {name: readers[name].finish() for name in sorted(readers)}, skipped_names

    try:
        return read_chunks(index.results.read_chunks(METRICS))
    except _OutOfOrderError:  # The user has reordered the file, so load all of it and sort it.
        return read_chunks([index.results.metrics])


class _OutOfOrderError(Exception):
    """A run's metric rows are not in ascending order of step."""


class _MetricReader:
    """Accumulates one metric, with equal weight for every step.

    A value applies to the steps since the run's previous value. The last value also applies to the
    rest of the run. An evaluation metric is a point measurement instead.
    """

    def __init__(self, index: RunIndex, run_lengths: Array, is_evaluation_metric: bool) -> None:
        self._index = index
        self._run_lengths = run_lengths
        self._is_evaluation_metric = is_evaluation_metric
        self._horizons = index.compute_common_length(run_lengths)
        self._accumulator = MeasureAccumulator(
            index, self._horizons, _MAX_METRIC_CELLS, interpolate=is_evaluation_metric
        )
        self._last_steps = np.full(len(index), -1)
        self._last_values = np.zeros(len(index))

    def add_chunk(self, chunk: Array, mask: Array) -> None:
        """Add the rows of `chunk` that `mask` selects."""
        run_indices = self._index.results.get_run_indices(chunk)[mask]
        order = np.argsort(run_indices, kind="stable")
        run_indices = run_indices[order]
        steps = chunk["step"][mask][order]
        values = chunk["value"][mask][order]
        is_first_of_run = np.diff(run_indices, prepend=-1) != 0
        previous_steps = np.where(is_first_of_run, self._last_steps[run_indices], np.roll(steps, 1))
        if (steps < previous_steps).any():
            raise _OutOfOrderError
        self._last_steps[run_indices] = steps
        self._last_values[run_indices] = values

        accumulator = self._accumulator
        if self._is_evaluation_metric:
            accumulator.add_to_window(Window.WHOLE, run_indices, values, np.ones(len(values)))
            accumulator.add_to_window(Window.EARLY, run_indices, values, previous_steps < 0)
        else:
            starts = np.maximum(previous_steps, 0)
            run_lengths = self._run_lengths[run_indices]
            accumulator.add_spans_to_windows(run_indices, starts, steps, values, run_lengths)
        # The value whose span contains the horizon is the last point of its run's curve.
        horizons = self._horizons[run_indices]
        positions = np.where(previous_steps < horizons, np.minimum(steps, horizons), steps)
        accumulator.add_spans_to_curve(run_indices, positions - 1, positions, values)

    def finish(self) -> MeasureAccumulator:
        """Extend each run's last value to the end of the run, and return the accumulator."""
        run_indices = np.flatnonzero(self._last_steps >= 0)
        values = self._last_values[run_indices]
        if self._is_evaluation_metric:
            self._accumulator.add_to_window(Window.LATE, run_indices, values, np.ones(len(values)))
        else:
            starts = self._last_steps[run_indices]
            run_lengths = self._run_lengths[run_indices]
            is_unfinished = (self._index.is_aborted | self._index.is_partial)[run_indices]
            ends = np.where(is_unfinished, starts, run_lengths)
            self._accumulator.add_spans_to_windows(run_indices, starts, ends, values, run_lengths)
        return self._accumulator


def _iter_evaluation_chunks(
    index: RunIndex, skipped_columns: list[str]
) -> Iterator[tuple[Array, Array]]:
    """Yield the run indices and the rows of each chunk, without diverged episodes."""
    for chunk in index.results.read_chunks(EVALUATION, skipped_columns):
        chunk = chunk[chunk["outcome"] != "diverged"]
        yield index.results.get_run_indices(chunk), chunk


def _accumulate_by_run(run_indices: Array, values: Array) -> Array:
    """Return the cumulative sum of the non-negative `values` within each run."""
    order = np.argsort(run_indices, kind="stable")
    sorted_values = values[order]
    sums = np.cumsum(sorted_values)
    is_first_of_run = np.diff(run_indices[order], prepend=-1) != 0
    earlier_runs_sums = np.maximum.accumulate(np.where(is_first_of_run, sums - sorted_values, 0))
    run_sums = np.empty_like(sums)
    run_sums[order] = sums - earlier_runs_sums
    return run_sums
