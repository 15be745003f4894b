"""What the learners' default options learn."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rlwire.glue.task import FIRST, MID, TERMINATED, Task
from support import assert_same_rows
from support.builtin_sessions import get_table_values, open_agent, step_agent


class SignTask(gymnasium.Env):
    """One-step episodes that reward the action 1 if the position is negative, and otherwise 0.

    The observation is `origin + unit * position`. A policy that ignores it has a return of 0.5.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, low, high, unit, origin):
        self.observation_space = spaces.Box(float(low), float(high), (1,), np.float64)
        self.unit = unit
        self.origin = origin

    def sample_observation(self):
        self.position = self.np_random.uniform(-1, 1)
        return np.array([self.origin + self.unit * self.position])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_observation(), {}

    def step(self, action):
        reward = float(action == (self.position < 0))
        return self.sample_observation(), reward, True, False, {}


UNBOUNDED_SIGN_TASK = {
    "env_options": {"low": "-inf", "high": "inf", "unit": 1e-3, "origin": 40},
    "runs": 2,
    "in_process": True,
}


def get_episode_matrix(results, column="steps"):
    """Return a column of the episodes, shaped (runs, episodes). No run may have diverged."""
    assert "diverged" not in results.episodes["outcome"]
    return results.episodes[column].reshape(len(results.runs), -1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "max_mean_steps"), [("mountain-car", 180), ("acrobot", 160), ("room", 300)]
)
def test_sarsa_learns_builtin_tasks_without_later_regression(run, env, max_mean_steps):
    results = run("sarsa", env, runs=100, episodes=20)
    steps = get_episode_matrix(results)
    assert steps.mean() <= max_mean_steps
    assert np.mean(get_episode_matrix(results, "outcome")[:, -5:] == "terminated") >= 0.98
    long_run_steps = get_episode_matrix(run("sarsa", env, runs=10, episodes=500))
    assert long_run_steps[:, -100:].mean() < 1.05 * steps[:, -5:].mean()


@pytest.mark.slow
@pytest.mark.parametrize("basis", ["rbf", "pvf", "polynomial", "tiles"])
@pytest.mark.parametrize(
    ("env", "max_mean_steps"), [("mountain-car", 250), ("acrobot", 220), ("room", 100)]
)
def test_each_basis_learns_with_default_options(run, basis, env, max_mean_steps):
    results = run("sarsa", env, agent_options={"basis": basis}, runs=20, episodes=20)
    assert get_episode_matrix(results)[:, -5:].mean() < max_mean_steps


@pytest.mark.slow
@pytest.mark.parametrize("basis", ["fourier", "rbf", "polynomial", "pvf"])
@pytest.mark.parametrize("env", ["mountain-car", "acrobot", "room"])
def test_rows_match_over_grpc_and_with_effective_options(run, shared, basis, env):
    flags = {"runs": 3, "episodes": 3, "max_steps": 400}
    expected = run("sarsa", env, agent_options={"basis": basis}, **flags)
    effective = expected.configs[0].agent.options
    assert None not in [effective[name] for name in ("alpha", "lambda", "gamma", "epsilon")]
    assert_same_rows(expected, run("sarsa", env, agent_options=effective, lanes=2, **flags))
    addresses = (shared("agent", "sarsa"), shared("env", env))
    assert_same_rows(expected, run(*addresses, agent_options={"basis": basis}, **flags))


def test_sarsa_approaches_optimal_policy_on_mountain_car(run):
    results = run("sarsa", "mountain-car", runs=50, episodes=60)
    assert get_episode_matrix(results)[:, 50:].mean() <= 125


def test_stalled_runs_recover(run):
    """With only cosines and epsilon=0, over a third of these runs would never terminate again."""
    results = run("sarsa", "room", agent_options={"order": 5}, runs=40, episodes=20)
    assert (get_episode_matrix(results, "outcome")[:, -5:] == "terminated").all()


@pytest.mark.parametrize("name", ["sarsa", "ibp-v"])
def test_declared_reward_range_does_not_change_defaults(name):
    task_spaces = (spaces.Box(0, 1, (2,)), spaces.Discrete(2))
    with_range = open_agent(name, Task(*task_spaces, min_reward=-1, max_reward=-1))
    assert with_range.options == open_agent(name, Task(*task_spaces)).options


@pytest.mark.parametrize(
    ("first_reward", "second_reward", "gamma"), [(-2, -3, 1), (-2, -5, 0.99), (2, 2, 0.99)]
)
def test_adaptive_gamma_is_one_only_for_similar_costs(first_reward, second_reward, gamma):
    task = Task(spaces.Discrete(2), spaces.Discrete(1))
    agent = open_agent("sarsa", task, alpha=1, optimism=0, **{"lambda": 0})
    step_agent(agent, FIRST, 0, 0)
    step_agent(agent, MID, first_reward, 1)
    step_agent(agent, MID, second_reward, 0)
    assert get_table_values(agent)[1] == pytest.approx(second_reward + gamma * first_reward)


