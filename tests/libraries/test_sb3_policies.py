"""Saved `sb3:` agents: `load_agent`, `saved:`, PolicyService and ONNX."""

import copy

import gymnasium
import numpy as np
import onnxruntime
import pytest
import stable_baselines3
from gymnasium import spaces

from rlwire.cli.export import export_policy
from rlwire.glue.errors import OptionError
from support.frozen_cases import PATH
from support.policy_client import call_act, open_policy_server

SMALL_NETWORK = {"policy_kwargs": {"net_arch": [8]}}
OFF_POLICY = SMALL_NETWORK | {"learning_starts": 10, "buffer_size": 100, "batch_size": 8}
ON_POLICY = SMALL_NETWORK | {"n_steps": 16}
OPTIONS = {"PPO": ON_POLICY | {"batch_size": 16}, "A2C": ON_POLICY}
VECTOR = spaces.Box(-5, 5, (3,))
TORQUES = spaces.Box(np.array([-0.1, 1.0]), np.array([0.3, 4.0]), dtype=np.float64)
NESTED = spaces.Dict({"arm": VECTOR, "mode": spaces.Discrete(3, start=2)})
FLAGS = {"runs": 1, "steps": 32, "in_process": True}


def define_env(observation_space, action_space):
    class RandomObservationEnv(gymnasium.Env):
        def __init__(self):
            self.observation_space = copy.deepcopy(observation_space)
            self.action_space = action_space

        def reset(self, *, seed=None, options=None):
            return self.observation_space.sample(), {}

        def step(self, action):
            assert action in self.action_space
            return self.observation_space.sample(), float(np.sum(action)), True, False, {}

    return RandomObservationEnv


def train(run, name, env):
    options = OPTIONS.get(name, OFF_POLICY)
    return run(f"sb3:{name}", env, agent_options=options, save_agents=True, **FLAGS)


def assert_interfaces_agree(run, results, env):
    """Compare each interface with the actions that `saved:` takes in `env`."""
    records = run(f"saved:{results.folder}", env, record=True, **FLAGS).transitions(0)
    expected = records["action"]
    names = [name for name in records.dtype.names if name.startswith("observation")]
    inputs = {name: np.array(records[name]) for name in names}
    observations = (
        inputs["observation"].tolist()
        if len(names) == 1
        else [{name.partition(".")[2]: row[name].tolist() for name in names} for row in records]
    )
    with results.load_agent() as agent:
        np.testing.assert_array_equal(agent.act_on_batch(observations), expected)
        with open_policy_server(agent) as channel:
            served = call_act(channel, observations=observations)["actions"]
        expected_values = agent.get_batch_values(observations)
    np.testing.assert_array_equal(served, expected)
    export_policy(results.folder)
    actions, values = onnxruntime.InferenceSession("policy.onnx").run(["action", "values"], inputs)
    assert actions.dtype == agent.action_space.dtype
    np.testing.assert_allclose(actions, expected, atol=1e-5)
    np.testing.assert_allclose(values, expected_values, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "observation_space", "action_space"),
    [
        ("DQN", VECTOR, spaces.Discrete(3, start=-1)),
        ("DQN", spaces.Box(0, 255, (36, 40, 3), np.uint8), spaces.Discrete(3)),
        ("PPO", NESTED, spaces.MultiDiscrete([2, 3], start=[1, 1])),
        ("PPO", spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(3)),
        ("A2C", spaces.Discrete(5, start=1), TORQUES),
        ("SAC", VECTOR, TORQUES),
        ("TD3", NESTED, spaces.Box(-2, 2, (1,))),
        ("DDPG", spaces.Box(-1, 1, (2, 2), np.float64), TORQUES),
    ],
)
def test_every_interface_chooses_same_actions(run, name, observation_space, action_space):
    env = define_env(observation_space, action_space)
    assert_interfaces_agree(run, train(run, name, env), env)


def test_every_interface_applies_saved_normalization(run):
    results = train(run, "PPO", f"{PATH}:make_normalized_walk")
    assert_interfaces_agree(run, results, f"{PATH}:Walk")


def test_model_is_the_librarys_own(run):
    with train(run, "DQN", f"{PATH}:Walk").load_agent() as agent:
        assert isinstance(agent.model, stable_baselines3.DQN)
        observation = np.float32([50, -3])
        action, _ = agent.model.predict(observation, deterministic=True)
        assert agent.act(observation) == action == agent.get_values(observation).argmax()


def test_saved_agent_runs_in_isolated_processes(run):
    env = f"{PATH}:Walk"
    spec = f"saved:{train(run, 'DQN', env).folder}"
    flags = {"runs": 2, "episodes": 2, "evaluate_every": 1, "evaluate": 1}
    isolated, inline = run(spec, env, **flags), run(spec, env, in_process=True, **flags)
    np.testing.assert_array_equal(isolated.episodes, inline.episodes)


def test_export_refuses_mask(run):
    with pytest.raises(OptionError, match="sb3:DQN ignores masks"):
        export_policy(train(run, "DQN", f"{PATH}:Walk").folder, mask=True)
