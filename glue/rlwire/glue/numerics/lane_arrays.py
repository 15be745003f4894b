"""Per-lane state arrays. Memory accounting and snapshots are derived from their declarations."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from rlwire.glue.arrays import Array
from rlwire.glue.errors import OptionError
from rlwire.glue.limits import check_memory

ValueRange = tuple[Any, Any]  # The minimum and the maximum, inclusive.

_CACHE_LINE_BYTES = 64


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return zeros that start on a cache line, so that no vector load spans two lines."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    # The padding separates allocations. A compiled loop over two nearly adjacent arrays fails its
    # overlap check and falls back to scalar code, whose sums round differently.
    buffer = np.zeros(byte_count + 8 * _CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def make_record_dtype(**fields: DTypeLike) -> np.dtype[Any]:
    """Return a record dtype whose fields are attributes, in both compiled and plain Python code."""
    return np.dtype((np.record, np.dtype(list(fields.items()), align=True)), align=True)


class _StateArray(NamedTuple):
    array: Array
    value_range: ValueRange | None


class LaneArrays:
    """Allocates arrays whose first axis is the lane, and saves or restores one lane of them all.

    Kernels index without bounds checks, and a snapshot may arrive over the network. So pass
    `within` for every value that a kernel uses as an index or a count.

    Example:
        self.cells = self.arrays.zeros((), np.int32, within=(0, cell_count - 1))
    """

    def __init__(self, lane_count: int) -> None:
        self.lane_count = lane_count
        self.lane_bytes = 0
        self.description = f"{lane_count:,} runs"  # The subject of a memory limit error.
        self._state_arrays: list[_StateArray] = []

    def reserve(self, lane_bytes: int) -> None:
        """Add `lane_bytes` to each lane's memory, or raise `LimitError` if it does not fit."""
        self.lane_bytes += lane_bytes
        total_bytes = self.lane_count * self.lane_bytes
        check_memory(total_bytes, self.description, "Use fewer lanes or features.")

    def zeros(
        self, shape: tuple[int, ...], dtype: DTypeLike = float, within: ValueRange | None = None
    ) -> Array:
        """Allocate and register an array of zeros.

        Args:
            shape: The shape in each lane. The result has the lane axis before it.
            dtype: The element type.
            within: The range of values that `restore` accepts.
        """
        self.reserve(math.prod(shape) * np.dtype(dtype).itemsize)
        array = allocate_aligned((self.lane_count, *shape), dtype)
        self._state_arrays.append(_StateArray(array, within))
        return array

    def register(self, array: Array, within: ValueRange | None = None) -> Array:
        """Include an existing lane-first `array` in snapshots and memory accounting. Return it."""
        self.reserve(array.nbytes // self.lane_count)
        self._state_arrays.append(_StateArray(array, within))
        return array

    def create_records(
        self,
        dtype: np.dtype[Any],
        constants: Mapping[str, Any],
        within: Mapping[str, ValueRange] | None = None,
    ) -> Array:
        """Allocate and register one record for each lane.

        Args:
            dtype: The result of `make_record_dtype`.
            constants: The values of fields that never change, which snapshots omit. They share
                the record with the state because each extra argument slows a kernel call.
            within: The range of values that `restore` accepts, by field name.
        """
        self.reserve(dtype.itemsize)
        records = np.zeros(self.lane_count, dtype)
        for name, value in constants.items():
            records[name] = value
        for name in dtype.names or ():
            if name not in constants:
                self._state_arrays.append(_StateArray(records[name], (within or {}).get(name)))
        return records

    def snapshot(self, lane: int) -> bytes:
        """Return the contents of `lane` in all registered arrays, in order of registration."""
        return b"".join(array[lane : lane + 1].tobytes() for array, _ in self._state_arrays)

    def restore(self, lane: int, snapshot: bytes) -> None:
        """Overwrite `lane` with `snapshot`, or raise `OptionError` and change nothing."""
        expected_bytes = sum(array[:1].nbytes for array, _ in self._state_arrays)
        if len(snapshot) != expected_bytes:
            raise OptionError(
                f"snapshot has {len(snapshot):,} bytes, expected {expected_bytes:,} for this "
                "component and its options."
            )
        lane_values = []
        offset = 0
        for array, value_range in self._state_arrays:
            values = np.frombuffer(snapshot, array.dtype, array[:1].size, offset)
            lane_values.append(values.reshape(array.shape[1:]))
            offset += values.nbytes
            if value_range:
                _check_range(lane_values[-1], value_range)
        for (array, _), restored in zip(self._state_arrays, lane_values, strict=True):
            array[lane] = restored


def _check_range(values: Array, value_range: ValueRange) -> None:
    minimum, maximum = value_range
    is_valid = (minimum <= values) & (values <= maximum)
    if not is_valid.all():
        raise OptionError(
            f"snapshot has the value {values[~is_valid].flat[0]}, expected {minimum} to {maximum}."
        )
