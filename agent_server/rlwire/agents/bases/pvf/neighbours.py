"""Kernels for nearest-neighbour interpolation, exact lookup and farthest-point sampling.

Points are stored with shape (axes, points), so that distance computations are vectorized.
"""

import math
from typing import Any

import numpy as np

from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.numerics.compilation import inline, kernel, strict_inline, vector_kernel
from rlwire.glue.numerics.lane_arrays import allocate_aligned
from rlwire.glue.numerics.rng import SPLITMIX_INCREMENT, hash_uint64

FALLOFF = 4.0  # The farthest neighbour has exp(−FALLOFF) times the weight of one at the query.
_MAX_COORDINATE = 1e15  # Its square, summed over any number of axes, is finite in single precision.


class NeighbourIndex:
    """Interpolates over a query's `count` nearest points, and any ties, with Gaussian weights.

    Args:
        points: The coordinates, shaped (points, axes).
        metric: The factor of each axis in distances.
        count: The number of neighbours.
    """

    def __init__(self, points: Floats, metric: Floats, count: int) -> None:
        self.unscaled_points = points
        center = points.mean(axis=0)
        self.transform = np.stack([center, metric], axis=1)
        self.points = allocate_aligned(points.shape[::-1], np.float32)
        self.points[:] = np.clip((points - center) * metric, -_MAX_COORDINATE, _MAX_COORDINATE).T
        self.count = min(count, len(points))

    def create_kernel_arguments(self) -> tuple[Any, ...]:
        """Return the `index` of `interpolate_row`, with new buffers, since threads share this."""
        buffers = np.empty((2, self.points.shape[1] + 1), np.int32)
        return self.transform, self.points, self.count, buffers[0].view(np.float32), buffers


@inline
def _add_squared_differences(points: Array, axis: int, coordinate: float, distances: Array) -> None:
    for j in range(points.shape[1]):
        difference = points[axis, j] - coordinate
        distances[j] += difference * difference


@inline
def _find_rank_threshold(values: Ints, size: int, count: int) -> int:
    """Return a threshold that exactly `count` of `values[:size]` do not exceed, except for ties.

    The bit patterns of positive floats have the same order as the floats. Bisection takes about
    ten vectorized passes, which is several times faster than a heap.
    """
    low = high = values[0]
    for j in range(size):
        low = min(low, values[j])
        high = max(high, values[j])
    while low < high:
        middle = np.int32(low + (high - low) // 2)
        below_count = np.int32(0)
        for j in range(size):
            below_count = np.int32(below_count + np.int32(values[j] <= middle))
        if below_count == count:
            return middle  # type: ignore[return-value]
        if below_count < count:
            low = np.int32(middle + 1)
        else:
            high = middle
    return high  # type: ignore[no-any-return]


@inline
def interpolate_row(query: Floats, index: tuple[Any, ...], table: Array, mean: Array) -> None:
    """Write the weighted mean of the neighbours' rows of `table` to `mean`."""
    transform, points, count, distances, buffers = index
    distance_bits = buffers[0]  # The same memory as `distances`, which are squared.
    neighbours = buffers[1]
    point_count = points.shape[1]
    for j in range(point_count):
        distances[j] = 0
    for axis in range(len(points)):
        scaled = (query[axis] - transform[axis, 0]) * transform[axis, 1]
        clipped = min(scaled, _MAX_COORDINATE) if scaled > -_MAX_COORDINATE else -_MAX_COORDINATE
        coordinate: Any = np.float32(clipped)
        _add_squared_differences(points, axis, coordinate, distances)
    threshold = _find_rank_threshold(distance_bits, point_count, count)
    neighbour_count = np.uint64(0)
    for j in range(point_count):
        neighbours[neighbour_count] = j
        neighbour_count += np.uint64(distance_bits[j] <= threshold)

    max_distance = 1e-30
    total_weight = 0.0
    for k in range(neighbour_count):
        max_distance = max(max_distance, distances[np.uint32(neighbours[k])])
    for j in range(len(mean)):
        mean[j] = 0
    for k in range(neighbour_count):
        point = np.uint32(neighbours[k])
        exponent = np.float32(-FALLOFF / max_distance) * distances[point]
        weight = table.dtype.type(math.exp(exponent))
        total_weight += weight
        for j in range(len(mean)):
            mean[j] += weight * table[point, j]
    for j in range(len(mean)):
        mean[j] *= table.dtype.type(1 / total_weight)


def sample_farthest_points(points: Array, max_count: int) -> Ints:
    """Return the indices of up to `max_count` distinct points, by farthest-point sampling."""
    selected = np.zeros(min(max_count, points.shape[1]), np.int32)
    min_distances = np.full(points.shape[1], np.inf, np.float32)
    count = _select_farthest_points(points, min_distances, np.empty_like(min_distances), selected)
    return selected[:count]


@vector_kernel
def _select_farthest_points(
    points: Array, min_distances: Array, distances: Array, selected: Ints
) -> int:
    for count in range(1, len(selected)):
        for j in range(len(min_distances)):
            distances[j] = 0
        for axis in range(len(points)):
            _add_squared_differences(points, axis, points[axis, selected[count - 1]], distances)
        max_distance = np.float32(0)
        for j in range(len(min_distances)):
            min_distances[j] = min(min_distances[j], distances[j])
            if min_distances[j] > max_distance:
                max_distance = min_distances[j]
                selected[count] = j
        if max_distance == 0:
            return count
    return len(selected)


def hash_rows(rows: Floats) -> Array:
    """Return a 64-bit hash of each row."""
    hashes = np.empty(len(rows), np.uint64)
    _fill_hashes(rows, hashes)
    return hashes


@kernel
def _fill_hashes(rows: Floats, hashes: Array) -> None:
    for i in range(len(rows)):
        hashes[i] = _hash_row(rows[i])


@strict_inline
def _hash_row(row: Floats) -> np.uint64:
    row_hash = np.uint64(0)
    for axis in range(len(row)):
        word = np.float64(row[axis] + 0.0).view(np.uint64)  # Adding zero converts −0 to 0.
        row_hash += hash_uint64(word + np.uint64(axis + 1) * SPLITMIX_INCREMENT)
    return row_hash


@inline
def find_node(row: Floats, known_hashes: Array, nodes: Ints) -> int:
    """Return the node of the state `row`, or −1 if its hash is not in the sorted `known_hashes`."""
    row_hash = _hash_row(row)
    low = 0
    high = len(known_hashes) - 1
    while low < high:
        middle = (low + high) // 2
        if known_hashes[middle] < row_hash:
            low = middle + 1
        else:
            high = middle
    return int(nodes[low]) if known_hashes[low] == row_hash else -1
