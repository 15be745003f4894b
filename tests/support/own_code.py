"""Components written as users write them, and helpers that run them in this process.

Servers load this file by its path.
"""

import json

import gymnasium
import numpy as np
from gymnasium import spaces


def get_example_spec(name):
    """Return the spec of a class in this file."""
    return f"{__file__}:{name}"


class Corridor(gymnasium.Env):
    """Gives a reward of 1 for each of `length` steps. The observation is a reused array.

    `ending` is "terminated", "truncated" or "both". `noisy` adds 0 to 3 steps at random.
    """

    observation_space = spaces.Box(0, 1000, (1,), np.float64)
    action_space = spaces.Discrete(2, start=5)
    buffer = np.zeros(1)  # Shared by all lanes.

    def __init__(self, length: int = 3, ending="terminated", fail_at=None, noisy=False):
        self.length = length
        self.ending = ending
        self.fail_at = fail_at
        self.noisy = noisy

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        extra_length = int(self.np_random.integers(4))
        self.goal = self.length + extra_length if self.noisy else self.length
        return self.get_observation(), {"goal": self.goal}

    def step(self, action):
        assert action in self.action_space
        self.position += 1
        if self.position == self.fail_at:
            raise RuntimeError("the position equals fail_at")
        is_last = self.position == self.goal
        terminated = is_last and self.ending != "truncated"
        truncated = is_last and self.ending != "terminated"
        info = {"odd": True, "text": "not a metric"} if self.position % 2 else {}
        return self.get_observation(), 1, terminated, truncated, info

    def get_observation(self):
        self.buffer[0] = self.position
        return self.buffer

    def message(self, text):
        return f"{text} at {self.position}"


class RecordingAgent:
    """Records each call without copying its observation. A message returns the record as JSON."""

    def __init__(self, action_space, note: str = "", lambda_=0.5):
        self.action = action_space.start
        self.note = note
        self.decay = lambda_
        self.calls = []

    def start(self, observation):
        self.calls.append(["start", observation])
        return self.action

    def step(self, reward, observation):
        self.calls.append(["step", reward, observation])
        return self.action

    def end(self, reward):
        self.calls.append(["end", reward])

    def message(self, text):
        response = [self.note, self.decay] if text == "options" else self.calls
        return json.dumps(response, default=lambda array: array.item())


class RandomActionAgent:
    """Samples each action from the action space, and supports evaluation."""

    def __init__(self, action_space, fail_on: int = 0):
        self.action_space = action_space
        self.fail_on = fail_on
        self.step_count = 0

    def start(self, observation):
        return self.action_space.sample()

    def step(self, reward, observation):
        self.step_count += 1
        if self.step_count == self.fail_on:
            raise KeyError("no such weight")
        return self.action_space.sample()

    def end(self, reward):
        pass

    def set_learning(self, learning):
        pass
