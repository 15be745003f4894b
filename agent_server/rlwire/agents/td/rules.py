"""TD(λ), TDC, LSTD and iLSTD, and the step kernel of `td`. `ibp-v` uses the same rules.

x is the previous features, x′ the next, δ the TD error, α the step size, and z the accumulating
trace z ← γλz + x. A parameter named `system` holds the sums of a least-squares rule.
"""

from typing import NamedTuple

import numpy as np

from rlwire.agents.bases.basis import Features, copy_features
from rlwire.agents.linear.policies import apply_mask, select_random_action
from rlwire.agents.linear.td_errors import DIVERGENCE_FIELDS, TD_ERROR_FIELDS, check_td_error
from rlwire.agents.linear.traces import (
    TRACE,
    TRACE_FIELDS,
    WEIGHTS,
    Traces,
    accumulate_trace,
    add_features_to_weights,
    add_trace_to_weights,
    compute_dot_product,
    compute_value,
    decay_trace,
    get_lane_traces,
    get_row_index,
    get_step_scales,
)
from rlwire.glue.arrays import Array, Bytes, Floats, Ints, RngStates
from rlwire.glue.numerics.binding import vector_step_kernel, with_constant_shapes
from rlwire.glue.numerics.compilation import inline, subroutine
from rlwire.glue.numerics.lane_arrays import make_record_dtype
from rlwire.glue.task import FIRST, TERMINATED

RULE_NAMES = ("td", "tdc", "lstd", "ilstd")
TD, TDC, LSTD, ILSTD = range(4)
HELPER = 2  # The index of TDC's auxiliary weights h, after each row's weights and trace.
RESIDUAL, SCALE, DENSE_TRACE = range(-3, 0)  # The rows μ, G and z, which follow Aᵀ in a system.

_TIE_MARGIN = 1 + 1e-9  # Among gains that differ only by rounding error, iLSTD selects the first.
_MIN_GAIN = 1e-25
_MIN_STEP_SCALE = 1e-25  # Prevents division by the zero scale of an unused feature.

RECORD_DTYPE = make_record_dtype(
    **TRACE_FIELDS,
    **TD_ERROR_FIELDS,
    **DIVERGENCE_FIELDS,
    rule="i4",
    descents="i4",
    alpha="f8",
    trace_decay="f8",
    helper_ratio="f8",
)


class Transition(NamedTuple):
    """The features x and x′, each with its slot in the weights, such as that of its action."""

    x: Features
    slot: int
    x_next: Features
    next_slot: int
    terminated: bool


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
    systems: Floats,
    gamma: float,
    previous_features: tuple[Ints, Array],
    action_values: Floats,
    choices: Ints,
) -> bool:
    """Act at random, and learn that policy's state values. Return whether any lane diverged."""
    previous_blocks, previous_values = previous_features
    any_diverged = False
    for i in range(len(lanes)):
        lane = lanes[i]
        action_values[:] = 0
        apply_mask(action_values, masks, i)
        choices[i] = select_random_action(action_values, rng_states, lane)
        if not learning:
            continue
        traces = get_lane_traces(packed_traces, lane)
        terminated = step_types[i] == TERMINATED
        x = Features(previous_blocks[lane], previous_values[lane])
        x_next = Features(blocks[i], features[i])
        if step_types[i] == FIRST:
            decay_trace(traces, 0.0)
        else:
            next_value = 0.0 if terminated else compute_value(traces, x_next, 0)
            delta = rewards[i] + gamma * next_value - compute_value(traces, x, 0)
            check_td_error(traces.state, delta, rewards[i])
            if traces.state.diverged:
                any_diverged = True
                continue
            transition = Transition(x, 0, x_next, 0, terminated)
            apply_rule(traces, systems[lane], transition, delta, gamma, traces.state.alpha)
        copy_features(x, x_next)
    return any_diverged


@inline
def apply_rule(
    traces: Traces, system: Floats, transition: Transition, delta: float, gamma: float, alpha: float
) -> None:
    """Learn from `transition`, whose TD error is `delta`, by the rule in `traces.state`."""
    state = traces.state
    if state.rule == TD and gamma * state.trace_decay == 0:  # The trace equals x.
        add_features_to_weights(traces, transition.x, transition.slot, alpha * delta)
        return
    decay_trace(traces, gamma * state.trace_decay)
    accumulate_trace(traces, transition.x, transition.slot, 1.0)
    next_gamma = 0.0 if transition.terminated else gamma
    if state.rule == TD:  # w ← w + αδz. Sutton and Barto (2018), section 12.2.
        add_trace_to_weights(traces, alpha * delta)
    elif state.rule == TDC:
        _apply_tdc_update(traces, transition, delta, next_gamma, alpha)
    else:
        _update_lstd_sums(traces, system, transition, delta, next_gamma)
        for _ in range(state.descents):
            _apply_ilstd_descent(traces, system, alpha)


