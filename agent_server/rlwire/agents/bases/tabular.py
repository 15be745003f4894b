"""The tabular basis, with one feature for each state."""

import math
from typing import Annotated, override

import numpy as np
from pydantic import Field, StrictInt

from rlwire.agents import defaults
from rlwire.agents.bases.basis import Features
from rlwire.agents.bases.scaling import MAX_USABLE_SPAN, ScaledBasis, ScaledOptions, scale_input
from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.limits import check_memory
from rlwire.glue.numerics.binding import BoundKernel, step_kernel

BinCount = Annotated[StrictInt, Field(ge=1, lt=2**31)]


class TabularOptions(ScaledOptions):
    """The options of the `tabular` basis."""

    bins: BinCount | tuple[BinCount, ...] | None = Field(
        None,
        description="The number of equal intervals on an axis: one number, or one for each axis. "
        "By default each value of a discrete axis has its own.",
    )


class Tabular(ScaledBasis[TabularOptions]):
    """One feature for each state, or for each cell of a grid over continuous states."""

    options_model = TabularOptions
    is_sparse = True

    @override
    def set_up(self) -> None:
        value_counts = self.inputs.value_counts
        is_enumerable = (value_counts <= MAX_USABLE_SPAN + 1) | self.inputs.is_discrete
        self.set_defaults(bins=defaults.select_table_bins(value_counts, is_enumerable))
        assert self.settings.bins is not None
        bins = self.inputs.broadcast_option("bins", self.settings.bins)
        check_memory(
            self.purpose.estimate_lane_bytes(math.prod(map(float, bins))),
            "a table of every state",
            "Use fewer bins, or basis=fourier.",
        )
        self.bins = np.array(bins, np.int64)
        self.blocks = math.prod(bins)

    @override
    def bind_features(self, rows: Floats, features: Features) -> BoundKernel:
        return _fill_features.bind(rows, self.scaling, self.bins, *features)


@step_kernel
def _fill_features(
    lanes: Ints, rows: Floats, scaling: Floats, bins: Array, blocks: Ints, values: Array
) -> None:
    """Find each row's cell. The ith of n integers is scaled to i / (n − 1), which is in bin i."""
    for i in range(len(lanes)):
        cell = 0
        for axis, bin_count in enumerate(bins):
            bin_index = int(bin_count * scale_input(rows[i, axis], scaling, axis))
            cell = cell * bin_count + min(bin_index, bin_count - 1)
        blocks[i, 0] = cell
        values[i, 0, 0] = 1
