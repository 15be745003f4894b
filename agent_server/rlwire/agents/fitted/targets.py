"""The regression targets of fitted Q iteration (Ernst, Geurts and Wehenkel, 2005).

An action's value is decomposed as q(s, a) = v(s) + adv(s, a), and the terms are fitted alternately.
Weights are shaped (blocks, columns, width), with one column for v, or one for each action.
"""

import math
from typing import NamedTuple

from rlwire.agents.bases.basis import Features
from rlwire.agents.fitted.memory import NO_ACTION, ReplayRows
from rlwire.agents.linear.policies import MASKED_VALUE, apply_mask, find_max_value
from rlwire.agents.linear.traces import compute_dot_product
from rlwire.glue.arrays import Array, Floats
from rlwire.glue.numerics.compilation import inline, vector_kernel


class TargetParameters(NamedTuple):
    """The constants of the targets. The bounds follow from the observed rewards."""

    gamma: float
    trace_decay: float
    min_value: float
    max_value: float


@inline
def _predict_value(weights: Array, column: int, x: Features) -> float:
    return float(compute_dot_product(weights, column, x, 1, 0))


@inline
def compute_action_values(weights: Array, x: Features, action_values: Floats) -> None:
    """Write the product of `x` with each column of `weights` to `action_values`."""
    for action in range(len(action_values)):
        action_values[action] = _predict_value(weights, action, x)


@inline
def get_greedy_value(action_values: Floats) -> float:
    """Return the largest unmasked value, or 0 if an episode ends with every action masked."""
    max_value = find_max_value(action_values)
    return 0.0 if max_value == MASKED_VALUE else max_value


@inline
def _add_clipped_error(
    error_sums: Array, column: int, x: Features, error: float, max_error: float
) -> None:
    """Add e φ(S) to a column of `error_sums`, with e clipped as in Huber's (1964) loss gradient."""
    clipped_error = x.values.dtype.type(min(max(error, -max_error), max_error))
    for k, block in enumerate(x.blocks):
        block_sums = error_sums[block, column]
        for j in range(len(block_sums)):
            block_sums[j] += clipped_error * x.values[k, j]


@inline
def _clip_to_value_bounds(value: float, parameters: TargetParameters) -> float:
    return min(max(value, parameters.min_value), parameters.max_value)


@vector_kernel
def compute_state_values(rows: ReplayRows, value_weights: Array, values: Floats) -> None:
    """Write v(S) of each row to `values`."""
    for row in range(len(values)):
        x = Features(rows.blocks[row], rows.features[row])
        values[row] = _predict_value(value_weights, 0, x)


@vector_kernel
def accumulate_targets(rows: ReplayRows, targets: Floats, target_sums: Array) -> None:
    """Add y φ(S) to `target_sums` for each transition, where y is its entry in `targets`."""
    for row in range(len(targets) - 1):
        if rows.actions[row] != NO_ACTION:
            x = Features(rows.blocks[row], rows.features[row])
            _add_clipped_error(target_sums, 0, x, targets[row], math.inf)


@vector_kernel
def accumulate_advantage_errors(
    rows: ReplayRows,
    parameters: TargetParameters,
    value_weights: Array,
    advantage_weights: Array,
    max_error: float,
    values: Floats,
    error_sums: Array,
) -> float:
    """Add e φ(S) to `error_sums[:, A]` for each transition, and return Σ |e|.

    The target is the TD error, so e = R + γ v(S′) − v(S) − adv(S, A), clipped to ±`max_error` in
    the sums. Each row's v(S) is written to `values`.
    """
    total_error = 0.0
    next_value = 0.0
    last_row = len(rows.actions) - 1
    for row in range(last_row, -1, -1):
        action = rows.actions[row]
        x = Features(rows.blocks[row], rows.features[row])
        values[row] = _predict_value(value_weights, 0, x)
        value = _clip_to_value_bounds(values[row], parameters)
        if action != NO_ACTION and row != last_row:
            td_error = rows.rewards[row + 1] + parameters.gamma * next_value - value
            error = td_error - _predict_value(advantage_weights, action, x)
            _add_clipped_error(error_sums, action, x, error, max_error)
            total_error += abs(error)
        next_value = 0.0 if rows.terminal[row] else value
    return total_error


@vector_kernel
def accumulate_value_errors(
    rows: ReplayRows,
    parameters: TargetParameters,
    values: Floats,
    advantage_weights: Array,
    margin: float,
    max_error: float,
    advantages: Floats,
    error_sums: Array,
) -> float:
    """Add e φ(S) to `error_sums` for each transition, and return Σ |e|.

    In reverse chronological order, with v(S) from `values` and `advantages` as a buffer:

        gap = max_a adv(S, a) − adv(S, A)
        G   = R + max(gap − margin, 0) + γ (v(S′) + λ′ (G′ − v(S′)))
        e   = G − v(S)

    λ′ is λ, or 0 if the next action was not greedy, as in Watkins's Q(λ). The maximum of several
    noisy advantages is biased upwards, and `margin` compensates for that.
    """
    total_error = 0.0
    next_return = 0.0  # The term that γ multiplies.
    last_row = len(rows.actions) - 1
    for row in range(last_row, -1, -1):
        action = rows.actions[row]
        x = Features(rows.blocks[row], rows.features[row])
        value = _clip_to_value_bounds(values[row], parameters)
        if action == NO_ACTION or row == last_row:
            next_return = 0.0 if rows.terminal[row] else value
            continue

        compute_action_values(advantage_weights, x, advantages)
        action_advantage = advantages[action]
        apply_mask(advantages, rows.masks, row)
        gap = get_greedy_value(advantages) - action_advantage
        target = rows.rewards[row + 1] + max(gap - margin, 0.0) + parameters.gamma * next_return
        _add_clipped_error(error_sums, 0, x, target - values[row], max_error)
        total_error += abs(target - values[row])
        next_return = value if gap > 0 else value + parameters.trace_decay * (target - value)
    return total_error
