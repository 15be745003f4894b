"""Selects and computes learning curves, including those that every experiment saves."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from rlwire.analysis.aggregation.accumulator import Curves
from rlwire.analysis.inference.intervals import estimate_column_means
from rlwire.analysis.measure_names import (
    EPISODE_MEASURES,
    ERROR_METRICS,
    STEP_WEIGHTED_RETURN,
    is_evaluation,
    is_metric,
)
from rlwire.analysis.plots import layout, smoothing
from rlwire.analysis.plots.curve_drawing import (
    Band,
    CurvesData,
    LineData,
    PanelData,
    draw_curves,
    render_learning_curve,
)
from rlwire.analysis.plots.layout import FigureGrid
from rlwire.analysis.plots.palette import (
    MAX_LINES,
    AgentStyles,
    LineStyle,
    get_agent_style,
    get_setting_style,
)
from rlwire.analysis.plots.renderer import start_drawing
from rlwire.analysis.ranking.grouping import build_summary_groups
from rlwire.analysis.ranking.sweep_selection import Candidate, select_candidates
from rlwire.analysis.ranking.task_group import TaskGroup
from rlwire.experiment.storage.directories import replace_file
from rlwire.experiment.storage.results import Results
from rlwire.glue.arrays import Floats
from rlwire.glue.errors import format_count

LEARNING_CURVE_FILE = "learning-curve.png"

_MAX_PANELS = 6


class Line(NamedTuple):
    """One configuration's mean curve. Lines with the same `name` share a legend entry."""

    name: str
    get_style: Callable[[], LineStyle]
    candidate: Candidate


class Panel(NamedTuple):
    """The curves of one measure on one task."""

    title: str
    group: TaskGroup
    measure: str
    lines: list[Line]


def draw_learning_curve(results: Results) -> None:
    """Write learning-curve.png, with a line for each agent or each setting of a single agent."""
    groups = build_summary_groups(results)[:_MAX_PANELS]
    if not groups:
        return
    measures_by_group = [_select_plotted_measures(group) for group in groups]
    if sum(map(len, measures_by_group)) > _MAX_PANELS:
        measures_by_group = [measures[:1] for measures in measures_by_group]
    is_single_panel = sum(map(len, measures_by_group)) == 1
    lines_by_group = select_main_lines(groups, AgentStyles(groups))
    panels = [
        Panel(group.title if is_single_panel else group.name, group, measure, lines)
        for group, measures, lines in zip(groups, measures_by_group, lines_by_group, strict=True)
        for measure in measures
    ]
    data = _compute_figure(panels, legend_title=describe_run_counts(panels))
    wait_for_png = start_drawing(partial(render_learning_curve, data))
    replace_file(results.folder / LEARNING_CURVE_FILE, [wait_for_png()])


def select_main_lines(groups: Sequence[TaskGroup], styles: AgentStyles) -> list[list[Line]]:
    """Return each group's lines: its leading agents, or the settings of the only agent.

    Among several agents, a swept agent's line is its selected setting on the held-out runs.
    """
    if len(styles.indices) == 1 and any(len(group.cohorts) > 1 for group in groups):
        (agent_label,) = styles.indices
        return select_setting_lines(groups, agent_label)
    lines_by_group = []
    for group in groups:
        lines = []
        for candidate in select_candidates(group)[:MAX_LINES]:
            label = candidate.cohort.agent_label
            lines.append(Line(label, partial(get_agent_style, styles.indices[label]), candidate))
        lines_by_group.append(sorted(lines, key=lambda line: styles.indices[line.name]))
    return lines_by_group


def select_setting_lines(groups: Sequence[TaskGroup], agent_label: str) -> list[list[Line]]:
    """Return each group's lines for the settings of one agent that rank highest in any group."""
    rankings = [
        [score for score in group.ranking if score.cohort.agent_label == agent_label]
        for group in groups
    ]
    ranks = {score.cohort: rank for ranking in rankings for rank, score in enumerate(ranking)}
    config_numbers = {
        cohort.label: cohort.config.config for cohort in sorted(ranks, key=ranks.__getitem__)
    }
    labels = sorted(list(config_numbers)[:MAX_LINES], key=config_numbers.__getitem__)
    styles = {
        label: partial(get_setting_style, index, len(labels)) for index, label in enumerate(labels)
    }
    lines_by_group = []
    for ranking in rankings:
        scores = {score.cohort.label: score for score in ranking}
        lines = [
            Line(label, styles[label], Candidate(scores[label]))
            for label in labels
            if label in scores
        ]
        lines_by_group.append(lines)
    return lines_by_group


def plot_curves(panels: Sequence[Panel], legend_title: str = "") -> FigureGrid:
    """Return a figure of `panels`, with one legend for all of them."""
    return draw_curves(_compute_figure(panels, legend_title))


