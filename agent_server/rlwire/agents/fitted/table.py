"""Value iteration on the transitions in the memory, for a lane whose basis is a table."""

from typing import Any

import numpy as np

from rlwire.agents.bases.basis import Basis
from rlwire.agents.fitted.memory import NO_ACTION, ReplayRows
from rlwire.glue.arrays import Array, Floats
from rlwire.glue.numerics.compilation import kernel

_MAX_SWEEPS = 2_000
_TOLERANCE = 1e-6  # As a fraction of the largest value.
_UNTRIED_PENALTY = 1e-3  # As a fraction of the magnitude of the state's worst value.


class TableModel:
    """The observed mean reward and successor frequencies of each state and action.

    Args:
        basis: The table.
        rows: The replay memory's rows.
        states: The index of each row's state in the table.
        gamma: The discount.
    """

    def __init__(self, basis: Basis[Any], rows: ReplayRows, states: Array, gamma: float) -> None:
        self._gamma = gamma
        visited_states, row_states = np.unique(states, return_inverse=True)
        self._blocks, self._columns = np.divmod(visited_states, basis.width)
        step_scales = np.broadcast_to(basis.step_scales, basis.width)[self._columns, None]
        self._amplitudes = np.sqrt(basis.squared_norm / step_scales)  # Each state's one feature.
        shape = state_count, action_count = len(visited_states), rows.masks.shape[1]
        sources = np.flatnonzero(rows.actions != NO_ACTION)
        pairs = row_states[sources] * action_count + rows.actions[sources]
        pair_count = state_count * action_count
        self._visit_counts = np.bincount(pairs, minlength=pair_count).reshape(shape)
        reward_sums = np.bincount(pairs, rows.rewards[sources + 1], pair_count).reshape(shape)
        self._rewards = reward_sums / np.maximum(self._visit_counts, 1)
        self._is_allowed = np.zeros(shape, bool)
        allowed_rows, allowed_actions = np.nonzero(rows.masks)
        self._is_allowed[row_states[allowed_rows], allowed_actions] = True

        continues = rows.terminal[sources + 1] == 0
        codes = pairs[continues] * state_count + row_states[sources[continues] + 1]
        codes, frequencies = np.unique(codes, return_counts=True)
        source_pairs, successors = np.divmod(codes, state_count)
        offsets = np.searchsorted(source_pairs, np.arange(pair_count + 1))
        probabilities = frequencies / self._visit_counts.flat[source_pairs]
        self._transitions = offsets, successors, gamma * probabilities

    def fit_values(self, weights: Array) -> None:
        """Set `weights` to the optimal values. A state with no tried action keeps its weights.

        Elsewhere, an untried action ranks last, since nothing is known in its favour.
        """
        is_tried = self._visit_counts > 0
        has_data = is_tried.any(axis=1, keepdims=True)
        initial_values = weights[self._blocks, :, self._columns] * self._amplitudes
        values = self._iterate(self._rewards, initial_values, is_tried | ~has_data)
        worst = np.where(is_tried | ~has_data, values, np.inf).min(axis=1, keepdims=True)
        untried_values = worst - _UNTRIED_PENALTY * np.abs(worst)
        values = np.where(has_data & ~is_tried, untried_values, values)
        weights[self._blocks, :, self._columns] = values / self._amplitudes

    def fit_novelty(self, weights: Array) -> None:
        """Set `weights` to the values of the reward 1 / (visits + 1). Untried ones rank first."""
        is_tried = self._visit_counts > 0
        initial_values = np.where(is_tried, 0, 1 / (1 - self._gamma))
        rewards = 1 / (self._visit_counts + 1)
        values = self._iterate(rewards, initial_values, self._is_allowed)
        weights[:] = 0
        weights[self._blocks, :, self._columns] = values / self._amplitudes

    def _iterate(self, rewards: Floats, values: Floats, is_candidate: Array) -> Floats:
        state_values = np.zeros(len(values))
        is_candidate = is_candidate & self._is_allowed
        _iterate_values(
            *self._transitions, rewards, self._visit_counts, is_candidate, values, state_values
        )
        return values


@kernel
def _iterate_values(
    offsets: Array,
    successors: Array,
    discounted_probabilities: Floats,
    rewards: Floats,
    visit_counts: Array,
    is_candidate: Array,
    q: Floats,
    state_values: Floats,
) -> None:
    """Apply q(s, a) ← r(s, a) + γ Σ p(s′ | s, a) max q(s′, ·) to the tried actions, to convergence.

    The first three arguments are a CSR matrix. The maximum is over the actions in `is_candidate`.
    """
    state_count, action_count = q.shape
    for sweep in range(_MAX_SWEEPS):
        max_change = 0.0
        max_magnitude = 0.0
        for state in range(state_count - 1, -1, -1):
            value = -np.inf
            for action in range(action_count):
                if sweep and visit_counts[state, action]:  # The first sweep only reads `q`.
                    pair = state * action_count + action
                    total = rewards[state, action]
                    for k in range(offsets[pair], offsets[pair + 1]):
                        total += discounted_probabilities[k] * state_values[successors[k]]
                    q[state, action] = total
                if is_candidate[state, action]:
                    value = max(value, q[state, action])
            value = 0.0 if value == -np.inf else value
            max_change = max(max_change, abs(value - state_values[state]))
            max_magnitude = max(max_magnitude, abs(value))
            state_values[state] = value
        if sweep and not max_change > _TOLERANCE * max_magnitude:
            return
