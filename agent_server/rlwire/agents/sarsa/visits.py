"""What the option `visit_counts` adds to the Sarsa family: exploration and step sizes from counts.

`counts` is shaped (states, actions + 1), and its last column is the sum of the others. Unless the
lane's basis is a table, all observations count as state 0. A parameter named `state` is the lane's
record, which includes `VISIT_FIELDS`.

The horizon L is the mean length of an episode.
"""

import math
from typing import Any

from rlwire.agents import defaults
from rlwire.agents.bases.basis import Features
from rlwire.glue.arrays import Array, Floats
from rlwire.glue.numerics.compilation import inline, subroutine
from rlwire.glue.numerics.vectors import plain_range

VISIT_FIELDS = {
    "visit_counts": "?",
    "is_table": "?",
    "is_loaded": "?",
    "state_index": "i8",  # The row of `counts` for the previous observation.
    "episode_count": "i8",
    "rewards_vary": "?",  # Two terminal rewards have differed, or two others have.
    "step_reward": "f8",  # The previous reward that was not terminal, or NaN.
    "terminal_reward": "f8",  # The previous terminal reward, or NaN.
    "max_terminal_reward": "f8",  # 0 until one is positive.
    "max_step_magnitude": "f8",
    "has_free_step": "?",  # A reward that was not terminal has been at least 0.
}

_MIN_OPTIMISM = 1e-12  # While all rewards are 0, any positive value directs the exploration.


@inline
def uses_counts(state: Any) -> bool:
    """Return whether the counts apply. Constant rewards have no noise for them to average."""
    return bool(state.visit_counts and (state.is_table or state.rewards_vary))


@inline
def compare_reward(state: Any, reward: float, terminated: bool) -> None:
    """Set `rewards_vary` if `reward` differs from the previous one of its kind."""
    if terminated:
        state.rewards_vary |= abs(reward - state.terminal_reward) > 0
        state.terminal_reward = reward
    else:
        state.rewards_vary |= abs(reward - state.step_reward) > 0
        state.step_reward = reward


@subroutine
def count_visit(state: Any, counts: Array, reward: float, terminated: bool) -> float:
    """Count the previous action, and return the largest step size for its update.

    In a table, that is α H / (H + n) for H ∝ L, as in Jin, Allen-Zhu, Bubeck and Jordan (2018).
    Other features are learned at very different rates, so theirs is α √(H / (H + n)). There
    H = L^1.5, since a task with long episodes needs large steps for longer.
    """
    if terminated:
        state.max_terminal_reward = max(state.max_terminal_reward, reward)
    else:
        state.max_step_magnitude = max(state.max_step_magnitude, abs(reward))
        if reward >= 0 and not state.has_free_step:
            state.has_free_step = True
            if not state.is_loaded:  # Earlier actions were tried without optimism.
                counts[:] = 0

    count = counts[state.state_index, state.action]
    counts[state.state_index, state.action] += 1
    counts[state.state_index, -1] += 1
    horizon = _get_horizon(state)
    if state.is_table:
        half_life = defaults.TABLE_STEP_HORIZONS * horizon
        return float(state.alpha * half_life / (half_life + count))
    half_life = horizon * math.sqrt(horizon)
    return float(state.alpha * math.sqrt(half_life / (half_life + count)))


@subroutine
def find_state_index(state: Any, x: Features) -> int:
    """Return the row of `counts` for the features `x`."""
    if state.is_table:
        for column in plain_range(0, x.values.shape[1], 1):
            if x.values[0, column]:
                return int(x.blocks[0] + column)  # A table has one block, or one column.
    return 0


@subroutine
def add_optimism(state: Any, action_counts: Array, q: Floats) -> None:
    """Raise the values of a table's untried actions by an upper estimate of the return.

    This is R-max (Brafman and Tennenholtz, 2002), with the largest rewards so far. If every step
    has had a cost, only the terminal reward is added, since 0 bounds the others.
    """
    bonus = state.max_terminal_reward
    if state.has_free_step:
        step_count = defaults.OPTIMISM_HORIZONS * _get_horizon(state)
        bonus += max(step_count * state.max_step_magnitude, _MIN_OPTIMISM)
    for action in plain_range(0, len(q), 1):
        if not action_counts[action]:
            q[action] += state.optimism * bonus


@inline
def get_retry_probability(state: Any, action_counts: Array) -> float:
    """Return the probability c / (L √n) of a random action that the target policy did not choose.

    Every action is thus tried infinitely often, however bad its first rewards were.
    """
    return defaults.RETRY_RATE / (_get_horizon(state) * math.sqrt(action_counts[-1] + 1))


@inline
def _get_horizon(state: Any) -> float:
    mean_length: float = (state.update_count + 1) / max(state.episode_count, 1)
    return min(max(mean_length, 1.0), defaults.MAX_HORIZON)
