"""Batch IBP-V as a learner: it stores each lane's latest transitions, and fits them on demand."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlwire.agents.bases.basis import Basis
from rlwire.agents.ibp.batch import batch_ibp
from rlwire.agents.ibp.options import IbpOptions
from rlwire.agents.linear.offline import DatasetTimesteps
from rlwire.agents.linear.storing import bind_store
from rlwire.glue.arrays import Array, Batch, Floats, Ints, assign, select
from rlwire.glue.errors import LimitError
from rlwire.glue.exact import Chain
from rlwire.glue.interfaces import Timestep
from rlwire.glue.limits import check_memory
from rlwire.glue.numerics.binding import BoundKernel, step_kernel
from rlwire.glue.numerics.blas import limit_blas_threads
from rlwire.glue.task import FIRST, TERMINATED

_CHUNK_BYTES = 2**19
_MAX_MULTIPLICATIONS = 1e13  # In one fit, which cannot be interrupted.


class SampleWindow:
    """A ring buffer of timesteps in each lane. An episode's first timestep also takes an entry."""

    def __init__(self, settings: IbpOptions, basis: Basis[Any], seeds: Sequence[int]) -> None:
        _check_fit_cost(settings, basis.size)
        self._settings = settings
        self._basis = basis
        self._seeds = seeds
        self._capacity = settings.samples + 1
        arrays = basis.purpose.arrays
        layout = basis.purpose.task.observations
        entry_count = len(seeds) * self._capacity
        self._step_types = arrays.zeros((self._capacity,), np.uint8).reshape(entry_count)
        self._rewards = arrays.zeros((self._capacity,)).reshape(entry_count)
        self._timestep_counts = arrays.zeros((), np.int64, within=(0, 2**62))
        self._counts_at_last_fit = arrays.zeros((), np.int64)
        self._weights = arrays.zeros((basis.blocks, basis.width))
        observation_bytes = entry_count * layout.lane_bytes
        check_memory(observation_bytes, arrays.description, "Use fewer lanes or samples.")
        self._observations = layout.zeros(entry_count)
        for leaf in self._observations:
            arrays.register(leaf.reshape(len(seeds), -1))

    def bind_append(self, timestep: Timestep) -> list[BoundKernel]:
        """Return the stages that store `timestep`, over the oldest entry of each full lane."""
        indices = np.zeros(len(timestep.step_types), np.int64)
        stages = [_allocate_entries.bind(self._timestep_counts, self._capacity, indices)]
        sources: Batch = timestep.step_types, timestep.rewards, *timestep.observations
        targets = self._step_types, self._rewards, *self._observations
        return stages + [bind_store(*pair, indices) for pair in zip(sources, targets, strict=True)]

    def load_dataset(self, lane: int, timesteps: DatasetTimesteps) -> None:
        """Replace the entries of `lane` with `timesteps`, which must fit in the buffer."""
        count = len(timesteps.rewards)
        entries = slice(lane * self._capacity, lane * self._capacity + count)
        self._step_types[entries] = timesteps.step_types
        self._rewards[entries] = timesteps.rewards
        assign(self._observations, entries, timesteps.observations)
        self._timestep_counts[lane] = count
        self._counts_at_last_fit[lane] = 0

    def compute_weights(self, lane: int) -> Array:
        """Return the weights of the raw features, refitting them if there are new timesteps."""
        if self._counts_at_last_fit[lane] != self._timestep_counts[lane]:
            with limit_blas_threads():
                self._fit_weights(lane)
            self._counts_at_last_fit[lane] = self._timestep_counts[lane]
        return np.asarray(self._weights[lane])

    def get_saved_arrays(self, lane: int) -> dict[str, Array]:
        """Return the arrays of a saved state, which omits the samples."""
        return {"weights": self.compute_weights(lane)}

    def load_saved_arrays(self, lane: int, arrays: dict[str, Floats]) -> None:
        """Restore the result of `get_saved_arrays`, and empty the buffer."""
        self._weights[lane] = arrays["weights"]
        self._timestep_counts[lane] = 0
        self._counts_at_last_fit[lane] = 0

    def _fit_weights(self, lane: int) -> None:
        settings = self._settings
        count = int(self._timestep_counts[lane])
        offsets = np.arange(max(count - self._capacity, 0), count) % self._capacity
        indices = lane * self._capacity + offsets
        step_types = self._step_types[indices[1:]]
        rewards = self._rewards[indices[1:]]
        is_transition = step_types != FIRST
        if not is_transition.any():
            return
        unique_observations, states = _find_unique_observations(select(self._observations, indices))
        next_states = np.where(step_types == TERMINATED, -1, states[1:])
        chain = Chain.from_samples(
            states[:-1][is_transition],
            rewards[is_transition],
            next_states[is_transition],
            discount=float(settings.gamma or 0),
            count=len(unique_observations[0]),
        )
        features = _LazyFeatureMatrix(self._basis, unique_observations, lane)
        stages = batch_ibp(
            chain, features, settings.method, settings.columns, settings.subset, self._seeds[lane]
        )
        (final_stage,) = deque(stages, maxlen=1)
        self._weights[lane].flat = final_stage.compute_weights(self._basis.size)


