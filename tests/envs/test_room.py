"""The `room` environment."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.sparse import csgraph, csr_array

from rlwire.envs.builtin import BuiltinEnvironmentFactory
from rlwire.glue.errors import OptionError
from rlwire.glue.task import MID, TERMINATED
from rlwire.glue.validation.checks import check_model
from support.builtin_sessions import FIRST_LANE, open_environment

LEFT, RIGHT, DOWN, UP = range(4)
SHORTEST_PATH = [RIGHT] * 16 + [UP] * 11 + [LEFT] * 16


class Step(NamedTuple):
    step_type: int
    reward: float
    position: list[float]


def run_actions(environment, actions):
    """Reset `environment` and take `actions`. Return the first step, and one for each action."""
    steps = []
    for index, action in enumerate([0, *actions]):
        timestep = environment.step(FIRST_LANE, np.uint8([index == 0]), (np.int32([action]),))
        (positions,) = timestep.observations
        steps.append(Step(timestep.step_types[0], timestep.rewards[0], positions[0].tolist()))
    return steps


def compute_goal_distance(model):
    sources = np.arange(len(model.successors)) // model.actions
    graph = csr_array((model.probabilities, (sources, model.successors)))
    distances = csgraph.shortest_path(graph, unweighted=True, indices=model.start.argmax())
    return distances[model.terminal.argmax()]


def test_shortest_path_around_wall_reaches_goal():
    first, *middle, last = run_actions(open_environment("room"), SHORTEST_PATH)
    assert first.position == [0.25, 0.25]
    assert [(step.step_type, step.reward) for step in middle] == [(MID, -1)] * 42
    assert last == (TERMINATED, -1, [0.25, 5.75])


@pytest.mark.parametrize(
    ("actions", "position"),
    [
        ([LEFT, DOWN], [0.25, 0.25]),
        ([RIGHT] * 15 + [UP] * 9, [7.75, 2.75]),
        ([RIGHT] * 30 + [UP] * 30, [9.75, 5.75]),
    ],
)
def test_blocked_move_keeps_position(actions, position):
    assert run_actions(open_environment("room"), actions)[-1] == (MID, -1, position)


def test_options_set_rewards_and_discount():
    environment = open_environment("room", step_reward=0, goal_reward=100, discount=0.9)
    assert [step.reward for step in run_actions(environment, SHORTEST_PATH)] == [0] * 43 + [100]
    task = environment.task
    assert (task.min_reward, task.max_reward, task.discount) == (0, 100, 0.9)


@pytest.mark.parametrize(
    ("options", "state_count", "distance"),
    [
        ({}, 240, 43),
        ({"walls": []}, 240, 11),
        ({"width": 5, "height": 4, "move": 1}, 20, 11),
        ({"width": 1, "height": 0.6, "move": 0.1}, 60, 21),
        ({"walls": [[5, 0, 5, 5]], "goal": [10, 0]}, 240, 39),
        ({"walls": [[5, 0, 5, 6]]}, 120, 11),
    ],
)
def test_model_has_expected_states_and_goal_distance(options, state_count, distance):
    environment = open_environment("room", **options)
    model = environment.model(0)
    check_model(model, environment.task, "the room")
    assert (model.states, compute_goal_distance(model)) == (state_count, distance)


@given(
    st.lists(st.tuples(*[st.integers(0, 4)] * 3, st.booleans()), max_size=3),
    st.lists(st.integers(0, 3), max_size=40),
)
def test_steps_and_model_match_geometry(segments, actions):
    walls = [
        [start, offset, end, offset] if is_horizontal else [offset, start, offset, end]
        for start, end, offset, is_horizontal in segments
    ]
    try:
        environment = open_environment("room", width=4, height=4, move=1, walls=walls)
    except OptionError:
        assume(False)
    model = environment.model(0)
    position = np.array([0.5, 0.5])
    state = model.start.argmax()
    for action, step in zip(actions, run_actions(environment, actions)[1:], strict=True):
        move = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]][action])
        x, y = position + move / 2
        if not any(
            min(x1, x2) <= x <= max(x1, x2) and min(y1, y2) <= y <= max(y1, y2)
            for x1, y1, x2, y2 in walls
        ):
            position = np.clip(position + move, 0.5, 3.5)
        assert step.reward == model.rewards[4 * state + action]
        state = model.successors[4 * state + action]
        assert step.position == position.tolist() == model.observations[0][state].tolist()
        is_goal = step.position == [0.5, 3.5]
        assert (step.step_type == TERMINATED) == model.terminal[state] == is_goal
        if is_goal:
            break


def test_exploring_starts_cover_all_cells_except_goal():
    environment = open_environment("room", range(4000), exploring_starts=True)
    lanes = np.arange(4000, dtype=np.int32)
    timestep = environment.step(lanes, np.ones(4000, np.uint8), (np.zeros_like(lanes),))
    positions = np.unique(timestep.observations[0], axis=0).tolist()
    assert len(positions) == 239
    assert [0.25, 5.75] not in positions


def test_effective_options_rebuild_same_room():
    options = open_environment("room", width=7, height=5).options
    assert options["walls"] == "[[0.0, 2.5, 5.5, 2.5]]"
    assert BuiltinEnvironmentFactory("room").open(options, [0], [0]).options == options


def test_frame_shows_agent_position():
    environment = open_environment("room")
    agent_columns = []
    for actions in ([], [RIGHT] * 19):
        run_actions(environment, actions)
        frame = environment.frame(0)
        _, columns = np.nonzero((frame == (0, 0x72, 0xB2)).all(axis=2))
        agent_columns.append(columns.mean())
    assert agent_columns[0] < 0.1 * frame.shape[1] < 0.9 * frame.shape[1] < agent_columns[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"walls": [[0, 3, 10, 3]]}, "walls make goal=.* unreachable"),
        ({"walls": [[0, 0, 1, 1]]}, "not parallel"),
        ({"walls": [[0, 3, 8]]}, "walls"),
        ({"move": 0.7}, "integer multiples of move=0.7"),
        ({"move": 1e-6}, "limit is 250,000"),
        ({"goal": [11, 0]}, "outside the room"),
        ({"goal": [0.1, 0.1]}, "same cell"),
    ],
)
def test_invalid_room_is_rejected(options, message):
    with pytest.raises(OptionError, match=message):
        open_environment("room", **options)
