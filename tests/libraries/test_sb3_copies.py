"""`sb3:` agents with `--num-envs`."""

import copy
import functools

import gymnasium
import pytest
import stable_baselines3
import torch
from libraries.test_sb3 import OFF_POLICY, ON_POLICY, get_saved_state, load_policy_weights, train
from stable_baselines3.common.vec_env import SubprocVecEnv

from rlwire.glue.errors import OptionError
from rlwire.glue.loop.plan import PlannedRun
from support.plans import find_snapshot_indices, get_column
from support.vector_cases import DisconnectingFactory, RandomLengths

RUN = PlannedRun.from_seed(0, 0)
COPY_COUNT = 3


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize(
    ("name", "task", "options"),
    [
        ("PPO", "CartPole-v1", ON_POLICY),
        ("PPO", "Pendulum-v1", ON_POLICY),
        ("DQN", "CartPole-v1", OFF_POLICY),
        ("SAC", "Pendulum-v1", OFF_POLICY | {"train_freq": 8}),
    ],
)
def test_weights_equal_those_of_subproc_vec_env(name, task, options):
    steps = 64 * COPY_COUNT
    limit = {"max_episode_steps": "20"}  # So that episodes are truncated too.
    events = train(
        name, f"gym:{task}", options, steps=steps, num_envs=COPY_COUNT, environment_options=limit
    )
    create_env = functools.partial(gymnasium.make, task, max_episode_steps=20)
    envs = SubprocVecEnv([create_env] * COPY_COUNT, "fork")
    try:
        algorithm = getattr(stable_baselines3, name)
        model = algorithm("MlpPolicy", envs, seed=RUN.agent_seed % 2**32, **copy.deepcopy(options))
        envs.seed(RUN.environment_seed)
        model.learn(steps)
    finally:
        envs.close()
    assert_same_weights(load_policy_weights(get_saved_state(events)), model.policy.state_dict())
    assert sum(get_column(events, "steps")) == steps


@pytest.mark.parametrize(("name", "options"), [("PPO", ON_POLICY), ("DQN", OFF_POLICY)])
def test_resumed_and_evaluated_run_has_the_same_weights(name, options, snapshot_every_step):
    plan = {"steps": 96 * COPY_COUNT, "max_steps": 9, "num_envs": COPY_COUNT}
    plain = train(name, "gym:CartPole-v1", options, **plan)
    plan |= {"evaluation_episodes": 2, "evaluate_steps": 100}
    expected = train(name, "gym:CartPole-v1", options, snapshot_seconds=1e-9, **plan)
    indices = find_snapshot_indices(expected)
    index = indices[len(indices) // 2]
    resumed = train(name, "gym:CartPole-v1", options, snapshot=expected[index].data, **plan)
    assert_same_weights(*(load_policy_weights(get_saved_state(each)) for each in (resumed, plain)))
    events = expected[:index] + resumed
    assert get_column(events) == get_column(plain)
    assert get_column(events, evaluation=True) == get_column(expected, evaluation=True)


@pytest.mark.parametrize("num_envs", [1, COPY_COUNT])
@pytest.mark.parametrize("failing_call", [5, 6, 7])
def test_run_finishes_after_a_disconnection(num_envs, failing_call):
    env = DisconnectingFactory(RandomLengths, failing_call)
    events = train("PPO", env, ON_POLICY, steps=32 * num_envs, num_envs=num_envs)
    assert sum(get_column(events, "steps")) == 32 * num_envs


def test_budget_without_an_update_names_the_copies():
    with pytest.raises(OptionError, match=r"n_steps=16 for each of 3 copies.* at least 48"):
        train("PPO", "gym:CartPole-v1", ON_POLICY, steps=45, num_envs=COPY_COUNT)
