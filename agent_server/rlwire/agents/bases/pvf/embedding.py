"""A graph's Laplacian eigenvectors, extended to features of any observation."""

import hashlib
import threading
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from rlwire.agents.bases.pvf.neighbours import (
    NeighbourIndex,
    find_node,
    hash_rows,
    interpolate_row,
    sample_farthest_points,
)
from rlwire.agents.bases.pvf.options import PvfOptions
from rlwire.agents.bases.scaling import MAX_MAGNITUDE
from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.limits import MIB
from rlwire.glue.numerics.binding import BoundKernel, vector_step_kernel
from rlwire.glue.numerics.lane_arrays import allocate_aligned
from rlwire.glue.numerics.vectors import copy_entries

_MAX_CACHE_BYTES = 128 * MIB
_MIN_MEAN_VISITS = 10  # If each sampled state recurs this often, the task is treated as finite.

_cache: OrderedDict[tuple[EmbeddingSettings, bytes], Embedding] = OrderedDict()
_cache_lock = threading.Lock()


class EmbeddingSettings(NamedTuple):
    """All that an embedding depends on, apart from the graph."""

    options: PvfOptions  # With their defaults applied.
    padded_width: int
    dtype: np.dtype[Any]
    is_discrete: bool  # If true, distances between states are meaningless.


class StateGraph(NamedTuple):
    """States, which may repeat, and the edges between them as indices into `states`."""

    states: Floats
    sources: Ints
    targets: Ints


class KnownStates(NamedTuple):
    """The states of a finite graph, sorted by hash."""

    hashes: Array
    nodes: Ints
    states: Floats


class Embedding:
    """An immutable map from observations to eigenvector values. `table` has a row for each node."""

    def __init__(
        self,
        table: Array,
        eigenvalues: Floats,
        known_states: KnownStates | None,
        neighbours: NeighbourIndex | None,
    ) -> None:
        self.table = table
        self._mean_row = table.mean(axis=0)
        self.eigenvalues = eigenvalues
        self.known_states = known_states
        self.neighbours = neighbours
        self.nbytes: int = sum(array.nbytes for array in [self.table, *(self.known_states or ())])
        if self.neighbours:
            self.nbytes += self.neighbours.points.nbytes + self.neighbours.unscaled_points.nbytes

    def bind_fill(self, rows: Floats, features: Array) -> BoundKernel:
        """Return the kernel that writes the `features` of `rows`."""
        known = self.known_states
        lookup = None if known is None else (known.hashes, known.nodes)
        index = self.neighbours.create_kernel_arguments() if self.neighbours else None
        return _fill_features.bind(rows, lookup, index, self.table, self._mean_row, features)


@vector_step_kernel
def _fill_features(
    lanes: Ints,
    rows: Floats,
    lookup: tuple[Array, Ints] | None,
    index: tuple[Any, ...] | None,
    table: Array,
    mean_row: Array,
    features: Array,
) -> None:
    """A known state gets its node's row. Another is interpolated, or else gets `mean_row`."""
    for i in range(len(lanes)):
        if lookup is not None:
            node = find_node(rows[i], lookup[0], lookup[1])
            if node >= 0:
                copy_entries(table[node], features[i, 0])
                continue
        if index is None:
            copy_entries(mean_row, features[i, 0])
        else:
            interpolate_row(rows[i], index, table, features[i, 0])


def get_cached_embedding(settings: EmbeddingSettings, graph: StateGraph) -> Embedding:
    """Return the embedding of `graph`, from a process-wide LRU cache that sessions share."""
    digest = hashlib.sha256(repr((graph.states.shape, len(graph.sources))).encode())
    for array in graph:
        digest.update(np.ascontiguousarray(array).data)
    key = (settings, digest.digest())
    with _cache_lock:
        embedding = _cache[key] = _cache.get(key) or _compute_embedding(settings, graph)
        _cache.move_to_end(key)
        while len(_cache) > 1 and sum(entry.nbytes for entry in _cache.values()) > _MAX_CACHE_BYTES:
            _cache.popitem(last=False)
        return embedding


def _compute_embedding(settings: EmbeddingSettings, graph: StateGraph) -> Embedding:
    from rlwire.agents.bases.pvf import graphs  # SciPy is slow to import.

    options = settings.options
    assert options.nodes and options.features
    hashes, first_indices, inverse = np.unique(
        hash_rows(graph.states), return_index=True, return_inverse=True
    )
    # The unique states are ordered by first occurrence, and not by hash.
    ranks = np.argsort(np.argsort(first_indices))
    unique_states = graph.states[np.sort(first_indices)]
    state_indices = ranks[inverse]
    known_states = neighbours = None
    metric = np.array(options.metric)
    if options.metric == "deviation":
        deviations = np.clip(unique_states, -MAX_MAGNITUDE, MAX_MAGNITUDE).std(axis=0)
        metric = 1 / np.where(deviations > 1e-150, deviations, np.inf)
    do_states_recur = _MIN_MEAN_VISITS * len(hashes) <= len(graph.states)
    if options.graph == "model" or settings.is_discrete or do_states_recur:
        weights, nodes = graphs.build_transition_graph(
            state_indices[graph.sources],
            state_indices[graph.targets],
            len(hashes),
            options.nodes,
        )
        known_states = KnownStates(hashes, nodes[ranks], unique_states[ranks])
        if not settings.is_discrete:
            _, representatives = np.unique(nodes, return_index=True)
            neighbours = NeighbourIndex(unique_states[representatives], metric, 1)
    else:
        assert options.neighbours
        candidates = NeighbourIndex(unique_states, metric, 1).points
        selected = sample_farthest_points(candidates, options.nodes)
        neighbours = NeighbourIndex(unique_states[selected], metric, options.neighbours)
        weights = graphs.build_neighbour_graph(neighbours.points, options.neighbours)

    eigenvalues, vectors = graphs.compute_laplacian_eigenvectors(
        weights, options.features, normalize=options.laplacian == "normalised"
    )
    table = allocate_aligned((len(vectors), settings.padded_width), settings.dtype)
    table[:, : vectors.shape[1]] = np.where(np.abs(vectors) > 1e-12, vectors, 0)
    return Embedding(table, eigenvalues, known_states, neighbours)
