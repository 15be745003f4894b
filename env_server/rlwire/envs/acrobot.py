"""Acrobot (Sutton, 1996), with the "book" dynamics and the integrator of Gymnasium's Acrobot-v1."""

import math
from typing import ClassVar, override

import numpy as np

from rlwire.envs.classic import ClassicEnvironment, sample_start_state
from rlwire.envs.drawing import AGENT_COLOR, GOAL_COLOR, Canvas
from rlwire.glue.arrays import Bytes, Floats, Ints, RngStates
from rlwire.glue.numerics.binding import step_kernel
from rlwire.glue.numerics.compilation import strict_inline
from rlwire.glue.task import FIRST, MID, TERMINATED

STEP_SECONDS = 0.2
MAX_SPEEDS = (4 * math.pi, 9 * math.pi)
GRAVITY = 9.8

# The upper and lower joints' angles, and then their angular velocities.
State = tuple[float, float, float, float]


@strict_inline
def _compute_derivative(state: State, torque: float) -> State:
    """Evaluate the book's equations of motion, for links of unit mass, length and inertia.

    They are not simplified: at high speed a step amplifies rounding error a thousandfold, so only
    the book's order of operations agrees with other implementations to 1e-12.
    """
    upper_angle, lower_angle, upper_velocity, lower_velocity = state
    sine = math.sin(lower_angle)
    cosine = math.cos(lower_angle)
    inertia = 0.25 + (1.25 + cosine) + 1 + 1
    coupling = 0.25 + 0.5 * cosine + 1
    lower_bias = 0.5 * GRAVITY * math.cos(upper_angle + lower_angle - math.pi / 2)
    upper_bias = (
        -0.5 * lower_velocity**2 * sine
        - lower_velocity * upper_velocity * sine
        + 1.5 * GRAVITY * math.cos(upper_angle - math.pi / 2)
        + lower_bias
    )
    lower_acceleration = (
        torque + coupling / inertia * upper_bias - 0.5 * upper_velocity**2 * sine - lower_bias
    ) / (1.25 - coupling**2 / inertia)
    upper_acceleration = -(coupling * lower_acceleration + upper_bias) / inertia
    return upper_velocity, lower_velocity, upper_acceleration, lower_acceleration


@strict_inline
def _add_scaled(vector: State, increment: State, scale: float) -> State:
    return (
        vector[0] + scale * increment[0],
        vector[1] + scale * increment[1],
        vector[2] + scale * increment[2],
        vector[3] + scale * increment[3],
    )


@strict_inline
def _integrate_runge_kutta(state: State, torque: float) -> State:
    k1 = _compute_derivative(state, torque)
    k2 = _compute_derivative(_add_scaled(state, k1, STEP_SECONDS / 2), torque)
    k3 = _compute_derivative(_add_scaled(state, k2, STEP_SECONDS / 2), torque)
    k4 = _compute_derivative(_add_scaled(state, k3, STEP_SECONDS), torque)
    weighted_sum = _add_scaled(_add_scaled(_add_scaled(k1, k2, 2.0), k3, 2.0), k4, 1.0)
    return _add_scaled(state, weighted_sum, STEP_SECONDS / 6)


@strict_inline
def _wrap_angle(angle: float) -> float:
    while abs(angle) > math.pi:
        angle -= math.copysign(2 * math.pi, angle)
    return angle


@step_kernel
def _step_lanes(
    lanes: Ints,
    reset: Bytes,
    actions: Ints,
    states: Floats,
    rng_states: RngStates,
    start_bounds: Floats,
    step_types: Bytes,
    rewards: Floats,
    observations: Floats,
) -> None:
    for i, lane in enumerate(lanes):
        state = states[lane]
        if reset[i]:
            sample_start_state(states, rng_states, lane, start_bounds)
            step_types[i] = FIRST
            rewards[i] = 0.0
        else:
            torque = actions[i] - 1.0
            next_state = _integrate_runge_kutta((state[0], state[1], state[2], state[3]), torque)
            for joint in range(2):
                max_speed = MAX_SPEEDS[joint]
                state[joint] = _wrap_angle(next_state[joint])
                state[2 + joint] = min(max(next_state[2 + joint], -max_speed), max_speed)
            # The tip can be high enough only while the joint is above the pivot.
            is_raised = (
                abs(state[0]) > 1.5 and -math.cos(state[0]) - math.cos(state[0] + state[1]) > 1
            )
            step_types[i] = TERMINATED if is_raised else MID
            rewards[i] = -1.0
        for axis in range(4):
            observations[i, axis] = state[axis]


class Acrobot(ClassicEnvironment):
    """Swing up a two-link pendulum that has a motor only at its middle joint.

    The dynamics are those of Gymnasium's Acrobot-v1: the "book" equations, with one Runge–Kutta
    step of 0.2 s. Gymnasium observes the angles' sines and cosines, and this task the angles.

    - Observation: two angles in ±π, and their velocities in ±4π and ±9π.
    - Actions: 0, 1 and 2, for a torque of −1, 0 and 1.
    - Reward: −1 per step.
    - Start: each number in ±0.1, or all zero with `start=rest`.
    - End: when the tip is more than one link above the pivot. The limit is 5,000 steps.
    """

    observation_names = ("upper angle", "lower angle", "upper velocity", "lower velocity")
    action_names = ("torque −1", "no torque", "torque +1")
    bounds = np.outer([-1, 1], [math.pi, math.pi, *MAX_SPEEDS])
    start_bounds: ClassVar = {
        "random": np.outer([-0.1, 0.1], np.ones(4)),
        "rest": np.zeros((2, 4)),
        "uniform": bounds,
    }
    step_kernel = _step_lanes

    @override
    def frame(self, lane: int) -> Bytes:
        upper_angle, lower_angle = self.states[lane, :2]
        joint_x = math.sin(upper_angle)
        joint_y = -math.cos(upper_angle)
        tip_x = joint_x + math.sin(upper_angle + lower_angle)
        tip_y = joint_y - math.cos(upper_angle + lower_angle)
        canvas = Canvas(-2.2, 2.2, -2.2, 2.2)
        canvas.draw_line([(-2.2, 1), (2.2, 1)], GOAL_COLOR)
        canvas.draw_line([(0, 0), (joint_x, joint_y), (tip_x, tip_y)], AGENT_COLOR, width=10)
        canvas.draw_circle((0, 0), 0.1)
        canvas.draw_circle((joint_x, joint_y), 0.1)
        return canvas.to_array()
