"""Enumerates an action space, so that a learner can refer to each action by an index."""

import math
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from rlwire.agents import defaults
from rlwire.agents.bases.inputs import MAX_FINITE_BOUND, get_leaf_order
from rlwire.glue.arrays import Array, Batch, Ints
from rlwire.glue.errors import OptionError
from rlwire.glue.spaces import Layout, Leaf

MAX_ACTIONS = 4_096


class _Grid(NamedTuple):
    """Evenly spaced values for each element of one leaf."""

    low: Array
    high: Array
    counts: Array


class ActionSet:
    """All actions of a space, numbered from 0.

    Args:
        layout: The action space.
        bins: The number of grid points on each continuous axis, or None for the default.
        agent_name: The subject of error messages.
    """

    def __init__(self, layout: Layout, bins: int | None, agent_name: str) -> None:
        continuous_axis_count = sum(leaf.size for leaf in layout.leaves if leaf.dtype.kind == "f")
        self.bins = bins or defaults.select_action_bins(continuous_axis_count)
        self.is_discrete = isinstance(layout.space, spaces.Discrete)
        size_message = (
            f"{agent_name} enumerates every action, but {layout.space!s:.200} has more than "
            f"{MAX_ACTIONS:,}."
        )
        if continuous_axis_count:
            size_message += " Lower action_bins."
        if sum(leaf.size for leaf in layout.leaves) > MAX_ACTIONS:
            raise OptionError(size_message)
        leaf_order = get_leaf_order(layout)  # Indices must not depend on a Dict's insertion order.
        leaves = [layout.leaves[index] for index in leaf_order]
        grids = [self._create_grid(leaf, agent_name) for leaf in leaves]
        radices = [int(count) for grid in grids for count in grid.counts]
        self.count = math.prod(radices)
        if self.count > MAX_ACTIONS:
            raise OptionError(size_message)

        # An index is a mixed-radix number with one digit for each element of the action.
        strides = [math.prod(radices[axis + 1 :]) for axis in range(len(radices))]
        digits = np.arange(self.count)[:, None] // strides % radices
        digits_by_leaf = np.split(digits, np.cumsum([leaf.size for leaf in leaves])[:-1], axis=1)
        tables = []
        for leaf, leaf_digits, grid in zip(leaves, digits_by_leaf, grids, strict=True):
            offsets = leaf_digits * (grid.high - grid.low) / np.maximum(grid.counts - 1, 1)
            values = np.minimum(grid.low + offsets, grid.high)
            tables.append(values.astype(leaf.dtype).reshape(self.count, *leaf.shape))
        self._tables = [tables[index] for index in np.argsort(leaf_order)]
        self._leaf_order = leaf_order
        self._grid = _Grid(*map(np.concatenate, zip(*grids, strict=True)))
        self._strides = np.array(strides)

    def to_batch(self, indices: Ints) -> Batch:
        """Return the actions with these indices."""
        return tuple([table[indices] for table in self._tables])

    def find_indices(self, actions: Batch) -> Ints:
        """Return the index of each of `actions`, or of the nearest grid point if it has none."""
        columns = [actions[index].reshape(len(actions[0]), -1) for index in self._leaf_order]
        low, high, counts = self._grid
        fractions = (np.hstack(columns, dtype=float) - low) / np.where(high > low, high - low, 1)
        digits = np.rint(np.clip(fractions, 0, 1) * (counts - 1))
        indices: Ints = (digits @ self._strides).astype(np.int32)
        return indices

    def _create_grid(self, leaf: Leaf, agent_name: str) -> _Grid:
        label = leaf.label("action")
        if isinstance(leaf.space, spaces.Text):
            raise OptionError(
                f"{agent_name} cannot enumerate {label}, which is Text; expected a discrete space "
                "or a bounded Box."
            )
        low, high = leaf.bounds()
        unbounded = np.flatnonzero(np.maximum(np.abs(low), np.abs(high)) > MAX_FINITE_BOUND)
        if unbounded.size:
            raise OptionError(
                f"{agent_name} cannot discretize {label}[{unbounded[0]}], which is unbounded. "
                "Give the action space finite bounds."
            )
        if leaf.dtype.kind == "f":
            return _Grid(low, high, np.where(high > low, self.bins or 1, 1))
        return _Grid(low, high, high - low + 1)
