"""The learning rule of Sarsa(λ), Expected Sarsa(λ) and Watkins's Q(λ), from top to bottom.

Q(s, a) is x(s)·wₐ. With `sharing`, it also has a term x(s)·v, where v is updated on every step and
is stored in the last slot. With `optimism`, it also has the term `value_offset`.

`traces` holds one lane's weights w and eligibility trace z, and `traces.state` is its record, with
the fields of `RECORD_DTYPE`. The imported functions are these operations, where s holds each
feature's step size multiplier:

    compute_value(traces, x, slot)               w·x
    compute_dot_products(traces, x, slot)        w·x and z·x
    decay_trace(traces, c)                       z ← cz
    accumulate_trace(traces, x, slot, c, d)      z ← z + c s∘x, and w ← w + d s∘x
    replace_trace(traces, x, slot, c)            z ← whichever of z and c s∘x is larger in magnitude
    add_trace_to_weights(traces, c)              w ← w + cz
"""

from typing import Any

import numpy as np

from rlwire.agents.bases.basis import Features, copy_features
from rlwire.agents.linear.policies import (
    MASKED_VALUE,
    POLICY_FIELDS,
    apply_mask,
    find_max_value,
    get_effective_epsilon,
    get_effective_gamma,
    observe_reward,
    select_epsilon_greedy_action,
    select_random_action,
    select_training_action,
)
from rlwire.agents.linear.td_errors import DIVERGENCE_FIELDS, TD_ERROR_FIELDS, check_td_error
from rlwire.agents.linear.traces import (
    TRACE_FIELDS,
    Traces,
    accumulate_trace,
    add_trace_to_weights,
    compute_dot_products,
    compute_value,
    decay_trace,
    get_lane_traces,
    replace_trace,
)
from rlwire.agents.sarsa import visits
from rlwire.glue.arrays import Array, Bytes, Floats, Ints, RngStates
from rlwire.glue.numerics.binding import vector_step_kernel, with_constant_shapes
from rlwire.glue.numerics.compilation import inline
from rlwire.glue.numerics.lane_arrays import make_record_dtype
from rlwire.glue.numerics.rng import uniform
from rlwire.glue.numerics.vectors import clear_entries, plain_range
from rlwire.glue.task import FIRST, TERMINATED

SARSA, EXPECTED_SARSA, Q_LEARNING = range(3)
TRACE_TYPES = ("true-online", "accumulating", "replacing")
TRUE_ONLINE, ACCUMULATING, REPLACING = range(3)

# The options that are copied into the record. One that is None is stored as 0.
NUMERIC_OPTIONS = (
    "sharing",
    "optimism",
    "alpha",
    "alpha_end",
    "alpha_steps",
    "epsilon_end",
    "epsilon_steps",
)
# A field that is added here starts at 0 in each run, and is included in snapshots.
RECORD_DTYPE = make_record_dtype(
    **TRACE_FIELDS,
    **TD_ERROR_FIELDS,
    **DIVERGENCE_FIELDS,
    **POLICY_FIELDS,
    **visits.VISIT_FIELDS,
    **dict.fromkeys(NUMERIC_OPTIONS, "f8"),
    trace_decay="f8",
    table_trace_decay="f8",  # It replaces `trace_decay` while the basis is a table.
    algorithm="i4",
    trace_type="i4",
    is_harmonic="?",
    update_count="i8",
    q_old="f8",  # Q(S, A) before the previous update, without `value_offset`.
    value_offset="f8",  # `optimism` times the largest positive reward so far.
)


