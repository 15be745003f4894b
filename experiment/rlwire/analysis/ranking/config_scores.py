"""One configuration's runs, and their scores on one measure."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rlwire.analysis.aggregation.results_aggregates import ResultsAggregates
from rlwire.analysis.inference.intervals import Estimate, estimate_mean
from rlwire.analysis.options import ReportOptions
from rlwire.experiment.config.records import Config
from rlwire.glue.arrays import Array, Floats
from rlwire.glue.options import format_option


def format_swept_options(
    config: Config, role: str, options: ReportOptions, excluded_key: str = ""
) -> list[str]:
    """Return text such as "alpha=0.1" for each swept option of one component.

    Args:
        config: The configuration.
        role: "agent" or "environment".
        options: Supplies user-specified labels for option names.
        excluded_key: A key of `config.swept` to leave out, such as "agent.alpha".
    """
    return [
        f"{options.get_label(key.partition('.')[2])}={format_option(value)}"
        for key, value in config.swept.items()
        if key.startswith(f"{role}.") and key != excluded_key
    ]


class Cohort:
    """One configuration's ended runs, or its partial runs. Each array has a value for each run.

    Attributes:
        run_indices: The runs' positions in `results.runs`.
        load: The saved agents that the runs started from, if any.
        dataset: The dataset that they learned from first, if any.
        run_numbers: The runs' numbers within the configuration.
        is_aborted: Whether each run diverged or failed.
        has_missing_runs: Whether some of the configuration's runs have not ended yet.
        agent_label: The agent's label, without its swept options.
        swept_options: The agent's swept options, as "name=value".
    """

    def __init__(
        self, aggregates: ResultsAggregates, run_indices: Array, options: ReportOptions
    ) -> None:
        index = aggregates.index
        self.aggregates = aggregates
        self.run_indices = run_indices
        self.results = aggregates.results
        self.settings = self.results.manifest.settings
        self.config: Config = self.results.configs[self.results.runs["config"][run_indices[0]]]
        self.load = self.config.load or self.settings.load
        self.dataset = self.config.dataset or self.settings.dataset
        self.run_numbers: Array = self.results.runs["run"][run_indices]
        self.seeds = index.seeds[run_indices]
        self.is_diverged = index.is_diverged[run_indices]
        self.is_failed = index.is_failed[run_indices]
        self.is_aborted = index.is_aborted[run_indices]
        self.is_partial = bool(index.is_partial[run_indices[0]])
        self.has_missing_runs = self.run_count < self.settings.runs and not self.is_aborted.all()
        self.agent_label: str = self.config.agent.label
        self.swept_options = format_swept_options(self.config, "agent", options)

    @property
    def label(self) -> str:
        """The agent's label, followed by its swept options."""
        return " ".join([self.agent_label, *self.swept_options])

    @property
    def run_count(self) -> int:
        """The number of runs."""
        return len(self.run_indices)

    @property
    def is_selection_run(self) -> Array:
        """Whether each run has an even number. A sweep selects on these, and holds out the rest."""
        is_even: Array = self.run_numbers % 2 == 0
        return is_even

    @property
    def has_periodic_evaluation(self) -> bool:
        """Whether the runs were evaluated during training."""
        return bool(self.settings.evaluate_every or self.settings.evaluate_steps)

    def has_measure(self, measure: str) -> bool:
        """Return whether any run has a value of `measure`."""
        accumulator = self.aggregates.accumulators.get(measure)
        return accumulator is not None and accumulator.has_values(self.run_indices)


class RankKey(NamedTuple):
    """Sorts the best first: by score, and then by the fraction of diverged or failed runs."""

    negated_score: float
    aborted_fraction: float


WORST_RANK_KEY = RankKey(math.inf, math.inf)


@dataclass(frozen=True, eq=False)
class ConfigScore:
    """The score of each run of a cohort.

    Attributes:
        cohort: The runs.
        values: Each run's score.
        is_imputed: Whether each run had no finite score, and took its group's worst value.
    """

    cohort: Cohort
    values: Floats
    is_imputed: Array

    @property
    def has_scores(self) -> bool:
        """Whether at least one run has a score of its own."""
        return not self.is_imputed.all()

    @cached_property
    def estimate(self) -> Estimate:
        """The mean score over all runs, with its interval."""
        return estimate_mean(self.values) if self.has_scores else Estimate(math.nan)

    def compute_rank_key(self, sign: int, run_mask: Array | None = None) -> RankKey:
        """Return the key that orders this configuration.

        Args:
            sign: 1 if higher scores are better, and -1 if lower scores are.
            run_mask: Selects the runs to use. The default is all runs.
        """
        if run_mask is None:
            run_mask = np.ones(len(self.values), bool)
        if not run_mask.any() or not self.has_scores:
            return WORST_RANK_KEY
        mean = float(f"{self.compute_mean(run_mask):.12g}")  # Rounding error must not break a tie.
        return RankKey(-sign * mean, float(self.cohort.is_aborted[run_mask].mean()))

    def compute_selection_key(self, sign: int) -> RankKey:
        """Return the key that orders this configuration by its even runs alone."""
        return self.compute_rank_key(sign, self.cohort.is_selection_run)

    def compute_mean(self, run_mask: Array | None = None) -> float:
        """Return the mean score of the runs in `run_mask`, or NaN if no run has a score."""
        if not self.has_scores:
            return math.nan
        values = self.values if run_mask is None else self.values[run_mask]
        return float((values / len(values)).sum())  # Dividing first prevents overflow.
