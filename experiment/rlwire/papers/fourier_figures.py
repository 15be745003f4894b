"""Figures 2 to 6 of the Fourier-basis paper. Each `draw_` function writes a PNG file to `path`."""

from pathlib import Path

import numpy as np
from gymnasium import spaces
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from rlwire.agents.bases.basis import Purpose
from rlwire.agents.bases.fourier import Fourier, FourierOptions
from rlwire.analysis.plots.palette import BLUE, GREEN, PINK, RED, LineStyle
from rlwire.glue.arrays import Floats
from rlwire.glue.task import Task
from rlwire.papers import fourier_runs
from rlwire.papers.fourier_runs import RoomValues, StudyResults, estimate_clustered_mean

_DPI = 80
# Dashed lines are variants that are not in the paper.
_LINE_STYLES: dict[str, LineStyle] = {
    fourier_runs.FOURIER: {"color": BLUE, "linestyle": "-"},
    fourier_runs.TUNED_FOURIER: {"color": BLUE, "linestyle": "--"},
    fourier_runs.RBF: {"color": RED, "linestyle": "-"},
    fourier_runs.NARROW_RBF: {"color": RED, "linestyle": "--"},
    fourier_runs.PVF: {"color": GREEN, "linestyle": "-"},
    fourier_runs.EXPLORING_PVF: {"color": GREEN, "linestyle": "--"},
    fourier_runs.POLYNOMIAL: {"color": PINK, "linestyle": "-"},
}


def draw_univariate_features(path: Path) -> None:
    """Draw Figure 2: the first four Fourier features of one variable."""
    x = np.linspace(0, 1, 200)
    figure = Figure(figsize=(10, 2.3), layout="constrained")
    for frequency, axes in enumerate(figure.subplots(1, 4, sharey=True), 1):
        axes.plot(x, _compute_feature(x[:, None], (frequency,)), BLUE)
        axes.set(title=f"i = {frequency}", xlabel="x", yticks=[-1, 0, 1])
    figure.savefig(path, dpi=_DPI)


def draw_bivariate_features(path: Path) -> None:
    """Draw Figure 3: six Fourier features of two variables."""
    coordinates = np.linspace(0, 1, 80)
    points = np.stack(np.meshgrid(coordinates, coordinates), axis=2).reshape(-1, 2)
    frequencies = [(0, 0), (0, 1), (1, 0), (1, 1), (1, 5), (5, 2)]
    figure = Figure(figsize=(10, 2.1), layout="constrained")
    for frequency, axes in zip(frequencies, figure.subplots(1, 6, sharey=True), strict=True):
        image = _compute_feature(points, frequency).reshape(len(coordinates), -1)
        axes.imshow(image, "gray", vmin=-1, vmax=1, origin="lower", extent=(0, 1, 0, 1))
        axes.set(title=f"c = {list(frequency)}", xlabel="x", xticks=[0, 1], yticks=[0, 1])
    figure.axes[0].set_ylabel("y")
    figure.savefig(path, dpi=_DPI)


def draw_learning_curves(path: Path, study: StudyResults) -> None:
    """Draw Figure 4 or 6: each basis's episode lengths, with a panel for each order."""
    orders = study.list_orders()
    task_label = study.results.configs[0].environment.label
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    for order, axes in zip(orders, figure.subplots(1, len(orders), sharey=True), strict=True):
        for basis, style in _LINE_STYLES.items():
            if (basis, order) in study.episode_lengths:
                _plot_episode_lengths(axes, study.episode_lengths[basis, order], basis, style)
        axes.set_title(f"{task_label}, order {order}")
    figure.axes[0].set_ylabel("steps to the goal")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.savefig(path, dpi=_DPI)


def draw_room(path: Path, study: StudyResults, values: RoomValues) -> None:
    """Draw Figure 5: the room, its learning curves and its value surfaces."""
    figure = Figure(figsize=(11, 7), layout="constrained")
    rows = figure.add_gridspec(2, 1)
    top_row = figure.add_subfigure(rows[0])
    bottom_row = figure.add_subfigure(rows[1])
    map_axes, curve_axes = top_row.subplots(1, 2)
    map_axes.imshow(values.frame)
    map_axes.set_title("the room: start below, goal above")
    map_axes.set_axis_off()
    for basis, order, _ in study.learners:
        is_fourier = basis == fourier_runs.FOURIER
        label = f"Fourier, order {order}" if is_fourier else f"{(order + 1) ** 2} PVFs"
        style = _LINE_STYLES[basis] | {"linestyle": "-" if order == study.max_order else "--"}
        _plot_episode_lengths(curve_axes, study.episode_lengths[basis, order], label, style)
    curve_axes.set_ylabel("steps to the goal")
    curve_axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    _plot_value_surfaces(bottom_row, values)
    figure.savefig(path, dpi=_DPI)


def _compute_feature(points: Floats, frequency: tuple[int, ...]) -> Floats:
    """Evaluate one Fourier feature at `points`, with the basis that the learners use."""
    task = Task(spaces.Box(0, 1, points.shape[1:], np.float64), spaces.Discrete(1))
    basis = Fourier(FourierOptions.model_validate({"order": frequency}), Purpose(task))
    return basis.matrix((points,))[:, basis.terms.tolist().index(list(frequency))]


def _plot_value_surfaces(figure: SubFigure, values: RoomValues) -> None:
    column_count = len(np.unique(values.positions[:, 0]))
    x, y = values.positions.T.reshape(2, -1, column_count)
    surfaces = {
        "Fourier, order 7: run 0": values.learned[fourier_runs.FOURIER][0],
        "64 PVFs: run 0": values.learned[fourier_runs.PVF][0],
        # The goal's own value is 0, which would hide the peak.
        "optimal": np.where(values.is_nonterminal, values.optimal, values.optimal.max()),
    }
    panels = figure.subplots(1, 3, subplot_kw={"projection": "3d"})
    for axes, (title, surface) in zip(panels, surfaces.items(), strict=True):
        axes.plot_surface(x, y, surface.reshape(x.shape), cmap="viridis")
        axes.set(title=f"value, {title}", xlabel="x", ylabel="y")
        axes.set_box_aspect(None, zoom=0.88)


def _plot_episode_lengths(axes: Axes, lengths: Floats, label: str, style: LineStyle) -> None:
    """Plot the mean of `lengths`, shaped (runs, episodes), with bars of one standard error."""
    estimates = [estimate_clustered_mean(column, lengths) for column in lengths.T]
    means, standard_errors = np.transpose(estimates)
    episodes = np.arange(1, len(means) + 1)
    axes.errorbar(episodes, means, standard_errors, label=label, capsize=2, **style)
    axes.set(xlabel="episode", xticks=[1, 5, 10, 15, 20], yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(ScalarFormatter())
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(color="#eeeeee")
