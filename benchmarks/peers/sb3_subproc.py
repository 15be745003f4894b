"""PPO on a `SubprocVecEnv` of simulators that sleep 5 ms a step.

usage: sb3_subproc.py COPIES ROLLOUT_STEPS TIMES_DIRECTORY
"""

import functools
import os
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


class SleepingCartPole(gymnasium.Wrapper):
    """Writes the seconds that one rollout and its update take to a file in `times_directory`."""

    def __init__(self, rollout_steps: int, times_directory: str) -> None:
        super().__init__(gymnasium.wrappers.TimeLimit(CartPoleEnv(), 500))
        self.rollout_steps = rollout_steps
        self.times_directory = times_directory
        self.step_count = 0
        self.start_time = 0.0

    def step(self, action: Any) -> Any:
        if self.step_count == 0:
            self.start_time = time.perf_counter()
        elif self.step_count == self.rollout_steps:
            seconds = time.perf_counter() - self.start_time
            Path(self.times_directory, str(os.getpid())).write_text(str(seconds))
        self.step_count += 1
        time.sleep(0.005)
        return super().step(action)


if __name__ == "__main__":
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import SubprocVecEnv

    copy_count, rollout_steps = map(int, sys.argv[1:3])
    create_env = functools.partial(SleepingCartPole, rollout_steps, sys.argv[3])
    envs = SubprocVecEnv([create_env] * copy_count)
    PPO("MlpPolicy", envs, n_steps=rollout_steps, seed=0).learn(2 * rollout_steps * copy_count)
    envs.close()
