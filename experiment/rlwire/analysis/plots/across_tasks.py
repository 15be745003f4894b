"""Figures of the results across tasks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlwire.analysis.formatting import truncate_middle
from rlwire.analysis.inference.intervals import Estimate
from rlwire.analysis.plots.layout import FigureGrid
from rlwire.analysis.plots.palette import MAX_LINES, AgentStyles, LineStyle
from rlwire.analysis.ranking.across_tasks import AcrossTasks

_ROW_HEIGHT = 0.026  # In inches per point of font size.
_MARGIN_HEIGHT = 0.06  # In inches per point of font size.
_MAX_ROW_LABEL_LENGTH = 46
_MAX_AGENT_LABEL_LENGTH = 20
_SINGLE_SETTING_STYLE = {"linestyle": (0, (3, 1.5))}


class _IntervalRow(NamedTuple):
    label: str
    estimate: Estimate
    style: LineStyle
    label_suffix: str = ""


def plot_iqm(results: AcrossTasks, styles: AgentStyles) -> FigureGrid:
    """Plot each agent's interquartile mean, with its interval."""
    rows = []
    for agent in results.agents:
        # The IQM discards runs that diverged or failed, so the label must count them.
        suffix = ""
        if agent.aborted_run_count:
            suffix = f" ({agent.aborted_run_count:,} diverged or failed)"
        style = styles[agent.agent_label]
        rows.append(_IntervalRow(agent.label, agent.aggregate.iqm, style, suffix))
    return _plot_intervals(rows, "IQM of the normalised scores")


def plot_improvements(results: AcrossTasks, styles: AgentStyles) -> FigureGrid:
    """Plot the probability of improvement for each pair of agents, with its interval."""
    rows = []
    for first, second, probability in results.improvements:
        label = " over ".join(
            truncate_middle(agent.agent_label, _MAX_AGENT_LABEL_LENGTH) for agent in (first, second)
        )
        rows.append(_IntervalRow(label, probability, styles[first.agent_label]))
    grid = _plot_intervals(rows, "probability of improvement")
    (axes,) = grid.panels
    axes.axvline(0.5, color="grey", linewidth=1, linestyle=":")
    axes.set_xlim(-0.02, 1.02)
    return grid


def plot_profiles(results: AcrossTasks, styles: AgentStyles) -> FigureGrid:
    """Plot the fraction of each agent's runs that exceed each normalised score."""
    grid = FigureGrid()
    (axes,) = grid.panels
    thresholds = results.thresholds
    handles = {}
    for agent in results.agents[:MAX_LINES]:
        fractions, low, high = agent.aggregate.profile
        style = styles[agent.agent_label]
        if agent.is_single_setting:
            style |= _SINGLE_SETTING_STYLE
        axes.fill_between(thresholds, low, high, color=style["color"], alpha=0.15, linewidth=0)
        (handles[agent.label],) = axes.plot(thresholds, fractions, **style)
        columns = {"threshold": thresholds, "share": fractions, "low": low, "high": high}
        grid.record_points(columns, label=agent.label)
    axes.set(xlabel="normalised score", ylabel="fraction of runs with a higher score")
    grid.add_legend(handles)
    return grid


def _plot_intervals(rows: Sequence[_IntervalRow], x_label: str) -> FigureGrid:
    grid = FigureGrid()
    (axes,) = grid.panels
    tick_labels = []
    for y, row in enumerate(rows):
        value, low, high, _ = row.estimate
        colour = row.style["color"]
        axes.hlines(y, low, high, color=colour, linewidth=8, alpha=0.45)
        axes.plot([value], [y], "|", color=colour, markersize=11, markeredgewidth=1.5)
        columns = {"value": np.array([value]), "low": np.array([low]), "high": np.array([high])}
        grid.record_points(columns, label=row.label)
        max_length = _MAX_ROW_LABEL_LENGTH - len(row.label_suffix)
        tick_labels.append(truncate_middle(row.label, max_length) + row.label_suffix)
    axes.set_yticks(range(len(rows)), tick_labels)
    axes.set(xlabel=x_label, ylim=(len(rows) - 0.5, -0.5))
    font_size = float(axes.xaxis.label.get_fontsize())
    grid.figure.set_figheight(font_size * (_MARGIN_HEIGHT + _ROW_HEIGHT * len(rows)))
    return grid
