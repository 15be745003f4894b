"""Each built-in basis as ONNX operators, in double precision."""

from functools import singledispatch
from typing import Any

import numpy as np

from rlwire.agents.bases.basis import Basis
from rlwire.agents.bases.fourier import Fourier
from rlwire.agents.bases.inputs import Identity
from rlwire.agents.bases.observed import MAX_FACTOR, MIN_SQUARED_NORM, Observed
from rlwire.agents.bases.polynomial import Polynomial
from rlwire.agents.bases.pvf.basis import Pvf
from rlwire.agents.bases.pvf.neighbours import FALLOFF, NeighbourIndex
from rlwire.agents.bases.random_fourier import RandomFourier
from rlwire.agents.bases.rbf import Rbf
from rlwire.agents.bases.scaling import MAX_MAGNITUDE, ScaledBasis
from rlwire.agents.bases.tabular import Tabular
from rlwire.agents.bases.tiles import Tiles
from rlwire.agents.export.graph import Graph, Tensor
from rlwire.glue.arrays import Floats, Ints
from rlwire.glue.errors import OptionError


@singledispatch
def add_feature_nodes(basis: Basis[Any], graph: Graph, rows: Tensor, lane: int) -> Tensor:
    """Add the nodes that compute `basis` to `graph`.

    Args:
        basis: A built-in basis.
        graph: The graph to extend.
        rows: The flattened observations, shaped (batch, axes).
        lane: The lane whose adaptive state is used.

    Returns:
        For a dense basis, its features, shaped (batch, width). For a sparse one, the indices of
        the features that are 1, shaped (batch, active).
    """
    raise OptionError(f"the basis {type(basis).__name__} cannot be exported.")


@add_feature_nodes.register
def _add_identity(basis: Identity, graph: Graph, rows: Tensor, lane: int) -> Tensor:
    return rows


@add_feature_nodes.register
def _add_fourier(basis: Fourier, graph: Graph, rows: Tensor, lane: int) -> Tensor:
    """Express cosines as shifted sines, which more runtimes support in double precision."""
    x = _add_input_scaling(basis, graph, rows, lane)
    coefficients = basis.coefficients
    if basis.settings.series == "complete":
        terms = 2 * np.abs(coefficients) - (coefficients > 0)  # As in `Fourier.terms`.
        degrees = np.arange(terms.max() + 1)
        angles = graph("Mul", graph("Unsqueeze", x, [2]), np.pi * np.ceil(degrees / 2))
        is_cosine = (degrees % 2 == 1) | (degrees == 0)
        factors = graph("Sin", graph("Add", angles, is_cosine * np.pi / 2))
        return _add_products(graph, factors, terms)
    frequencies = np.abs(coefficients)
    phases = (coefficients >= 0).all(axis=1) * np.pi / 2
    return graph("Sin", graph("Add", graph("MatMul", x, np.pi * frequencies.T), phases))


@add_feature_nodes.register
def _add_random_fourier(basis: RandomFourier, graph: Graph, rows: Tensor, lane: int) -> Tensor:
    means, scales = basis.get_standardization(lane)
    angles = graph("MatMul", graph("Mul", graph("Sub", rows, means), scales), basis.frequencies)
    return graph("Sin", graph("Concat", graph("Add", angles, np.pi / 2), angles, axis=1))


@add_feature_nodes.register
def _add_observed(basis: Observed, graph: Graph, rows: Tensor, lane: int) -> Tensor:
    if basis.table_flags[lane]:
        return _add_state_lookup(basis, graph, rows, lane)
    if basis.uses_pairs(lane):
        return _add_pair_products(basis, graph, rows, lane)
    return _add_random_fourier(basis, graph, rows, lane)


def _add_state_lookup(basis: Observed, graph: Graph, rows: Tensor, lane: int) -> Tensor:
    """Match keys within the error of a sum, since a runtime may add in another order."""
    keys = basis.get_keys(lane)
    padding = (0, basis.width - len(keys))
    key_weights = basis.key_weights[:, None]
    distances = graph(
        "Abs", graph("Sub", graph("MatMul", rows, key_weights), np.pad(keys, padding))
    )
    rounding_error = len(key_weights) * np.finfo(float).eps
    tolerances = graph("MatMul", graph("Abs", rows), rounding_error * key_weights)
    amplitudes = np.pad(basis.amplitudes[: len(keys)], padding)
    return graph("Where", graph("Greater", distances, tolerances), 0.0, amplitudes)


