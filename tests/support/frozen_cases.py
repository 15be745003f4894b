"""Agents and environments for the tests of saved agents."""

import random

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

PATH = __file__


class Walk(gymnasium.Env):
    """Observations far from zero, so that a policy is wrong unless they are normalized."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._observe(), {}

    def step(self, action):
        reward = float(action == (self.observation[0] > 50))
        self.step_count += 1
        return self._observe(), reward, self.step_count == 10, False, {}

    def _observe(self):
        self.observation = np.float32(self.np_random.normal([50, -3], [10, 0.1]))
        return self.observation


def make_normalized_walk():
    """The wrappers of a typical training script, with a tighter clip."""
    env = wrappers.NormalizeObservation(Walk())
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -1.5, 1.5), env.observation_space)
    return wrappers.NormalizeReward(env)


def make_squashed_walk():
    env = wrappers.NormalizeObservation(Walk())
    return wrappers.TransformObservation(env, np.tanh, env.observation_space)


class Arm(gymnasium.Env):
    """Nested spaces, with an integer key and discrete values that do not start at 0."""

    observation_space = spaces.Dict(
        {"joints": spaces.Dict({7: spaces.Box(-1, 1, (2,))}), "mode": spaces.Discrete(2, start=3)}
    )
    action_space = spaces.Tuple([spaces.Discrete(2, start=5), spaces.Box(-1, 1, (1,))])

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action[0] + action[1][0]), True, False, {}


class Counter:
    """Counts its training steps. Its values are that count and the observation's numbers."""

    def __init__(self, rng, is_stochastic=False):
        self.rng = rng
        self.is_stochastic = is_stochastic
        self.step_count = 0
        self.learning = True

    def start(self, observation):
        if self.is_stochastic:
            return int(self.rng.integers(2)) ^ random.getrandbits(1)
        return int(observation[0] > 0)

    def step(self, reward, observation):
        self.end(reward)
        return self.start(observation)

    def end(self, reward):
        self.step_count += self.learning

    def values(self, observation):
        return [self.step_count, *observation]

    def set_learning(self, learning):
        self.learning = learning

    def get_state(self):
        return str(self.step_count).encode()

    def set_state(self, state):
        self.step_count = int(state)


class BestInRun2(Counter):
    """Earns a return of 10 in run 2 on `Walk`, of 0 in run 0, and about 5 in the others."""

    def __init__(self, rng, run, evaluation_run=2):
        super().__init__(rng)
        self.run = run
        self.evaluation_run = evaluation_run

    def start(self, observation):
        best_action = int(observation[0] > 50)
        if self.run == (2 if self.learning else self.evaluation_run):
            return best_action
        return 1 - best_action if self.run == 0 else 0
