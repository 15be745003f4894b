"""Compares the mean return in single and double precision, with standard errors."""

import tempfile

import numpy as np

from rlwire.experiment import run

RUN_COUNT = 100
EPISODE_COUNT = 2_000
PAPER_OPTIONS = {"order": 5, "alpha": 0.001, "traces": "accumulating"}
EXPERIMENTS = [
    ("sarsa", "mountain-car", {}),
    ("sarsa", "mountain-car", PAPER_OPTIONS),
    ("sarsa", "acrobot", PAPER_OPTIONS),
    ("sarsa", "room", {}),
    ("ibp-v", "mountain-car", {}),
]


def collect_returns(agent, env, options):
    """Return the training returns, with a row for each run."""
    with tempfile.TemporaryDirectory() as output_directory:
        settings = {"runs": RUN_COUNT, "episodes": EPISODE_COUNT, "picture": False}
        results = run(agent, env, agent_options=options, out=output_directory, **settings)
        return results.episodes["return"].reshape(RUN_COUNT, EPISODE_COUNT)


def format_mean(returns):
    """Return the mean of `returns` and its standard error over runs."""
    run_means = returns.mean(axis=1)
    return f"{run_means.mean():.1f} ± {run_means.std(ddof=1) / np.sqrt(RUN_COUNT):.1f}"


def main():
    """Print the table."""
    print("| Agent and task | Episodes | Single | Double |\n| --- | --- | --- | --- |")
    for agent, env, options in EXPERIMENTS:
        returns_by_precision = [
            collect_returns(agent, env, options | {"precision": precision})
            for precision in ("single", "double")
        ]
        title = f"`{agent}`, {env}"
        if options:
            title += ", the paper's settings"
        for start, stop in ((0, 20), (EPISODE_COUNT - 200, EPISODE_COUNT)):
            cells = [format_mean(returns[:, start:stop]) for returns in returns_by_precision]
            print(f"| {title} | {start + 1:,}–{stop:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