@pytest.fixture
def optimistic_agent():
    task = Task(spaces.Discrete(3), spaces.Discrete(1), discount=0.5)
    agent = open_agent("sarsa", task, alpha=0.5, optimism=2, **{"lambda": 0})
    step_agent(agent, FIRST, 0, 0)
    step_agent(agent, MID, 1, 1)
    step_agent(agent, TERMINATED, -1, 1)
    return agent


def test_optimism_raises_all_values_by_max_reward(optimistic_agent):
    # All values start at 2. State 0 moves halfway to 1 + ½ × 2, and state 1 halfway to −1.
    assert get_table_values(optimistic_agent)[:, 0].tolist() == [2, 0.5, 2]


def test_saved_state_includes_optimism_offset(optimistic_agent):
    greedy_agent = open_agent("sarsa", optimistic_agent.task, epsilon=0)
    greedy_agent.set_state(0, optimistic_agent.get_state(0))
    assert get_table_values(greedy_agent)[:, 0].tolist() == [2, 0.5, 2]


@pytest.mark.slow
def test_overly_wide_bounds_become_adaptive(run):
    env_options = {"low": -1_000, "high": 1_000, "unit": 1, "origin": 0}
    results = run(
        "sarsa", SignTask, env_options=env_options, runs=3, episodes=1_200, in_process=True
    )
    assert get_episode_matrix(results, "return")[:, -100:].mean() > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(
    ("low", "high", "unit", "origin", "basis"),
    [
        ("-inf", "inf", 1e-4, 0, "fourier"),
        ("-inf", "inf", 1e5, -3e7, "rbf"),
        (-3.4e38, 3.4e38, 1, 0, "tiles"),
        (0, "inf", 1, 500, "polynomial"),
        (-1e6, 1e6, 1, 0, "fourier"),
        ("-inf", "inf", 1e-4, 7, "pvf"),
    ],
)
def test_unbounded_axis_is_learned_in_any_units(run, low, high, unit, origin, basis):
    env_options = {"low": low, "high": high, "unit": unit, "origin": origin}
    flags = {"agent_options": {"basis": basis}, "env_options": env_options}
    results = run("sarsa", SignTask, runs=3, episodes=600, in_process=True, **flags)
    assert get_episode_matrix(results, "return")[:, -100:].mean() > 0.85
    assert results.configs[0].agent.options.get("bounds", ["adaptive"]) == ["adaptive"]


@pytest.mark.slow
def test_constant_axis_does_not_prevent_learning(run):
    def make_padded_env():
        space = spaces.Box(np.array([-1.0, 5]), np.array([1.0, 5]), dtype=np.float64)
        env = SignTask(-1, 1, 1, 0)
        return gymnasium.wrappers.TransformObservation(env, lambda x: np.append(x, 5), space)

    results = run("sarsa", make_padded_env, runs=3, episodes=600, in_process=True)
    assert get_episode_matrix(results, "return")[:, -100:].mean() > 0.85


@pytest.mark.slow
def test_evaluation_does_not_change_adaptive_scale(run):
    flags = {"episodes": 400, "save_agents": True, **UNBOUNDED_SIGN_TASK}
    evaluated = run("sarsa", SignTask, evaluate_every=90, **flags)
    assert evaluated.state(1) == run("sarsa", SignTask, **flags).state(1)


@pytest.mark.slow
def test_saved_agent_keeps_adaptive_scale(run):
    directory = run("sarsa", SignTask, episodes=400, save_agents=True, **UNBOUNDED_SIGN_TASK).folder
    flags = {"load": directory, "evaluate_only": True, "evaluate": 100, **UNBOUNDED_SIGN_TASK}
    assert run("sarsa", SignTask, **flags).evaluation["return"].mean() > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "runs", "episodes", "scored_episodes", "min_return"),
    [
        ("CartPole-v1", 2, 200, 20, 400),
        ("Acrobot-v1", 2, 40, 20, -250),  # A random policy gets −499.
        ("FrozenLake-v1", 3, 600, 200, 0.4),  # A random policy gets 0.014.
    ],
)
def test_sarsa_learns_gymnasium_tasks(run, name, runs, episodes, scored_episodes, min_return):
    results = run("sarsa", f"gym:{name}", runs=runs, episodes=episodes)
    assert get_episode_matrix(results, "return")[:, -scored_episodes:].mean() > min_return


@pytest.mark.slow
def test_sarsa_runs_on_classic_control_and_toy_text_tasks(run):
    packages = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text")
    specs = gymnasium.registry.values()
    names = [spec.id for spec in specs if str(spec.entry_point).startswith(packages)]
    assert len(names) >= 10
    for name in names:
        results = run("sarsa", f"gym:{name}", runs=1, steps=300)
        assert results.episodes["steps"].sum() == 300, name
