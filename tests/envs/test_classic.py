"""Mountain car and acrobot, against Gymnasium's implementations."""

import gymnasium
import numpy as np
import pytest

from rlwire.glue.task import FIRST, TERMINATED
from support.builtin_sessions import open_environment

GYMNASIUM_IDS = {"mountain-car": "MountainCar-v0", "acrobot": "Acrobot-v1"}


def reset_all_lanes(environment):
    """Start an episode in every lane, and return the observations."""
    lanes = np.arange(environment.lane_count, dtype=np.int32)
    timestep = environment.step(lanes, np.ones(len(lanes), np.uint8), (np.zeros_like(lanes),))
    assert (timestep.step_types == FIRST).all()
    return timestep.observations[0].copy()


@pytest.mark.parametrize("name", GYMNASIUM_IDS)
def test_dynamics_match_gymnasium(name):
    lane_count = 3_000
    environment = open_environment(name, range(lane_count))
    reset_all_lanes(environment)
    rng = np.random.default_rng(0)
    low, high = environment.bounds
    # A fifth of the values are clipped to a wall, a speed limit or an angle of ±π.
    fractions = rng.uniform(-0.125, 1.125, (lane_count, len(low)))
    states = np.clip(low + (high - low) * fractions, low, high)
    actions = rng.integers(3, size=lane_count, dtype=np.int32)
    environment.states[:] = states
    lanes = np.arange(lane_count, dtype=np.int32)
    timestep = environment.step(lanes, np.zeros(lane_count, np.uint8), (actions,))
    (observations,) = timestep.observations

    reference = gymnasium.make(GYMNASIUM_IDS[name]).unwrapped
    reference.reset(seed=0)
    for lane in lanes:
        reference.state = states[lane].copy()
        _, _, terminated, _, _ = reference.step(int(actions[lane]))
        np.testing.assert_allclose(observations[lane], reference.state, rtol=0, atol=1e-12)
        assert (timestep.step_types[lane] == TERMINATED) == terminated
    assert (timestep.rewards == -1).all()


@pytest.mark.parametrize(
    ("name", "start", "low", "high"),
    [
        ("mountain-car", "random", [-0.6, 0], [-0.4, 0]),
        ("mountain-car", "rest", [-0.5, 0], [-0.5, 0]),
        ("mountain-car", "uniform", [-1.2, -0.07], [0.5, 0.07]),
        ("acrobot", "random", [-0.1] * 4, [0.1] * 4),
        ("acrobot", "rest", [0] * 4, [0] * 4),
        ("acrobot", "uniform", np.multiply(-np.pi, [1, 1, 4, 9]), np.multiply(np.pi, [1, 1, 4, 9])),
    ],
)
def test_start_states_cover_their_bounds(name, start, low, high):
    start_states = reset_all_lanes(open_environment(name, range(2_000), start=start))
    tolerance = 0.01 * np.subtract(high, low)
    assert (np.abs(start_states.min(0) - low) <= tolerance).all()
    assert (np.abs(start_states.max(0) - high) <= tolerance).all()


@pytest.mark.parametrize("name", GYMNASIUM_IDS)
def test_frame_renders_requested_lane(name):
    environment = open_environment(name, range(2), start="uniform")
    reset_all_lanes(environment)
    assert environment.frame(0).shape[2] == 3
    assert (environment.frame(0) != environment.frame(1)).any()
