"""Plots of the score against each swept option."""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rlwire.analysis.formatting import truncate_middle
from rlwire.analysis.measure_names import ERROR_METRICS
from rlwire.analysis.plots import layout
from rlwire.analysis.plots.layout import FigureGrid
from rlwire.analysis.plots.palette import (
    DASH_PATTERNS,
    MAX_LINES,
    AgentStyles,
    LineStyle,
    get_setting_style,
)
from rlwire.analysis.ranking.config_scores import ConfigScore, format_swept_options
from rlwire.analysis.ranking.sweep_selection import is_number
from rlwire.analysis.ranking.task_group import TaskGroup
from rlwire.glue.arrays import Floats
from rlwire.glue.options import format_option

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_TICKS = 10
_MAX_MARKERS = 40
_MARKERS = "os^Dv<>p"
_CATEGORY_OFFSET = 0.06  # Separates the lines' points on a categorical axis.


class Sensitivity(NamedTuple):
    """The scores at each value of one swept option.

    Attributes:
        option: The option's key in `Config.swept`, such as "agent.alpha".
        title: The plot's title.
        group: The first group that contributes a score.
        lines: The scores on each line by label, best line first.
        is_connected: Whether all other options are constant along a line.
    """

    option: str
    title: str
    group: TaskGroup
    lines: dict[str, list[ConfigScore]]
    is_connected: bool = True

    @property
    def has_multiple_values(self) -> bool:
        """Whether any line has more than one point."""
        return max(map(len, self.lines.values())) > 1