@with_constant_shapes
@vector_step_kernel
def step_lanes(
    lanes: Ints,
    step_types: Bytes,
    rewards: Floats,
    masks: Bytes | None,
    blocks: Ints,
    features: Array,
    learning: bool,
    rng_states: RngStates,
    packed_traces: tuple[Array, ...],
    previous_features: tuple[Ints, Array],
    table_flags: Bytes,
    all_counts: Array,
    q_next: Floats,
    choices: Ints,
) -> bool:
    """Select A′ in each lane, and learn from (S, A, R, S′, A′). Return whether any lane diverged.

    `blocks` and `features` describe S′, and `previous_features` describes S. `q_next` is a buffer
    for Q(S′, ·), and A′ is written to `choices`. `all_counts` has each lane's visit counts.
    """
    previous_blocks, previous_values = previous_features
    any_diverged = False
    for i in range(len(lanes)):
        lane: Any = np.uint32(lanes[i])  # An unsigned index needs no negative-index check.
        traces = get_lane_traces(packed_traces, lane)
        state = traces.state
        x = Features(previous_blocks[lane], previous_values[lane])
        x_next = Features(blocks[i], features[i])
        terminated = step_types[i] == TERMINATED
        has_transition = step_types[i] != FIRST
        counts = all_counts[lane]
        if state.is_table and not table_flags[lane]:  # The basis has replaced its features.
            state.is_table = has_transition = False
            clear_entries(traces.vectors)
            clear_entries(counts)
            state.state_index = 0

        shared_value = compute_value(traces, x_next, len(q_next)) if state.sharing else 0.0
        for action in plain_range(0, len(q_next), 1):
            q_next[action] = compute_value(traces, x_next, action) + shared_value
        apply_mask(q_next, masks, i)
        if not learning:
            choices[i] = select_epsilon_greedy_action(q_next, 0.0, rng_states, lane)
            continue

        max_alpha = np.inf
        if has_transition:
            visits.compare_reward(state, rewards[i], terminated)
        else:
            state.episode_count += 1
        uses_counts = visits.uses_counts(state)
        if uses_counts:
            if has_transition:
                max_alpha = visits.count_visit(state, counts, rewards[i], terminated)
            state.state_index = visits.find_state_index(state, x_next)
            if state.is_table:
                visits.add_optimism(state, counts[state.state_index], q_next)
        epsilon = _apply_schedule(state, state.epsilon, state.epsilon_end, state.epsilon_steps)
        epsilon = get_effective_epsilon(state, epsilon)
        next_action = select_training_action(state, q_next, epsilon, rng_states, lane)

        cuts_trace = not has_transition
        if has_transition:
            observe_reward(state, rewards[i], terminated)
            if not uses_counts:  # Small steps would take too long to remove a later rise.
                state.value_offset = max(state.value_offset, state.optimism * rewards[i])
            next_value = compute_next_value(state, q_next, next_action, epsilon)
            next_value += state.value_offset
            next_value = 0.0 if terminated else next_value
            update_weights(traces, x, state.action, rewards[i], next_value, max_alpha)
            any_diverged |= state.diverged
            if state.algorithm == Q_LEARNING:  # Later rewards must be those of the greedy policy.
                cuts_trace = q_next[next_action] < find_max_value(q_next)
        if uses_counts:
            action_counts = counts[state.state_index]
            if uniform(rng_states, lane) < visits.get_retry_probability(state, action_counts):
                retried_action = select_random_action(q_next, rng_states, lane)
                cuts_trace |= retried_action != next_action
                next_action = retried_action
            # Earlier states stay optimistic, since other actions may be untried too.
            cuts_trace |= state.is_table and not action_counts[next_action]
        if cuts_trace:
            decay_trace(traces, 0.0)
        copy_features(x, x_next)
        choices[i] = state.action = next_action
        state.q_old = q_next[next_action]
    return any_diverged


