"""A user's Python code under rlwire, against the same code in a plain loop."""

import importlib.util
import runpy
import sys
import time
from collections.abc import Iterator
from functools import partial

import gymnasium
import numpy as np
from timing import (
    DURATION_SECONDS,
    EXAMPLES_DIRECTORY,
    Case,
    measure_call_rate,
    measure_rlwire_rate,
    run_command,
)

from rlwire.glue.metrics import MetricLog

Q_LEARNING_PATH = EXAMPLES_DIRECTORY / "python/q_learning.py"
_BATCH_SIZE = 10_000
_PLAIN_PPO_SCRIPT = """
import sys, time, gymnasium, stable_baselines3
model = stable_baselines3.PPO("MlpPolicy", gymnasium.make("CartPole-v1"), seed=0)
model.learn(model.n_steps)
step_count = 0
start_time = time.perf_counter()
while (elapsed_seconds := time.perf_counter() - start_time) < float(sys.argv[1]):
    model.learn(model.n_steps)
    step_count += model.n_steps
print(step_count / elapsed_seconds)
"""


def generate_cases() -> Iterator[Case]:
    """Yield this group's cases."""
    yield Case(
        "a Python agent on FrozenLake, one run",
        partial(_measure_one_run, f"{Q_LEARNING_PATH}:QLearning", "gym:FrozenLake-v1"),
        {"a plain loop": _measure_plain_loop},
        target=0.8,
        is_headline=True,
    )
    yield Case(
        "calls of log, with three names in turn",
        _measure_log_calls,
        {"1 µs each": lambda: 1e6},
        target=1,
    )
    if importlib.util.find_spec("stable_baselines3"):
        yield Case(
            "sb3:PPO on CartPole, one run",
            # PPO learns every 2,048 steps, so the budgets start well above that.
            partial(_measure_one_run, "sb3:PPO", "gym:CartPole-v1", steps=16 * 2_048),
            {"Stable-Baselines3 alone": _measure_plain_ppo},
            target=1 / 1.15,
        )


def _measure_one_run(agent: str, env: str, steps: int = 200) -> float:
    return measure_rlwire_rate("--agent", agent, "--env", env, "--runs", 1, steps=steps)


def _measure_plain_loop() -> float:
    env = gymnasium.make("FrozenLake-v1")
    agent_class = runpy.run_path(str(Q_LEARNING_PATH))["QLearning"]
    agent = agent_class(env.observation_space, env.action_space, np.random.default_rng(0))
    observation, _ = env.reset(seed=0)
    action = agent.start(observation)
    step_count = 0
    start_time = time.perf_counter()
    while (elapsed_seconds := time.perf_counter() - start_time) < DURATION_SECONDS:
        for _ in range(_BATCH_SIZE):
            observation, reward, terminated, truncated, _ = env.step(action)
            action = agent.end(reward) if terminated else agent.step(reward, observation)
            if terminated or truncated:
                observation, _ = env.reset()
                action = agent.start(observation)
        step_count += _BATCH_SIZE
    return step_count / elapsed_seconds


def _measure_log_calls() -> float:
    log = MetricLog()

    def log_batch() -> None:
        for step in range(_BATCH_SIZE):
            log("loss", 0.5)
            log("step", step)
            log("updates", 1, "sum")

    return measure_call_rate(log_batch, 3 * _BATCH_SIZE)


def _measure_plain_ppo() -> float:
    return float(run_command([sys.executable, "-c", _PLAIN_PPO_SCRIPT, DURATION_SECONDS]))
