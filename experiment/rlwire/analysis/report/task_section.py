"""The report's section on one task: its tables and its figures."""

import numpy as np

from rlwire.analysis.caveats import describe_cohort_execution
from rlwire.analysis.measure_names import is_metric
from rlwire.analysis.plots import curves
from rlwire.analysis.plots.palette import AgentStyles
from rlwire.analysis.plots.sensitivity import Sensitivity, plot_sensitivity
from rlwire.analysis.ranking.sweep_selection import describe_grid_edges, select_candidates
from rlwire.analysis.ranking.task_group import TaskGroup
from rlwire.analysis.report.directory import ReportDirectory, SavedFigure, SavedTable
from rlwire.analysis.report.findings import Findings
from rlwire.analysis.report.replays import GroupReplays

_MAX_ROWS = 50
_MAX_SWEPT_AGENTS = 8
_MAX_SWEPT_OPTIONS = 12


class TaskSection:
    """One group's tables and figures. The constructor saves the tables.

    Attributes:
        prefix: The section's number, with which its file names start.
        notes: The caveats that are shown below the ranking.
        held_out: The table of unbiased scores, if the group has a sweep.
        conclusions: Each family's conclusion, with its saved table.
        replays: The replays of the leading agents, if there are any.
    """

    def __init__(self, number: int, findings: Findings, directory: ReportDirectory) -> None:
        self.prefix = str(number)
        self.findings = findings
        self.group = findings.group
        self._directory = directory
        self.curve_figures: list[SavedFigure] = []
        self.metric_figures: list[SavedFigure] = []
        self.sweep_figures: list[SavedFigure] = []
        self.replays: GroupReplays | None = None

        self.notes = list(findings.notes)
        if findings.has_sweep:
            self.notes.append(
                "The top of a sweep has selection bias. Quote the held-out score, "
                f"in {self.prefix}-held-out."
            )
        self.options_table = findings.build_options_table(_MAX_ROWS)
        # A table's file is read without the page, so its caption repeats the page's caveats.
        execution_notes = describe_cohort_execution(self.group.cohorts)
        caption = f"{self.group.title}. {findings.score_description}"
        table = findings.build_ranking_table(_MAX_ROWS)
        self.ranking = directory.save_table(
            self.prefix, "ranking", table, caption, self.notes + execution_notes
        )
        self.held_out: SavedTable | None = None
        if findings.has_sweep:
            self.held_out = directory.save_table(
                self.prefix,
                "held-out",
                findings.build_held_out_table(_MAX_ROWS),
                f"{caption} A sweep selects on its even runs, and is scored on its odd runs.",
                findings.notes + execution_notes,
            )
        self.conclusions = []
        for conclusion in findings.build_conclusions(_MAX_ROWS)[-_MAX_ROWS:]:
            saved_table = directory.save_table(
                self.prefix,
                conclusion.title,
                conclusion.table,
                f"{caption} {conclusion.title}.",
                conclusion.sentences + execution_notes,
            )
            self.conclusions.append((conclusion, saved_table))

    def save_curve_figures(self, styles: AgentStyles) -> None:
        """Save a learning curve for each main measure and each logged metric."""
        group = self.group
        main_measures = group.main_measures
        if "return" in group.measures and not group.is_continuing:
            main_measures.append("return")
            if _should_plot_episode_length(group):
                main_measures.append("steps")
        (lines,) = curves.select_main_lines([group], styles)
        for measure in dict.fromkeys([*main_measures, *filter(is_metric, group.measures)]):
            figures = self.curve_figures if measure in main_measures else self.metric_figures
            figures.append(self._save_curve_figure(measure, measure, lines))

    def save_sweep_figures(self, styles: AgentStyles, sensitivities: list[Sensitivity]) -> None:
        """Save the curves of each sweep's settings, and this group's `sensitivities`."""
        group = self.group
        swept_agents = [label for label, scores in group.scores_by_agent.items() if len(scores) > 1]
        if len(styles.indices) > 1:  # With one agent, the main curves already show its settings.
            for label in swept_agents[:_MAX_SWEPT_AGENTS]:
                (lines,) = curves.select_setting_lines([group], label)
                figure = self._save_curve_figure(f"sweep {label}", group.measure, lines)
                self.sweep_figures.append(figure)
        plots = [plot for plot in sensitivities if plot.group is group]
        for plot in plots[:_MAX_SWEPT_OPTIONS]:
            grid = plot_sensitivity(plot, styles)
            name = f"sensitivity {plot.option}"
            caption = self._describe_sensitivity(plot)
            self.sweep_figures.append(self._directory.save_figure(self.prefix, name, grid, caption))

    def _describe_sensitivity(self, plot: Sensitivity) -> str:
        sentences = [f"The score on all runs against the option {plot.option}, with 95% intervals."]
        if plot.is_connected:
            sentences.append("The other options are constant along a line.")
        else:
            sentences.append("The other options vary too.")
        for candidate in select_candidates(self.group)[:_MAX_SWEPT_AGENTS]:
            if edge := describe_grid_edges(self.group, candidate.cohort).get(plot.option):
                label = candidate.cohort.agent_label
                sentences.append(f"The selection for {label} is at the edge of the grid: {edge}.")
        return " ".join(sentences)

    def _save_curve_figure(self, name: str, measure: str, lines: list[curves.Line]) -> SavedFigure:
        group = self.group
        panels = [curves.Panel(group.name, group, measure, lines)]
        caption = f"The {group.get_measure_title(measure)}. {curves.describe_run_counts(panels)}"
        cohorts = [line.candidate.cohort for line in lines]
        has_gaps = any(
            np.isnan(group.compute_curves(cohort, measure).values).any()
            for cohort in cohorts
            if cohort.has_measure(measure)
        )
        if has_gaps:
            caption += " Where a run has stopped or is not finite, a line is the mean of the rest."
        return self._directory.save_figure(self.prefix, name, curves.plot_curves(panels), caption)


def _should_plot_episode_length(group: TaskGroup) -> bool:
    """Return whether episode length varies, and differs from the magnitude of the return."""
    cohorts = (score.cohort for score in group.ranking if score.cohort.has_measure("return"))
    if (cohort := next(cohorts, None)) is None:
        return False
    returns = group.compute_curves(cohort, "return").values
    lengths = group.compute_curves(cohort, "steps").values
    is_known = ~np.isnan(returns + lengths)
    returns = returns[is_known]
    lengths = lengths[is_known]
    is_constant = np.allclose(lengths, lengths[:1], rtol=1e-9, atol=0)
    return not is_constant and not np.allclose(np.abs(returns), lengths, rtol=0, atol=1)
