"""Weighted graphs over states, and their Laplacian eigenvectors."""

import numpy as np
from scipy import linalg
from scipy.sparse import csgraph, csr_array

from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.numerics.blas import limit_blas_threads

_WEAK_LINK_DEGREE = 1e-6  # The total weight added to each node of a disconnected graph.


def build_transition_graph(
    sources: Array, targets: Array, state_count: int, max_nodes: int
) -> tuple[Floats, Ints]:
    """Return the adjacency matrix of the transitions `sources` → `targets`, and each state's node.

    With more than `max_nodes` states, the nodes are random landmarks, and each state is assigned
    to the nearest one.
    """
    nodes = np.arange(state_count)
    if state_count > max_nodes:
        edges = (sources.astype(np.int32), targets.astype(np.int32))
        adjacency = csr_array((np.ones(len(sources)), edges), (state_count, state_count))
        landmarks = np.random.default_rng(0).choice(state_count, max_nodes - 1, replace=False)
        *_, nearest_landmarks = csgraph.dijkstra(
            adjacency, False, landmarks, return_predecessors=True, unweighted=True, min_only=True
        )
        # The states that no landmark reaches share one node.
        _, nodes = np.unique(nearest_landmarks, return_inverse=True)
    weights = np.zeros((nodes.max() + 1,) * 2)
    weights[nodes[sources], nodes[targets]] = 1
    weights[nodes[targets], nodes[sources]] = 1
    np.fill_diagonal(weights, 0)
    return weights, nodes.astype(np.int32)


def build_neighbour_graph(points: Array, neighbour_count: int) -> Floats:
    """Return Gaussian weights between each of `points`, shaped (axes, nodes), and its nearest.

    The bandwidth is local (Zelnik-Manor and Perona, 2004), so sparse regions stay connected.
    """
    from scipy.spatial.distance import cdist

    squared_distances: Floats = cdist(points.T, points.T, "sqeuclidean")
    rank = min(neighbour_count, len(squared_distances) - 1)
    squared_radii = np.maximum(np.partition(squared_distances, rank, axis=1)[:, rank], 1e-300)
    is_linked = (squared_distances <= squared_radii) | (squared_distances <= squared_radii[:, None])
    weights = squared_distances  # The matrix is large, so it is transformed in place.
    weights /= np.sqrt(squared_radii)
    weights /= -np.sqrt(squared_radii)[:, None]
    np.exp(weights, out=weights)
    weights *= is_linked
    np.fill_diagonal(weights, 0)
    return weights


def compute_laplacian_eigenvectors(
    weights: Floats, count: int, normalize: bool
) -> tuple[Floats, Floats]:
    """Return up to `count` of the Laplacian's smallest eigenvalues, and their eigenvectors.

    Each eigenvector is divided by its entry of greatest magnitude, which also fixes its sign.

    Args:
        weights: The symmetric weight matrix W, with a zero diagonal.
        count: The number of eigenvectors.
        normalize: Whether to use D^(−1/2) (D − W) D^(−1/2) instead of D − W.
    """
    node_count = len(weights)
    component_count, _ = csgraph.connected_components(csr_array(weights), directed=False)
    needs_weak_links = component_count > 1 or node_count == 1
    if needs_weak_links:  # They give every node a nonzero degree and first eigenvector entry.
        weights = weights + _WEAK_LINK_DEGREE / node_count
    laplacian, degrees = csgraph.laplacian(weights, return_diag=True, use_out_degree=True)
    if needs_weak_links:  # They include self-loops, which SciPy omits from the degrees.
        degrees = weights.sum(axis=1)
        np.fill_diagonal(laplacian, degrees - weights.diagonal())
    # SciPy's `normed=True` rounds differently, which would rotate the eigenvectors of a repeated
    # eigenvalue and invalidate saved weights.
    if normalize:
        laplacian /= np.sqrt(degrees)
        laplacian /= np.sqrt(degrees)[:, None]
    with limit_blas_threads():
        if 8 * count < node_count:
            values, vectors = linalg.eigh(laplacian, subset_by_index=(0, count - 1))
        else:
            values, vectors = linalg.eigh(laplacian, driver="evd")
    values = values[:count]
    vectors = vectors[:, :count]
    return values, vectors / vectors[np.abs(vectors).argmax(axis=0), np.arange(len(values))]
