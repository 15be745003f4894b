"""What each heuristic of `sarsa` contributes: its score with and without it. It measures no time.

usage: ablation.py [HEURISTIC]...

A built-in task is scored by its mean training return over 60 episodes, in 100 runs. A task of the
quality suite is scored by its greedy return, in 10 runs. Three heuristics address conditions that
none of those tasks has, so each also has an entry in `TARGETED_SCORES`.
"""

import functools
import json
import sys
import tempfile
from typing import Any

import gymnasium
import numpy as np
from default_quality import BUILT_IN_ENVIRONMENTS, collect_column
from quality_suite import TUNING_TASKS, compute_greedy_returns, format_mean

from rlwire.experiment import run
from rlwire.glue.arrays import Floats

SEED = 80_001
_OTHER_DEFAULTS = {"optimism": 1, "visit_counts": True}  # A number for epsilon would change these.

# The options that disable each heuristic, and the tuning tasks on which it is measured.
ABLATIONS: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "adaptive-gamma": ({"gamma": 0.99}, BUILT_IN_ENVIRONMENTS),
    "no-epsilon-under-costs": ({"epsilon": 0.05, **_OTHER_DEFAULTS}, BUILT_IN_ENVIRONMENTS),
    "epsilon-after-reward": ({"epsilon": 0, **_OTHER_DEFAULTS}, ("CartPole-v1", "FrozenLake-v1")),
    "stall-escape": ({"epsilon": 0, **_OTHER_DEFAULTS}, BUILT_IN_ENVIRONMENTS),
    "optimism": ({"optimism": 0}, ("CartPole-v1", "FrozenLake-v1", "Taxi-v4")),
    "sharing": ({"sharing": 0}, ("mountain-car", "room")),
    "complete-series": ({"series": "full"}, ("mountain-car", "room")),
    "harmonic-schedule": ({"schedule": "linear"}, (*BUILT_IN_ENVIRONMENTS, "CartPole-v1")),
    "auto-bounds": ({"bounds": "task"}, (*BUILT_IN_ENVIRONMENTS, "CartPole-v1")),
    "lambda-by-basis": ({"lambda": 0.8}, ("mountain-car", "room", "FrozenLake-v1")),
    "visit-counts": ({"visit_counts": False}, ("FrozenLake-v1", "Taxi-v4", "catch/0")),
}


class GoalReward(gymnasium.Wrapper):
    """Rewards only a terminal state."""

    def step(self, action: Any) -> Any:
        observation, _, terminated, truncated, info = self.env.step(action)
        return observation, float(terminated), terminated, truncated, info


def make_sparse_mountain_car() -> gymnasium.Env:
    return GoalReward(gymnasium.make("MountainCar-v0", max_episode_steps=20_000))


def make_widely_bounded_mountain_car() -> gymnasium.Env:
    env = gymnasium.make("MountainCar-v0")
    env.observation_space = gymnasium.spaces.Box(-100, 100, (2,))
    return env


def count_episodes(env: Any, outcome: str, options: dict[str, Any], **settings: Any) -> Floats:
    """Return the number of training episodes with `outcome` in each run of `sarsa`."""
    execution = {"in_process": True, "picture": False, "progress": False, "seed": SEED}
    with tempfile.TemporaryDirectory() as output_directory:
        results = run(
            "sarsa", env, agent_options=options, out=output_directory, **execution, **settings
        )
        rows = results.episodes
    return np.bincount(rows["run"], rows["outcome"] == outcome)


# For a heuristic, a description, and the function of the agent's options that scores each run.
TARGETED_SCORES = {
    "optimism": (
        "goals in 80,000 steps of MountainCar-v0 with only a terminal reward",
        lambda options: count_episodes(
            make_sparse_mountain_car, "terminated", options, runs=10, steps=80_000
        ),
    ),
    "auto-bounds": (
        "goals in 20,000 steps of MountainCar-v0 with bounds of ±100",
        lambda options: count_episodes(
            make_widely_bounded_mountain_car, "terminated", options, runs=10, steps=20_000
        ),
    ),
    "stall-escape": (
        "stalled episodes of 20 on acrobot with basis=rbf",
        lambda options: count_episodes(
            "acrobot", "truncated", options | {"basis": "rbf"}, runs=2_000, episodes=20
        ),
    ),
}


@functools.cache
def format_score(task_name: str, options_json: str) -> str:
    """Return the mean score of `sarsa` with these options, and its standard error."""
    options = json.loads(options_json)
    if task_name in BUILT_IN_ENVIRONMENTS:
        settings = {"episodes": 60, "agent_options": options}
        scores = collect_column("sarsa", task_name, "episodes", "return", 100, **settings).mean(1)
    else:
        settings = {"runs": 10, "seed": SEED, "agent_options": options}
        scores = compute_greedy_returns("sarsa", task_name, TUNING_TASKS[task_name], **settings)
    return format_mean(scores)


if __name__ == "__main__":
    for heuristic in sys.argv[1:] or ABLATIONS:
        disabling_options, task_names = ABLATIONS[heuristic]
        for name in task_names:
            default_score = format_score(name, "{}")
            ablated_score = format_score(name, json.dumps(disabling_options))
            print(f"{heuristic} on {name}: {default_score}, without it {ablated_score}", flush=True)
        if heuristic in TARGETED_SCORES:
            description, compute_scores = TARGETED_SCORES[heuristic]
            means = [format_mean(compute_scores(options)) for options in ({}, disabling_options)]
            print(f"{heuristic}, {description}: {', without it '.join(means)}", flush=True)
