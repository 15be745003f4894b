"""One group's ranking and comparisons as tables and sentences, for the terminal and the page."""

import math
from typing import Any, NamedTuple

from rlwire.analysis import caveats
from rlwire.analysis.formatting import (
    TextTable,
    choose_precision,
    format_interval,
    format_interval_column,
    format_number,
)
from rlwire.analysis.inference.intervals import MIN_RELIABLE_RUNS, Estimate
from rlwire.analysis.measure_names import STEP_WEIGHTED_RETURN, Window
from rlwire.analysis.ranking.comparisons import (
    MAX_PAIRWISE_AGENTS,
    ComparisonFamily,
    compare_configs,
)
from rlwire.analysis.ranking.config_scores import Cohort
from rlwire.analysis.ranking.sweep_selection import (
    Candidate,
    describe_grid_edges,
    select_candidates,
)
from rlwire.analysis.ranking.task_group import TaskGroup
from rlwire.experiment.config.records import ComponentRecord
from rlwire.glue.errors import format_count
from rlwire.glue.options import format_option


class Conclusion(NamedTuple):
    """The outcome of one family of comparisons."""

    title: str
    sentences: list[str]
    table: TextTable
    is_sweep: bool


class Findings:
    """What a report says about one group.

    Attributes:
        group: The configurations, with their ranking.
        comparison_families: The tests within each sweep and between agents.
        score_description: A sentence that names the score and its direction.
        notes: Caveats about the scores.
    """

    def __init__(self, group: TaskGroup) -> None:
        self.group = group
        self.comparison_families = compare_configs(group)
        direction = "higher" if group.sign > 0 else "lower"
        self.score_description = f"Score: {group.score_name}; {direction} is better."
        self.notes = [
            *caveats.list_group_caveats(group),
            *caveats.describe_step_weighting([group]),
            *caveats.describe_few_runs([group]),
        ]

    @property
    def has_sweep(self) -> bool:
        """Whether a setting was selected, so that the top of the ranking has selection bias."""
        return any(family.selected for family in self.comparison_families)

    def build_ranking_table(self, max_rows: int) -> TextTable:
        """Return the top `max_rows` configurations, scored on all their runs."""
        group = self.group
        scores = group.select_top_scores(max_rows)
        cohorts = [score.cohort for score in scores]
        estimates = [score.estimate for score in scores]
        precision = choose_precision(estimates)
        columns = {
            "rank": ["" if group.is_partial else f"{group.ranks[score]:,}" for score in scores],
            "configuration": [cohort.label for cohort in cohorts],
            self._score_header: format_interval_column(estimates),
            "std. dev.": [format_number(estimate.std, precision) for estimate in estimates],
        }
        if group.measure == STEP_WEIGHTED_RETURN:
            returns = [
                group.score_cohort(cohort, "return", group.window).estimate for cohort in cohorts
            ]
            columns["return (per episode)"] = format_interval_column(returns)
        columns["runs"] = [f"{cohort.run_count:,}" for cohort in cohorts]
        if not group.is_partial:
            columns["diverged"] = [f"{cohort.is_diverged.sum():,}" for cohort in cohorts]
        elif group.is_trained and not group.is_continuing:  # Progress is counted in episodes.csv.
            columns["done"] = [
                f"{cohort.aggregates.compute_progress(cohort.run_indices).mean():.0%}"
                for cohort in cohorts
            ]
        if any(cohort.is_failed.any() for cohort in cohorts):
            columns["failed"] = [f"{cohort.is_failed.sum():,}" for cohort in cohorts]
        return TextTable.from_columns(columns, (1,), len(group.cohorts) - len(scores))

    def build_held_out_table(self, max_rows: int) -> TextTable:
        """Return each agent's selected setting, scored on runs that did not select it."""
        all_candidates = _select_unbiased_candidates(self.group)
        candidates = all_candidates[:max_rows]
        columns = {
            "configuration": [candidate.cohort.label for candidate in candidates],
            "scored on": list(map(_describe_scored_runs, candidates)),
            self._score_header: format_interval_column(
                [candidate.estimate for candidate in candidates]
            ),
            "runs": [f"{len(candidate.values):,}" for candidate in candidates],
        }
        aborted_counts = [
            candidate.cohort.is_aborted[candidate.run_mask].sum() for candidate in candidates
        ]
        if any(aborted_counts):
            columns["diverged or failed"] = [f"{count:,}" for count in aborted_counts]
        text_columns = [0, 1]
        edges = [_format_grid_edges(self.group, candidate.cohort) for candidate in candidates]
        if any(edges):
            text_columns.append(len(columns))
            columns["at the edge of the grid"] = edges
        return TextTable.from_columns(columns, text_columns, len(all_candidates) - len(candidates))

    def build_options_table(self, max_rows: int) -> TextTable:
        """Return the effective options of the environment and of the top configurations."""
        components = [(self.group.name, self.group.config.environment)]
        for score in self.group.select_top_scores(max_rows):
            components.append((score.cohort.label, score.cohort.config.agent))
        rows = [
            [label, component.name or component.spec, _format_options(component)]
            for label, component in components
        ]
        return TextTable(["label", "component", "options"], rows, text_columns=(0, 1, 2))

    def build_conclusions(self, max_comparisons: int) -> list[Conclusion]:
        """Return a conclusion for each family, with the closest `max_comparisons` in its table."""
        conclusions = []
        for family in self.comparison_families:
            table = _build_comparison_table(family, max_comparisons)
            if family.selected:
                sentences = self._describe_sweep(family, family.selected)
                conclusions.append(Conclusion(f"Sweep of {family.name}", sentences, table, True))
            else:
                sentences = self._describe_agent_comparison(family)
                conclusions.append(Conclusion("Between agents", sentences, table, False))
        return conclusions

    @property
    def _score_header(self) -> str:
        """The score's column header. It names a step-weighted return, which resembles a return."""
        if self.group.measure == STEP_WEIGHTED_RETURN:
            return f"{self.group.get_measure_title(STEP_WEIGHTED_RETURN)} [95% interval]"
        return "mean [95% interval]"

    def _describe_sweep(self, family: ComparisonFamily, selected: Candidate) -> list[str]:
        label = selected.cohort.label
        if not selected.score.has_scores:
            return ["No significant winner: no run of the best configuration has a score."]
        edge_notes = caveats.describe_grid_edge_selection(self.group, selected.cohort)
        if not selected.is_held_out:
            return [f"{label} ranks first, but has no held-out run to be scored on.", *edge_notes]
        run_count = len(selected.values)
        score_sentence = (
            f"Held-out score, on {format_count(run_count, 'odd run')}: "
            f"{format_interval(selected.estimate)}."
        )
        if run_count < MIN_RELIABLE_RUNS:
            score_sentence += " Use --runs 60 for a reliable interval."
        if family.winner:
            verdict = (
                f"Winner: on the held-out runs, {label} is significantly better than every other "
                "setting."
            )
        else:
            other_settings = format_count(family.member_count - 1, "other setting")
            verdict = (
                f"No significant winner: on the held-out runs, {label} is significantly better "
                f"than {family.count_wins(selected.cohort):,} of the {other_settings}."
            )
        return [f"Selected on the even runs: {label}.", *edge_notes, score_sentence, verdict]

    def _describe_agent_comparison(self, family: ComparisonFamily) -> list[str]:
        if winner := family.winner:
            sentences = [f"Winner: {winner.label} is significantly better than every other agent."]
        else:
            sentences = ["No significant winner: no agent is significantly better than all others."]
        if self.has_sweep:
            sentences.append("A swept agent is tested at its selected setting, on held-out runs.")
        return sentences


