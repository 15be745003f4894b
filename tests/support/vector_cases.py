"""Training scripts that take `envs`, and environments for them."""

import itertools
import os
from dataclasses import replace

import gymnasium
import numpy as np
from gymnasium import spaces

from rlwire.envs.gymnasium.factory import GymEnvironmentFactory
from rlwire.glue.errors import PeerLostError


class RandomLengths(gymnasium.Env):
    """Episodes of 2 to 6 steps. A count of earlier episodes persists, and scales the reward."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(3)

    def __init__(self):
        self.episode_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_count += 1
        self.remaining_steps = self.np_random.integers(2, 7)
        return self.np_random.normal(size=2), {"episode_count": self.episode_count}

    def step(self, action):
        self.remaining_steps -= 1
        is_last = bool(self.remaining_steps == 0)
        terminated = is_last and self.np_random.random() < 0.5
        reward = float(action * self.episode_count)
        return self.np_random.normal(size=2), reward, terminated, is_last, {"reward": reward}


class ProcessIds(RandomLengths):
    """Each episode has one step, whose reward is the id of its process."""

    def step(self, action):
        return np.zeros(2), float(os.getpid()), True, False, {}


class DisconnectingFactory(GymEnvironmentFactory):
    """A batched environment that is not repeatable, and loses its `failing_call`th `step`."""

    def __init__(self, env_class, failing_call):
        super().__init__(f"test:{env_class.__name__}", env_class)
        self.is_failing = (number == failing_call for number in itertools.count(1))

    def describe(self):
        return replace(super().describe(), repeatable=False, isolated=False)

    def open(self, *arguments):
        session = super().open(*arguments)
        step = session.step

        def step_or_disconnect(*step_arguments):
            if next(self.is_failing):
                raise PeerLostError("it disconnected.")
            return step(*step_arguments)

        session.step = step_or_disconnect
        return session

    open_separate = open


def act_forever(envs):
    envs.reset()
    while True:
        envs.step(np.arange(envs.num_envs))


def train_resumably(envs, rng, log, set_policy, register_state, allow_snapshot):
    """Its actions depend on all earlier results, and on both of its generators."""
    state = register_state({"total": 0.0})
    set_policy(lambda observation: int(observation[0] > 0) + 1)
    observations, _ = envs.reset()
    while True:
        allow_snapshot()
        for _ in range(3):
            offsets = (observations[:, 0] > rng.normal()) + int(state["total"])
            observations, rewards, *_ = envs.step((envs.action_space.sample() + offsets) % 3)
            state["total"] += rewards.sum()
            log("total", state["total"])