class _OptionAxis:
    """Maps the values of a swept option to x coordinates."""

    def __init__(self, option: str, scores: Iterable[ConfigScore]) -> None:
        self._option = option
        configs = [score.cohort.config for score in scores]
        configs.sort(key=lambda config: config.config)
        # Values can be lists, so their JSON text is the key.
        values = {json.dumps(config.swept[option]): config.swept[option] for config in configs}
        self._values: list[Any] = list(values.values())
        self.is_numeric = all(
            is_number(value) and abs(value) < layout.MAX_PLOTTED_VALUE for value in self._values
        )
        self._positions = values
        if not self.is_numeric:
            self._positions = {key: index for index, key in enumerate(values)}

    def get_position(self, score: ConfigScore) -> float:
        """Return the x coordinate of the configuration that has `score`."""
        position: float = self._positions[json.dumps(score.cohort.config.swept[self._option])]
        return position

    def configure(self, axes: Axes, panel_characters: int) -> None:
        """Set the scale, and a tick for each value whose label does not overlap the last one."""
        values = self._values
        if self.is_numeric:
            if max(values) >= 20 * min(values) > 0:
                layout.use_log_scale(axes, "x")
            if len(values) > _MAX_TICKS:
                return
            labels = {value: f"{value:g}" for value in sorted(values)}
        else:
            axes.set_xlim(-0.5, len(values) - 0.5)
            max_length = max(panel_characters // len(values) - 2, 9)
            labels = {
                index: truncate_middle(format_option(value), max_length)
                for index, value in enumerate(values)
            }
        axes.autoscale_view()
        data_to_panel = axes.transData + axes.transAxes.inverted()
        ticks = {}
        next_free_column = -np.inf
        for position, label in labels.items():
            panel_x, _ = data_to_panel.transform((position, 1))
            centre_column = panel_x * panel_characters
            if centre_column - len(label) / 2 >= next_free_column:
                ticks[position] = label
                next_free_column = centre_column + len(label) / 2 + 1
        axes.set_xticks(list(ticks), list(ticks.values()))


def collect_sensitivities(groups: Sequence[TaskGroup]) -> list[Sensitivity]:
    """Return a plot for each swept option.

    An agent's option varies within a group, and an environment's option varies across groups.
    """
    plots: dict[Hashable, Sensitivity] = {}
    for group in groups:
        if group.is_partial:
            continue
        for score in group.ranking:
            config = score.cohort.config
            for option in config.swept:
                constants = format_swept_options(config, "agent", group.options, option)
                key: Hashable
                if option.startswith("agent."):
                    title = group.name
                    key = (option, group)
                else:
                    constants += format_swept_options(config, "environment", group.options, option)
                    environment_label = group.options.get_label(group.environment_name)
                    title = ", ".join([environment_label, *group.qualifiers])
                    key = (option, title, group.score_name)
                plot = plots.setdefault(key, Sensitivity(option, title, group, defaultdict(list)))
                plot.lines[" ".join([score.cohort.agent_label, *constants])].append(score)
    sensitivities = [
        plot if plot.has_multiple_values else _convert_to_scatter(plot) for plot in plots.values()
    ]
    return [plot for plot in sensitivities if plot.has_multiple_values]


def plot_sensitivity(plot: Sensitivity, styles: AgentStyles) -> FigureGrid:
    """Return a figure of the best lines of `plot`."""
    grid = FigureGrid()
    (axes,) = grid.panels
    labels = sorted(
        list(plot.lines)[:MAX_LINES],
        key=lambda label: min(score.cohort.config.config for score in plot.lines[label]),
    )
    scores = [score for label in labels for score in plot.lines[label]]
    x_axis = _OptionAxis(plot.option, scores)
    run_scores = layout.clip_to_plottable(np.concatenate([score.values for score in scores]))
    agent_labels = [plot.lines[label][0].cohort.agent_label for label in labels]
    line_styles = _choose_line_styles(agent_labels, styles)

    handles = {}
    means = []
    for index, (label, style) in enumerate(zip(labels, line_styles, strict=True)):
        line = sorted(plot.lines[label], key=x_axis.get_position)
        offset = 0 if x_axis.is_numeric else _CATEGORY_OFFSET * (index - (len(labels) - 1) / 2)
        x = np.array(list(map(x_axis.get_position, line))) + offset
        estimates = np.array([score.estimate for score in line])
        mean, low, high, _ = estimates.clip(run_scores.min(), run_scores.max()).T
        values = np.array([format_option(score.cohort.config.swept[plot.option]) for score in line])
        columns = {"value": values, "mean": mean, "low": low, "high": high}
        grid.record_points(columns, task=plot.title, label=label, option=plot.option)
        if not (x_axis.is_numeric and plot.is_connected):
            style = style | {"linestyle": ""}
        handles[label] = _draw_line(axes, x, mean, low, high, style)
        _mark_aborted_runs(axes, x, line, style, height=0.02 + 0.025 * index)
        means.append(mean)
    if any(score.cohort.is_aborted.any() for score in scores):
        (handles["some runs diverged or failed"],) = axes.plot([], [], "kx")

    x_axis.configure(axes, grid.panel_characters)
    if plot.group.measure in ERROR_METRICS:
        layout.use_log_scale_if_wide(axes, np.concatenate(means), min_ratio=10)
    _set_labels(grid, axes, plot, len(labels))
    grid.add_legend(handles)
    return grid


def _convert_to_scatter(plot: Sensitivity) -> Sensitivity:
    """Group the points by agent, for a random search, which changes all options at once."""
    scores_by_agent = defaultdict(list)
    for (score,) in plot.lines.values():
        scores_by_agent[score.cohort.agent_label].append(score)
    return plot._replace(lines=scores_by_agent, is_connected=False)


def _choose_line_styles(agent_labels: list[str], styles: AgentStyles) -> list[LineStyle]:
    """Return a distinct style for each line, given the label of each line's agent."""
    if len(agent_labels) > 1 and len(set(agent_labels)) == 1:
        count = len(agent_labels)
        return [get_setting_style(index, count) | {"marker": "o"} for index in range(count)]
    line_counts: Counter[str] = Counter()
    line_styles = []
    for agent_label in agent_labels:
        index = line_counts[agent_label]
        style = styles[agent_label] | {"marker": _MARKERS[index]}
        if index:
            style["linestyle"] = DASH_PATTERNS[index % len(DASH_PATTERNS)]
        line_styles.append(style)
        line_counts[agent_label] += 1
    return line_styles


def _draw_line(
    axes: Axes, x: Floats, mean: Floats, low: Floats, high: Floats, style: LineStyle
) -> Any:
    """Draw the means with error bars, or with a band if there are many. Return the handle."""
    colour = style["color"]
    if style.get("linestyle") != "" and len(x) > _MAX_MARKERS:
        axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0, rasterized=True)
        style = style | {"marker": ""}
    else:
        axes.vlines(x, low, high, color=colour, linewidth=1)
    (handle,) = axes.plot(x, mean, **style)
    return handle


def _mark_aborted_runs(
    axes: Axes, x: Floats, line: list[ConfigScore], style: LineStyle, height: float
) -> None:
    """Draw crosses at `height`, a fraction of the panel's height, as a point may have no score."""
    aborted_x = x[[score.cohort.is_aborted.any() for score in line]]
    if len(aborted_x):
        heights = np.full(len(aborted_x), height)
        transform = axes.get_xaxis_transform()
        axes.plot(aborted_x, heights, "x", color=style["color"], transform=transform)


def _set_labels(grid: FigureGrid, axes: Axes, plot: Sensitivity, line_count: int) -> None:
    role, _, name = plot.option.partition(".")
    x_label = plot.group.options.get_label(name)
    if role != "agent":
        x_label += " (environment option)"
    axes.set(xlabel=truncate_middle(x_label, grid.panel_characters), ylabel=plot.group.score_name)
    title = plot.title
    if line_count < len(plot.lines):
        title += f" ({line_count} of {len(plot.lines):,})"
    grid.set_title(axes, title)
