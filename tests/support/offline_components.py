"""Components for the tests of offline learning and transfer."""

import zlib

import gymnasium
import numpy as np
from gymnasium import spaces

from rlwire.glue.errors import Diverged


class DatasetLogger:
    """Logs a checksum of each column of its dataset, and acts by the dataset's first action."""

    def __init__(self, log, run, diverging_run: int = -1):
        self.log = log
        self.diverges = run == diverging_run
        self.action = 0
        self.call_count = 0

    def learn_offline(self, dataset):
        if self.diverges:
            raise Diverged
        self.call_count += 1
        self.log("calls", self.call_count)
        for name, column in dataset.items():
            self.log(f"crc/{name}", compute_checksum(column))
        self.action = dataset["action"][0]
        dataset["reward"][:] = 0  # No other run may see this.

    def start(self, observation):
        return self.action

    def step(self, reward, observation):
        return self.action

    def end(self, reward):
        pass

    def set_learning(self, learning):
        pass


class CompositeEnv(gymnasium.Env):
    """Episodes of three steps in nested spaces, with images and values that start above 0."""

    observation_space = spaces.Dict(
        cell=spaces.Discrete(3, start=4),
        image=spaces.Box(0, 255, (40, 40, 3), np.uint8),
        pair=spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3])]),
    )
    action_space = spaces.Discrete(2, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.step_count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.step_count += 1
        return self.observation_space.sample(), float(action), self.step_count == 3, False, {}


class TargetBandit(gymnasium.Env):
    """One step, whose reward is `scale` for the action `target` and 0 for the others."""

    observation_space = spaces.Discrete(1)

    def __init__(self, target: int = 0, scale: float = 1.0, arms: int = 3):
        self.action_space = spaces.Discrete(arms)
        self.target = target
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.scale * (action == self.target), True, False, {}


class FixedArm:
    """Always takes `arm`, or the arm of the agent that it loaded."""

    def __init__(self, arm: int = 0):
        self.arm = arm

    def start(self, observation):
        return self.arm

    def step(self, reward, observation):
        return self.arm

    def end(self, reward):
        pass

    def set_learning(self, learning):
        pass

    def get_state(self):
        return bytes([self.arm])

    def set_state(self, state):
        (self.arm,) = state


def compute_checksum(column):
    return zlib.crc32(np.ascontiguousarray(column).tobytes())


def get_spec(name):
    return f"{__file__}:{name}"
