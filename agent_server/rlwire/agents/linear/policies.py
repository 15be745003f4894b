"""Action selection, and the adaptive discount and exploration rate of control learners.

A masked action has the value −∞. With gamma=adaptive or epsilon=adaptive, each run decides from
the rewards that it has observed, so the task need not declare their range. A parameter named
`state` is the lane's record, which includes `POLICY_FIELDS`.
"""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from rlwire.agents.defaults import FALLBACK_GAMMA, MAX_ACTION_REPEATS, STALL_EPSILON, STALL_STEPS
from rlwire.glue.arrays import Bytes, Floats, RngStates
from rlwire.glue.numerics.compilation import inline
from rlwire.glue.numerics.rng import uniform
from rlwire.glue.numerics.vectors import plain_range

MASKED_VALUE = -math.inf

AdaptiveProbability = Annotated[float, Field(ge=0, le=1)] | Literal["adaptive"]

POLICY_FIELDS = {
    "gamma": "f8",
    "epsilon": "f8",
    "is_gamma_adaptive": "?",
    "is_epsilon_adaptive": "?",
    "costs_vary": "?",  # A non-terminal reward was non-negative, or unlike `first_reward`.
    "first_reward": "f8",
    "max_reward": "f8",  # 0 until a reward is positive.
    "steps_since_terminal": "i8",
    "min_episode_length": "i8",  # Between terminal states. 0 until the first.
    "action": "i8",  # The previous action.
    "remaining_repeats": "i4",
}


def get_policy_constants(gamma: Any, epsilon: Any, adaptive_epsilon: float) -> dict[str, Any]:
    """Return the constants among `POLICY_FIELDS`.

    Args:
        gamma: The option: a number or "adaptive".
        epsilon: The option: a number or "adaptive".
        adaptive_epsilon: The value of an adaptive ε after the first positive reward.
    """
    return {
        "gamma": FALLBACK_GAMMA if gamma == "adaptive" else gamma,
        "epsilon": adaptive_epsilon if epsilon == "adaptive" else epsilon,
        "is_gamma_adaptive": gamma == "adaptive",
        "is_epsilon_adaptive": epsilon == "adaptive",
    }


@inline
def apply_mask(values: Floats, masks: Bytes | None, row: int) -> None:
    """Set `values[action]` to `MASKED_VALUE` wherever `masks[row, action]` is 0."""
    if masks is not None:
        for action in plain_range(0, len(values), 1):
            if not masks[row, action]:
                values[action] = MASKED_VALUE


@inline
def find_max_value(values: Floats) -> float:
    """Return the maximum of `values`, which is `MASKED_VALUE` if every action is masked."""
    max_value = MASKED_VALUE
    for action in plain_range(0, len(values), 1):
        max_value = max(max_value, values[action])
    return max_value


@inline
def select_random_action(values: Floats, rng_states: RngStates, lane: int) -> int:
    """Return an action drawn uniformly from those that are not masked."""
    allowed_count = 0
    for action in plain_range(0, len(values), 1):
        allowed_count += values[action] != MASKED_VALUE
    skip_count = int(uniform(rng_states, lane) * allowed_count)
    for action in plain_range(0, len(values), 1):
        skip_count -= values[action] != MASKED_VALUE
        if skip_count < 0:
            return int(action)
    return 0


@inline
def select_epsilon_greedy_action(
    values: Floats, epsilon: float, rng_states: RngStates, lane: int
) -> int:
    """Return a random action with probability `epsilon`, and otherwise a greedy one.

    Ties are broken at random. Sutton and Barto (2018), section 2.2.
    """
    if epsilon > 0 and uniform(rng_states, lane) < epsilon:
        return select_random_action(values, rng_states, lane)
    best_action = 0
    best_value = values[0]
    tie_count = 1
    for action in plain_range(1, len(values), 1):
        if values[action] > best_value:
            best_action = action
            best_value = values[action]
            tie_count = 1
        elif values[action] == best_value:
            tie_count += 1
            if uniform(rng_states, lane) * tie_count < 1:
                best_action = action
    return best_action


@inline
def select_training_action(
    state: Any, values: Floats, epsilon: float, rng_states: RngStates, lane: int
) -> int:
    """Return an ε-greedy action. With an adaptive ε, a stalled run also repeats random actions.

    Function approximation can trap a greedy learner in a cycle whose values all decrease together.
    Single random actions rarely escape it, but repeated ones do (εz-greedy: Dabney, Ostrovski and
    Barreto, 2021). A run has stalled if a shortest-path task has not terminated for a long time.
    """
    is_stalled = state.steps_since_terminal > max(STALL_STEPS, 2 * state.min_episode_length)
    if is_stalled and state.is_epsilon_adaptive and not state.costs_vary:
        if state.remaining_repeats > 0 and values[state.action] != MASKED_VALUE:
            state.remaining_repeats -= 1
            return int(state.action)
        if uniform(rng_states, lane) < STALL_EPSILON:
            state.remaining_repeats = int(uniform(rng_states, lane) * MAX_ACTION_REPEATS)
            return select_random_action(values, rng_states, lane)
    return select_epsilon_greedy_action(values, epsilon, rng_states, lane)


@inline
def observe_reward(state: Any, reward: float, terminated: bool) -> None:
    """Update the statistics that the adaptive γ and ε depend on."""
    state.steps_since_terminal += 1
    if terminated:
        episode_length = state.steps_since_terminal
        state.steps_since_terminal = 0
        state.min_episode_length = min(state.min_episode_length or episode_length, episode_length)
    state.max_reward = max(state.max_reward, reward)
    if not (terminated or state.costs_vary):
        state.first_reward = first_reward = state.first_reward or reward
        state.costs_vary = not 2 * first_reward <= reward <= first_reward / 2 < 0


@inline
def get_effective_gamma(state: Any) -> float:
    """Return γ. An adaptive γ is 1 while all steps have had similar negative rewards.

    Such a task is a shortest-path problem. Discounting would give all distant states nearly equal
    values, and leave a greedy learner no gradient to follow.
    """
    return 1.0 if state.is_gamma_adaptive and not state.costs_vary else state.gamma


@inline
def get_effective_epsilon(state: Any, epsilon: float) -> float:
    """Return `epsilon`, or 0 if ε is adaptive and no reward has been positive.

    Until then, zero weights are optimistic, so greedy actions explore.
    """
    return 0.0 if state.is_epsilon_adaptive and state.max_reward <= 0 else epsilon
