"""Draws learning curves from plain data, so that a process without the results can do it."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rlwire.analysis.plots import layout
from rlwire.analysis.plots.layout import FigureGrid
from rlwire.analysis.plots.palette import LineStyle
from rlwire.glue.arrays import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEARNING_CURVE_DPI = 120
_MAX_MARKERS = 12
_MIN_ABBREVIATED_TICK = 10_000


class Band(NamedTuple):
    """A mean at each point, with its interval."""

    mean: Floats
    low: Floats
    high: Floats


class LineData(NamedTuple):
    """One mean curve.

    Attributes:
        name: Lines with the same name share a legend entry.
        get_style: Returns its style, which depends on the active Matplotlib style.
        positions: The x coordinate of each point.
        band: The y coordinates.
        csv_columns: The columns that identify the line in the figure's CSV file.
    """

    name: str
    get_style: Callable[[], LineStyle]
    positions: Floats
    band: Band
    csv_columns: Mapping[str, str]


class PanelData(NamedTuple):
    """One panel of curves.

    Attributes:
        title: The panel's title.
        x_label: The label of the x axis.
        y_label: The label of the y axis.
        lines: The curves.
        empty_lines: The styles of lines that have only a legend entry, by name.
        min_log_ratio: The ratio of means above which the y axis is logarithmic. 0 means never.
    """

    title: str
    x_label: str
    y_label: str
    lines: Sequence[LineData]
    empty_lines: Mapping[str, Callable[[], LineStyle]]
    min_log_ratio: float = 0


class CurvesData(NamedTuple):
    """A figure of `panels`, with one legend. `legend_labels` has a label for each line's name."""

    panels: Sequence[PanelData]
    legend_labels: Mapping[str, str]
    legend_title: str


def draw_curves(data: CurvesData) -> FigureGrid:
    """Return the figure of `data`. Call this inside `use_style`."""
    grid = FigureGrid(len(data.panels), max_columns=2 if len(data.panels) in (2, 4) else 3)
    handles: dict[str, Any] = {}
    for axes, panel in zip(grid.panels, data.panels, strict=True):
        handles |= _draw_panel(grid, axes, panel)
    if handles:
        labelled_handles = {data.legend_labels[name]: handle for name, handle in handles.items()}
        grid.add_legend(labelled_handles, data.legend_title)
    return grid


def render_learning_curve(data: CurvesData) -> bytes:
    """Return the figure of `data` as a PNG file, in the default style."""
    with layout.use_style():
        return draw_curves(data).render_png(_LEARNING_CURVE_DPI)


def warm_up_matplotlib() -> None:
    """Render a small figure, which imports Matplotlib and loads its fonts."""
    with layout.use_style():
        grid = FigureGrid()
        grid.figure.set_layout_engine(None)
        grid.render_png(dpi=20)


def _draw_panel(grid: FigureGrid, axes: Axes, panel: PanelData) -> dict[str, Any]:
    """Draw `panel` on `axes`, and return the legend handle of each line by name."""
    has_x_axis = any(len(line.positions) > 1 for line in panel.lines)
    handles = {}
    for index, line in enumerate(panel.lines):
        band = line.band
        grid.record_points({"x": line.positions, **band._asdict()}, **line.csv_columns)
        x = line.positions if has_x_axis else np.full(len(line.positions), index)
        style = line.get_style()
        if len(x) == 1:
            axes.vlines(x, band.low, band.high, color=style["color"])
        else:
            alpha = 0.2 if len(panel.lines) <= 4 else 0.1
            axes.fill_between(
                x, band.low, band.high, color=style["color"], alpha=alpha, linewidth=0
            )
        marker = "o" if len(x) < _MAX_MARKERS else ""
        (handles[line.name],) = axes.plot(x, band.mean, marker=marker, **style)
    for name, get_style in panel.empty_lines.items():
        (handles[name],) = axes.plot([], [], **get_style())

    if not panel.lines:
        axes.text(0.5, 0.5, "no measurements", ha="center", transform=axes.transAxes)
    elif panel.min_log_ratio:
        means = np.concatenate([line.band.mean for line in panel.lines])
        layout.use_log_scale_if_wide(axes, means, panel.min_log_ratio)
    if has_x_axis:
        axes.set_xlabel(panel.x_label)
        _set_x_ticks(axes, max_ticks=min(grid.panel_characters // 8, 6))
    else:
        axes.set(xticks=[], xlim=(-1, max(len(panel.lines), 1)))
    axes.set_ylabel(panel.y_label)
    grid.set_title(axes, panel.title)
    return handles


def _set_x_ticks(axes: Axes, max_ticks: int) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator, StrMethodFormatter

    axes.xaxis.set_major_locator(MaxNLocator(max_ticks, integer=True, steps=[1, 2, 2.5, 5]))
    if axes.dataLim.x1 >= _MIN_ABBREVIATED_TICK:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    else:
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
