"""Mountain car (Moore, 1990), with the dynamics of Gymnasium's MountainCar-v0."""

import math
from typing import Any, ClassVar, override

import numpy as np

from rlwire.envs.classic import ClassicEnvironment, sample_start_state
from rlwire.envs.drawing import AGENT_COLOR, GOAL_COLOR, Canvas, Point
from rlwire.glue.arrays import Bytes, Floats, Ints, RngStates
from rlwire.glue.numerics.arithmetic import compute_exp_i_pi
from rlwire.glue.numerics.binding import step_kernel
from rlwire.glue.task import FIRST, MID, TERMINATED

MIN_POSITION = -1.2
MAX_POSITION = 0.6
GOAL_POSITION = 0.5
MAX_SPEED = 0.07
FORCE = 0.001
GRAVITY = 0.0025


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
    for i in range(len(lanes)):
        lane: Any = np.uint32(lanes[i])  # An unsigned index needs no negative-index check.
        if reset[i]:
            sample_start_state(states, rng_states, lane, start_bounds)
            position = states[lane, 0]
            velocity = states[lane, 1]
            step_types[i] = FIRST
            rewards[i] = 0.0
        else:
            position = states[lane, 0]
            velocity = states[lane, 1]
            slope = compute_exp_i_pi(abs(position) * (3 / math.pi)).real  # cos(3 × position)
            velocity += (actions[i] - 1) * FORCE - slope * GRAVITY
            velocity = min(max(velocity, -MAX_SPEED), MAX_SPEED)
            position = min(max(position + velocity, MIN_POSITION), MAX_POSITION)
            if position == MIN_POSITION and velocity < 0:
                velocity = 0.0
            states[lane, 0] = position
            states[lane, 1] = velocity
            step_types[i] = TERMINATED if position >= GOAL_POSITION and velocity >= 0 else MID
            rewards[i] = -1.0
        observations[i, 0] = position
        observations[i, 1] = velocity


class MountainCar(ClassicEnvironment):
    """Drive an underpowered car out of a valley.

    The dynamics are those of Gymnasium's MountainCar-v0.

    - Observation: position in [−1.2, 0.6], and velocity in [−0.07, 0.07].
    - Actions: 0 pushes left, 1 coasts and 2 pushes right.
    - Reward: −1 per step.
    - Start: at rest, at a position in [−0.6, −0.4], or at −0.5 with `start=rest`.
    - End: at position 0.5 or more, and not moving left. The limit is 5,000 steps.
    """

    observation_names = ("position", "velocity")
    action_names = ("push left", "coast", "push right")
    bounds = np.array([[MIN_POSITION, -MAX_SPEED], [MAX_POSITION, MAX_SPEED]])
    start_bounds: ClassVar = {
        "random": np.array([[-0.6, 0], [-0.4, 0]]),
        "rest": np.array([[-0.5, 0], [-0.5, 0]]),
        "uniform": np.array([[MIN_POSITION, -MAX_SPEED], [GOAL_POSITION, MAX_SPEED]]),
    }
    step_kernel = _step_lanes

    @override
    def frame(self, lane: int) -> Bytes:
        canvas = Canvas(MIN_POSITION - 0.1, MAX_POSITION + 0.1, -0.6, 0.75)
        positions = np.linspace(MIN_POSITION, MAX_POSITION, 60)
        canvas.draw_line([_get_track_point(position) for position in positions])
        flagpole = [_get_track_point(GOAL_POSITION), _get_track_point(GOAL_POSITION, 0.2)]
        canvas.draw_line(flagpole, GOAL_COLOR, width=5)
        canvas.draw_circle(_get_track_point(self.states[lane, 0], 0.07), 0.05, AGENT_COLOR)
        return canvas.to_array()


def _get_track_point(position: float, height_offset: float = 0.0) -> Point:
    return position, 0.45 * math.sin(3 * position) + height_offset
