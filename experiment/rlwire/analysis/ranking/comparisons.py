"""Tests which configurations of a group are significantly better than others."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rlwire.analysis.inference.hypothesis_tests import (
    Difference,
    apply_holm_correction,
    compare_paired,
    compare_unpaired,
)
from rlwire.analysis.inference.intervals import SIGNIFICANCE_LEVEL
from rlwire.analysis.ranking.config_scores import Cohort, ConfigScore
from rlwire.analysis.ranking.sweep_selection import (
    Candidate,
    select_best_setting,
    select_candidates,
)
from rlwire.analysis.ranking.task_group import TaskGroup

# More agents than this are treated as a sweep, because the best of many has selection bias.
MAX_PAIRWISE_AGENTS = 8


@dataclass(frozen=True)
class Comparison:
    """The result of testing two configurations against each other.

    Attributes:
        first: The first configuration.
        second: The second configuration.
        difference: The mean of `first` minus the mean of `second`.
        pair_count: The number of runs that were paired by seed, or 0 for an unpaired test.
        corrected_p_value: The p-value after Holm's correction over the comparison's family.
        better: The significantly better configuration, if there is one.
    """

    first: Cohort
    second: Cohort
    difference: Difference
    pair_count: int
    corrected_p_value: float
    better: Cohort | None


@dataclass(frozen=True)
class ComparisonFamily:
    """Comparisons whose p-values are corrected together.

    Attributes:
        name: The label of the swept agent, or a description of the members.
        member_count: The number of configurations that are compared.
        comparisons: `selected` against every other member of a sweep, or else all pairs.
        selected: A sweep's selected setting. It is None if all pairs are compared.
    """

    name: str
    member_count: int
    comparisons: list[Comparison]
    selected: Candidate | None = None

    def count_wins(self, cohort: Cohort) -> int:
        """Return the number of members that `cohort` is significantly better than."""
        return sum(comparison.better is cohort for comparison in self.comparisons)

    @property
    def winner(self) -> Cohort | None:
        """The member that is significantly better than every other, if there is one."""
        if self.selected:
            contenders = [self.selected.cohort]
        else:
            contenders = [comparison.better for comparison in self.comparisons if comparison.better]
        for cohort in contenders:
            if self.count_wins(cohort) == self.member_count - 1:
                return cohort
        return None


class _TestResult(NamedTuple):
    difference: Difference
    pair_count: int = 0


def compare_configs(group: TaskGroup) -> list[ComparisonFamily]:
    """Return a family for each agent's sweep, then one between agents. Partial groups have none."""
    if group.is_partial:
        return []
    sweeps = group.scores_by_agent
    families = [
        _compare_sweep(agent_label, scores, group.sign)
        for agent_label, scores in sweeps.items()
        if len(scores) > 1
    ]
    if len(sweeps) > MAX_PAIRWISE_AGENTS:
        best_settings = [select_best_setting(scores, group.sign) for scores in sweeps.values()]
        families.append(_compare_sweep("all agents", best_settings, group.sign))
    elif len(sweeps) > 1:
        pairs = list(itertools.combinations(select_candidates(group), 2))
        families.append(ComparisonFamily("agents", len(sweeps), _compare_pairs(pairs, group.sign)))
    return families


def _compare_sweep(name: str, scores: Sequence[ConfigScore], sign: int) -> ComparisonFamily:
    selected = Candidate(select_best_setting(scores, sign), is_swept=True)
    others = [Candidate(score, is_swept=True) for score in scores if score is not selected.score]
    others.sort(key=lambda candidate: candidate.compute_rank_key(sign))
    pairs = [(selected, other) for other in others]
    return ComparisonFamily(name, len(scores), _compare_pairs(pairs, sign), selected)


def _compare_pairs(pairs: list[tuple[Candidate, Candidate]], sign: int) -> list[Comparison]:
    results = [_test_difference(first, second) for first, second in pairs]
    p_values = apply_holm_correction(np.array([result.difference.p_value for result in results]))
    comparisons = []
    for (first, second), result, p_value in zip(pairs, results, p_values.tolist(), strict=True):
        # Short runs end first, so the ended runs of an unfinished configuration are biased.
        is_biased = first.cohort.has_missing_runs or second.cohort.has_missing_runs
        better = None
        if p_value < SIGNIFICANCE_LEVEL and not is_biased:
            better = first.cohort if sign * result.difference.mean > 0 else second.cohort
        comparisons.append(
            Comparison(
                first.cohort, second.cohort, result.difference, result.pair_count, p_value, better
            )
        )
    return comparisons


def _test_difference(first: Candidate, second: Candidate) -> _TestResult:
    """Use a paired test if the environment is repeatable and at least half of the seeds match."""
    if not (np.isfinite(first.values).all() and np.isfinite(second.values).all()):
        return _TestResult(Difference(np.nan, np.nan, np.nan, 1.0))
    if first.cohort.config.environment.repeatable and second.cohort.config.environment.repeatable:
        first_seeds = first.cohort.seeds[first.run_mask]
        second_seeds = second.cohort.seeds[second.run_mask]
        shared_seeds, first_indices, second_indices = np.intersect1d(
            first_seeds, second_seeds, return_indices=True
        )
        pair_count = len(shared_seeds)
        if pair_count and 2 * pair_count >= min(len(first_seeds), len(second_seeds)):
            order = np.argsort(first_indices)
            difference = compare_paired(
                first.values[first_indices[order]], second.values[second_indices[order]]
            )
            return _TestResult(difference, pair_count)
    return _TestResult(compare_unpaired(first.values, second.values))
