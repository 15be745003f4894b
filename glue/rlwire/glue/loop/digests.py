"""A running digest of each lane's timesteps, by which a restored run is verified."""

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple, override

import numpy as np

from rlwire.glue.arrays import Array, Batch, Bytes, Ints
from rlwire.glue.interfaces import Timestep
from rlwire.glue.loop.compiled import CompilableObserver
from rlwire.glue.numerics.binding import BoundKernel, KernelSequence, step_kernel
from rlwire.glue.numerics.lane_arrays import make_record_dtype
from rlwire.glue.numerics.vectors import plain_range
from rlwire.glue.task import FIRST, TERMINATED

_RECORD = make_record_dtype(
    count="i8", digest="u8", mark="i8", digest_at_mark="u8", step_hash="u8", enabled="?"
)
_FNV_OFFSET = np.uint64(0xCBF29CE484222325)
_FNV_PRIME = np.uint64(0x100000001B3)
_CALLS_PER_BREAK_PER_LANE = 256  # The work after a break grows with the lane count.


class DigestPosition(NamedTuple):
    """A number of timesteps and their digest."""

    timestep_count: int
    digest: int


class TimestepDigests(CompilableObserver):
    """An observer that sums a hash of each timestep, its action and its step number.

    The digest of an interval is the difference of two sums, so intervals may overlap. Truncation
    is not hashed, because it depends on the budget. The reset that follows it is.
    """

    def __init__(self, lane_state: Array) -> None:
        self._lane_state = lane_state
        self._records = np.zeros(len(lane_state), _RECORD)
        self._records["step_hash"] = _FNV_OFFSET
        self._buffers: list[Array] = []  # For the step types, the rewards and each leaf.
        self._call_count = 0
        self._calls_per_break = _CALLS_PER_BREAK_PER_LANE * len(lane_state)

    def __call__(self, lanes: Ints, actions: Batch, timestep: Timestep) -> bool:
        """Add one step. Request a break periodically, so that the observer can be removed."""
        leaves: list[Array] = [timestep.step_types, timestep.rewards]
        leaves += map(_convert_texts, (*timestep.observations, *actions))
        if not self._buffers:
            lane_count = len(self._records)
            self._buffers = [np.zeros((lane_count, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
            step_types, rewards, *values = self._buffers
            buffered = Timestep(step_types, rewards, tuple(values[: len(timestep.observations)]))
            buffered_actions = values[len(timestep.observations) :]
            self._stages = KernelSequence(self.bind_step(buffered_actions, buffered))
        for buffer, leaf in zip(self._buffers, leaves, strict=True):
            buffer[: len(lanes)] = leaf
        self._stages.run(lanes)
        self._call_count += 1
        return self._call_count % self._calls_per_break == 0

    @override
    def bind_step(self, actions: Sequence[Array], timestep: Timestep) -> list[BoundKernel]:
        step_types = timestep.step_types
        stages = [
            _hash_rows.bind(step_types, _view_as_words(leaf), skip_type, self._records)
            # Rewards and actions are unspecified at a reset.
            for leaves, skip_type in [
                (timestep.observations, 0),
                ((timestep.rewards, *actions), FIRST),
            ]
            for leaf in leaves
        ]
        return [*stages, _add_step_hashes.bind(step_types, self._lane_state, self._records)]

    def set_enabled_lanes(self, lanes: Sequence[int]) -> None:
        """Hash only the timesteps of `lanes`."""
        self._records["enabled"] = False
        self._records["enabled"][list(lanes)] = True

    def get_position(self, lane: int) -> DigestPosition:
        """Return the count and the digest of all timesteps observed in `lane`."""
        return DigestPosition(*self._records[["count", "digest"]][lane].item())

    def get_interval(self, lane: int, start: DigestPosition) -> DigestPosition:
        """Return the count and the digest of the timesteps of `lane` since `start`."""
        end = self.get_position(lane)
        digest = (end.digest - start.digest) % 2**64
        return DigestPosition(end.timestep_count - start.timestep_count, digest)

    def set_mark(self, lane: int, timestep_count: int) -> None:
        """Save the digest of `lane` when it has had exactly `timestep_count` timesteps."""
        self._records["mark"][lane] = timestep_count

    def get_digest_at_mark(self, lane: int) -> int | None:
        """Return the digest that `set_mark` requested, or None if `lane` is not there yet."""
        record = self._records[lane]
        return int(record["digest_at_mark"]) if record["count"] >= record["mark"] else None


def _convert_texts(leaf: Array) -> Array:
    """Return the CRC-32 of each entry if `leaf` holds texts, and otherwise `leaf`."""
    if not leaf.dtype.hasobject:
        return leaf
    return np.array([zlib.crc32(text.encode(errors="surrogatepass")) for text in leaf], np.uint32)


def _view_as_words(leaf: Array) -> Array:
    """Return a view with one row of unsigned integers per lane."""
    rows = leaf.reshape(len(leaf), -1).view(np.uint8)
    word_bytes = math.gcd(rows.shape[1], 8)
    return rows.view(f"u{word_bytes}")


@step_kernel
def _hash_rows(lanes: Ints, step_types: Bytes, rows: Array, skip_type: int, records: Array) -> None:
    """Continue each enabled lane's hash with its row, unless its step has `skip_type`."""
    for i, lane in enumerate(lanes):
        record = records[np.uint32(lane)]  # An unsigned index needs no negative-index check.
        if record["enabled"] and step_types[i] != skip_type:
            value = record["step_hash"]
            for j in plain_range(0, rows.shape[1], 1):
                value = (value ^ np.uint64(rows[i, j])) * _FNV_PRIME
                value ^= value >> np.uint64(32)  # Otherwise two changes of sign would cancel.
            record["step_hash"] = value


@step_kernel
def _add_step_hashes(lanes: Ints, step_types: Bytes, lane_state: Array, records: Array) -> None:
    """Combine each enabled lane's hash with its step number, and add it to the digest."""
    for i, lane in enumerate(lanes):
        record = records[np.uint32(lane)]
        if not record["enabled"]:
            continue
        step_type = step_types[i]
        position = (
            4 * lane_state[np.uint32(lane)].steps
            + 2 * (step_type == FIRST)
            + (step_type == TERMINATED)
        )
        value = (record["step_hash"] + np.uint64(position)) * _FNV_PRIME
        # Without this mixing, the changes to two steps could cancel in the sum.
        value = (value ^ (value >> np.uint64(32))) * _FNV_OFFSET
        record["digest"] += value ^ (value >> np.uint64(29))
        record["step_hash"] = _FNV_OFFSET
        record["count"] += 1
        if record["count"] == record["mark"]:
            record["digest_at_mark"] = record["digest"]
