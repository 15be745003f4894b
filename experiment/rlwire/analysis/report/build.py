"""Writes a report: the HTML page, its figures and tables, and the text for the terminal."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from rlwire.analysis.aggregation.results_aggregates import ResultsAggregates
from rlwire.analysis.caveats import list_results_caveats
from rlwire.analysis.formatting import escape_unprintable, format_list
from rlwire.analysis.measure_names import STEP_WEIGHTED_COLUMNS
from rlwire.analysis.options import ReportOptions
from rlwire.analysis.plots.layout import use_style
from rlwire.analysis.plots.palette import AgentStyles
from rlwire.analysis.plots.sensitivity import collect_sensitivities
from rlwire.analysis.ranking.across_tasks import AcrossTasks
from rlwire.analysis.ranking.config_filter import check_patterns, is_selected
from rlwire.analysis.ranking.grouping import build_groups, list_player_aggregates
from rlwire.analysis.ranking.task_group import TaskGroup
from rlwire.analysis.report.across_tasks_section import AcrossTasksSection
from rlwire.analysis.report.cross_play import is_game, save_cross_play_tables
from rlwire.analysis.report.directory import ReportDirectory, SavedTable
from rlwire.analysis.report.findings import Findings, build_ranking_rows
from rlwire.analysis.report.replays import GroupReplays, StartReplay
from rlwire.analysis.report.reproduction_command import format_reproduction_command
from rlwire.analysis.report.table_formats import encode_csv
from rlwire.analysis.report.task_section import TaskSection
from rlwire.experiment.storage.results import Results, load
from rlwire.glue.errors import OptionError, format_count, format_suggestion

_MAX_SECTIONS = 20  # Further groups appear only in ranking.csv.
_MAX_REPLAYED_GROUPS = 6
_MAX_TERMINAL_ROWS = 20
_MAX_TERMINAL_COMPARISONS = 28

type _ResultsSource = str | os.PathLike[str] | Results


@dataclass(frozen=True)
class Report:
    """The result of `report`. It prints as its text, and a notebook displays its page.

    Attributes:
        page: The path of report.html.
        text: The report for a terminal.
        findings: The ranking and comparisons of each task on the page.
        across_tasks: The results over all tasks, if several agents ran on several tasks.
    """

    page: Path
    text: str = field(repr=False)
    findings: list[Findings] = field(repr=False)
    across_tasks: AcrossTasks | None = field(repr=False)
    _html_body: str = field(repr=False)

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self._html_body


def write_report(
    sources: Sequence[_ResultsSource],
    output_directory: str | os.PathLike[str] | None,
    options: ReportOptions,
    start_replay: StartReplay | None,
) -> Report:
    """Write the report that `rlwire.experiment.report` documents.

    Args:
        sources: Results directories, or results that are already open.
        output_directory: The default is `report` inside a single source, or else in the working
            directory.
        options: The score, labels and style.
        start_replay: Starts the replay of a run. If it is None, the report has no replays.
    """
    all_results = _open_results(sources)
    check_patterns([config for results in all_results for config in results.configs], options)
    base_directory = all_results[0].folder if len(all_results) == 1 else Path()
    if output_directory is None:
        output_directory = base_directory / "report"
    directory = ReportDirectory(Path(output_directory).expanduser(), options.style)
    all_aggregates = [
        ResultsAggregates(results, detailed=True, ranking_measure=options.by)
        for results in all_results
    ]
    groups = build_groups(all_aggregates, options)
    if not groups:
        raise OptionError(
            f"no run has any results yet. To resume: rlwire resume {all_results[0].folder}"
        )
    _check_option_names(options, groups, list_player_aggregates(all_aggregates))

    overview, sections = _save_sections(groups, directory, options, start_replay)
    cross_play = save_cross_play_tables(groups, directory)
    notes = _list_report_notes(options, groups, all_aggregates)
    title = ", ".join(results.folder.absolute().name for results in all_results)
    body = _render_template(
        "body",
        title=title,
        overview=overview,
        cross_play=cross_play,
        sections=sections,
        notes=notes,
        data_urls=directory.finish_figures(),
        commands={results: format_reproduction_command(results) for results in all_results},
    )
    html = _render_template("page", title=title, body=body)
    page_path = directory.write_file("report.html", html.encode())
    text = _format_terminal_text(overview, sections, cross_play, [*notes, f"report in {page_path}"])
    findings = [section.findings for section in sections]
    return Report(page_path, text, findings, overview.results if overview else None, body)


def _save_sections(
    groups: list[TaskGroup],
    directory: ReportDirectory,
    options: ReportOptions,
    start_replay: StartReplay | None,
) -> tuple[AcrossTasksSection | None, list[TaskSection]]:
    """Replace the previous report's tables and figures with those of `groups`."""
    # Replays start first and are saved last, so that another process can run them meanwhile.
    replays = {
        group: GroupReplays(group, start_replay)
        for group in groups[:_MAX_REPLAYED_GROUPS]
        if start_replay and not (group.is_partial or is_game(group))
    }

    from rlwire.glue.numerics.blas import limit_blas_threads  # This imports SciPy.

    # The bootstrap's matrix products are very slow if BLAS threads compete for a busy core.
    with use_style(options.style), limit_blas_threads():
        # The seats of one game are not independent tasks, so they are never aggregated.
        across_tasks = AcrossTasks([each for each in groups if not is_game(each)] or groups[:1])
        styles = AgentStyles(groups)
        sensitivities = collect_sensitivities(groups)
        directory.clear()  # The options are valid by now, so an error cannot cost the old report.
        overview = None
        if across_tasks.agents:
            overview = AcrossTasksSection(across_tasks, directory, styles)
        sections = [
            TaskSection(number, Findings(group), directory)
            for number, group in enumerate(groups[:_MAX_SECTIONS], 1)
        ]
        for section in sections:
            section.save_curve_figures(styles)
            section.save_sweep_figures(styles, sensitivities)
        for section in sections:
            section.replays = replays.get(section.group)
            if section.replays:
                section.replays.save_figures(directory, section.prefix)
        ranking_rows = [row for group in groups for row in build_ranking_rows(group)]
        directory.write_file("ranking.csv", encode_csv(ranking_rows))
    return overview, sections


