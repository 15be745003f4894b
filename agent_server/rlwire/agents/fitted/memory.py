"""A bounded replay memory of each lane's timesteps, in chronological order."""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from rlwire.agents.bases.basis import Basis
from rlwire.agents.linear.offline import DatasetTimesteps
from rlwire.agents.linear.storing import bind_store
from rlwire.glue.arrays import Array, Batch, Ints, assign, select
from rlwire.glue.numerics.binding import BoundKernel
from rlwire.glue.numerics.lane_arrays import allocate_aligned
from rlwire.glue.options import Options
from rlwire.glue.task import TERMINATED

NO_ACTION = -1
_SEGMENT_LENGTH = 64  # Rows are evicted in segments of this length, so that λ-returns stay long.
_CHUNK_ROWS = 1_024


class ReplayRows(NamedTuple):
    """One row for each timestep. A row with an action forms a transition with the next row."""

    actions: Array  # NO_ACTION where the next row is not this one's successor.
    rewards: Array  # The reward that arrived with this row's observation.
    terminal: Array
    masks: Array
    blocks: Array  # `Features.blocks`
    features: Array  # `Features.values`


def get_row_bytes(basis: Basis[Options], action_count: int) -> int:
    """Return the memory that one timestep takes, including its observation and features."""
    leaves = basis.purpose.task.observations.leaves
    observation_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
    scalar_bytes = 4 + 8 + 1  # The action, the reward and the terminal flag.
    return observation_bytes + basis.observation_bytes + action_count + scalar_bytes


class ReplayMemory:
    """Stores timesteps and caches their features, which snapshots omit."""

    def __init__(self, basis: Basis[Options], action_count: int, capacity: int) -> None:
        self._basis = basis
        arrays = basis.purpose.arrays
        arrays.reserve(capacity * (basis.observation_bytes + 8))
        # Rows are evicted in the same step that fills the memory, so a snapshot is never full.
        self.row_counts = arrays.zeros((), np.int64, within=(0, capacity - 1))
        self.observations = tuple(
            arrays.zeros((capacity, *leaf.shape), leaf.dtype)
            for leaf in basis.purpose.task.observations.leaves
        )
        # In a lane whose basis is a table, the index of each row's nonzero feature.
        self._states = np.zeros((arrays.lane_count, capacity), np.int64)
        blocks_shape = (arrays.lane_count, capacity, basis.active)
        self.all_rows = ReplayRows(
            actions=arrays.zeros((capacity,), np.int32, within=(NO_ACTION, action_count - 1)),
            rewards=arrays.zeros((capacity,)),
            terminal=arrays.zeros((capacity,), np.uint8),
            masks=arrays.zeros((capacity, action_count), np.uint8),
            blocks=np.zeros(blocks_shape, np.int32),
            features=allocate_aligned((*blocks_shape, basis.padded_width), basis.purpose.dtype),
        )

    def get_rows(self, lane: int) -> ReplayRows:
        """Return views of the stored rows of `lane`."""
        return ReplayRows(*(array[lane, : self.row_counts[lane]] for array in self.all_rows))

    def get_observations(self, lane: int) -> Batch:
        """Return views of the stored observations of `lane`."""
        return tuple(leaf[lane, : self.row_counts[lane]] for leaf in self.observations)

    def bind_observation_stores(self, observations: Batch, row_indices: Array) -> list[BoundKernel]:
        """Return the stages that copy `observations` to `row_indices`, which span all lanes."""
        return [
            bind_store(source, target.reshape(-1, *target.shape[2:]), row_indices)
            for source, target in zip(observations, self.observations, strict=True)
            if target.size
        ]

    def get_states(self, lane: int) -> Array:
        """Return a view of each row's index in the table, if the basis of `lane` is one."""
        return self._states[lane, : self.row_counts[lane]]

    def load_dataset(self, lane: int, timesteps: DatasetTimesteps, actions: Ints) -> None:
        """Replace the rows of `lane`. `actions` has the action's index for each transition."""
        self.row_counts[lane] = len(timesteps.rewards)
        assign(self.get_observations(lane), slice(None), timesteps.observations)
        rows = self.get_rows(lane)
        rows.actions[:] = NO_ACTION
        rows.actions[timesteps.source_rows] = actions
        rows.rewards[:] = timesteps.rewards
        rows.terminal[:] = timesteps.step_types == TERMINATED
        task = self._basis.purpose.task
        rows.masks[:] = 1
        if task.mask_leaf is not None and isinstance(task.action_space, spaces.Discrete):
            masks = timesteps.observations[task.mask_leaf].reshape(rows.masks.shape) != 0
            rows.masks[:] = masks | ~masks.any(axis=1, keepdims=True)  # As in `attach_masks`.

    def compute_features(self, lane: int, first_row: int = 0) -> None:
        """Compute and cache the features of the rows from `first_row` on."""
        rows = self.get_rows(lane)
        observations = self.get_observations(lane)
        for start in range(first_row, len(rows.actions), _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            features = self._basis.features(select(observations, chunk), lane)
            rows.blocks[chunk] = features.blocks
            rows.features[chunk] = features.values
            if self._basis.table_flags[lane]:
                columns = features.values[:, 0].argmax(axis=1)
                self.get_states(lane)[chunk] = features.blocks[:, 0] * self._basis.width + columns

    def select_rows_to_evict(self, lane: int, prefers_newer: bool) -> Array:
        """Return the row indices of a quarter of the segments, which are evenly spaced.

        With `prefers_newer`, the evicted fraction instead rises linearly from none of the oldest
        segments to half of the newest.
        """
        segment_count = (self.row_counts[lane] - 1) // _SEGMENT_LENGTH
        quantiles = (np.arange(segment_count // 4) + 0.5) / (segment_count // 4)
        positions = np.sqrt(quantiles) if prefers_newer else quantiles
        segments = (segment_count * positions).astype(int)
        return np.ravel(segments[:, None] * _SEGMENT_LENGTH + np.arange(_SEGMENT_LENGTH))

    def evict_rows(self, lane: int, row_indices: Array) -> None:
        """Remove the transitions that start at `row_indices`, and compact the memory."""
        rows = self.get_rows(lane)
        rows.actions[row_indices] = NO_ACTION
        starts_transition = rows.actions != NO_ACTION
        is_retained = starts_transition | np.roll(starts_transition, 1)
        is_retained[-1] = True  # The next transition starts here.
        retained_rows = np.flatnonzero(is_retained)
        for array in (*rows, *self.get_observations(lane), self.get_states(lane)):
            for start in range(0, len(retained_rows), _CHUNK_ROWS):  # Chunks avoid a full copy.
                chunk = retained_rows[start : start + _CHUNK_ROWS]
                array[start : start + len(chunk)] = array[chunk]
        self.row_counts[lane] = len(retained_rows)
