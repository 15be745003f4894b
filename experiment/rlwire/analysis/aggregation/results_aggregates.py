"""Everything that is kept from the tables of one results directory."""

from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from rlwire.analysis.aggregation.accumulator import MeasureAccumulator
from rlwire.analysis.aggregation.run_index import RunIndex
from rlwire.analysis.aggregation.table_readers import (
    Accumulators,
    EpisodeReader,
    read_evaluation_returns,
    read_metrics,
)
from rlwire.analysis.measure_names import (
    EPISODE_COLUMNS,
    EPISODE_MEASURES,
    LOOP_METRICS,
    STEP_WEIGHTED_RETURN,
    Axis,
    Window,
)
from rlwire.experiment.storage.player_results import split_by_player
from rlwire.experiment.storage.results import Results
from rlwire.glue.arrays import Array
from rlwire.glue.loop.events import INCOMPLETE_SNAPSHOT_METRIC

_MAX_LOGGED_METRICS = 24

_summary_cache: WeakKeyDictionary[Results, ResultsAggregates] = WeakKeyDictionary()


def get_summary_aggregates(results: Results) -> ResultsAggregates:
    """Return cached aggregates, so that the summary and its plot read each table only once."""
    if results not in _summary_cache:
        _summary_cache[results] = ResultsAggregates(results)
    return _summary_cache[results]


class ResultsAggregates:
    """An accumulator for each measure of a results directory, and each run's totals.

    Args:
        results: The results to read.
        detailed: Also read what only a report shows: episode lengths, logged metrics and the
            curves of step-weighted measures.
        ranking_measure: A measure that is read in any case.

    Attributes:
        accumulators: The accumulator of each measure.
        totals: Each run's `steps`, `reward` and `unfinished_steps`.
        skipped_metrics: The logged metrics that exceeded the limit, and were not read.
    """

    def __init__(
        self, results: Results, detailed: bool = False, ranking_measure: str | None = None
    ) -> None:
        self.index = index = RunIndex(results)
        self.results = index.results
        self._settings = detailed, ranking_measure
        requested = {"return", ranking_measure}
        if detailed:
            requested.add("steps")
        if index.has_step_budget.any():
            requested.add(STEP_WEIGHTED_RETURN)
        measures = [name for name in EPISODE_MEASURES if name in requested]
        self._columns = [name for name in measures if name in EPISODE_COLUMNS]
        curve_measures = measures if detailed else self._columns
        episodes = EpisodeReader(
            index, measures, index.has_step_budget, index.budget_sizes, curve_measures
        )
        self.totals = episodes.totals
        self.accumulators = episodes.accumulators
        self.accumulators["total_reward"] = self._accumulate_total_rewards()

        self._evaluation_axis: Axis = "step" if index.has_step_budget.any() else "episode"
        if self.results.runs["evaluation"].any():
            self.accumulators["evaluation"] = read_evaluation_returns(index, self._evaluation_axis)

        self.skipped_metrics: set[str] = set()
        if self.results.runs["metrics"].any():
            run_lengths = np.where(index.has_step_budget, index.budget_sizes, self.totals["steps"])
            required_names = {*LOOP_METRICS, INCOMPLETE_SNAPSHOT_METRIC}
            if ranking_measure:
                required_names.add(ranking_measure)
            metrics, self.skipped_metrics = read_metrics(
                index, run_lengths, required_names, _MAX_LOGGED_METRICS if detailed else 0
            )
            for name, accumulator in metrics.items():
                self.accumulators.setdefault(name, accumulator)
        self._other_axis_cache: dict[Axis, Accumulators] = {"episode": {}, "step": {}}

    @cached_property
    def player_aggregates(self) -> list[ResultsAggregates]:
        """The aggregates of each player's results. It is empty unless there is a game."""
        return [ResultsAggregates(view, *self._settings) for view in split_by_player(self.results)]

    def get_curve_accumulator(
        self, measure: str, axis: Axis, budget_unit: Axis
    ) -> MeasureAccumulator:
        """Return the accumulator of `measure` whose curves are against `axis`.

        If that is not the axis on which the table was first read, the table is read again.
        """
        cache = self._other_axis_cache[axis]
        if measure == "evaluation" and axis != self._evaluation_axis:
            if measure not in cache:
                cache[measure] = read_evaluation_returns(self.index, axis)
            return cache[measure]
        if measure in EPISODE_COLUMNS and axis != budget_unit:
            if measure not in cache:
                cache.update(self._read_episodes_on_axis(axis))
            return cache[measure]
        return self.accumulators[measure]

    def compute_progress(self, run_indices: Array) -> Array:
        """Return the fraction of each run's budget that its recorded episodes cover."""
        episode_counts = self.results.runs["episodes"]
        lengths = np.where(self.index.has_step_budget, self.totals["steps"], episode_counts)
        fractions: Array = lengths[run_indices] / self.index.budget_sizes[run_indices]
        return fractions

    def _read_episodes_on_axis(self, axis: Axis) -> Accumulators:
        lengths = self.totals["steps"] if axis == "step" else self.results.runs["episodes"]
        uses_step_axis = np.full(len(lengths), axis == "step")
        horizons = self.index.compute_common_length(lengths)
        reader = EpisodeReader(self.index, self._columns, uses_step_axis, horizons, self._columns)
        return reader.accumulators

    def _accumulate_total_rewards(self) -> MeasureAccumulator:
        """Return an accumulator with one value for each run, at position 0."""
        accumulator = MeasureAccumulator(self.index, np.zeros(len(self.index), np.int64))
        run_indices = np.flatnonzero(self.totals["steps"])
        rewards = self.totals["reward"][run_indices]
        for window in Window:
            accumulator.add_to_window(window, run_indices, rewards, np.ones(len(rewards)))
        positions = np.zeros_like(run_indices)
        accumulator.add_spans_to_curve(run_indices, positions - 1, positions, rewards)
        return accumulator
