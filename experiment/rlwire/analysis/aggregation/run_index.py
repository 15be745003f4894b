"""The outcome, seed and budget of every run in a results directory."""

import copy

import numpy as np

from rlwire.experiment.config.budgets import get_effective_budget
from rlwire.experiment.storage.results import Results
from rlwire.glue.arrays import Array


class RunIndex:
    """Per-run arrays, in the order of `results.runs`. A run index is a position in them.

    Attributes:
        results: The results, including the rows of failed and partial runs.
        is_aborted: Whether each run diverged or failed.
        cohorts: Each run's cohort. A configuration's ended runs are one cohort, and its partial
            runs are another, so that the two are never averaged together.
        seeds: The seed that determined the episodes on which each run is scored.
        has_step_budget: Whether each run's budget counts steps, not episodes.
        budget_sizes: Each run's budget, in its own unit.
    """

    def __init__(self, results: Results) -> None:
        manifest = results.manifest
        is_incomplete = manifest.status != "finished" or "failed" in results.runs["outcome"]
        if is_incomplete and not results.partial:
            self.results = Results(results.folder, manifest, partial=True)
        else:
            # A copy, because a weak-keyed cache of this object must not reference its own key.
            self.results = copy.copy(results)
        runs = self.results.runs
        self.is_diverged: Array = runs["outcome"] == "diverged"
        self.is_failed: Array = runs["outcome"] == "failed"
        self.is_partial: Array = runs["outcome"] == "partial"
        self.is_aborted: Array = self.is_diverged | self.is_failed
        self.cohorts: Array = 2 * runs["config"] + self.is_partial

        is_trained = not manifest.settings.evaluate_only
        seeds = manifest.seeds.environment if is_trained else manifest.seeds.evaluation
        self.seeds: Array = np.array(seeds)[runs["run"]]

        budgets = [get_effective_budget(config) for config in results.configs]
        is_step_budget = np.array([budget.unit == "step" for budget in budgets])
        sizes = np.array([budget.size for budget in budgets], np.int64)
        self.has_step_budget: Array = is_step_budget[runs["config"]]
        self.budget_sizes: Array = sizes[runs["config"]]

    def __len__(self) -> int:
        return len(self.cohorts)

    def split_by_cohort(self) -> list[Array]:
        """Return the run indices of each cohort."""
        order = np.argsort(self.cohorts, kind="stable")
        cohort_starts = np.flatnonzero(np.diff(self.cohorts[order], prepend=-1))
        return np.split(order, cohort_starts)[1:]

    def compute_cohort_max(self, lengths: Array) -> Array:
        """Return, for each run, the maximum of `lengths` over its cohort."""
        maxima = np.zeros(self.cohorts.max(initial=0) + 1, np.int64)
        np.maximum.at(maxima, self.cohorts, lengths)
        return maxima[self.cohorts]

    def compute_common_length(self, lengths: Array) -> Array:
        """Return, for each run, the minimum of `lengths` over its cohort's finished runs.

        A cohort with no finished run gets its maximum length instead.
        """
        maxima = self.compute_cohort_max(lengths)
        is_finished = ~(self.is_aborted | self.is_partial) & (lengths > 0)
        shortfalls = np.where(is_finished, maxima - lengths, 0)
        minima: Array = maxima - self.compute_cohort_max(shortfalls)
        return minima
