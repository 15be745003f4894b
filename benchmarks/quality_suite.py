"""The greedy return of the control learners, with no options, on bsuite, Gymnasium and MinAtar.

    python benchmarks/quality_suite.py                              the tuning tasks
    python benchmarks/quality_suite.py --held-out                   the held-out tasks
    python benchmarks/quality_suite.py catch/0 Taxi-v4 --agent sarsa -A lambda=0 --runs 3

Never choose a default by its results on `HELD_OUT_TASKS`. The suite needs the extra
`test-libraries`, and measures no time.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlwire.cli.flags import parse_option_flags
from rlwire.experiment import run
from rlwire.glue.arrays import Floats

AGENTS = "sarsa", "fitted-q"


class QualityTask(NamedTuple):
    """A task's training budget, and how the trained policy is scored."""

    budget: dict[str, int]
    evaluation_episodes: int = 20
    scored_on: str | None = None  # The same task without reward noise or scaling.


_CATCH_VARIANT = QualityTask({"episodes": 10_000}, 100, "catch/0")

TUNING_TASKS = {
    "catch/0": QualityTask({"episodes": 2_000}, 100),
    "catch_noise/8": _CATCH_VARIANT,
    "catch_scale/0": _CATCH_VARIANT,
    "catch_scale/16": _CATCH_VARIANT,
    "deep_sea/0": QualityTask({"episodes": 10_000}),
    "deep_sea/5": QualityTask({"episodes": 10_000}),
    "umbrella_length/9": QualityTask({"episodes": 10_000}, 2_000),
    "bandit_noise/8": QualityTask({"episodes": 10_000}, 20, "bandit/0"),
    "MountainCar-v0": QualityTask({"steps": 40_000}),
    "MountainCarContinuous-v0": QualityTask({"steps": 30_000}, 10),
    "Acrobot-v1": QualityTask({"steps": 100_000}),
    "CartPole-v1": QualityTask({"steps": 15_000}, 10),
    "Pendulum-v1": QualityTask({"steps": 20_000}),
    "LunarLander-v3": QualityTask({"steps": 200_000}),
    "FrozenLake-v1": QualityTask({"steps": 30_000}, 100),
    "CliffWalking-v1": QualityTask({"steps": 10_000, "max_steps": 200}, 5),
    "Taxi-v4": QualityTask({"steps": 30_000}, 50),
    "MinAtar/Breakout-v1": QualityTask({"steps": 30_000, "max_steps": 1_000}, 50),
}
HELD_OUT_TASKS = {
    "deep_sea_stochastic/0": QualityTask({"episodes": 3_000}, 20, "deep_sea/0"),
    "umbrella_distract/9": QualityTask({"episodes": 2_000}, 1_000),
    "discounting_chain/0": QualityTask({"episodes": 300}, 5),
    "cartpole_noise/4": QualityTask({"steps": 20_000}, 5, "cartpole/0"),
    "mountain_car_scale/16": QualityTask({"steps": 20_000}, 10, "mountain_car/0"),
    "Blackjack-v1": QualityTask({"steps": 30_000}, 3_000),
    "FrozenLake8x8-v1": QualityTask({"steps": 50_000}, 100),
    "MinAtar/Asterix-v1": QualityTask({"steps": 20_000, "max_steps": 1_000}, 30),
    "MinAtar/SpaceInvaders-v1": QualityTask({"steps": 20_000, "max_steps": 1_000}, 30),
}
# Catch's other levels of noise. They run only if they are named.
EXTRA_TASKS = {f"catch_noise/{index}": _CATCH_VARIANT for index in (0, 4, 12, 16)}


def get_env_arguments(name: str) -> dict[str, Any]:
    """Return the arguments of `run` that select a bsuite id, such as catch/0, or a Gymnasium id."""
    if name.rpartition("/")[2].isdigit():
        return {"env": "bsuite:load_from_id", "env_options": {"bsuite_id": name}}
    return {"env": f"gym:{name}"}


def compute_greedy_returns(agent: str, name: str, task: QualityTask, **settings: Any) -> Floats:
    """Train `agent` on the task `name`, and return each run's mean greedy return."""
    settings |= {"workers": 1, "picture": False, "progress": False}
    with tempfile.TemporaryDirectory() as working_directory:
        output_directory = Path(working_directory) / "training"
        results = run(
            agent,
            evaluate=1 if task.scored_on else task.evaluation_episodes,
            save_agents=bool(task.scored_on),
            out=output_directory,
            **get_env_arguments(name),
            **task.budget,
            **settings,
        )
        if task.scored_on:
            results = run(
                agent,
                load=output_directory,
                evaluate_only=True,
                evaluate=task.evaluation_episodes,
                out=Path(working_directory) / "evaluation",
                **get_env_arguments(task.scored_on),
                **settings,
            )
        rows = results.evaluation
    return np.array([rows["return"][rows["run"] == index].mean() for index in set(rows["run"])])


def format_mean(scores: Floats, digits: int = 4) -> str:
    """Return the mean of `scores` to `digits` significant digits, and its standard error."""
    standard_error = scores.std(ddof=1) / len(scores) ** 0.5 if len(scores) > 1 else np.nan
    return f"{scores.mean():.{digits}g} ± {standard_error:.2g}"


def main() -> None:
    """Print the mean greedy return of each learner on each task, with its standard error."""
    parser = argparse.ArgumentParser(description="The greedy return of the control learners.")
    parser.add_argument("tasks", nargs="*", help="by default, all the tuning tasks")
    parser.add_argument("--held-out", action="store_true", help="run the held-out tasks")
    parser.add_argument("--agent", action="append", help=f"by default {' and '.join(AGENTS)}")
    parser.add_argument("-A", action="append", default=[], metavar="NAME=VALUE", dest="options")
    parser.add_argument("--steps", type=int, help="replaces the budget of each task")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=90_001, help="tune on other seeds than this")
    arguments = parser.parse_args()
    tasks = TUNING_TASKS | HELD_OUT_TASKS | EXTRA_TASKS
    for name in arguments.tasks or (HELD_OUT_TASKS if arguments.held_out else TUNING_TASKS):
        if name not in tasks:
            parser.error(f"unknown task {name}, expected one of {', '.join(tasks)}")
        task = tasks[name]
        if arguments.steps:
            task = task._replace(budget=task.budget | {"steps": arguments.steps})
        for agent in arguments.agent or AGENTS:
            means = compute_greedy_returns(
                agent,
                name,
                task,
                agent_options=parse_option_flags(arguments.options),
                runs=arguments.runs,
                seed=arguments.seed,
            )
            print(
                f"{name}, {agent}: {format_mean(means)} "
                f"({len(means)} runs, from {means.min():.4g} to {means.max():.4g})",
                flush=True,
            )


if __name__ == "__main__":
    main()
