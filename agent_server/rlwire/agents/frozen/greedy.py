"""The greedy policy of a built-in learner whose weights are constant."""

from typing import Any, override

import numpy as np

from rlwire.agents.linear import LinearAgent
from rlwire.glue import limits
from rlwire.glue.arrays import Array, Batch, Floats, Ints, select
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Agent, Decision, SnapshotSupport, Timestep
from rlwire.glue.numerics.compilation import kernel

_CHUNK_BYTES = 256 * 1024  # Of features.
_SNAPSHOT = b"stateless"  # Empty bytes would mean that the snapshot failed.


class GreedyPolicy(Agent):
    """Takes the first of the actions with the highest value, as an exported policy does.

    It has no state, so it serves any number of lanes from the one lane of `learner`.
    """

    trusted = True
    suspends = True
    snapshots = SnapshotSupport.ANY_STEP

    def __init__(self, learner: LinearAgent[Any]) -> None:
        self._learner = learner
        self._weights = np.ascontiguousarray(learner.weights(0), float)
        self._value_offset = learner.get_value_offset(0)
        chunk_size = max(_CHUNK_BYTES // learner.basis.observation_bytes, 1)
        self._features = learner.basis.new_features(chunk_size)
        self._basis_lanes = np.zeros(chunk_size, np.int32)

    @override
    def step(self, lanes: Ints, timestep: Timestep) -> Decision:
        if self._weights.shape[1] != self._learner.actions.count:
            raise OptionError(
                f"the saved {self._learner.name} agent has only state values, so it has no policy."
            )
        values = self.values(0, timestep.observations)
        if timestep.masks is not None:
            values[timestep.masks == 0] = -np.inf
        best_indices: Array = values.argmax(axis=1)
        return Decision(self._learner.actions.to_batch(best_indices))

    @override
    def values(self, lane: int, observations: Batch) -> Floats:
        count = len(observations[0])
        action_count = self._weights.shape[1]
        limits.check_message(8 * count * action_count, "these values")
        values = np.empty((count, action_count))
        chunk_size = len(self._basis_lanes)
        if count > chunk_size:
            for start in range(0, count, chunk_size):
                chunk = slice(start, start + chunk_size)
                values[chunk] = self.values(lane, select(observations, chunk))
        elif count:
            self._learner.basis.fill(self._basis_lanes[:count], observations, self._features)
            _compute_values(self._weights, self._value_offset, *self._features, values)
        return values

    @override
    def snapshot(self, lane: int) -> bytes:
        return _SNAPSHOT

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        if snapshot != _SNAPSHOT:
            raise OptionError(f"the snapshot is {snapshot[:20]!r}, expected {_SNAPSHOT!r}.")


@kernel
def _compute_values(
    weights: Floats, value_offset: float, blocks: Ints, features: Array, values: Floats
) -> None:
    """Sum in a fixed order, unlike BLAS, so that a value does not depend on the batch's size."""
    for row in range(len(values)):
        for action in range(weights.shape[1]):
            total = 0.0
            for k in range(blocks.shape[1]):
                block_weights = weights[blocks[row, k], action]
                for j in range(len(block_weights)):
                    total += block_weights[j] * features[row, k, j]
            values[row, action] = total + value_offset
