"""The `random-chain` environment."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlwire.glue.errors import LimitError, OptionError
from rlwire.glue.task import MID
from rlwire.glue.validation.checks import check_model
from support.builtin_sessions import open_environment


def open_chain(seeds=(0,), **options):
    return open_environment("random-chain", seeds, **options)


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 3), st.integers(0, 99))
def test_each_row_is_distribution_over_distinct_states(states, branching, actions, seed):
    branching = min(branching, states)
    env = open_chain([seed], states=states, branching=branching, actions=actions)
    model = env.model(0)
    check_model(model, env.task, "the chain")
    assert all(len(set(row)) == branching for row in model.successors.reshape(-1, branching))
    np.testing.assert_allclose(model.probabilities.reshape(-1, branching).sum(1), 1)


def test_model_has_documented_distributions():
    model = open_chain(states=5000, features=50).model(0)
    assert abs(model.rewards.mean()) < 0.05
    assert abs(model.rewards.std() - 1) < 0.05
    assert model.observations[0].mean() == pytest.approx(0.2, abs=0.005)
    # An interval between four uniform cut points is Beta(1, 4), and in-degrees are Poisson(5).
    assert model.probabilities.var() == pytest.approx(4 / 150, rel=0.05)
    assert np.bincount(model.successors).var() == pytest.approx(5, rel=0.1)


@pytest.mark.parametrize("features", [0, 75])
def test_steps_follow_model(features):
    lane_count = 400
    options = {"states": 6, "branching": 3, "actions": 2, "features": features, "chain_seed": 4}
    env = open_chain(range(lane_count), **options)
    model = env.model(7)
    lanes = np.arange(lane_count, dtype=np.int32)
    rng = np.random.default_rng(0)
    transition_counts = np.zeros((12, 6))
    env.step(lanes, np.ones(lane_count, np.uint8), (np.zeros_like(lanes),))
    for _ in range(200):
        actions = rng.integers(2, size=lane_count, dtype=np.int32)
        rows = env.states * 2 + actions
        timestep = env.step(lanes, np.zeros(lane_count, np.uint8), (actions,))
        assert (timestep.step_types == MID).all()
        assert (timestep.rewards == model.rewards[rows]).all()
        assert (timestep.observations[0] == model.observations[0][env.states]).all()
        np.add.at(transition_counts, (rows, env.states), 1)
    expected = np.zeros((12, 6))
    expected[np.repeat(np.arange(12), 3), model.successors] = model.probabilities
    expected *= transition_counts.sum(1, keepdims=True)
    assert (np.abs(transition_counts - expected) <= 4 * np.sqrt(expected)).all()


def test_dynamics_seed_selects_chain():
    env = open_chain([1, 2, 3], dynamics_seeds=[7, 8, 7])
    assert env.task.own_dynamics
    assert (env.model(0).rewards == env.model(2).rewards).all()
    assert (env.model(0).successors != env.model(1).successors).any()


def test_chain_seed_selects_one_chain_for_all_lanes():
    env = open_chain([1, 2], chain_seed=7, features=9, discount=0.5)
    assert not env.task.own_dynamics
    assert (env.model(1).successors == open_chain(dynamics_seeds=[7]).model(0).successors).all()


def test_default_budget_ends_continuing_task(run):
    assert run("random", "random-chain", runs=1).episodes["steps"].tolist() == [25_000]


def test_episode_budget_ends_continuing_task(run):
    assert run("random", "random-chain", runs=1, episodes=2).episodes["steps"].sum() == 2_000


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"states": 8, "branching": 9}, OptionError, "branching=9 needs"),
        ({"states": 10**6, "features": 10**6}, LimitError, "fewer states"),
        ({"seeds": range(1000), "states": 10**6}, LimitError, "fewer lanes"),
    ],
)
def test_invalid_or_oversized_chain_is_rejected(options, error_type, message):
    with pytest.raises(error_type, match=message):
        open_chain(**options)
