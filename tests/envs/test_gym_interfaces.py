"""Environments with legacy interfaces or unusual return types, and users' batched classes."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rlwire.envs.gymnasium.factory import GymEnvironmentFactory
from rlwire.envs.mountain_car import MountainCar
from rlwire.glue.errors import OptionError, ProtocolError, UserCodeError
from rlwire.glue.interfaces import ALSO_TRUNCATED, Agent, Decision, Environment, Timestep
from rlwire.glue.task import FIRST, MID, TERMINATED, TRUNCATED, Task
from support import assert_same_rows, cases
from support.own_code import RandomActionAgent, get_example_spec
from support.plans import execute_run, get_column

LANES = np.zeros(1, np.int32)


def open_session(env, options=None, seed=0):
    if isinstance(env, str):
        factory = GymEnvironmentFactory(env)
    else:
        factory = GymEnvironmentFactory("test:Env", env)
    return factory.open(options or {}, [seed], [0])


def reset_and_step(session, step_count=1, action=1):
    """Reset, take `step_count` steps, and return the last step's type and info."""
    actions = session.task.actions.stack([action], "an action")
    for index in range(step_count + 1):
        timestep = session.step(LANES, np.uint8([index == 0]), actions)
    return int(timestep.step_types[0]), dict(timestep.info[0])


@pytest.mark.parametrize("env", [cases.make_small_seeds_env, cases.ArrayReward, cases.OldApi])
def test_nonstandard_interface_gives_same_returns(env):
    assert get_column(execute_run(cases.Agent, env, episodes=2)) == [-10, -10]


class LegacyEnv:
    class Discrete:  # Gym's spaces are not subclasses of Gymnasium's.
        n = 2

    observation_space = action_space = Discrete()

    def seed(self, seed):
        self.last_seed = seed

    def reset(self):
        return 0

    def step(self, action):
        return 0, 0.0, True, {"TimeLimit.truncated": True, "seed": self.last_seed}


def test_legacy_space_is_converted():
    with open_session(LegacyEnv) as session:
        assert session.task.action_space == spaces.Discrete(2)


def test_legacy_env_is_seeded_and_its_time_limit_truncates():
    with open_session(LegacyEnv, seed=2**32 + 5) as session:
        assert reset_and_step(session) == (TRUNCATED, {"TimeLimit.truncated": True, "seed": 5})


def test_legacy_env_receives_reset_options():
    class OptionsEnv(LegacyEnv):
        def reset(self, seed=None, options=None):
            self.last_seed = options["label"]
            return 0

    with open_session(OptionsEnv) as session:
        session.set_reset_options(0, {"label": 9})
        assert reset_and_step(session) == (TRUNCATED, {"TimeLimit.truncated": True, "seed": 9})


def test_legacy_env_without_options_parameter_rejects_reset_options():
    with open_session(LegacyEnv) as session:
        session.set_reset_options(0, {"label": 9})
        with pytest.raises(OptionError, match="reset has no parameter options"):
            reset_and_step(session)


def test_reset_options_apply_to_one_reset():
    with open_session(cases.Walk) as session:
        session.set_reset_options(0, {"position": 9})
        assert reset_and_step(session) == (TERMINATED, {})
        assert reset_and_step(session) == (MID, {})


def test_simultaneous_truncation_is_reported_in_info():
    with open_session(get_example_spec("Corridor"), {"length": "2", "ending": "both"}) as session:
        assert reset_and_step(session, 2, action=5) == (TERMINATED, {ALSO_TRUNCATED: True})


def test_render_mode_is_unset_until_frame_is_requested():
    class RenderingEnv(cases.Walk):
        metadata = {"render_modes": ["rgb_array"]}

        def __init__(self, render_mode=None):
            self.render_mode = render_mode

        def step(self, action):
            *transition, _ = super().step(action)
            return *transition, {"mode": self.render_mode}

        def render(self):
            return np.ones((2, 2, 3)) if self.render_mode == "rgb_array" else None

    with open_session(RenderingEnv) as session:
        assert reset_and_step(session) == (MID, {"mode": None})
        assert session.frame(0).tolist() == [[[255] * 3] * 2] * 2


