"""Reports what `sarsa` and `ibp-v` learn with default options. It measures no time.

usage: default_quality.py [stalls|built-in|gymnasium]...
"""

import sys
import tempfile
from typing import Any

import numpy as np
from quality_suite import format_mean

from rlwire.experiment import run

SEED = 70_001  # The defaults were chosen on other seeds.
BUILT_IN_ENVIRONMENTS = "mountain-car", "acrobot", "room"
GYMNASIUM_STEPS = {
    "MountainCar-v0": 40_000,
    "Acrobot-v1": 30_000,
    "CartPole-v1": 15_000,
    "Pendulum-v1": 20_000,
    "FrozenLake-v1": 30_000,
    "CliffWalking-v1": 10_000,
    "Taxi-v4": 30_000,
}


def collect_column(agent: str, env: str, table: str, name: str, runs: int, **settings: Any) -> Any:
    """Run an experiment, and return the column `name` of `table` with a row for each run."""
    with tempfile.TemporaryDirectory() as output_directory:
        execution = {"workers": 1, "picture": False, "progress": False}
        results = run(
            agent, env, runs=runs, seed=SEED, out=output_directory, **execution, **settings
        )
        rows = getattr(results, table)
        return np.sort(rows, order=["run", "episode"])[name].reshape(runs, -1)


def report_goal_failures() -> None:
    """Print how many of 10,000 runs have an episode that does not reach the goal."""
    for agent in ("sarsa", "ibp-v"):
        for env in BUILT_IN_ENVIRONMENTS:
            outcomes = collect_column(agent, env, "episodes", "outcome", 10_000, episodes=20)
            missed_goal = outcomes != "terminated"
            run_count = missed_goal.any(axis=1).sum()
            late_run_count = missed_goal[:, -5:].any(axis=1).sum()
            print(
                f"{agent} on {env}: {run_count} runs miss the goal at least once, "
                f"{late_run_count} in episodes 16-20"
            )


def report_built_in_environments() -> None:
    """Print the mean episode length early and late in training."""
    bases = ("rbf", "pvf", "polynomial", "tiles", "tabular")
    learners = [(agent, {}) for agent in ("sarsa", "expected-sarsa", "q-learning", "ibp-v")]
    for agent, options in learners + [("sarsa", {"basis": basis}) for basis in bases]:
        cells = []
        for env in BUILT_IN_ENVIRONMENTS:
            steps = collect_column(
                agent, env, "episodes", "steps", 100, episodes=60, agent_options=options
            )
            cells.append(f"{steps[:, :20].mean():,.0f} / {steps[:, 50:].mean():,.0f}")
        print(agent, options, *cells, sep=" | ")
    for agent in ("sarsa", "ibp-v"):
        long_runs = [
            collect_column(agent, env, "episodes", "steps", 20, episodes=2_000)
            for env in BUILT_IN_ENVIRONMENTS
        ]
        print(
            agent,
            "episodes 1,901-2,000",
            *[f"{steps[:, -100:].mean():.0f}" for steps in long_runs],
            sep=" | ",
        )


def report_gymnasium_environments() -> None:
    """Print the mean greedy return after training, with its standard error."""
    for name, steps in GYMNASIUM_STEPS.items():
        settings = {"steps": steps, "evaluate": 10}
        if "Cliff" in name:
            settings["max_steps"] = 200
        returns = collect_column("sarsa", f"gym:{name}", "evaluation", "return", 30, **settings)
        print(f"{name}: {format_mean(returns.mean(axis=1))}")


if __name__ == "__main__":
    reports = {
        "stalls": report_goal_failures,
        "built-in": report_built_in_environments,
        "gymnasium": report_gymnasium_environments,
    }
    for name in sys.argv[1:] or reports:
        reports[name]()
