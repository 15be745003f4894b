"""rlwire run --agent sarsa --env examples/python/thermostat.py:Thermostat -E target=19"""

import gymnasium
import numpy as np
from gymnasium import spaces


class Thermostat(gymnasium.Env):
    """Keep a room at its target temperature for one day, in steps of 15 minutes."""

    metadata = {"discount": 0.9}

    def __init__(self, target: float = 21.0, outside: float = 5.0):
        self.target = target
        self.outside = outside
        self.observation_space = spaces.Box(0.0, 40.0, (1,), np.float64)
        self.action_space = spaces.Discrete(2)  # 0 turns the heater off, and 1 turns it on.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature = self.np_random.uniform(10, 25)
        self.step_count = 0
        return np.array([self.temperature]), {}

    def step(self, action):
        change = 1.5 * action - 0.05 * (self.temperature - self.outside)
        self.temperature = np.clip(self.temperature + self.np_random.normal(change, 0.1), 0, 40)
        self.step_count += 1
        reward = -abs(self.temperature - self.target)
        # The end of the day is a time limit, not a terminal state, so it truncates the episode.
        return np.array([self.temperature]), reward, False, self.step_count == 96, {}