def _add_pair_products(basis: Observed, graph: Graph, rows: Tensor, lane: int) -> Tensor:
    means, scales = basis.get_standardization(lane)
    z = graph("Clip", graph("Mul", graph("Sub", rows, means), scales), -MAX_FACTOR, MAX_FACTOR)
    factors = graph("Pad", z, [0, 0, 0, 1], 1.0)
    first, second = (graph("Gather", factors, axes[1:], axis=1) for axes in basis.pair_axes.T)
    constant = basis.pair_weights[0]
    products = graph("Mul", graph("Mul", first, second), basis.pair_weights[1:])
    squared_norm = graph.sum(graph("Mul", products, products), 1, keepdims=True)
    squared_scale = graph("Div", 1 - constant**2, graph("Add", squared_norm, MIN_SQUARED_NORM))
    features = graph(
        "Pad", graph("Mul", products, graph("Sqrt", squared_scale)), [0, 1, 0, 0], constant
    )
    unused_count = basis.width - len(basis.pair_axes)
    return graph("Mul", graph("Pad", features, [0, 0, 0, unused_count]), basis.amplitudes)


@add_feature_nodes.register
def _add_polynomial(basis: Polynomial, graph: Graph, rows: Tensor, lane: int) -> Tensor:
    x = graph("Unsqueeze", _add_input_scaling(basis, graph, rows, lane), [2])
    terms = basis.terms
    if basis.settings.family == "power":
        return _add_products(graph, graph("Pow", x, np.arange(terms.max() + 1.0)), terms)
    factors = [graph("Pow", x, 0.0), graph("Sub", graph("Mul", x, 2.0), 1.0)]
    slope = graph("Mul", factors[1], 2.0)
    while len(factors) <= terms.max():
        factors.append(graph("Sub", graph("Mul", slope, factors[-1]), factors[-2]))
    return _add_products(graph, graph("Concat", *factors[: terms.max() + 1], axis=2), terms)


@add_feature_nodes.register
def _add_rbf(basis: Rbf, graph: Graph, rows: Tensor, lane: int) -> Tensor:
    orders, sharpness, _ = basis.axis_parameters.T
    terms = basis.terms
    degrees = np.arange(terms.max() + 1.0)
    positions = graph("Mul", _add_input_scaling(basis, graph, rows, lane), orders)
    offsets = graph("Sub", graph("Unsqueeze", positions, [2]), degrees - 1)
    exponents = graph("Mul", graph("Mul", offsets, offsets), -sharpness[:, None] * (degrees > 0))
    return graph("Mul", _add_products(graph, graph("Exp", exponents), terms), basis.amplitude)


@add_feature_nodes.register
def _add_tabular(basis: Tabular, graph: Graph, rows: Tensor, lane: int) -> Tensor:
    positions = graph("Mul", _add_input_scaling(basis, graph, rows, lane), basis.bins.astype(float))
    bin_indices = graph.cast(graph("Min", positions, basis.bins - 1.0), np.int64)
    strides = basis.blocks // np.cumprod(basis.bins)
    return graph.sum(graph("Mul", bin_indices, strides), 1, keepdims=True)


@add_feature_nodes.register
def _add_tiles(basis: Tiles, graph: Graph, rows: Tensor, lane: int) -> Tensor:
    tiling_count = basis.settings.tilings
    axis_sets = basis.axis_sets.astype(np.int64)
    x = _add_input_scaling(basis, graph, rows, lane)
    positions = graph("Mul", x, basis.orders.astype(float))
    # In units of 1 / tiling_count of a tile.
    quantized = graph.cast(graph("Mul", positions, float(tiling_count)), np.int64)
    # From here on, the shape is (batch, axis sets, tilings, axes in a set).
    quantized = graph("Gather", quantized, axis_sets[:, None], axis=1)
    displacement = 2 * np.arange(axis_sets.shape[1]) + 1
    offsets = np.outer(np.arange(tiling_count), displacement) % tiling_count
    tiles = graph("Div", graph("Add", quantized, offsets), tiling_count)
    axis_sizes = np.where(axis_sets < 0, 1, basis.orders[axis_sets] + 1)
    strides = np.cumprod(axis_sizes, axis=1) // axis_sizes * (axis_sets >= 0)
    grid_sizes = np.repeat(axis_sizes.prod(axis=1), tiling_count)
    tile_indices = graph("Flatten", graph.sum(graph("Mul", tiles, strides[:, None]), 3))
    return graph("Add", tile_indices, np.cumsum(grid_sizes) - grid_sizes)


