"""Environments for the tests of the Gymnasium clients. Servers load this file by its path."""

import os
import socket

import gymnasium
import numpy as np
from gymnasium import spaces

RICH_INFO_ENV_SPEC = f"{__file__}:RichInfoEnv"


class RichInfoEnv(gymnasium.Env):
    """Has integer Dict keys, nested info, reset options, and an end with both flags set.

    If `barrier_port` is set, each step connects to it on loopback and waits for the peer to close.
    """

    observation_space = spaces.Dict({7: spaces.Discrete(9), 10: spaces.Box(0, 1, (), bool)})
    action_space = spaces.Discrete(2)

    def __init__(self, barrier_port: int = 0):
        self.barrier_port = barrier_port

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = (options or {}).get("position", 0)
        return {7: self.position, 10: np.array(True)}, {"options": repr(options)}

    def step(self, action):
        self.position += 1
        info = {"name": "x", "pair": (1, 2.5), "inner": {"identity": np.eye(2, dtype="f4")}}
        if self.barrier_port:
            with socket.create_connection(("127.0.0.1", self.barrier_port)) as connection:
                connection.recv(1)
            info["pid"] = os.getpid()
        info["count"] = np.int8(3)
        is_last = self.position == 3
        return {7: self.position, 10: np.array(False)}, 1.0, is_last, is_last, info


class ReusedInfoArrayEnv(gymnasium.Env):
    """Episodes have two steps. The info holds an array that `reset` overwrites."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.step_count = np.zeros(1)

    def reset(self, *, seed=None, options=None):
        self.step_count[0] = 0
        return 0, {"step_count": self.step_count}

    def step(self, action):
        self.step_count += 1
        return 0, 0.0, bool(self.step_count[0] == 2), False, {"step_count": self.step_count}
