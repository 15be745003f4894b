"""Allocates the arrays behind `Traces` for all of a learner's lanes, and reads them in Python."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from rlwire.agents.bases.basis import Basis
from rlwire.agents.linear.traces import MIN_TRACE_SCALE, TRACE, WEIGHTS
from rlwire.glue.arrays import Array, Floats
from rlwire.glue.numerics.lane_arrays import LaneArrays, ValueRange, allocate_aligned


class WeightLayout(NamedTuple):
    """`block_count` × `slot_count` rows of `width` weights, zero-padded to `padded_width`."""

    block_count: int
    slot_count: int
    width: int
    padded_width: int
    dtype: np.dtype[Any]
    step_scales: Floats | float = 1.0

    @classmethod
    def from_basis(cls, basis: Basis[Any], slot_count: int) -> Self:
        """Return the layout with `slot_count` rows for each block of `basis`."""
        return cls(
            basis.blocks,
            slot_count,
            basis.width,
            basis.padded_width,
            basis.purpose.dtype,
            basis.step_scales,
        )


class LaneWeights:
    """Each lane's weights, trace and record. A kernel passes `packed` to `get_lane_traces`.

    Args:
        arrays: The allocator.
        layout: The shape of the weights.
        record_dtype: The type of a lane's record, which includes `TRACE_FIELDS`.
        constants: The values of the record's constant fields.
        within: The valid range of each of the record's fields that is used as an index.
        vector_count: The number of vectors in each row, including the weights and the trace.
        per_row_step_scales: Whether each lane and row has its own mutable `step_scales`.
    """

    def __init__(
        self,
        arrays: LaneArrays,
        layout: WeightLayout,
        record_dtype: np.dtype[Any],
        constants: Mapping[str, Any],
        within: Mapping[str, ValueRange] | None = None,
        vector_count: int = 2,
        per_row_step_scales: bool = False,
    ) -> None:
        row_count = layout.block_count * layout.slot_count
        lifetime = 1 + math.ceil(math.log(np.finfo(layout.dtype).eps, MIN_TRACE_SCALE))
        self.records = arrays.create_records(
            record_dtype,
            {**constants, "slot_count": layout.slot_count, "trace_lifetime": lifetime},
            {**(within or {}), "traced_count": (0, row_count)},
        )
        self.records["trace_scale"] = 1
        vectors = arrays.zeros((row_count, vector_count, layout.padded_width), layout.dtype)
        self._lifetimes = arrays.zeros((row_count,), np.uint8)
        # The lanes' lists are interleaved, so that memory beyond the longest is never accessed.
        traced_rows = np.zeros((row_count, arrays.lane_count), np.int32)
        arrays.register(traced_rows.T, within=(0, row_count - 1))
        if per_row_step_scales:
            step_scales = arrays.zeros((row_count, layout.padded_width), layout.dtype)
        else:
            step_scales = allocate_aligned((1, 1, layout.padded_width), layout.dtype)
        self.vectors = vectors[..., : layout.width]
        self.step_scales = step_scales[..., : layout.width]
        self.step_scales[...] = layout.step_scales
        # Numba unboxes a plain tuple much faster than a named one.
        self.packed = (self.records, vectors, self._lifetimes, traced_rows, step_scales)

    def compute_weights(self, lane: int) -> Floats:
        """Return a copy of w that includes the pending update, shaped (rows, width)."""
        vectors = self.vectors[lane]
        pending_update = self.records["pending_update"][lane]
        return np.asarray(vectors[:, WEIGHTS] + pending_update * vectors[:, TRACE], float)

    def flush_weights(self, lane: int) -> Array:
        """Apply the pending update, and return a writable view of w."""
        self.vectors[lane, :, WEIGHTS] = self.compute_weights(lane)
        self.records["pending_update"][lane] = 0
        return np.asarray(self.vectors[lane, :, WEIGHTS])

    def reset_weights(self, lane: int, weights: Floats) -> None:
        """Set w to `weights`, and clear the trace."""
        self.vectors[lane, :, WEIGHTS] = weights
        self.vectors[lane, :, TRACE] = 0
        self._lifetimes[lane] = 0
        self.records["traced_count"][lane] = 0
        self.records["pending_update"][lane] = 0
