"""An agent's values and greedy actions over a two-dimensional observation space."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rlwire.analysis.formatting import truncate_middle
from rlwire.analysis.plots.layout import FigureGrid, clip_to_plottable
from rlwire.analysis.plots.palette import COLOURS
from rlwire.glue.arrays import Floats
from rlwire.glue.errors import UnsupportedError
from rlwire.glue.interfaces import Agent
from rlwire.glue.task import Task

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import QuadMesh

_POINTS_PER_AXIS = 101
_MAX_BOUND = 1e30  # Gymnasium's environments use the largest float to mean unbounded.
_MAX_AXIS_LABEL_LENGTH = 40
_MAX_ACTION_LABEL_LENGTH = 16


class ValueSurface(NamedTuple):
    """Action values on a grid of observations.

    Attributes:
        axis_names: The names of the x and y dimensions.
        coordinates: The grid's x coordinates and its y coordinates.
        values: Shaped (y, x, actions).
        action_names: The name of each action, if the task has names.
    """

    axis_names: list[str]
    coordinates: list[Floats]
    values: Floats
    action_names: tuple[str, ...] = ()


def is_two_dimensional(task: Task) -> bool:
    """Return whether an observation of `task` consists of two bounded numbers."""
    leaves = task.observations.leaves
    if sum(leaf.size for leaf in leaves) != 2 or any(leaf.dtype == object for leaf in leaves):
        return False
    lows, highs = np.concatenate([leaf.bounds() for leaf in leaves], axis=1)
    return bool(((lows > -_MAX_BOUND) & (lows < highs) & (highs < _MAX_BOUND)).all())


def compute_value_surface(agent: Agent, task: Task) -> ValueSurface | None:
    """Query the values of the agent's lane 0 on a grid of observations.

    Returns:
        None if `task` is not two-dimensional, or `agent` does not support `values`.
    """
    if not is_two_dimensional(task):
        return None
    leaves = task.observations.leaves
    default_names = []
    coordinates = []
    for leaf in leaves:
        for index, (low, high) in enumerate(zip(*leaf.bounds(), strict=True)):
            points = np.linspace(low, high, _POINTS_PER_AXIS)
            coordinates.append(points if leaf.dtype.kind == "f" else np.unique(points.round()))
            name = leaf.label("observation")
            default_names.append(f"{name}[{index}]" if leaf.size > 1 else name)
    grid_points = np.stack(np.meshgrid(*coordinates), axis=-1).reshape(-1, 2)
    observations = tuple(
        np.ascontiguousarray(columns.reshape(-1, *leaf.shape), leaf.dtype)
        for leaf, columns in zip(leaves, np.split(grid_points, len(leaves), axis=1), strict=True)
    )
    try:
        values = agent.values(0, observations)
    except UnsupportedError:
        return None
    x, y = coordinates
    axis_names = list(task.observation_names) or default_names
    values = values.reshape(len(y), len(x), -1)
    return ValueSurface(axis_names, coordinates, values, task.action_names)


def plot_value_surface(surface: ValueSurface, title: str) -> FigureGrid:
    """Plot the maximum action value and, if there are several actions, the greedy action."""
    values = clip_to_plottable(surface.values)
    action_count = values.shape[2]
    max_values = values.max(axis=2)
    # Where actions tie, as in states that were never visited, the policy is left blank.
    has_unique_max = (values == max_values[..., None]).sum(axis=2) == 1
    policy = np.where(has_unique_max, values.argmax(axis=2), math.nan)

    grid = FigureGrid(2 if action_count > 1 else 1, max_columns=2)
    value_axes = grid.panels[0]
    mesh = _draw_heatmap(value_axes, surface, max_values, cmap="viridis")
    grid.figure.colorbar(mesh, ax=value_axes, pad=0.03)
    grid.set_title(value_axes, f"value: {title}")
    if action_count > 1:
        policy_axes = grid.panels[1]
        _draw_policy(grid, policy_axes, surface, policy)
        grid.set_title(policy_axes, f"greedy action: {title}")

    x, y = np.meshgrid(*surface.coordinates)
    grid.record_points(
        {"x": x.ravel(), "y": y.ravel(), "value": max_values.ravel(), "action": policy.ravel()}
    )
    return grid


def _draw_policy(grid: FigureGrid, axes: Axes, surface: ValueSurface, policy: Floats) -> None:
    from matplotlib.colors import ListedColormap
    from matplotlib.ticker import MaxNLocator

    action_count = surface.values.shape[2]
    uses_palette = action_count <= len(COLOURS)
    colour_map = ListedColormap(COLOURS[:action_count]) if uses_palette else "turbo"
    mesh = _draw_heatmap(axes, surface, policy, cmap=colour_map, vmin=-0.5, vmax=action_count - 0.5)
    colour_bar = grid.figure.colorbar(mesh, ax=axes, ticks=MaxNLocator(integer=True), pad=0.03)
    if uses_palette and len(surface.action_names) == action_count:
        labels = [truncate_middle(name, _MAX_ACTION_LABEL_LENGTH) for name in surface.action_names]
        colour_bar.set_ticks(range(action_count), labels=labels)


def _draw_heatmap(axes: Axes, surface: ValueSurface, cells: Floats, **options: Any) -> QuadMesh:
    mesh = axes.pcolormesh(*surface.coordinates, cells, rasterized=True, **options)
    x_name, y_name = surface.axis_names[:2]
    axes.set_xlabel(truncate_middle(x_name, _MAX_AXIS_LABEL_LENGTH))
    axes.set_ylabel(truncate_middle(y_name, _MAX_AXIS_LABEL_LENGTH))
    axes.grid(False)
    return mesh
