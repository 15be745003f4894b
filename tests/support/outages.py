"""Components for the tests of disconnections and of overlap."""

import os
import threading
import time
from pathlib import Path

import gymnasium as gym
from gymnasium import spaces


class Corridor(gym.Env):
    """Five steps with a reward of -1. Each takes `delay` seconds."""

    observation_space = spaces.Discrete(6)
    action_space = spaces.Discrete(2)

    def __init__(self, delay=0.0):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return 0, {}

    def step(self, action):
        time.sleep(self.delay)
        self.position += 1
        return self.position, -1.0, self.position == 5, False, {}


class Rig(Corridor):
    """Hardware: it cannot be pickled, and is not repeatable."""

    repeatable = False

    def __init__(self, delay=0.0):
        super().__init__(delay)
        self.connection = threading.Lock()


class CountedCorridor(Corridor):
    """Has a file in `directory` while it is open, and logs how many instances are."""

    def __init__(self, directory, delay=0.0):
        super().__init__(delay)
        self.path = Path(directory, str(os.getpid()))
        self.path.touch()

    def step(self, action):
        *transition, _ = super().step(action)
        return *transition, {"instances": len(os.listdir(self.path.parent))}

    def close(self):
        self.path.unlink()


class CountedRig(CountedCorridor):
    repeatable = False


class CountingAgent:
    """Its whole state is the number of rewards that it has received."""

    def __init__(self):
        self.count = 0

    def start(self, observation):
        return 0

    def step(self, reward, observation):
        self.count += 1
        return 0

    def end(self, reward):
        self.count += 1

    def set_learning(self, learning):
        pass

    def get_state(self):
        return str(self.count).encode()

    def set_state(self, state):
        self.count = int(state)


class UnpicklableCountingAgent(CountingAgent):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()
