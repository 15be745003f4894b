"""What the built-in batch learners learn from a dataset."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

from rlwire.agents.builtin import BuiltinAgentFactory
from rlwire.agents.ibp.batch import batch_ibp
from rlwire.agents.linear.actions import ActionSet
from rlwire.agents.linear.offline import convert_to_timesteps
from rlwire.envs.builtin import BuiltinEnvironmentFactory
from rlwire.glue.errors import OptionError
from rlwire.glue.exact import Chain
from rlwire.glue.loop.episodes import EpisodeLoop
from rlwire.glue.loop.execution import execute
from rlwire.glue.loop.plan import Budget, Plan, PlannedRun
from rlwire.glue.loop.recording import merge_transitions
from rlwire.glue.options import format_options
from rlwire.glue.spaces import Layout
from rlwire.glue.task import FIRST, MID, TERMINATED, TRUNCATED, Task, Transitions
from support.builtin_sessions import get_table_values, open_agent, open_environment

TABLE_TASK = Task(spaces.Discrete(3), spaces.Discrete(2))


def create_dataset(rows):
    """Each row is (state, action, reward, next state, step type)."""
    states, actions, rewards, next_states, step_types = zip(*rows, strict=True)
    return Transitions(
        np.zeros(len(rows), np.int32),
        (np.int32(states),),
        (np.int32(actions),),
        np.float64(rewards),
        (np.int32(next_states),),
        np.uint8(step_types),
    )


def record_dataset(agent_name, environment_name, budget, **environment_options):
    runs = [PlannedRun.from_seed(0, 0)]
    plan = Plan(runs, environment_options=environment_options, budget=budget, record=True)
    factories = BuiltinAgentFactory(agent_name), BuiltinEnvironmentFactory(environment_name)
    events = execute(plan, *factories)
    return merge_transitions([event for event in events if isinstance(event, Transitions)])


def train_offline(agent_name, task, dataset, **options):
    timestep_count = dataset.count_timesteps()
    agent = open_agent(agent_name, replace(task, dataset_timesteps=timestep_count), **options)
    assert not agent.learn_offline(0, dataset)
    return agent


def test_each_episode_gets_a_first_timestep():
    rows = [(0, 0, 1, 1, MID), (1, 1, 2, 2, TERMINATED), (1, 0, 3, 0, TRUNCATED)]
    timesteps = convert_to_timesteps(create_dataset(rows))
    assert timesteps.step_types.tolist() == [FIRST, MID, TERMINATED, FIRST, TRUNCATED]
    assert timesteps.observations[0].tolist() == [0, 1, 2, 1, 0]
    assert timesteps.rewards.tolist() == [0, 1, 2, 0, 3]
    assert timesteps.source_rows.tolist() == [0, 1, 3]


def test_fitted_q_finds_the_optimal_values_of_a_table():
    # No episode follows the optimal path 0 → 1 → 2, and a truncated one must bootstrap.
    rows = [
        (0, 0, 1, 2, TERMINATED),
        (0, 1, 0, 1, TRUNCATED),
        (1, 0, 8, 2, TERMINATED),
        (1, 1, -1, 0, TRUNCATED),
    ]
    agent = train_offline("fitted-q", TABLE_TASK, create_dataset(rows * 20), gamma=0.5)
    np.testing.assert_allclose(get_table_values(agent)[:2], [[1, 4], [8, 1]], atol=0.01)


def test_fitted_q_keeps_a_dataset_larger_than_its_default_memory():
    rows = [(0, 0, 3, 2, TERMINATED)] * 10_000 + [(0, 0, 0, 2, TERMINATED)] * 20_000
    agent = train_offline("fitted-q", TABLE_TASK, create_dataset(rows), gamma=0.5)
    assert get_table_values(agent)[0, 0] == pytest.approx(1, abs=0.001)


def test_fitted_q_refuses_a_memory_smaller_than_the_dataset():
    with pytest.raises(OptionError, match="memory=1024, but the whole dataset needs at least 2002"):
        open_agent("fitted-q", replace(TABLE_TASK, dataset_timesteps=2_000), memory=1_024)


@pytest.mark.slow
def test_fitted_q_solves_acrobot_from_90_episodes_of_sarsa():
    dataset = record_dataset("sarsa", "acrobot", Budget(episodes=90))
    environment = open_environment("acrobot", seeds=(5,))
    agent = train_offline("fitted-q", environment.task, dataset)
    agent.set_learning(False)
    loop = EpisodeLoop(agent, environment, [0], Budget(episodes=30, max_steps=500))
    while len(loop.lanes):
        loop.advance(1.0)
    assert loop.take_rows()["steps"].mean() < 130


def test_batch_ibp_v_equals_batch_ibp_on_the_same_samples():
    options = {"states": 30, "features": 12, "discount": 0.9}
    texts = format_options(options)
    dataset = record_dataset("random", "random-chain", Budget(steps=6_000, max_steps=700), **texts)
    task = open_environment("random-chain", **options).task
    agent = train_offline("ibp-v", task, dataset, mode="batch", precision="double", seeds=(7,))

    observations = np.concatenate([*dataset.observations, *dataset.next_observations])
    features, states = np.unique(observations, axis=0, return_inverse=True)
    sources, targets = np.split(states, 2)
    chain = Chain.from_samples(sources, dataset.rewards, targets, 0.9, len(features))
    *_, expected = batch_ibp(chain, features, seed=7)
    np.testing.assert_allclose(agent.values(0, (features,))[:, 0], expected.values, rtol=1e-8)


def test_batch_ibp_v_refuses_fewer_samples_than_the_dataset():
    task = Task(spaces.Discrete(3), spaces.Discrete(1), dataset_timesteps=101)
    with pytest.raises(OptionError, match="samples=50, but the whole dataset needs at least 100"):
        open_agent("ibp-v", task, mode="batch", samples=50)


def test_action_indices_invert_the_enumeration():
    space = spaces.Dict([("z", spaces.Discrete(3, start=1)), ("a", spaces.Box(-1, 3, (2,)))])
    actions = ActionSet(Layout(space), 5, "agent")
    indices = np.arange(actions.count, dtype=np.int32)
    assert actions.find_indices(actions.to_batch(indices)).tolist() == indices.tolist()


def test_continuous_action_gets_the_nearest_grid_point():
    actions = ActionSet(Layout(spaces.Box(-2, 2, (1,))), 3, "agent")
    assert actions.find_indices((np.float32([[-1.1], [-0.9], [1.2]]),)).tolist() == [0, 1, 2]
