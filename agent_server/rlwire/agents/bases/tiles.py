"""Tile coding (Sutton and Barto, 2018, section 9.5.4), without hashing."""

import itertools
import math
from typing import override

import numpy as np
from pydantic import Field

from rlwire.agents import defaults
from rlwire.agents.bases.basis import Features
from rlwire.agents.bases.coupling import CoupledBasis, CoupledOptions
from rlwire.agents.bases.products import MAX_COUNT, TermSet
from rlwire.agents.bases.scaling import scale_input
from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.limits import check_memory
from rlwire.glue.numerics.binding import BoundKernel, step_kernel


class TileOptions(CoupledOptions):
    """The options of the `tiles` basis."""

    tilings: int = Field(8, ge=1, le=1_024, description="The number of overlapping offset grids.")


class Tiles(CoupledBasis[TileOptions]):
    """Offset grids of tiles that are 1 / order wide, over inputs scaled to [0, 1].

    With less than full coupling, each maximal set of axes that may interact has its own tilings.
    """

    options_model = TileOptions
    is_sparse = True
    size_budget = defaults.TILES_BUDGET

    @override
    def count_features(self, terms: TermSet) -> float:
        sizes = tuple(order + 1 if order else 0 for order in terms.orders)
        if terms.groups is None:  # Count the terms with exactly `max_axes` axes.
            max_axes = min(terms.max_axes, sum(map(bool, sizes)))
            tile_count = TermSet(sizes, sizes, max_axes).count()
            if tile_count < MAX_COUNT and max_axes:
                tile_count -= TermSet(sizes, sizes, max_axes - 1).count() if max_axes > 1 else 1
        else:
            tile_count = sum(
                min(math.prod(float(sizes[axis]) for axis in axes), MAX_COUNT)
                for axes in _list_axis_sets(terms)
            )
        return self.settings.tilings * tile_count

    @override
    def build_features(self, terms: TermSet) -> None:
        axis_sets = _list_axis_sets(terms)
        tiling_count = self.settings.tilings
        max_length = max(map(len, axis_sets))
        check_memory(8 * len(axis_sets) * (max_length + tiling_count), "the plan of these tilings")
        padded_sets = [[*axes, *[-1] * (max_length - len(axes))] for axes in axis_sets]
        self.axis_sets = np.array(padded_sets, np.int32)
        self.orders = np.array(terms.orders, np.int32)
        self.blocks = int(self.count_features(terms))
        self.squared_norm = self.active = tiling_count * len(axis_sets)

    @override
    def bind_features(self, rows: Floats, features: Features) -> BoundKernel:
        return _fill_features.bind(rows, self.scaling, self.orders, self.axis_sets, *features)


def _list_axis_sets(terms: TermSet) -> list[tuple[int, ...]]:
    used_axes = [axis for axis, order in enumerate(terms.orders) if order]
    if terms.groups is None:
        return list(itertools.combinations(used_axes, min(terms.max_axes, len(used_axes))))
    groups = [tuple(axis for axis in group if terms.orders[axis]) for group in terms.groups]
    ungrouped_axes = sorted(set(used_axes).difference(*groups))
    return [*filter(None, groups), *[(axis,) for axis in ungrouped_axes]] or [()]


@step_kernel
def _fill_features(
    lanes: Ints,
    rows: Floats,
    scaling: Floats,
    orders: Ints,
    axis_sets: Ints,
    blocks: Ints,
    values: Array,
) -> None:
    """Find the active tiles. Tiling t is offset by (2j + 1) t / tilings tiles on its jth axis."""
    tiling_count = blocks.shape[1] // len(axis_sets)
    for i in range(len(lanes)):
        first_block = 0
        for set_index in range(len(axis_sets)):
            tiles = blocks[i, set_index * tiling_count : (set_index + 1) * tiling_count]
            grid_size = 1
            for tiling in range(tiling_count):
                tiles[tiling] = 0
            for j, axis in enumerate(axis_sets[set_index]):
                if axis < 0:
                    break
                order = orders[axis]
                position = order * scale_input(rows[i, axis], scaling, axis)
                tile = int(position)
                # These three are in units of 1 / tiling_count of a tile.
                remainder = int((position - tile) * tiling_count)
                offset = 0
                stride = (2 * j + 1) % tiling_count
                for tiling in range(tiling_count):
                    tiles[tiling] += grid_size * (tile + (remainder + offset >= tiling_count))
                    offset += stride - (tiling_count if offset + stride >= tiling_count else 0)
                grid_size *= order + 1
            for tiling in range(tiling_count):
                tiles[tiling] += first_block + tiling * grid_size
                values[i, set_index * tiling_count + tiling, 0] = 1
            first_block += tiling_count * grid_size