def define_constant_env(observation=0, reward=0.0):
    class ConstantEnv(cases.Walk):
        def step(self, action):
            return observation, reward, True, False, {}

    return ConstantEnv


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (define_constant_env(reward=np.ones(2)), r"the reward \[1. 1.\] in lane 0"),
        (define_constant_env(reward=None), "the reward None"),
        (define_constant_env(reward=float("inf")), "the reward inf"),
        (define_constant_env(reward=np.float32("nan")), "the reward nan"),
        (
            define_constant_env(observation=11),
            "observation = 11 in lane 0, but this task has choices 0 to 10",
        ),
        (define_constant_env(observation=0.5), "whole numbers"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), "a vector of environments"),
    ],
)
def test_invalid_environment_is_reported(env, message):
    with pytest.raises((OptionError, ProtocolError), match=message):
        execute_run(cases.Agent, env, episodes=1)


class BatchedWalk(Environment):
    """`cases.Walk` without its time limit, for all lanes at once."""

    task = Task(spaces.Discrete(11), spaces.Discrete(2))

    def __init__(self, seeds, cost=1.0):
        self.positions = np.zeros(len(seeds), int)
        self.cost = cost

    def step(self, lanes, reset, actions):
        positions = np.where(reset, 0, np.maximum(self.positions[lanes] + 2 * actions[0] - 1, 0))
        self.positions[lanes] = positions
        step_types = np.where(reset, FIRST, np.where(positions == 10, TERMINATED, MID))
        return Timestep(step_types, np.where(reset, 0, -self.cost), positions)


class BatchedConstantAgent(Agent):
    def __init__(self, action=1, extra_rows=0):
        self.action = action
        self.extra_rows = extra_rows

    def step(self, lanes, timestep):
        return Decision(np.full(len(lanes) + self.extra_rows, self.action / 1))


def test_batched_components_run_with_options():
    options = {"cost": "2"}
    events = execute_run(BatchedConstantAgent, BatchedWalk, episodes=2, environment_options=options)
    assert get_column(events) == [-20, -20]


def test_batched_environment_matches_gymnasium_environment():
    expected = get_column(execute_run(RandomActionAgent, cases.Unlimited, episodes=3))
    assert get_column(execute_run(RandomActionAgent, BatchedWalk, episodes=3)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action": "7"}, "action = 7 in lane 0"),
        ({"action": "0.5"}, "must fit int32 of shape"),
        ({"extra_rows": "1"}, r"of shape \(2,\), but they must fit int32 of shape \(1,\)"),
        ({"action": "x"}, r"raised TypeError.* in step\)"),
    ],
)
def test_invalid_batched_action_is_reported(options, message):
    with pytest.raises((ProtocolError, UserCodeError), match=message):
        execute_run(BatchedConstantAgent, BatchedWalk, episodes=1, agent_options=options)


@pytest.mark.slow
def test_subclasses_of_builtin_components_load_from_file(run, tmp_path):
    (tmp_path / "subclasses.py").write_text(
        "from rlwire.agents.sarsa.agent import Sarsa\n"
        "from rlwire.envs.mountain_car import MountainCar\n"
        "class Learner(Sarsa): pass\n"
        "class Car(MountainCar): pass\n"
    )
    flags = {"runs": 3, "episodes": 2, "evaluate": 1, "agent_options": {"alpha": 0.01}}
    actual = run("subclasses.py:Learner", "subclasses.py:Car", **flags)
    assert_same_rows(actual, run("sarsa", "mountain-car", **flags))


def test_subclass_of_builtin_environment_is_validated():
    class NanRewardCar(MountainCar):
        def step(self, lanes, reset, actions):
            timestep = super().step(lanes, reset, actions)
            return timestep._replace(rewards=timestep.rewards * np.nan)

    with pytest.raises(ProtocolError, match="the reward nan"):
        execute_run(RandomActionAgent, NanRewardCar, episodes=1)
