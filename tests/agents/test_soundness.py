"""With no options, control learners find the best expected return, and find sparse rewards."""

import numpy as np
import pytest
from gymnasium import spaces

from rlwire.agents.fitted.clipping import has_predictable_rewards
from rlwire.agents.fitted.memory import NO_ACTION, ReplayRows
from rlwire.glue.task import FIRST, MID, TERMINATED, Task
from support.builtin_sessions import SessionPair, get_table_values, open_agent, step_agent

LEARNERS = ["sarsa", "fitted-q"]
# The rewards of actions 0 and 1, given whether an event of probability 0.05 occurs. 1 is better.
BANDITS = {
    "rare loss": lambda is_rare: (-1, -10 * is_rare),
    "rare gain": lambda is_rare: (1, 100 * is_rare),
    "all negative": lambda is_rare: (-100, -101 + 100 * is_rare),
    "hidden loss": lambda is_rare: (1 - 100 * is_rare, -1),
}


class Bandit:
    """One choice, whose reward arrives after `delay` more steps. An observation may be noise."""

    action_count = 2

    def __init__(self, name, scale=1, is_continuous=False, delay=0):
        self.rng = np.random.default_rng(0)
        self.get_rewards = BANDITS[name]
        self.scale = scale
        self.is_continuous = is_continuous
        self.delay = delay
        self.space = spaces.Box(0, 1, (2,), float) if is_continuous else spaces.Discrete(1)

    def observe(self, signal):
        return [self.rng.random(), signal] if self.is_continuous else 0

    def reset(self):
        self.reward = None
        return self.observe(0)

    def step(self, action):
        if self.reward is None:
            self.reward = self.scale * self.get_rewards(self.rng.random() < 0.05)[action]
            if self.delay:  # The observation announces the reward.
                return self.observe(0.5 + self.reward / 200), 0, False
        return self.observe(0), self.reward, True


class Descent:
    """Only one of 2¹² action sequences is rewarded, and all its steps cost."""

    action_count = 2
    depth = 12
    space = spaces.Box(-np.inf, np.inf, (depth, depth))

    def __init__(self, scale):
        self.scale = scale
        self.advancing_actions = np.random.default_rng(0).integers(2, size=self.space.shape)

    def observe(self):
        observation = np.zeros(self.space.shape, np.float32)
        observation[self.row % self.depth, self.column % self.depth] = 1
        return observation

    def reset(self):
        self.row = self.column = 0
        return self.observe()

    def step(self, action):
        advances = action == self.advancing_actions[self.row, self.column]
        self.row += 1
        self.column += advances
        reward = (self.column == self.depth) - 0.001 * advances
        return self.observe(), self.scale * reward, self.row == self.depth


class Parity:
    """The rewarded action is the exclusive or of two of 20 bits."""

    action_count = 2
    space = spaces.Box(0, 1, (20,))

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def reset(self):
        self.bits = self.rng.integers(2, size=20).astype(np.float32)
        return self.bits

    def step(self, action):
        return self.bits, float(action == (self.bits[3] != self.bits[17])), True


def run_episode(agent, env):
    action = step_agent(agent, FIRST, 0, env.reset())
    episode_return = 0
    terminated = False
    while not terminated:
        observation, reward, terminated = env.step(action)
        episode_return += reward
        action = step_agent(agent, TERMINATED if terminated else MID, reward, observation)
    return episode_return


def train_agent(name, env, episode_count):
    agent = open_agent(name, Task(env.space, spaces.Discrete(env.action_count)))
    for _ in range(episode_count):
        run_episode(agent, env)
    agent.set_learning(False)
    return agent


def get_mean_action(agent, env):
    return np.mean([step_agent(agent, FIRST, 0, env.reset()) for _ in range(50)])


@pytest.mark.parametrize("name", [*LEARNERS, "expected-sarsa", "q-learning"])
@pytest.mark.parametrize(
    ("bandit", "scale"),
    [("rare loss", 1), ("rare gain", 1_000), ("all negative", 1), ("hidden loss", 0.001)],
)
def test_table_prefers_higher_expected_reward(name, bandit, scale):
    env = Bandit(bandit, scale)
    assert get_mean_action(train_agent(name, env, 2_000), env) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize(("bandit", "delay"), [("rare gain", 0), ("hidden loss", 1)])
def test_dense_basis_prefers_higher_expected_reward(name, bandit, delay):
    env = Bandit(bandit, is_continuous=True, delay=delay)
    assert get_mean_action(train_agent(name, env, 4_000), env) > 0.8


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize("scale", [0.001, 1_000])
def test_exploration_finds_sparse_reward(name, scale):
    env = Descent(scale)
    assert run_episode(train_agent(name, env, 800), env) == pytest.approx(0.988 * scale)


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_features_that_matter_only_together_are_learned(name):
    env = Parity()
    agent = train_agent(name, env, 5_000)
    assert np.mean([run_episode(agent, env) for _ in range(100)]) > 0.9


@pytest.mark.slow
def test_fitted_q_leaves_state_in_which_doing_nothing_is_free(run):
    flags = {"runs": 1, "steps": 15_000, "evaluate": 2, "in_process": True}
    results = run("fitted-q", "gym:MountainCarContinuous-v0", **flags)
    assert results.evaluation["return"].mean() > 80


def test_fitted_q_uses_discount_of_task():
    pair = SessionPair("fitted-q", {}, "random-chain", {"states": 10, "discount": 0.9})
    assert pair.agent.options["gamma"] == "0.9"
    agent = open_agent("fitted-q", Task(spaces.Discrete(1), spaces.Discrete(1), discount=0.5))
    for step in range(1_000):
        step_agent(agent, MID if step else FIRST, 1, 0)
    assert get_table_values(agent).item() == pytest.approx(2, abs=0.01)


def test_table_step_size_decreases_with_visits():
    agent = open_agent("sarsa", Task(spaces.Discrete(1), spaces.Discrete(1)))
    for reward in (8, -4):
        step_agent(agent, FIRST, 0, 0)
        step_agent(agent, TERMINATED, reward, 0)
    # L = 1, so the step sizes are 0.5 and 0.5 × 3 / 4.
    assert get_table_values(agent).item() == pytest.approx(4 + 0.375 * (-4 - 4))


def test_counts_change_nothing_while_rewards_are_constant():
    pairs = [
        SessionPair("sarsa", {"visit_counts": flag}, "mountain-car", {}) for flag in (True, False)
    ]
    for pair in pairs:
        pair.run_steps(2_000)
    np.testing.assert_array_equal(*(pair.agent.weights(0) for pair in pairs))


@pytest.mark.parametrize(
    ("step_noise", "terminal_noise", "expected"), [(0, 0, True), (30, 0, False), (0, 30, False)]
)
def test_errors_are_clipped_only_without_reward_noise(step_noise, terminal_noise, expected):
    rng = np.random.default_rng(0)
    angles = np.arange(2_000) / 10
    terminal = np.arange(2_000) % 20 == 19
    noise = np.where(terminal, terminal_noise, step_noise) * rng.normal(size=2_000)
    rows = ReplayRows(
        actions=np.append(np.where(terminal, NO_ACTION, 0)[:-1], NO_ACTION),
        rewards=np.sin(angles) + noise,
        terminal=terminal,
        masks=np.ones((2_000, 1)),
        blocks=np.zeros((2_000, 1), int),
        features=np.stack([np.sin(angles), np.cos(angles)], axis=1)[:, None],
    )
    assert has_predictable_rewards(rows) == expected