def describe_run_counts(panels: Iterable[Panel]) -> str:
    """Return a sentence such as "Means of 30 runs, with 95% intervals."."""
    candidates = [line.candidate for panel in panels for line in panel.lines]
    run_counts = [int(candidate.run_mask.sum()) for candidate in candidates]
    if max(run_counts, default=0) < 2:
        return "One run."
    runs = format_count(max(run_counts), "run")
    if min(run_counts) < max(run_counts):
        runs = f"{min(run_counts):,} to {runs}"
    if any(candidate.is_held_out for candidate in candidates):
        runs += " (held-out runs for a sweep)"
    return f"Means of {runs}, with 95% intervals."


def _select_plotted_measures(group: TaskGroup) -> list[str]:
    """Return the main measures, without step-weighted return or a single final evaluation."""
    excluded = {STEP_WEIGHTED_RETURN}
    is_periodic = any(cohort.has_periodic_evaluation for cohort in group.cohorts)
    if not is_periodic and group.measure != "evaluation":
        excluded.add("evaluation")
    return [measure for measure in group.main_measures if measure not in excluded]


def _compute_figure(panels: Sequence[Panel], legend_title: str) -> CurvesData:
    candidates_by_name = defaultdict(list)
    for panel in panels:
        for line in panel.lines:
            candidates_by_name[line.name].append(line.candidate)
    legend_labels = {
        name: _format_legend_label(name, candidates)
        for name, candidates in candidates_by_name.items()
    }
    return CurvesData(list(map(_compute_panel, panels)), legend_labels, legend_title)


def _compute_panel(panel: Panel) -> PanelData:
    group = panel.group
    measure = panel.measure
    axis = group.get_axis(measure)
    lines = [line for line in panel.lines if line.candidate.cohort.has_measure(measure)]
    all_curves, bin_width = _smooth_curves(panel, [_compute_curves(panel, line) for line in lines])
    line_data = []
    for line, curves in zip(lines, all_curves, strict=True):
        label = line.candidate.cohort.label
        csv_columns = {"task": group.name, "measure": measure, "label": label, "axis": axis}
        band = _compute_band(curves.values)
        line_data.append(LineData(line.name, line.get_style, curves.positions, band, csv_columns))

    # A line whose runs all failed early still gets a legend entry.
    drawn_names = {line.name for line in lines}
    empty_lines = {
        line.name: line.get_style
        for line in panel.lines
        if line.name not in drawn_names and line.candidate.cohort.is_aborted.all()
    }
    x_label = f"training {axis}s" if is_evaluation(measure) else axis
    if bin_width > 1:
        x_label += f" (means over {bin_width:,})"
    min_log_ratio = 0
    if is_metric(measure):
        min_log_ratio = 10 if measure in ERROR_METRICS else 1_000
    y_label = group.get_measure_title(measure)
    return PanelData(panel.title, x_label, y_label, line_data, empty_lines, min_log_ratio)


def _compute_curves(panel: Panel, line: Line) -> Curves:
    curves = panel.group.compute_curves(line.candidate.cohort, panel.measure)
    run_mask = line.candidate.run_mask
    values = layout.clip_to_plottable(curves.values[run_mask])
    return curves._replace(values=values, weights=curves.weights[run_mask])


def _smooth_curves(panel: Panel, all_curves: list[Curves]) -> tuple[list[Curves], int]:
    """Return the smoothed curves, and the number of episodes or steps that each point averages."""
    spacing = smoothing.measure_point_spacing(all_curves)
    if requested_width := panel.group.options.smooth:
        merge_factor = max(round(requested_width / spacing), 1)
    else:
        merge_factor = smoothing.choose_merge_factor(all_curves)
    bin_width = round(merge_factor * spacing)
    if merge_factor == 1:  # An unmerged point of a metric or an evaluation is a single value.
        return all_curves, bin_width if panel.measure in EPISODE_MEASURES else 1
    return [smoothing.merge_bins(curves, bin_width) for curves in all_curves], bin_width


def _compute_band(values: Floats) -> Band:
    """Return the mean over runs at each point, with an interval where every run has a value.

    The interval is clipped to the range of `values`, which is shaped (runs, points).
    """
    values = values[~np.isnan(values).all(axis=1)]
    is_known = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        mean = np.nansum(values, axis=0) / is_known.sum(axis=0)
    band = Band(mean, np.full(len(mean), np.nan), np.full(len(mean), np.nan))
    is_complete = is_known.all(axis=0)
    if len(values) and is_complete.any():
        _, low, high, _ = estimate_column_means(values[:, is_complete])
        band.low[is_complete] = low.clip(np.nanmin(values), np.nanmax(values))
        band.high[is_complete] = high.clip(np.nanmin(values), np.nanmax(values))
    return band


def _format_legend_label(name: str, candidates: list[Candidate]) -> str:
    cohorts = {candidate.cohort for candidate in candidates}
    labels = {cohort.label for cohort in cohorts}
    label = labels.pop() if len(labels) == 1 else f"{name}, best per task"
    run_counts = {
        "diverged": sum(cohort.is_diverged.sum() for cohort in cohorts),
        "failed": sum(cohort.is_failed.sum() for cohort in cohorts),
    }
    remark = ", ".join(f"{count:,} {outcome}" for outcome, count in run_counts.items() if count)
    return f"{label} ({remark})" if remark else label