@add_feature_nodes.register
def _add_pvf(basis: Pvf, graph: Graph, rows: Tensor, lane: int) -> Tensor:
    embedding = basis.get_embedding(lane)
    table = embedding.table[:, : basis.width].astype(float)
    estimates: Any = table.mean(axis=0)
    if embedding.neighbours:
        estimates = _add_interpolation(graph, rows, embedding.neighbours, table)
    known = embedding.known_states
    if known is None:
        return Tensor(estimates)
    differences = graph("Abs", graph("Sub", graph("Unsqueeze", rows, [1]), known.states))
    distances = graph.sum(differences, 2)
    nearest = graph("ArgMin", distances, axis=1, keepdims=0)
    exact_features = graph("Gather", table, graph("Gather", known.nodes, nearest))
    is_unknown = graph("Greater", graph("ReduceMin", distances, [1]), 0.0)
    return graph("Where", is_unknown, estimates, exact_features)


def _add_input_scaling(basis: ScaledBasis[Any], graph: Graph, rows: Tensor, lane: int) -> Tensor:
    low, inverse_span, _ = basis.scaling.T
    x = graph("Clip", graph("Mul", graph("Sub", rows, low), inverse_span), 0.0, 1.0)
    scales = basis.get_adaptive_scales(lane)
    if not scales.is_adaptive.any():
        return x
    deviation = graph("Sub", graph("Clip", rows, -MAX_MAGNITUDE, MAX_MAGNITUDE), scales.means)
    norm = graph("Sqrt", graph("Add", graph("Mul", deviation, deviation), scales.squared_spreads))
    ratio = graph("Where", graph("Greater", norm, 0.0), graph("Div", deviation, norm), 0.0)
    squashed = graph("Add", graph("Mul", ratio, 0.5), 0.5)
    return graph("Where", scales.is_adaptive, squashed, x)


def _add_interpolation(
    graph: Graph, rows: Tensor, neighbours: NeighbourIndex, table: Floats
) -> Tensor:
    center, metric = neighbours.transform.T
    queries = graph("Unsqueeze", graph("Mul", graph("Sub", rows, center), metric), [2])
    differences = graph("Sub", graph.cast(queries, np.float32), neighbours.points)
    distances = graph.cast(graph.sum(graph("Mul", differences, differences), 1), float)
    nearest = graph("TopK", distances, [neighbours.count], largest=0)
    radius = graph("Max", graph("ReduceMax", nearest, [1]), 1e-30)
    weights = graph("Exp", graph("Mul", graph("Div", distances, radius), -FALLOFF))
    weights = graph("Where", graph("Greater", distances, radius), 0.0, weights)
    return graph("Div", graph("MatMul", weights, table), graph.sum(weights, 1, keepdims=True))


def _add_products(graph: Graph, factors: Tensor, terms: Ints) -> Tensor:
    """Return each term's product of `factors[:, axis, degree]`, which must be 1 at degree 0."""
    max_factor_count = max(np.count_nonzero(terms, axis=1).max(), 1)
    axes = np.argsort(terms == 0, axis=1, kind="stable")[:, :max_factor_count]
    factor_indices = axes * (terms.max() + 1) + np.take_along_axis(terms, axes, axis=1)
    flat_factors = graph("Flatten", factors)
    product = None
    for indices in factor_indices.T:
        factor = graph("Gather", flat_factors, indices, axis=1)
        product = graph("Mul", product, factor) if product else factor
    return Tensor(product)
