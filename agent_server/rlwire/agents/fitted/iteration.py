"""Fitted Q iteration, by ridge regression on incrementally updated Gram matrices."""

import math

import numpy as np

from rlwire.agents.defaults import ADAPTIVE_ERROR_CLIP
from rlwire.agents.fitted import targets
from rlwire.agents.fitted.clipping import has_predictable_rewards
from rlwire.agents.fitted.memory import NO_ACTION, ReplayRows
from rlwire.agents.fitted.options import FittedOptions
from rlwire.glue.arrays import Array, Floats
from rlwire.glue.numerics.compilation import vector_kernel
from rlwire.glue.numerics.lane_arrays import allocate_aligned

_MAX_VALUE_RIDGE = 0.03  # Advantages need a larger ridge, since their signal-to-noise ratio is low.
_ADVANTAGE_PRIOR_EXPONENT = 1.05  # Their prior deviations are those of the values to this power.
_ADVANTAGE_POOLING = 0.7  # They are shrunk towards this fraction of their mean over the actions.
_CHUNK_ROWS = 4_096  # Rows are converted to double precision in chunks of this size.


class QIteration:
    """Sweeps over a fixed set of transitions.

    Args:
        rows: The replay memory's rows.
        gram_matrices: Those of `rows`, from `update_gram_matrices`.
        prior_scales: The relative prior standard deviation of each feature's weight.
        settings: The options, with their defaults applied.
        value_weights: The weights of v, which are updated in place.
        advantage_weights: The weights of the advantages, which are updated in place.
    """

    def __init__(
        self,
        rows: ReplayRows,
        gram_matrices: Floats,
        prior_scales: Floats,
        settings: FittedOptions,
        value_weights: Array,
        advantage_weights: Array,
    ) -> None:
        assert settings.ridge and settings.gamma is not None and settings.trace_decay is not None
        self._rows = rows
        self._margin = settings.margin or 0.0
        self._error_clip = _resolve_error_clip(settings, rows)
        self._value_weights = value_weights
        self._advantage_weights = advantage_weights
        self._transition_count = max(int(np.sum(rows.actions != NO_ACTION)), 1)
        sample_count = self._transition_count * rows.blocks.shape[1]
        self._value_regression = RidgeRegression(
            gram_matrices.sum(1, keepdims=True),
            prior_scales,
            sample_count,
            min(settings.ridge, _MAX_VALUE_RIDGE),
        )
        self._advantage_regression = RidgeRegression(
            gram_matrices, prior_scales**_ADVANTAGE_PRIOR_EXPONENT, sample_count, settings.ridge
        )
        horizon = 1 / (1 - settings.gamma)
        self._parameters = targets.TargetParameters(
            settings.gamma,
            settings.trace_decay,
            min_value=horizon * float(rows.rewards.min(initial=0)),
            max_value=horizon * float(rows.rewards.max(initial=0)),
        )
        self._values = np.zeros(len(rows.actions))
        self._advantages = np.zeros(gram_matrices.shape[1])
        self._max_advantage_error = math.inf
        self._max_value_error = math.inf

    def reset_weights(self, values: Floats) -> None:
        """Set the advantages to zero, and fit v to `values`, which has an entry for each row."""
        self._value_weights[:] = 0
        self._advantage_weights[:] = 0
        target_sums = _allocate_like(self._value_weights)
        targets.accumulate_targets(self._rows, values, target_sums)
        self._value_regression.update_weights(self._value_weights, target_sums)

    def run_sweep(self) -> Array:
        """Fit the advantages and then the values. Return the weights of q between the two fits."""
        mean_error = self._fit_advantages()
        q_weights: Array = self._value_weights + self._advantage_weights
        self._fit_values(self._margin * mean_error)
        return q_weights

    def _fit_advantages(self) -> float:
        """Update the advantage weights, and return their mean absolute error."""
        weights = self._advantage_weights
        error_sums = _allocate_like(weights)
        total_error = targets.accumulate_advantage_errors(
            self._rows,
            self._parameters,
            self._value_weights,
            weights,
            self._max_advantage_error,
            self._values,
            error_sums,
        )
        prior_mean = _ADVANTAGE_POOLING * weights.mean(1, keepdims=True)
        self._advantage_regression.update_weights(weights, error_sums, prior_mean)
        self._max_advantage_error = self._compute_clip_threshold(total_error)
        return total_error / self._transition_count

    def _fit_values(self, margin: float) -> None:
        error_sums = _allocate_like(self._value_weights)
        total_error = targets.accumulate_value_errors(
            self._rows,
            self._parameters,
            self._values,
            self._advantage_weights,
            margin,
            self._max_value_error,
            self._advantages,
            error_sums,
        )
        self._value_regression.update_weights(self._value_weights, error_sums)
        self._max_value_error = self._compute_clip_threshold(total_error)

    def _compute_clip_threshold(self, total_error: float) -> float:
        if not self._error_clip:
            return math.inf
        return self._error_clip * total_error / self._transition_count