@subroutine
def _apply_tdc_update(
    traces: Traces, transition: Transition, delta: float, gamma: float, alpha: float
) -> None:
    """Apply TDC (Sutton and others, 2009), with the traces of Maei (2011).

    w ← w + α(δz − γ(1 − λ)(z·h)x′)
    h ← h + β(δz − (h·x)x)
    """
    state = traces.state
    vectors = traces.vectors
    float_type = vectors.dtype.type
    beta = alpha * state.helper_ratio
    h_dot_x = compute_dot_product(vectors, HELPER, transition.x, state.slot_count, transition.slot)
    z_dot_h = float_type(0)
    trace_factor = float_type(beta * delta * state.trace_scale)
    for row in traces.traced_rows[: state.traced_count]:
        step_scales = get_step_scales(traces, row)
        for j in range(len(step_scales)):
            entry = vectors[row, TRACE, j]
            # The trace includes the step scales, which z·h must not.
            step_scale = max(step_scales[j], float_type(_MIN_STEP_SCALE))
            z_dot_h += vectors[row, HELPER, j] * entry / step_scale
            vectors[row, HELPER, j] += trace_factor * entry
    add_features_to_weights(traces, transition.x, transition.slot, -beta * h_dot_x, HELPER)
    add_trace_to_weights(traces, alpha * delta)
    correction = gamma * (1 - state.trace_decay) * state.trace_scale * z_dot_h
    add_features_to_weights(traces, transition.x_next, transition.next_slot, -alpha * correction)


@subroutine
def _update_lstd_sums(
    traces: Traces, system: Floats, transition: Transition, delta: float, gamma: float
) -> None:
    """Update the sums of LSTD(λ) (Boyan, 2002), such that the solution is w + A⁻¹μ.

    A ← A + z(x − γx′)ᵀ        μ ← μ + δz        Gⱼ ← Gⱼ + |zⱼxⱼ|
    """
    width = traces.vectors.shape[2]
    x = transition.x
    for row in traces.traced_rows[: traces.state.traced_count]:
        for j in range(width):
            entry = traces.state.trace_scale * traces.vectors[row, TRACE, j]
            system[DENSE_TRACE, row * width + j] = entry
            system[RESIDUAL, row * width + j] += delta * entry
    for k in range(len(x.blocks)):
        offset = get_row_index(x.blocks[k], traces.state.slot_count, transition.slot) * width
        for j in range(width):
            system[SCALE, offset + j] += abs(system[DENSE_TRACE, offset + j] * x.values[k, j])
    _add_outer_product(traces, system, x, transition.slot, 1.0)
    _add_outer_product(traces, system, transition.x_next, transition.next_slot, -gamma)


@subroutine
def _add_outer_product(
    traces: Traces, system: Floats, x: Features, slot: int, factor: float
) -> None:
    """Apply A ← A + factor × z xᵀ."""
    width = x.values.shape[1]
    traced_rows = traces.traced_rows[: traces.state.traced_count]
    for k in range(len(x.blocks)):
        for j in range(width):
            scale = factor * x.values[k, j]
            column = system[get_row_index(x.blocks[k], traces.state.slot_count, slot) * width + j]
            if scale != 0:
                for row in traced_rows:
                    column_segment = column[row * width :]
                    trace_segment = system[DENSE_TRACE, row * width :]
                    for index in range(width):
                        column_segment[index] += scale * trace_segment[index]


@subroutine
def _apply_ilstd_descent(traces: Traces, system: Floats, alpha: float) -> None:
    """Update the weight j with the largest gain μⱼ²/Gⱼ (Geramifard, Bowling and Sutton, 2006).

    d = αμⱼ/Gⱼ        wⱼ ← wⱼ + d        μ ← μ − dAeⱼ

    Dividing by G replaces the paper's tuned step size schedule.
    """
    vectors = traces.vectors
    residual = system[RESIDUAL]
    scale = system[SCALE]
    best_index = -1
    max_gain = _MIN_GAIN
    for j in range(len(residual)):
        if residual[j] ** 2 > max_gain * scale[j] > 0:
            best_index = j
            max_gain = _TIE_MARGIN * residual[j] ** 2 / scale[j]
    if best_index >= 0:
        row, column = divmod(best_index, vectors.shape[2])
        old_weight = vectors[row, WEIGHTS, column]
        vectors[row, WEIGHTS, column] += alpha * residual[best_index] / scale[best_index]
        rounded_change = np.float64(vectors[row, WEIGHTS, column]) - old_weight
        for j in range(len(residual)):
            residual[j] -= rounded_change * system[best_index, j]
