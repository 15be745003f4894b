"""Converts an embedding to and from the arrays of a saved state."""

from collections.abc import Mapping

import numpy as np

from rlwire.agents.bases.pvf.embedding import Embedding, EmbeddingSettings, KnownStates
from rlwire.agents.bases.pvf.neighbours import NeighbourIndex, hash_rows
from rlwire.glue.arrays import Array, Floats
from rlwire.glue.errors import OptionError
from rlwire.glue.limits import MIB
from rlwire.glue.numerics.lane_arrays import allocate_aligned

_MAX_SAVED_BYTES = 64 * MIB  # A saved state must fit in a message.


def get_embedding_arrays(embedding: Embedding, feature_count: int) -> dict[str, Array]:
    """Return the arrays that determine `embedding`, or none if they are too large to save."""
    arrays = {"table": embedding.table[:, :feature_count], "eigenvalues": embedding.eigenvalues}
    if known := embedding.known_states:
        arrays |= {"states": known.states, "state_nodes": known.nodes}
    if neighbours := embedding.neighbours:
        arrays |= {"points": neighbours.unscaled_points, "metric": neighbours.transform[:, 1]}
    is_small = 8 * sum(array.size for array in arrays.values()) <= _MAX_SAVED_BYTES
    return arrays if is_small else {}


def restore_embedding(
    arrays: Mapping[str, Floats], settings: EmbeddingSettings, axis_count: int
) -> Embedding:
    """Invert `get_embedding_arrays`. Kernels index by these arrays, so all are validated."""
    feature_count = settings.options.features or 0
    saved_table = _get_array(arrays, "table", None, feature_count)
    node_count = len(saved_table)
    table = allocate_aligned((node_count, settings.padded_width), settings.dtype)
    table[:, :feature_count] = saved_table
    known_states = neighbours = None
    if "states" in arrays:
        states = np.ascontiguousarray(_get_array(arrays, "states", None, axis_count))
        nodes = _get_array(arrays, "state_nodes", len(states))
        if nodes.min() < 0 or nodes.max() >= node_count:
            raise OptionError(f"array state_nodes has a value outside 0 to {node_count - 1}.")
        hashes = hash_rows(states)
        order = np.argsort(hashes)
        known_states = KnownStates(hashes[order], nodes[order].astype(np.int32), states[order])
    if "points" in arrays or not known_states:
        neighbours = NeighbourIndex(
            _get_array(arrays, "points", node_count, axis_count),
            _get_array(arrays, "metric", axis_count),
            1 if known_states else settings.options.neighbours or 1,
        )
    return Embedding(table, _get_array(arrays, "eigenvalues", None), known_states, neighbours)


def _get_array(arrays: Mapping[str, Floats], name: str, *shape: int | None) -> Floats:
    """Return the array `name`, which must have `shape`. None stands for any positive length."""
    array = arrays.get(name, np.zeros(0))
    has_shape = array.ndim == len(shape) and all(
        expected in (None, length) for expected, length in zip(shape, array.shape, strict=True)
    )
    if not (has_shape and array.size):
        raise OptionError(f"array {name} of the graph has shape {array.shape}, expected {shape}.")
    return array
