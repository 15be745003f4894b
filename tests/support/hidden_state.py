"""Environments whose state is outside the attributes of the base environment."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium as gym
from gymnasium import spaces

LEVEL_SCALE = 1_000  # A return is `level * LEVEL_SCALE` plus the counters of the wrappers.


class LevelEnv(gym.Env):
    """Draws a level at each reset, and pays for it on the episode's last step."""

    observation_space = spaces.Discrete(8)
    action_space = spaces.Discrete(2)

    def __init__(self, episode_length, kill_marker):
        self.episode_length = episode_length
        self.kill_marker = kill_marker
        self.episode_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.draw_level(seed)
        self.step_count = 0
        self.episode_count += 1
        if self.episode_count == 6 and self.kill_marker and Path(self.kill_marker).exists():
            Path(self.kill_marker).unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return 0, {}

    def draw_level(self, seed):
        return int(self.np_random.integers(2**31))

    def step(self, action):
        self.step_count += 1
        terminated = self.step_count == self.episode_length
        return self.step_count, float(terminated * self.level * LEVEL_SCALE), terminated, False, {}


class CLibraryLevelEnv(LevelEnv):
    """Draws its levels from the generator of the C library."""

    def draw_level(self, seed):
        library = ctypes.CDLL(None)
        if seed is not None:
            library.srand(ctypes.c_uint(seed % 2**32))
        return library.rand()


class CounterWrapper(gym.RewardWrapper):
    """Adds the number of steps so far, modulo 7, to each reward."""

    count = 0

    def increment_count(self):
        self.count += 1
        return self.count

    def reward(self, reward):
        return reward + self.increment_count() % 7


class LockedCounterWrapper(CounterWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.lock = threading.Lock()


class SubprocessCounterWrapper(CounterWrapper):
    SCRIPT = "import sys\nfor count, _ in enumerate(sys.stdin, 1): print(count, flush=True)"

    def __init__(self, env):
        super().__init__(env)
        self.process = subprocess.Popen(
            [sys.executable, "-S", "-c", self.SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def increment_count(self):
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        return int(self.process.stdout.readline())

    def close(self):
        self.process.communicate()
        super().close()


def wrap_in_closure(env):
    count = 0

    def add_count(reward):
        nonlocal count
        count += 1
        return reward + count % 7

    return gym.wrappers.TransformReward(env, add_count)


WRAPPERS = {
    "wrapper": CounterWrapper,
    "closure": wrap_in_closure,
    "lock": LockedCounterWrapper,
    "subprocess": SubprocessCounterWrapper,
}
STATE_KINDS = (*WRAPPERS, "c_library")


def make_env(kinds: str = "wrapper", episode_length: int = 1, kill_marker: str = ""):
    """Build an environment with the `kinds` of state, which are separated by "+".

    If the file `kill_marker` exists at the sixth reset, the process deletes it and kills itself.
    """
    names = kinds.split("+")
    env = (CLibraryLevelEnv if "c_library" in names else LevelEnv)(episode_length, kill_marker)
    for name in names:
        if name in WRAPPERS:
            env = WRAPPERS[name](env)
    return env
