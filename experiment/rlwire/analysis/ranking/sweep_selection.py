"""Selects the best setting of a sweep on the even runs, and holds out the odd runs to score it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlwire.analysis.inference.intervals import Estimate, estimate_mean
from rlwire.analysis.ranking.config_scores import Cohort, ConfigScore, RankKey
from rlwire.analysis.ranking.task_group import TaskGroup
from rlwire.glue.arrays import Array, Floats
from rlwire.glue.options import format_option


class Candidate(NamedTuple):
    """A configuration that represents its agent in comparisons.

    Attributes:
        score: The scores of all its runs.
        is_swept: Whether it is part of a sweep, so that only its held-out runs are unbiased.
    """

    score: ConfigScore
    is_swept: bool = False

    @property
    def cohort(self) -> Cohort:
        """The configuration's runs."""
        return self.score.cohort

    @property
    def is_held_out(self) -> bool:
        """Whether it is scored on held-out runs. A sweep with no odd run has none."""
        return self.is_swept and not self.cohort.is_selection_run.all()

    @property
    def run_mask(self) -> Array:
        """Selects the runs on which it is scored."""
        if self.is_held_out:
            return ~self.cohort.is_selection_run
        return np.ones(self.cohort.run_count, bool)

    @property
    def values(self) -> Floats:
        """The scores of the runs in `run_mask`."""
        return self.score.values[self.run_mask]

    @property
    def estimate(self) -> Estimate:
        """The mean of `values`, with its interval."""
        return estimate_mean(self.values) if self.score.has_scores else Estimate(math.nan)

    def compute_rank_key(self, sign: int) -> RankKey:
        """Return the key that orders this candidate by the runs in `run_mask`."""
        return self.score.compute_rank_key(sign, self.run_mask)


def select_best_setting(scores: Sequence[ConfigScore], sign: int) -> ConfigScore:
    """Return the best of `scores` on the even runs. `sign` is 1 if higher is better, else -1."""
    return min(scores, key=lambda score: score.compute_selection_key(sign))


def select_candidates(group: TaskGroup) -> list[Candidate]:
    """Return each agent's selected setting, best agent first."""
    candidates = [
        Candidate(select_best_setting(scores, group.sign), len(scores) > 1 and not group.is_partial)
        for scores in group.scores_by_agent.values()
    ]
    return sorted(candidates, key=lambda candidate: candidate.compute_rank_key(group.sign))


def describe_grid_edges(group: TaskGroup, cohort: Cohort) -> dict[str, str]:
    """Find the numeric options for which `cohort` has the smallest or largest swept value.

    Returns:
        Text such as "alpha=0.1 (largest)" for each such option, keyed like `Config.swept`.
    """
    sweep = [score.cohort.config.swept for score in group.scores_by_agent[cohort.agent_label]]
    edges = {}
    for key, value in cohort.config.swept.items():
        role, _, name = key.partition(".")
        if role != "agent" or not is_number(value):
            continue
        grid = {setting[key] for setting in sweep if is_number(setting.get(key))}
        if len(grid) > 1 and value in (min(grid), max(grid)):
            edge = "smallest" if value == min(grid) else "largest"
            edges[key] = f"{group.options.get_label(name)}={format_option(value)} ({edge})"
    return edges


def is_number(value: Any) -> bool:
    """Return whether an option's `value` is an integer or a float, and not a boolean."""
    return isinstance(value, int | float) and not isinstance(value, bool)