def build_ranking_rows(group: TaskGroup) -> list[dict[str, Any]]:
    """Return the rows of ranking.csv for `group`, one for each configuration."""
    title = group.title
    score_name = group.score_name
    candidates = {
        candidate.cohort: candidate
        for candidate in _select_unbiased_candidates(group)
        if candidate.is_held_out
    }
    rows = []
    for score in group.ranking:
        cohort = score.cohort
        candidate = candidates.get(cohort)
        held_out = candidate.estimate if candidate else Estimate(math.nan)
        returns = group.score_cohort(cohort, "return", Window.WHOLE)
        rows.append(
            {
                "environment": title,
                "rank": "" if group.is_partial else group.ranks[score],
                "label": cohort.label,
                "folder": str(cohort.results.folder),
                "config": cohort.config.config,
                "score": score_name,
                **score.estimate._asdict(),
                "runs": cohort.run_count,
                "diverged": int(cohort.is_diverged.sum()),
                "failed": int(cohort.is_failed.sum()),
                "return": returns.compute_mean(),
                "held_out_mean": held_out.mean,
                "held_out_low": held_out.low,
                "held_out_high": held_out.high,
                "held_out_runs": len(candidate.values) if candidate else "",
                "grid_edge": _format_grid_edges(group, cohort) if candidate else "",
            }
        )
    return rows


def _select_unbiased_candidates(group: TaskGroup) -> list[Candidate]:
    """Return each agent's selected setting. Many agents count as a sweep themselves."""
    candidates = select_candidates(group)
    if len(candidates) <= MAX_PAIRWISE_AGENTS or group.is_partial:
        return candidates
    # Their order is that of the selection runs, so that the first one's score is unbiased.
    candidates.sort(key=lambda candidate: candidate.score.compute_selection_key(group.sign))
    return [Candidate(candidate.score, is_swept=True) for candidate in candidates]


def _format_grid_edges(group: TaskGroup, cohort: Cohort) -> str:
    return ", ".join(describe_grid_edges(group, cohort).values())


def _describe_scored_runs(candidate: Candidate) -> str:
    if candidate.is_held_out:
        return "held-out runs"
    return "selection runs (biased)" if candidate.is_swept else "all runs"


def _format_options(component: ComponentRecord) -> str:
    """Format the effective options if they were recorded, or else the user-specified ones."""
    texts = {name: format_option(value) for name, value in (component.options or {}).items()}
    return ", ".join(f"{name}={text}" for name, text in (texts or component.given).items())


def _build_comparison_table(family: ComparisonFamily, max_rows: int) -> TextTable:
    comparisons = family.comparisons[:max_rows]
    differences = [comparison.difference for comparison in comparisons]
    columns = {
        "first": [comparison.first.label for comparison in comparisons],
        "second": [comparison.second.label for comparison in comparisons],
        "difference [95% interval]": format_interval_column(differences),
        "pairs": [
            f"{comparison.pair_count:,}" if comparison.pair_count else "unpaired"
            for comparison in comparisons
        ],
        "p": [_format_p_value(difference.p_value) for difference in differences],
    }
    if len(family.comparisons) > 1:
        columns["corrected p"] = [
            _format_p_value(comparison.corrected_p_value) for comparison in comparisons
        ]
    columns["better"] = []
    for comparison in comparisons:
        names = {comparison.first: "first", comparison.second: "second", None: "undecided"}
        columns["better"].append(names[comparison.better])
    omitted_count = len(family.comparisons) - len(comparisons)
    return TextTable.from_columns(columns, (0, 1, len(columns) - 1), omitted_count)


def _format_p_value(p_value: float) -> str:
    return f"{p_value:.3f}" if p_value >= 0.001 else "<0.001"