def _open_results(sources: Sequence[_ResultsSource]) -> list[Results]:
    """Open each source, and drop repeats of the same directory."""
    if not sources:
        raise OptionError("report got no results directory, expected at least one.")
    results_by_path = {}
    for source in sources:
        if isinstance(source, list | tuple):
            raise OptionError(
                f"report got a {type(source).__name__}, expected each results directory as a "
                "separate argument, as in report(*directories)."
            )
        results = source if isinstance(source, Results) else load(source)
        results_by_path[results.folder.resolve()] = results
    return list(results_by_path.values())


def _check_option_names(
    options: ReportOptions, groups: list[TaskGroup], all_aggregates: list[ResultsAggregates]
) -> None:
    """Raise OptionError if `options.by` or a key of `options.labels` matches nothing."""
    known_names = {"discounted_return"}
    for group in groups:
        known_names.update(group.measures)
        if group.is_trained and group.budget.unit == "step":
            known_names.update(STEP_WEIGHTED_COLUMNS)
    for aggregates in all_aggregates:
        known_names.update(aggregates.skipped_metrics)
    if options.by is not None and not any(group.measure == options.by for group in groups):
        suggestion = format_suggestion(options.by, known_names - {options.by})
        raise OptionError(f"no configuration has {options.by!r:.80} to rank by. {suggestion}")

    known_names.update(group.environment_name for group in groups)
    for aggregates in all_aggregates:
        path = aggregates.results.folder
        for config in aggregates.results.configs:
            label = config.agent.label
            known_names.update([label, f"{path.absolute().name}: {label}", f"{path}: {label}"])
            known_names.update(key.partition(".")[2] for key in config.swept)
    for name in options.labels:
        if name not in known_names:
            raise OptionError(
                f"labels: no agent, environment, option or measure is named {name!r:.80}. "
                f"{format_suggestion(name, known_names)}"
            )


def _list_report_notes(
    options: ReportOptions, groups: list[TaskGroup], all_aggregates: list[ResultsAggregates]
) -> list[str]:
    has_several_sources = len(all_aggregates) > 1
    notes = [
        f"{aggregates.results.folder}: {note}" if has_several_sources else note
        for aggregates in all_aggregates
        for note in list_results_caveats(aggregates)
    ]
    configs = [config for aggregates in all_aggregates for config in aggregates.results.configs]
    if omitted_count := sum(not is_selected(config, options) for config in configs):
        notes.append(
            f"--only and --exclude omit {omitted_count:,} of the {len(configs):,} configurations."
        )
    for aggregates in all_aggregates:
        if aggregates.results.manifest.held_out and (held_out := aggregates.results.held_out):
            notes.append(f"For the held-out environments: rlwire report {held_out.folder}")
    if options.by and any(group.measure != options.by for group in groups):
        notes.append(f"Tasks with no {options.by} are ranked by their default score.")
    if has_several_sources and sum(not group.is_partial for group in groups) > 1:
        notes.append(
            "Configurations are ranked separately if the task, its version, the budget or "
            "--load differs."
        )
    skipped_metrics = {name for aggregates in all_aggregates for name in aggregates.skipped_metrics}
    if skipped_metrics:
        names = format_list(sorted(skipped_metrics))
        notes.append(f"These metrics are plotted only if --by names them: {names}.")
    if omitted_groups := groups[_MAX_SECTIONS:]:
        environments = format_count(len(omitted_groups), "more environment")
        notes.append(f"ranking.csv also has {environments}.")
    return notes


def _format_terminal_text(
    overview: AcrossTasksSection | None,
    sections: list[TaskSection],
    cross_play: list[SavedTable],
    footer: list[str],
) -> str:
    lines = []
    for section in sections:
        findings = section.findings
        lines += [section.group.title, findings.score_description]
        lines += findings.build_ranking_table(_MAX_TERMINAL_ROWS).format_lines()
        lines += section.notes
        if section.replays:
            lines += section.replays.errors
        lines.append("")
        conclusions = findings.build_conclusions(_MAX_TERMINAL_COMPARISONS)
        for conclusion in conclusions[-_MAX_TERMINAL_ROWS:]:
            body = list(conclusion.sentences)
            if not conclusion.is_sweep:
                body += conclusion.table.format_lines()
            lines += [conclusion.title, *(f"  {line}" for line in body), ""]
    for saved_table in cross_play:
        lines += [f"Cross-play: {saved_table.caption}", *saved_table.table.format_lines(), ""]
    if overview:
        lines += ["Across tasks", overview.aggregates.caption]
        lines += overview.aggregates.table.format_lines()
        lines += [*overview.results.notes, ""]
    return "\n".join(map(escape_unprintable, lines + footer))


def _render_template(name: str, **variables: Any) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = resources.files(__package__).joinpath(f"{name}.html.jinja").read_text("utf-8")
    html = environment.from_string(source).render(variables)
    return html.encode(errors="backslashreplace").decode()  # A path need not be valid UTF-8.