@inline
def compute_next_value(state: Any, q_next: Floats, next_action: int, epsilon: float) -> float:
    """Return the value of S′ to bootstrap from (Sutton and Barto, 2018, sections 6.4 to 6.6)."""
    if state.algorithm == SARSA:  # Q(S′, A′). Rummery and Niranjan (1994).
        next_value: float = q_next[next_action]
        return next_value
    if state.algorithm == EXPECTED_SARSA:  # Σ π(a|S′) Q(S′, a), for the ε-greedy π.
        total = 0.0
        allowed_count = 0
        for action in plain_range(0, len(q_next), 1):
            if q_next[action] != MASKED_VALUE:
                total += q_next[action]
                allowed_count += 1
        return (1 - epsilon) * find_max_value(q_next) + epsilon * total / allowed_count
    return find_max_value(q_next)  # max Q(S′, a). Watkins (1989).


@inline
def update_weights(
    traces: Traces, x: Features, action: int, reward: float, next_value: float, max_alpha: float
) -> None:
    """Learn from taking `action` at the features `x` (Sutton and Barto, 2018, section 12.7).

    `next_value` is the result of `compute_next_value`, or 0 if S′ is terminal. `max_alpha` limits
    the step size.
    """
    state = traces.state
    gamma = get_effective_gamma(state)
    q, z_dot_x = _compute_action_products(traces, x, action)
    delta = reward + gamma * next_value - (q + state.value_offset)
    check_td_error(state, delta, reward)
    if state.diverged:
        return
    alpha = _apply_schedule(state, state.alpha, state.alpha_end, state.alpha_steps)
    alpha = min(alpha, max_alpha)
    gamma_lambda = gamma * (state.table_trace_decay if state.is_table else state.trace_decay)
    state.update_count += 1

    if state.trace_type == TRUE_ONLINE:
        # The form for a varying α, from van Seijen and others (2016):
        #     z ← γλz + α(1 − γλ z·x)x
        #     w ← w + (δ + Q − Q_old)z − α(Q − Q_old)x
        q_change = q - state.q_old
        decay_trace(traces, gamma_lambda)
        trace_scale = alpha * (1 - gamma_lambda * z_dot_x)
        _accumulate_action_trace(traces, x, action, trace_scale, -alpha * q_change)
        add_trace_to_weights(traces, delta + q_change)
    elif state.trace_type == ACCUMULATING:
        # z ← γλz + x, and w ← w + αδz.
        decay_trace(traces, gamma_lambda)
        _accumulate_action_trace(traces, x, action, 1.0, 0.0)
        add_trace_to_weights(traces, alpha * delta)
    else:
        # z ← whichever of γλz and x is larger, and w ← w + αδz. Singh and Sutton (1996).
        decay_trace(traces, gamma_lambda)
        replace_trace(traces, x, action, 1.0)
        if state.sharing:
            replace_trace(traces, x, state.slot_count - 1, state.sharing)
        add_trace_to_weights(traces, alpha * delta)


@inline
def _compute_action_products(traces: Traces, x: Features, action: int) -> tuple[float, float]:
    """Return w·x and z·x, summed over the slot of `action` and the shared slot."""
    q, z_dot_x = compute_dot_products(traces, x, action)
    if not traces.state.sharing:
        return q, z_dot_x
    shared_q, shared_z_dot_x = compute_dot_products(traces, x, traces.state.slot_count - 1)
    return q + shared_q, z_dot_x + shared_z_dot_x


@inline
def _accumulate_action_trace(
    traces: Traces, x: Features, action: int, trace_scale: float, weight_scale: float
) -> None:
    """Apply `accumulate_trace` to the slot of `action` and to the shared slot."""
    accumulate_trace(traces, x, action, trace_scale, weight_scale)
    sharing = traces.state.sharing
    if sharing:
        shared_slot = traces.state.slot_count - 1
        accumulate_trace(traces, x, shared_slot, sharing * trace_scale, sharing * weight_scale)


@inline
def _apply_schedule(state: Any, start: float, end: float, steps: float) -> float:
    """Return the current value. After `steps` updates it is `end`, or halfway there if harmonic."""
    if not steps:
        return start
    if state.is_harmonic:
        progress = state.update_count / (state.update_count + steps)
    else:
        progress = min(state.update_count / steps, 1.0)
    return float(start + progress * (end - start))
