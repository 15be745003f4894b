"""Small agents and environments, each of which reproduces one kind of fault."""

import json
import os
import random
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class OneStepEnv(gym.Env):
    """Episodes of one step. Subclasses override `compute_reward`."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)
    episode_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_count += 1
        return 0, {}

    def step(self, action):
        return 0, float(self.compute_reward(action)), True, False, {}

    def compute_reward(self, action):
        return 1


class ConstantAgent:
    def start(self, observation):
        return 0

    def step(self, reward, observation):
        return 0

    def end(self, reward):
        pass

    def set_learning(self, learning):
        pass


# Isolation


class SensorThreadEnv(OneStepEnv):
    def __init__(self):
        threading.Thread(target=time.sleep, args=(60,), daemon=True, name="sensor").start()

    def compute_reward(self, action):
        return sum(thread.name == "sensor" for thread in threading.enumerate())


class UnseededEnv(OneStepEnv):
    def __init__(self):
        self.rng = random.Random()

    def compute_reward(self, action):
        return self.rng.random()


# Storage


class DataFileEnv(OneStepEnv):
    def __init__(self, path: str):
        self.reward = float(Path(path).read_text())

    def compute_reward(self, action):
        return self.reward


class FlakyEnv(OneStepEnv):
    shareable = True

    def __init__(self, failure_episode: int = 900):
        self.failure_episode = failure_episode

    def compute_reward(self, action):
        if self.episode_count == self.failure_episode and self.np_random.random() < 0.1:
            raise RuntimeError("the solver did not converge")
        return 1


def train_with_checkpoints(env, total_steps, folder):
    print("checkpoints at start:", sorted(path.name for path in folder.iterdir()))
    env.reset()
    for step in range(total_steps):
        if step == 250 and os.environ.get("FAIL"):
            raise MemoryError
        if step % 100 == 99:
            (folder / f"checkpoint-{step + 1}.pt").write_text("weights")
        if any(env.step(0)[2:4]):
            env.reset()


# Evaluation and snapshots


class RandomLevelEnv(gym.Env):
    observation_space, action_space = spaces.Discrete(1_000_000), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = int(self.np_random.integers(1_000_000))
        return self.level, {}

    def step(self, action):
        return self.level, float(action == self.level % 2), True, False, {}


class MemorizingAgent(ConstantAgent):
    """Stores the correct action of each level that it has trained on, and cannot generalize."""

    def __init__(self):
        self.table, self.learning = {}, True

    def start(self, observation):
        self.key = str(observation)
        self.action = self.table.get(self.key, 0)
        return self.action

    def end(self, reward):
        if self.learning:
            self.table[self.key] = self.action if reward else 1 - self.action

    def set_learning(self, learning):
        self.learning = learning

    def get_state(self):
        return json.dumps(self.table).encode()

    def set_state(self, state):
        self.table = json.loads(state)


class CurriculumEnv(OneStepEnv):
    def compute_reward(self, action):
        return self.episode_count


class LockedCurriculumEnv(CurriculumEnv):
    def __init__(self):
        self.lock = threading.Lock()  # Cannot be pickled.


class IncompleteSnapshotEnv(CurriculumEnv):
    def get_snapshot(self):
        return b"omits episode_count"

    def set_snapshot(self, data):
        pass


class SnapshotEnv(OneStepEnv):
    def __init__(self, delay):
        self.delay = delay

    def compute_reward(self, action):
        time.sleep(self.delay)
        return 1

    def get_snapshot(self):
        return b"stateless"

    def set_snapshot(self, data):
        pass


class RewardCurriculum(gym.RewardWrapper):
    step_count = 0

    def reward(self, reward):
        self.step_count += 1
        return reward * self.step_count


def make_wrapped_snapshot_env(delay: float = 0.0):
    return RewardCurriculum(SnapshotEnv(delay))


def make_numba_env(seed, delay: float = 0.0):
    import numba

    numba.njit(lambda value: np.random.seed(value))(seed)
    return gym.wrappers.TransformReward(
        SnapshotEnv(delay), numba.njit(lambda _: np.random.random())
    )


class RisingGravity(gym.Wrapper):
    """Adds 1 to a MuJoCo model's gravity at each reset, and returns it as the only reward."""

    def reset(self, **arguments):
        self.unwrapped.model.opt.gravity[2] -= 1
        return self.env.reset(**arguments)

    def step(self, action):
        return self.env.step(action)[0], -self.unwrapped.model.opt.gravity[2], True, False, {}


def make_rising_gravity_env():
    return RisingGravity(gym.make("InvertedPendulum-v5"))


class BecomesUnpicklableAgent(ConstantAgent):
    def step(self, reward, observation):
        self.pending = (value for value in ())
        return 0


# Options, adapters and metrics


class TypedOptionsEnv(OneStepEnv):
    def __init__(self, bonuses: dict[int, float], traps: list[tuple[int, int]]):
        self.bonuses, self.traps = bonuses, traps

    def compute_reward(self, action):
        return self.bonuses.get(1, 0) - 100 * ((0, 2) in self.traps)


class ThreeTrials(gym.Wrapper):
    """One outer episode is three episodes of the wrapped environment."""

    def reset(self, **arguments):
        self.trial_count = 0
        return self.env.reset(**arguments)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            self.trial_count += 1
            observation, info = self.env.reset()
        return observation, reward, self.trial_count == 3, False, info


def make_three_trials_env():
    return ThreeTrials(gym.make("MountainCar-v0"))


class LongMetricNamesAgent(ConstantAgent):
    def __init__(self, log):
        self.log = log

    def end(self, reward):
        for index in range(4):
            self.log(
                f"grad_norm/policy.features_extractor.extractors.image.cnn.layers.{index}.weight",
                index,
            )

    def cleanup(self):
        self.log("final_score", 7.0)


# Learner defaults


class RiskyBandit(OneStepEnv):
    """Action 0 pays -1. Action 1 pays -10 with probability 0.05, so its mean is -0.5."""

    def compute_reward(self, action):
        return -1 if action == 0 else -10 * (self.np_random.random() < 0.05)


class LotteryBandit(gym.Env):
    """Action 0 pays 1. Action 1 pays 100 with probability 0.05, so its mean is 5."""

    observation_space, action_space = spaces.Box(0, 1, (1,), np.float64), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1), {}

    def step(self, action):
        reward = 1.0 if action == 0 else 100.0 * (self.np_random.random() < 0.05)
        return self.np_random.random(1), reward, True, False, {}
