"""The per-step kernels of `fitted-q`, which record a timestep and select an action."""

import numpy as np

from rlwire.agents.bases.basis import Features
from rlwire.agents.fitted.memory import NO_ACTION
from rlwire.agents.fitted.targets import compute_action_values, get_greedy_value
from rlwire.agents.linear.policies import apply_mask, select_epsilon_greedy_action
from rlwire.agents.linear.td_errors import TD_ERROR_FIELDS, log_td_error
from rlwire.glue.arrays import Array, Bytes, Floats, Ints, RngStates
from rlwire.glue.numerics.binding import vector_step_kernel
from rlwire.glue.numerics.lane_arrays import make_record_dtype
from rlwire.glue.task import FIRST, MID, TERMINATED

# A period is extended to the end of the episode, so that each episode uses one policy, but by no
# more than this many steps.
_MAX_PERIOD_EXTENSION = 500

RECORD_DTYPE = make_record_dtype(
    gamma=float,
    epsilon=float,  # For the current period.
    step_count=np.int64,
    action=np.int32,  # The previous action.
    action_value=float,
    has_period_ended=np.uint8,
    period_end_step=np.int64,
    next_rescaling_step=np.int64,
    gram_row_count=np.int64,  # The rows before this index are included in the Gram matrices.
    episode_return=float,
    is_trial=np.uint8,  # Whether this period follows the policy greedily, to score it.
    is_directed=np.uint8,  # Whether this period follows the novelty weights.
    return_sum=float,  # Over the episodes that have ended in this period.
    squared_return_sum=float,
    episode_count=np.int64,
    best_score=float,
    best_episode_count=np.int64,  # The number of episodes behind `best_score`.
    return_deviation=float,  # A moving average of the standard deviation within a trial.
    averaged_policy_count=np.int64,  # The number of policies averaged into the best policy.
    **TD_ERROR_FIELDS,
)


@vector_step_kernel
def record_timestep(
    lanes: Ints,
    step_types: Bytes,
    rewards: Floats,
    masks: Bytes | None,
    records: Array,
    row_counts: Array,
    replay_columns: tuple[Ints, Floats, Bytes, Bytes],
    row_indices: Array,
) -> None:
    """Append a row without its observation to each lane's memory.

    `row_indices` receives the index of each new row, among the rows of all lanes.
    """
    stored_actions, stored_rewards, stored_terminal, stored_masks = replay_columns
    for i, lane in enumerate(lanes):
        state = records[lane]
        row = row_counts[lane]
        row_indices[i] = lane * stored_actions.shape[1] + row
        is_first = step_types[i] == FIRST
        stored_actions[lane, row] = NO_ACTION
        stored_terminal[lane, row] = step_types[i] == TERMINATED
        stored_rewards[lane, row] = 0.0 if is_first else rewards[i]
        for action in range(stored_masks.shape[2]):
            stored_masks[lane, row, action] = 1 if masks is None else masks[i, action]
        row_counts[lane] += 1
        if is_first:
            state.episode_return = 0.0
        elif row > 0:
            stored_actions[lane, row - 1] = state.action
            state.episode_return += rewards[i]
            state.step_count += 1
        has_episode_ended = step_types[i] > MID
        if has_episode_ended:
            state.return_sum += state.episode_return
            state.squared_return_sum += state.episode_return**2
            state.episode_count += 1
        extension = 0 if has_episode_ended else _MAX_PERIOD_EXTENSION
        is_full = row_counts[lane] == stored_actions.shape[1]
        state.has_period_ended = state.step_count >= state.period_end_step + extension or is_full


@vector_step_kernel
def has_any_period_ended(lanes: Ints, records: Array) -> bool:
    """Return whether `record_timestep` has ended the period of any of `lanes`."""
    any_period_ended = False
    for lane in lanes:
        any_period_ended |= records[lane].has_period_ended != 0
    return any_period_ended


@vector_step_kernel
def select_actions(
    lanes: Ints,
    step_types: Bytes,
    rewards: Floats,
    masks: Bytes | None,
    blocks: Ints,
    features: Array,
    weights: Array,
    novelty_weights: Array,
    records: Array,
    learning: bool,
    rng_states: RngStates,
    q: Floats,
    novelty: Floats,
    choices: Ints,
) -> None:
    """Write ε-greedy actions to `choices`, and log δ = R + γ max_a q(S′, a) − q(S, A)."""
    for i, lane in enumerate(lanes):
        state = records[lane]
        x = Features(blocks[i], features[i])
        compute_action_values(weights[lane], x, q)
        apply_mask(q, masks, i)
        if step_types[i] <= MID and learning and state.is_directed:
            compute_action_values(novelty_weights[lane], x, novelty)
            apply_mask(novelty, masks, i)
            choices[i] = select_epsilon_greedy_action(novelty, state.epsilon, rng_states, lane)
        elif step_types[i] <= MID:
            epsilon = state.epsilon if learning else 0.0
            choices[i] = select_epsilon_greedy_action(q, epsilon, rng_states, lane)
        if not learning:
            continue
        if step_types[i] != FIRST:
            next_value = 0.0 if step_types[i] == TERMINATED else get_greedy_value(q)
            log_td_error(state, rewards[i] + state.gamma * next_value - state.action_value)
        if step_types[i] <= MID:
            state.action = choices[i]
            state.action_value = q[choices[i]]
