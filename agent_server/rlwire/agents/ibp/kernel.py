"""The step kernel of online IBP-V: lines 4 to 9 of Algorithm 2.

With ψ the raw features of a state and an action, and φ = Wᵀψ the refined ones:

    δ = r + γθ·φ′ − θ·φ         the primary learner's TD error
    δ + γw·ψ′ − w·ψ             the secondary's, whose reward is δ. IBP-B has γ = 0 here.

The stable variant gives the primary the TD error of the total value θ·φ + w·ψ instead, and
divides its step size by the number of columns, or by a recent peak of ‖φ‖² if that is larger.
"""

from typing import Any

from rlwire.agents.bases.basis import Features, copy_features
from rlwire.agents.linear.policies import (
    POLICY_FIELDS,
    apply_mask,
    get_effective_epsilon,
    get_effective_gamma,
    observe_reward,
    select_epsilon_greedy_action,
    select_training_action,
)
from rlwire.agents.linear.td_errors import check_td_error
from rlwire.agents.linear.traces import (
    Traces,
    compute_dot_product,
    compute_value,
    decay_trace,
    get_lane_traces,
)
from rlwire.agents.td.rules import LSTD, Transition, apply_rule
from rlwire.glue.arrays import Array, Bytes, Floats, Ints, RngStates
from rlwire.glue.numerics.binding import step_kernel, vector_step_kernel
from rlwire.glue.numerics.compilation import inline
from rlwire.glue.numerics.lane_arrays import make_record_dtype
from rlwire.glue.task import FIRST, TERMINATED

_PEAK_DECAY = 0.99

RECORD_DTYPE = make_record_dtype(
    **POLICY_FIELDS,
    is_stable="?",
    is_corrected="?",
    secondary_bootstraps="?",  # Whether the secondary has the primary's γ, as in IBP-V, or 0.
    has_secondary="?",  # Random projection has no secondary learner.
    averaging_rate="f8",  # Of `mean_squared_correction`.
    mean_squared_correction="f8",  # An exponential moving average of (w·ψ)².
    peak_squared_norm="f8",  # A decaying maximum of ‖φ‖².
    steps_until_column="i8",  # Until the next column is added to W.
    column_count="i4",
    is_phi_stale="?",  # W has changed since the previous φ was computed.
)


@step_kernel
def is_column_due(lanes: Ints, records: Array) -> bool:
    """Return whether any lane must add a column to W before its next update."""
    for lane in lanes:  # noqa: SIM110  Numba does not compile generator expressions.
        if records[lane].steps_until_column <= 0:
            return True
    return False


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
    records: Array,
    projections: Array,
    packed_primaries: tuple[Array, ...],
    packed_secondaries: tuple[Array, ...],
    systems: tuple[Floats, Floats],
    previous_features: tuple[Ints, Array, Array],
    buffers: tuple[Ints, Array, Floats],
    choices: Ints,
) -> bool:
    """Learn and select an action in each lane, and return whether any lane diverged."""
    primary_systems, secondary_systems = systems
    previous_blocks, previous_psi, previous_phi = previous_features
    phi_blocks, phi_by_action, action_values = buffers
    q_next = action_values[0]
    primary_next = action_values[1]
    secondary_next = action_values[2]
    any_diverged = False
    for i in range(len(lanes)):
        lane = lanes[i]
        terminated = step_types[i] == TERMINATED
        state = records[lane]
        projection = projections[lane]
        primary = get_lane_traces(packed_primaries, lane)
        secondary = get_lane_traces(packed_secondaries, lane)
        psi = Features(previous_blocks[lane], previous_psi[lane])
        psi_next = Features(blocks[i], features[i])

        for action in range(len(q_next)):
            action_phi = Features(phi_blocks, phi_by_action[action])
            _project_features(
                projection, state.column_count, secondary, psi_next, action, action_phi
            )
            primary_next[action] = compute_value(primary, action_phi, 0)
            secondary_next[action] = compute_value(secondary, psi_next, action)
            q_next[action] = primary_next[action] + state.is_corrected * secondary_next[action]
        apply_mask(q_next, masks, i)
        if not learning:
            choices[i] = select_epsilon_greedy_action(q_next, 0.0, rng_states, lane)
            continue
        epsilon = get_effective_epsilon(state, state.epsilon)
        choices[i] = next_action = select_training_action(state, q_next, epsilon, rng_states, lane)

        phi = Features(phi_blocks, previous_phi[lane])
        phi_next = Features(phi_blocks, phi_by_action[next_action])
        if step_types[i] == FIRST:
            decay_trace(primary, 0.0)
            decay_trace(secondary, 0.0)
        else:
            if state.is_phi_stale:
                _project_features(projection, state.column_count, secondary, psi, state.action, phi)
            observe_reward(state, rewards[i], terminated)
            gamma = get_effective_gamma(state)
            secondary_gamma = gamma if state.secondary_bootstraps else 0.0
            next_value = 0.0 if terminated else primary_next[next_action]
            next_correction = 0.0 if terminated else secondary_next[next_action]
            correction = compute_value(secondary, psi, state.action)
            delta = rewards[i] + gamma * next_value - compute_value(primary, phi, 0)
            secondary_delta = delta + secondary_gamma * next_correction - correction
            total_delta = delta + gamma * next_correction - correction
            check_td_error(primary.state, delta, rewards[i])
            check_td_error(secondary.state, total_delta, rewards[i])
            secondary.state.diverged |= primary.state.diverged
            if secondary.state.diverged:
                any_diverged = True
                continue

            alpha = primary.state.alpha
            if state.is_stable:
                delta = total_delta
                alpha = _normalize_step_size(state, primary, phi)
                deviation = correction**2 - state.mean_squared_correction
                state.mean_squared_correction += state.averaging_rate * deviation
            transition = Transition(phi, 0, phi_next, 0, terminated)
            apply_rule(primary, primary_systems[lane], transition, delta, gamma, alpha)
            if state.has_secondary:
                transition = Transition(psi, state.action, psi_next, next_action, terminated)
                system = secondary_systems[lane]
                alpha = secondary.state.alpha
                apply_rule(secondary, system, transition, secondary_delta, secondary_gamma, alpha)
                state.steps_until_column -= 1

        copy_features(psi, psi_next)
        copy_features(phi, phi_next)
        state.action = next_action
        state.is_phi_stale = False
    return any_diverged


@inline
def _project_features(
    projection: Array,
    column_count: int,
    secondary: Traces,
    psi: Features,
    action: int,
    phi: Features,
) -> None:
    """Write φ = Wᵀψ to `phi`. W is `projection`, whose rows are laid out like `secondary`'s."""
    slot_count = secondary.state.slot_count
    for n in range(phi.values.shape[1]):
        phi.values[0, n] = (
            compute_dot_product(projection, n, psi, slot_count, action) if n < column_count else 0.0
        )


@inline
def _normalize_step_size(state: Any, primary: Traces, phi: Features) -> float:
    """Update the peak of ‖φ‖², and return the stable variant's primary step size."""
    squared_norm = 0.0
    for feature in phi.values[0]:
        squared_norm += feature * feature
    decayed_peak = _PEAK_DECAY * state.peak_squared_norm
    state.peak_squared_norm = max(decayed_peak, squared_norm, state.column_count, 1.0)
    divisor = state.peak_squared_norm if primary.state.rule < LSTD else 1.0
    return float(primary.state.alpha / divisor)
