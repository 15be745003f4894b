"""The report's section on all tasks together: its tables and its figures."""

from rlwire.analysis.caveats import describe_cohort_execution
from rlwire.analysis.formatting import TextTable, format_interval_column, format_number
from rlwire.analysis.plots import curves
from rlwire.analysis.plots.across_tasks import plot_improvements, plot_iqm, plot_profiles
from rlwire.analysis.plots.palette import AgentStyles
from rlwire.analysis.ranking.across_tasks import AcrossTasks
from rlwire.analysis.ranking.sweep_selection import describe_grid_edges
from rlwire.analysis.report.directory import ReportDirectory, SavedFigure
from rlwire.analysis.report.table_formats import encode_csv
from rlwire.glue.errors import format_count

_PREFIX = "all"
_MAX_COLUMNS = 8
_MAX_PANELS = 21
_MAX_TABLE_TASKS = 64  # The aggregates and all-runs.csv include every task.
_INTERVAL_DESCRIPTION = "with 95% stratified bootstrap intervals"


class AcrossTasksSection:
    """The tables and figures of `results`. The constructor saves them in `directory`.

    Attributes:
        aggregates: The table of interquartile means and means.
        tables: All tables, starting with `aggregates`.
        figures: All figures.
    """

    def __init__(
        self, results: AcrossTasks, directory: ReportDirectory, styles: AgentStyles
    ) -> None:
        self.results = results
        self._directory = directory
        has_sweep = any(agent.is_swept for agent in results.agents)
        sweep_remark = ""
        if has_sweep:
            sweep_remark = " A sweep selects on its even runs, and is scored on its odd runs."
        cohorts = [candidate.cohort for agent in results.agents for candidate in agent.candidates]
        notes = results.notes + describe_cohort_execution(cohorts)

        caption = (
            f"Normalised scores on {format_count(len(results.tasks), 'task')}, "
            f"{_INTERVAL_DESCRIPTION}. {self._describe_normalisation()}{sweep_remark}"
        )
        table = self._build_aggregate_table()
        self.aggregates = directory.save_table(_PREFIX, "aggregates", table, caption, notes)
        self.tables = [self.aggregates]

        caption = f"Each task's mean score, with its 95% interval.{sweep_remark}"
        measure_titles = dict.fromkeys(task.score_name for task in results.tasks)
        caption += f" Score: {'; '.join(list(measure_titles)[:_MAX_COLUMNS])}."
        for start in range(0, min(len(results.tasks), _MAX_TABLE_TASKS), _MAX_COLUMNS):
            table = self._build_score_table(slice(start, start + _MAX_COLUMNS))
            self.tables.append(directory.save_table(_PREFIX, "scores", table, caption, notes))

        caption = "The score on each task, and its values that are normalised to 0 and to 1."
        table = self._build_scale_table()
        self.tables.append(directory.save_table(_PREFIX, "normalisation", table, caption))
        if has_sweep:
            caption = (
                "The options that were selected for each task. A value marked (smallest) or "
                "(largest) is at the edge of the grid."
            )
            table = self._build_selection_table()
            self.tables.append(directory.save_table(_PREFIX, "choices", table, caption))
        directory.write_file(f"{_PREFIX}-runs.csv", encode_csv(self._build_run_rows()))
        self.figures = self._save_figures(styles)

    def _describe_normalisation(self) -> str:
        is_user_specified = [scale.is_user_specified for scale in self.results.scales]
        if all(is_user_specified):
            return "0 and 1 are the scores in --normalise."
        scope = "On tasks without --normalise" if any(is_user_specified) else "On each task"
        return f"{scope}, 0 is the worst run of any configuration and 1 is the best."

    def _build_aggregate_table(self) -> TextTable:
        agents = self.results.agents
        aggregates = [agent.aggregate for agent in agents]
        columns = {
            "agent": [agent.label for agent in agents],
            "IQM [95% interval]": format_interval_column([scores.iqm for scores in aggregates]),
            "mean [95% interval]": format_interval_column([scores.mean for scores in aggregates]),
            "runs": [f"{sum(map(len, agent.normalised_scores)):,}" for agent in agents],
        }
        if any(agent.aborted_run_count for agent in agents):
            columns["diverged or failed"] = [f"{agent.aborted_run_count:,}" for agent in agents]
        return TextTable.from_columns(columns)

    def _build_score_table(self, task_slice: slice) -> TextTable:
        agents = self.results.agents
        header = ["agent"]
        columns = [[agent.label for agent in agents]]
        for index, task in list(enumerate(self.results.tasks))[task_slice]:
            header.append(task.name if task.sign > 0 else f"{task.name} (lower is better)")
            estimates = [agent.candidates[index].estimate for agent in agents]
            columns.append(format_interval_column(estimates))
        return TextTable(header, list(zip(*columns, strict=True)))

    def _build_scale_table(self) -> TextTable:
        rows = []
        for task, scale in zip(self.results.tasks, self.results.scales, strict=True):
            precision = abs(scale.one - scale.zero) / 100
            zero = format_number(scale.zero, precision)
            one = format_number(scale.one, precision)
            rows.append([task.name, task.score_name, zero, one])
        return TextTable(["task", "score", "0", "1"], rows, text_columns=(0, 1))

    def _build_selection_table(self) -> TextTable:
        agents = [
            agent for agent in self.results.agents if agent.is_swept and not agent.is_single_setting
        ]
        rows = []
        for index, task in enumerate(self.results.tasks):
            row = [task.name]
            for agent in agents:
                cohort = agent.candidates[index].cohort
                edges = describe_grid_edges(task, cohort)
                keys = [key for key in cohort.config.swept if key.startswith("agent.")]
                row.append(" ".join(map(edges.get, keys, cohort.swept_options, strict=True)))
            rows.append(row)
        header = ["task", *(agent.agent_label for agent in agents)]
        return TextTable(header, rows, text_columns=range(len(header)))

    def _build_run_rows(self) -> list[dict[str, object]]:
        """Return every score behind the aggregates, so that users can compute other statistics."""
        rows: list[dict[str, object]] = []
        for agent in self.results.agents:
            for task, candidate, normalised_scores in zip(
                self.results.tasks, agent.candidates, agent.normalised_scores, strict=True
            ):
                run_numbers = candidate.cohort.run_numbers[candidate.run_mask]
                for run, score, normalised_score in zip(
                    run_numbers.tolist(),
                    candidate.values.tolist(),
                    normalised_scores.tolist(),
                    strict=True,
                ):
                    rows.append(
                        {
                            "label": agent.label,
                            "task": task.name,
                            "run": run,
                            "score": score,
                            "normalised": normalised_score,
                        }
                    )
        return rows

    def _save_figures(self, styles: AgentStyles) -> list[SavedFigure]:
        results = self.results
        tasks = results.tasks[:_MAX_PANELS]
        panels = [
            curves.Panel(task.name, task, task.measure, lines)
            for task, lines in zip(tasks, curves.select_main_lines(tasks, styles), strict=True)
        ]
        subject = "Learning curves" if tasks[0].is_trained else "Evaluation scores"
        run_counts = curves.describe_run_counts(panels)
        caption = f"{subject} on {format_count(len(tasks), 'task')}. {run_counts}"
        grid = curves.plot_curves(panels)
        figures = [self._directory.save_figure(_PREFIX, "curves", grid, caption)]

        plots = [
            ("iqm", plot_iqm, "The mean of the middle half of all runs"),
            ("profile", plot_profiles, "Performance profiles"),
        ]
        if results.improvements:
            subject = "The probability that one agent's run beats another's, on a random task"
            plots.append(("improvement", plot_improvements, subject))
        for name, plot, subject in plots:
            grid = plot(results, styles)
            caption = f"{subject}, {_INTERVAL_DESCRIPTION}."
            figures.append(self._directory.save_figure(_PREFIX, name, grid, caption))
        return figures
