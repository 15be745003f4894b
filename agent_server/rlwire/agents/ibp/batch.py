"""Batch IBP-V (Algorithm 1), and its baselines IBP-B and random projection.

LSTD on sampled transitions equals the TD fixed point of their empirical chain. So the algorithm
runs on that chain, and processes each distinct state once, however often it was visited.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, get_args

import numpy as np

from rlwire.agents.defaults import select_batch_ibp_size
from rlwire.agents.ibp.options import Method
from rlwire.glue.arrays import Array, Floats
from rlwire.glue.errors import OptionError, format_suggestion
from rlwire.glue.exact import Chain, compute_mean_square, solve_least_squares

# A column whose mean square is below this fraction of the rewards' is rounding error.
_MIN_RELATIVE_SQUARED_NORM = 1e-20


class RawFeatures(Protocol):
    """Ψ, with a row for each state. It is only indexed as `features[:, column_indices]`."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of states and of raw features."""

    def __getitem__(self, key: tuple[slice, Array], /) -> Any: ...


class Column(NamedTuple):
    """The nonzero entries of a column of W."""

    indices: Array
    coefficients: Floats


class Stage(NamedTuple):
    """The fit after one round of Algorithm 1."""

    columns: tuple[Column, ...]  # W
    theta: Floats
    values: Floats  # ΨWθ, in each state.

    def compute_weights(self, feature_count: int) -> Floats:
        """Return Wθ, the weights of the `feature_count` raw features."""
        weights = np.zeros(feature_count)
        for column, column_weight in zip(self.columns, self.theta, strict=True):
            weights[column.indices] += column_weight * column.coefficients
        return weights


def batch_ibp(
    chain: Chain,
    features: RawFeatures,
    method: Method = "v-bebf",
    columns: int | None = None,
    subset: int | None = None,
    seed: int | np.random.Generator = 0,
) -> Iterator[Stage]:
    """Run Algorithm 1 on a chain.

    Args:
        chain: An exact chain, or one from `Chain.from_samples`.
        features: Ψ, with a row for each state.
        method: How refined features are built: "v-bebf", "bebf" or "random".
        columns: N, the number of rounds. The default is √(5M).
        subset: B, the number of raw features in each refined one. The default is √(5M).
        seed: The seed or generator of the random subsets.

    Yields:
        The fit after each round. A round whose column is nearly zero adds nothing.

    Examples:
        >>> values = [stage.values for stage in batch_ibp(chain, features)]  # doctest: +SKIP
    """
    if method not in get_args(Method):
        suggestion = format_suggestion(method, get_args(Method))
        raise OptionError(f"unknown method {method!r}. {suggestion}")
    if len(features.shape) != 2 or features.shape[0] != chain.states:
        raise OptionError(
            f"features has shape {features.shape}, expected a row for each of the "
            f"{chain.states:,} states."
        )
    feature_count = features.shape[1]
    round_count = columns or select_batch_ibp_size(feature_count)
    subset = min(subset or select_batch_ibp_size(feature_count), feature_count)
    rng = np.random.default_rng(seed)
    distribution = chain.distribution
    min_squared_norm = 0.0
    if method == "random":
        random_columns = _generate_random_columns(features, round_count, subset, rng)
    else:
        min_squared_norm = _MIN_RELATIVE_SQUARED_NORM * compute_mean_square(
            chain.rewards, distribution
        )

    refined = np.zeros((round_count, chain.states))  # Φᵀ
    matrix = np.zeros((round_count, round_count))  # ΦᵀDLΦ
    right_hand_side = np.zeros(round_count)  # ΦᵀDr
    stage = Stage((), np.zeros(0), np.zeros(chain.states))
    for _ in range(round_count):
        if method == "random":
            column, feature = next(random_columns)
        else:
            indices = np.sort(rng.choice(feature_count, subset, replace=False))
            column, feature = _fit_bellman_error(chain, features, indices, stage.values, method)
        squared_norm = compute_mean_square(feature, distribution)
        if squared_norm > min_squared_norm:
            # Normalizing has no effect in exact arithmetic, and keeps `matrix` well conditioned.
            norm = math.sqrt(squared_norm)
            stage_columns = (*stage.columns, Column(column.indices, column.coefficients / norm))
            n = len(stage_columns)
            refined[n - 1] = feature = feature / norm
            matrix[:n, n - 1] = refined[:n] @ (distribution * (chain.operator @ feature))
            matrix[n - 1, :n] = refined[:n] @ (distribution * feature @ chain.operator)
            right_hand_side[n - 1] = distribution * feature @ chain.rewards
            theta = solve_least_squares(matrix[:n, :n], right_hand_side[:n])
            stage = Stage(stage_columns, theta, theta @ refined[:n])
        yield stage


def _fit_bellman_error(
    chain: Chain, features: RawFeatures, indices: Array, values: Floats, method: Method
) -> tuple[Column, Floats]:
    """Run LSTD on the Bellman error of `values`. Return the column, and its value in each state."""
    raw = np.asarray(features[:, indices], float)
    weighted = raw.T * chain.distribution
    transformed = chain.operator @ raw if method == "v-bebf" else raw  # In IBP-B, γ = 0 and L = I.
    errors = chain.bellman_error(values)
    coefficients = solve_least_squares(weighted @ transformed, weighted @ errors)
    return Column(indices, coefficients), raw @ coefficients


def _generate_random_columns(
    features: RawFeatures, column_count: int, chunk_size: int, rng: np.random.Generator
) -> Iterator[tuple[Column, Floats]]:
    """Yield Gaussian projections (Ghavamzadeh and others, 2010), and their values in each state."""
    state_count, feature_count = features.shape
    indices = np.arange(feature_count)
    projection = rng.standard_normal((column_count, feature_count))
    refined = np.zeros((column_count, state_count))
    for start in range(0, feature_count, chunk_size):
        chunk = indices[start : start + chunk_size]
        refined += projection[:, chunk] @ np.asarray(features[:, chunk], float).T
    for coefficients, feature in zip(projection, refined, strict=True):
        yield Column(indices, coefficients), feature