class RidgeRegression:
    """Factorizes G + P once for all sweeps of a fit, where P is a diagonal penalty.

    Args:
        gram_matrices: G, shaped (blocks, columns, width, width).
        prior_scales: The relative prior standard deviation of each feature's weight.
        sample_count: The number of terms that were summed into `gram_matrices`.
        ridge: The weight of the penalty, in samples.
    """

    def __init__(
        self, gram_matrices: Floats, prior_scales: Floats, sample_count: float, ridge: float
    ) -> None:
        # This factor makes `ridge` independent of the magnitude of the features.
        squared_norm = np.einsum("bajj,j->", gram_matrices, prior_scales**2) / sample_count or 1.0
        self._penalty = ridge * squared_norm / prior_scales**2
        self._cholesky_factors = np.linalg.cholesky(gram_matrices + np.diag(self._penalty))

    def update_weights(
        self, weights: Array, error_sums: Array, prior_mean: Array | float = 0.0
    ) -> None:
        """Set `weights` to the solution, given `error_sums` = Σ e φ for the errors e = y − w·φ.

        w ← w + (G + P)⁻¹ (Σ e φ − P (w − prior_mean))
        """
        change = error_sums - self._penalty * (weights - prior_mean)
        _solve_cholesky(self._cholesky_factors, change)
        weights += change


def update_gram_matrices(
    gram_matrices: Floats, rows: ReplayRows, row_indices: Array, sign: int = 1
) -> None:
    """Apply G_a ← G_a + sign × Σ φ φᵀ, over those of `row_indices` whose action is a.

    `gram_matrices` is (blocks, actions, width, width), which omits products between blocks. That
    is exact if one block is active at a time. If k are, as with tiles, k times these blocks bounds
    the full matrix, so each update is a stable step towards the least-squares solution.
    """
    active_count = rows.blocks.shape[1]
    for action in range(gram_matrices.shape[1]):
        action_rows = row_indices[rows.actions[row_indices] == action]
        for start in range(0, len(action_rows), _CHUNK_ROWS):
            chunk = action_rows[start : start + _CHUNK_ROWS]
            features = rows.features[chunk].astype(float)
            if len(gram_matrices) == 1:
                gram_matrices[0, action] += sign * (features[:, 0].T @ features[:, 0])
            else:
                outer_products = features[..., :, None] * features[..., None, :]
                increments = sign * active_count * outer_products
                np.add.at(gram_matrices[:, action], rows.blocks[chunk], increments)


@vector_kernel
def _solve_cholesky(factors: Array, vectors: Floats) -> None:
    """Apply x ← (L Lᵀ)⁻¹ x to each block and column. SciPy would loop over blocks in Python."""
    for block in range(vectors.shape[0]):
        for action in range(vectors.shape[1]):
            lower = factors[block, action]
            x = vectors[block, action]
            for i in range(len(x)):
                total = 0.0
                for j in range(i):
                    total += lower[i, j] * x[j]
                x[i] = (x[i] - total) / lower[i, i]
            for i in range(len(x) - 1, -1, -1):
                solution = x[i] = x[i] / lower[i, i]
                for j in range(i):
                    x[j] -= lower[i, j] * solution


def _resolve_error_clip(settings: FittedOptions, rows: ReplayRows) -> float:
    if settings.error_clip == "adaptive":
        return ADAPTIVE_ERROR_CLIP if has_predictable_rewards(rows) else 0.0
    return settings.error_clip or 0.0


def _allocate_like(weights: Array) -> Array:
    return allocate_aligned(weights.shape, weights.dtype)
