"""Stable-Baselines3 on one core, with the RL Baselines3 Zoo's tuned settings for a task.

    python sb3_zoo.py MountainCar-v0    prints the seconds of training, and the greedy return

The settings are those of the Zoo's hyperparams/dqn.yml and sac.yml. LunarLander needs Box2D.
"""

import argparse
import time

import gymnasium as gym
import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

DQN_SETTING_NAMES = (
    "learning_rate",
    "batch_size",
    "buffer_size",
    "learning_starts",
    "gamma",
    "target_update_interval",
    "train_freq",
    "gradient_steps",
    "exploration_fraction",
    "exploration_final_eps",
)


def create_dqn_settings(*values):
    """Return the keywords of `DQN`, given `values` in the order of `DQN_SETTING_NAMES`."""
    return dict(zip(DQN_SETTING_NAMES, values, strict=True), policy_kwargs={"net_arch": [256, 256]})


# The algorithm, its training steps and its settings.
ZOO_SETTINGS = {
    "CartPole-v1": (
        DQN,
        50_000,
        create_dqn_settings(2.3e-3, 64, 100_000, 1000, 0.99, 10, 256, 128, 0.16, 0.04),
    ),
    "MountainCar-v0": (
        DQN,
        120_000,
        create_dqn_settings(4e-3, 128, 10_000, 1000, 0.98, 600, 16, 8, 0.2, 0.07),
    ),
    "Acrobot-v1": (
        DQN,
        100_000,
        create_dqn_settings(6.3e-4, 128, 50_000, 0, 0.99, 250, 4, -1, 0.12, 0.1),
    ),
    "LunarLander-v3": (
        DQN,
        100_000,
        create_dqn_settings(6.3e-4, 128, 50_000, 0, 0.99, 250, 4, -1, 0.12, 0.1),
    ),
    "Pendulum-v1": (SAC, 20_000, {"learning_rate": 1e-3}),
}

parser = argparse.ArgumentParser(description="Stable-Baselines3 with the Zoo's settings.")
parser.add_argument("task", choices=ZOO_SETTINGS)
parser.add_argument("--steps", type=int, help="fewer than the Zoo's, to check that it runs")
parser.add_argument("--episodes", type=int, default=20, help="greedy episodes")
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()

torch.set_num_threads(1)
algorithm, steps, settings = ZOO_SETTINGS[arguments.task]
steps = arguments.steps or steps
model = algorithm("MlpPolicy", arguments.task, seed=arguments.seed, device="cpu", **settings)
start_time = time.perf_counter()
model.learn(steps)
seconds = time.perf_counter() - start_time
env = Monitor(gym.make(arguments.task))
env.reset(seed=arguments.seed + 1)
mean_return, _ = evaluate_policy(model, env, arguments.episodes)
print(f"{arguments.task}: {seconds:.1f} s for {steps:,} steps, greedy return {mean_return:.1f}")