class _LazyFeatureMatrix:
    """Computes the requested columns of Ψ, so that the whole matrix is never in memory."""

    def __init__(self, basis: Basis[Any], observations: Batch, lane: int) -> None:
        self._basis = basis
        self._observations = observations
        self._lane = lane
        self.shape = (len(observations[0]), basis.size)

    def __getitem__(self, key: tuple[slice, Array], /) -> Floats:
        _, column_indices = key
        requested_blocks, offsets = np.divmod(column_indices, self._basis.width)
        columns = np.zeros((self.shape[0], len(offsets)))
        row_bytes = self._basis.observation_bytes + 8 * self._basis.active * len(offsets)
        chunk_size = max(_CHUNK_BYTES // row_bytes, 1)
        for start in range(0, len(columns), chunk_size):
            chunk = slice(start, start + chunk_size)
            blocks, values = self._basis.features(select(self._observations, chunk), self._lane)
            is_requested = blocks[:, :, None] == requested_blocks
            columns[chunk] = (values[:, :, offsets] * is_requested).sum(1)
        return columns


@step_kernel
def _allocate_entries(lanes: Ints, timestep_counts: Array, capacity: int, indices: Array) -> None:
    for i, lane in enumerate(lanes):
        indices[i] = lane * capacity + timestep_counts[lane] % capacity
        timestep_counts[lane] += 1


def _check_fit_cost(settings: IbpOptions, feature_count: int) -> None:
    """Raise `LimitError` if one fit would take too much memory or time."""
    columns = settings.columns or 0
    subset = settings.subset or 0
    row_count = settings.samples + columns + subset
    column_size = feature_count if settings.method == "random" else subset
    float_count = row_count * (columns + 3 * subset) + columns * column_size
    check_memory(8 * float_count, "one fit of batch ibp-v", "Lower samples, columns or subset.")
    multiplication_count = columns * row_count * (subset + columns) ** 2
    if multiplication_count > _MAX_MULTIPLICATIONS:
        raise LimitError(
            f"one fit of batch ibp-v would take {multiplication_count:.1e} multiplications, but "
            f"the limit is {_MAX_MULTIPLICATIONS:.0e}. Lower samples={settings.samples}, "
            f"columns={columns} or subset={subset}."
        )


def _find_unique_observations(observations: Batch) -> tuple[Batch, Array]:
    """Return the unique observations, and the index among them of each of `observations`."""
    leaves = [leaf.astype(str) if leaf.dtype == object else leaf for leaf in observations]
    rows = np.hstack([leaf.reshape(len(leaf), -1).view(np.uint8) for leaf in leaves])
    keys = rows.view(f"V{rows.shape[1]}").ravel()
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return select(observations, first_indices), inverse
