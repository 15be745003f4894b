"""The mean greedy return of `fitted-q` after training, with no options.

    python benchmarks/fitted_q_quality.py                          every task with a target
    python benchmarks/fitted_q_quality.py CartPole-v1 --runs 5
    python benchmarks/fitted_q_quality.py Taxi-v4 --steps 50000    any other Gymnasium task

LunarLander needs Box2D. The seconds are those of one run on one core, evaluation included.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from quality_suite import format_mean

from rlwire.experiment import run

# Each task's training steps, and the return to reach.
TARGETS = {
    "CartPole-v1": (15_000, 495),
    "Pendulum-v1": (20_000, -160),
    "Acrobot-v1": (30_000, -80),
    "MountainCar-v0": (40_000, -105),
    "LunarLander-v3": (200_000, 150),
}


def compute_greedy_returns(
    task: str, steps: int, runs: int, seed: int, episodes: int
) -> list[float]:
    """Return each run's mean return over `episodes` greedy episodes, after training."""
    with tempfile.TemporaryDirectory() as working_directory:
        rows = run(
            "fitted-q",
            f"gym:{task}",
            runs=runs,
            steps=steps,
            seed=seed,
            evaluate=episodes,
            workers=1,
            out=Path(working_directory) / "results",
        ).evaluation
    return [float(rows["return"][rows["run"] == index].mean()) for index in np.unique(rows["run"])]


def main() -> None:
    """Train on each requested task, and print its greedy return."""
    parser = argparse.ArgumentParser(description="The greedy return of fitted-q.")
    parser.add_argument("tasks", nargs="*", default=list(TARGETS))
    parser.add_argument("--steps", type=int, help="needed for a task that has no target")
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--episodes", type=int, default=20, help="greedy episodes of each run")
    parser.add_argument("--seed", type=int, default=4104)
    arguments = parser.parse_args()
    for task in arguments.tasks:
        steps, target = TARGETS.get(task, (None, None))
        if not (steps := arguments.steps or steps):
            parser.error(f"{task} needs --steps")
        start_time = time.perf_counter()
        means = compute_greedy_returns(
            task, steps, arguments.runs, arguments.seed, arguments.episodes
        )
        seconds = (time.perf_counter() - start_time) / arguments.runs
        print(
            f"{task}: {format_mean(np.array(means), digits=5)} (target {target}) "
            f"over {len(means)} runs of {steps:,} steps; "
            f"runs from {min(means):.4g} to {max(means):.4g}; {seconds:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
