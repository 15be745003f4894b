"""Builds a results directory of ten million episodes, and prints the cost of reporting on it.

python benchmarks/report_scale.py [--configs 10] [--runs 1000] [--episodes 1000] [--by-step]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import RLWIRE, measure_peak_megabytes

import rlwire.experiment
from rlwire.experiment.storage.directories import lock_directory
from rlwire.experiment.storage.manifest import Manifest
from rlwire.experiment.storage.writer import ResultsWriter
from rlwire.glue.loop.events import EPISODE, Metrics

MEAN_EPISODE_STEPS = 200
CHUNK_ROW_COUNT = 100_000

# What a controller does after the runs, with the kernels that it has loaded by then.
SUMMARY_SCRIPT = """
import sys, tempfile, rlwire.experiment as experiment
from rlwire.analysis import summary
from rlwire.analysis.plots import curves
with tempfile.TemporaryDirectory() as out:
    experiment.run("sarsa", "mountain-car", runs=1, episodes=1, out=out, picture=False)
results = experiment.load(sys.argv[1])
curves.draw_learning_curve(results)
summary.format_summary(results)
"""


def create_manifest(sample_directory: Path, arguments: argparse.Namespace) -> Manifest:
    """Run a small sweep in `sample_directory`, and scale its manifest up to `arguments`."""
    study = {
        "agents": {"sarsa": {"grid": {"alpha": [0.001]}}},
        "environments": {"mountain-car": {}},
    }
    manifest = rlwire.experiment.run_study(
        study, out=sample_directory, runs=1, episodes=1, picture=False
    ).manifest
    (config,) = manifest.configs
    budget = {"episodes": arguments.episodes}
    if arguments.by_step:
        budget = {"episodes": None, "steps": arguments.episodes * MEAN_EPISODE_STEPS}
    configs = [
        config.model_copy(
            update={
                "config": index,
                "swept": {"agent.alpha": (index + 1) / 1e5},
                "budget": config.budget.model_copy(update=budget),
            }
        )
        for index in range(arguments.configs)
    ]
    settings = manifest.settings.model_copy(update={"runs": arguments.runs, **budget})
    return manifest.model_copy(update={"settings": settings, "configs": configs})


def write_simulated_runs(
    writer: ResultsWriter, config: int, run_count: int, episode_count: int
) -> None:
    """Write random rows for the runs of one configuration."""
    rng = np.random.default_rng(config)
    runs = range(run_count)
    row_count = run_count * episode_count
    for start in range(0, row_count, CHUNK_ROW_COUNT):
        indices = np.arange(start, min(start + CHUNK_ROW_COUNT, row_count))
        rows = np.zeros(len(indices), EPISODE)
        rows["episode"], rows["run"] = np.divmod(indices, run_count)
        rows["steps"] = rng.poisson(MEAN_EPISODE_STEPS, len(indices))
        rows["return"] = rng.normal(-rows["steps"] - 500 / (1 + rows["episode"]), 10)
        rows["discounted_return"] = rows["return"] / 3  # Both columns have 17 digits.
        writer.add_episodes(config, rows, evaluation=False)
    # The built-in learners log their TD error about a hundred times in a run of this length.
    for step in np.linspace(0, episode_count * MEAN_EPISODE_STEPS, 101)[1:].astype(int).tolist():
        errors = rng.exponential(size=run_count).tolist()
        writer.add_metrics(config, Metrics("td_error", [step] * run_count, runs, errors))
    writer.finish_runs(config, runs, [False] * run_count)


def build_results(path: Path, arguments: argparse.Namespace) -> None:
    """Create the results directory `path`, with the size in `arguments`."""
    manifest = create_manifest(path.with_suffix(".sample"), arguments)
    path.mkdir()
    with lock_directory(path) as directory, ResultsWriter(directory, manifest) as writer:
        writer.begin(manifest)
        for config in range(arguments.configs):
            write_simulated_runs(writer, config, arguments.runs, arguments.episodes)


def measure_command(title: str, *command: object) -> None:
    """Print the wall time and the peak memory of `command`."""
    start_time = time.perf_counter()
    megabytes = measure_peak_megabytes(command)
    print(f"{title}: {time.perf_counter() - start_time:.1f} s, {megabytes:.0f} MB at the peak")


def main() -> None:
    """Build the results, and measure the report and the summary."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("configs", 10), ("runs", 1_000), ("episodes", 1_000)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--by-step", action="store_true", help="give the runs a step budget")
    parser.add_argument("--only-build", type=Path, metavar="DIR")
    arguments = parser.parse_args()
    if arguments.only_build:
        build_results(arguments.only_build, arguments)
        return
    with tempfile.TemporaryDirectory() as working_directory:
        path = Path(working_directory, "results")
        # This runs in another process, because a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, __file__, *sys.argv[1:], "--only-build", path], check=True)
        episode_count = arguments.configs * arguments.runs * arguments.episodes
        megabytes = (path / "episodes.csv").stat().st_size / 1e6
        print(f"{episode_count:,} episodes in {megabytes:,.0f} MB")
        measure_command("rlwire report", *RLWIRE, "report", path)
        measure_command("the summary and plot of a run", sys.executable, "-c", SUMMARY_SCRIPT, path)


if __name__ == "__main__":
    main()
