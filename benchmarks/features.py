"""Wall time of each feature on a small and a large input, from the shell and from Python.

usage: features.py [WORD that a row's title must contain]...

The shell's time includes starting Python. The Python call is made in a warmed-up process.
"""

import io
import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from timing import EXAMPLES_DIRECTORY, RLWIRE

from rlwire import experiment

Q_LEARNING = f"{EXAMPLES_DIRECTORY}/python/q_learning.py:QLearning"
THERMOSTAT = f"{EXAMPLES_DIRECTORY}/python/thermostat.py:Thermostat"
TRAINING_SCRIPT = f"{EXAMPLES_DIRECTORY}/python/training_script.py:train"
R_AGENT = f"pipe:Rscript {EXAMPLES_DIRECTORY}/r/q_learning.R"
FROZEN_LAKE = "gym:FrozenLake-v1"
CART_POLE = "gym:CartPole-v1"


def create_size(runs, steps, **settings):
    """Return the keywords of `run` for an input of one size."""
    return {"runs": runs, "steps": steps, **settings}


class Feature(NamedTuple):
    """An experiment to time. `large` and `small` are sizes, and `settings` apply to both."""

    title: str
    agent: str
    env: str
    large: dict[str, Any]
    small: dict[str, Any] = create_size(3, 500)
    settings: dict[str, Any] | None = None


FEATURES = [
    Feature("built-in pair", "sarsa", "acrobot", create_size(200, 10_000)),
    Feature("default basis, two axes", "sarsa", "mountain-car", create_size(200, 30_000)),
    Feature(
        "many short runs", "q-learning", "room", create_size(20_000, 100), create_size(100, 100)
    ),
    Feature(
        "evaluation",
        "sarsa",
        "acrobot",
        create_size(100, 10_000),
        settings={"evaluate": 3, "evaluate_steps": 500, "max_steps": 200},
    ),
    Feature("recording", "random", "acrobot", create_size(50, 20_000), settings={"record": True}),
    Feature(
        "saved agents", "sarsa", "acrobot", create_size(2_000, 100), settings={"save_agents": True}
    ),
    Feature(
        "TensorBoard", "random", CART_POLE, create_size(30, 10_000), settings={"tensorboard": True}
    ),
    Feature("servers", "sarsa", "acrobot", create_size(200, 10_000), settings={"spawn": True}),
    Feature(
        "prediction", "td", "random-chain", create_size(300, 5_000, env_options={"states": 2_000})
    ),
    Feature("ibp-v", "ibp-v", "mountain-car", create_size(100, 20_000)),
    Feature("fitted-q", "fitted-q", "acrobot", create_size(4, 10_000), create_size(1, 1_500)),
    Feature("Gymnasium task", "sarsa", CART_POLE, create_size(30, 10_000)),
    Feature("user's agent", Q_LEARNING, FROZEN_LAKE, create_size(30, 10_000)),
    Feature("user's environment", "sarsa", THERMOSTAT, create_size(30, 10_000)),
    Feature("training script", TRAINING_SCRIPT, FROZEN_LAKE, create_size(30, 10_000)),
    Feature("agent in R", R_AGENT, FROZEN_LAKE, create_size(4, 2_000), create_size(3, 100)),
]

output_directories = (f"out-{number}" for number in itertools.count())


def format_flags(settings):
    """Yield the command-line flags that correspond to the keywords in `settings`."""
    for name, value in settings.items():
        flag = f"--{name.replace('_', '-')}"
        if name == "env_options":
            yield from (f"-E{option}={option_value}" for option, option_value in value.items())
        else:
            yield flag if value is True else f"{flag}={value}"


def time_command(*arguments):
    """Return the seconds that `rlwire` takes with `arguments`."""
    start_time = time.perf_counter()
    subprocess.run([*RLWIRE, *map(str, arguments)], capture_output=True, check=True)
    return time.perf_counter() - start_time


def time_call(function, *arguments, **keywords):
    """Return the seconds that a call of `function` takes, and discard its output."""
    start_time = time.perf_counter()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        function(*arguments, **keywords)
    return time.perf_counter() - start_time


def time_run(agent, env, settings):
    """Return the seconds of one experiment from the shell, and from Python."""
    flags = "--agent", agent, "--env", env, *format_flags(settings)
    return (
        time_command("run", *flags, "--out", next(output_directories)),
        time_call(experiment.run, agent, env, out=next(output_directories), **settings),
    )


def time_study(alpha_count, run_count):
    """Return the seconds of a sweep and of each operation on its results, as `time_run` does."""
    Path("study.toml").write_text(
        f"runs = {run_count}\nepisodes = 10\nmax_steps = 300\nsave_agents = true\n"
        f"[agents.sarsa]\ngrid = {{ alpha = {{ log = [1e-3, 3e-2], count = {alpha_count} }} }}\n"
        "[agents.q-learning]\n[environments.mountain-car]\n[environments.acrobot]\n"
    )
    shell_output = next(output_directories)
    python_output = next(output_directories)
    export_flags = "--config", 0, "--out", f"{shell_output}.onnx"
    return {
        "sweep": (
            time_command("run", "study.toml", "--out", shell_output),
            time_call(experiment.run_study, "study.toml", out=python_output),
        ),
        "report": (
            time_command("report", shell_output),
            time_call(experiment.report, python_output),
        ),
        "extend": (
            time_command("resume", shell_output, "--episodes", 12),
            time_call(experiment.resume, python_output, episodes=12),
        ),
        "export": (time_command("export", shell_output, *export_flags), None),
        "load": (None, time_call(lambda: experiment.load(python_output).episodes)),
    }


def print_row(title, small_seconds, large_seconds):
    """Print one row of the table."""
    cells = ("" if value is None else f"{value:.2f}" for value in (*small_seconds, *large_seconds))
    print(f"| {title} |", " | ".join(cells), "|", flush=True)


def main(words):
    """Print the rows whose titles contain all of `words`."""
    print("| Feature | Small: shell | Python | Large: shell | Python |")
    print("| --- | --- | --- | --- | --- |")
    for title, agent, env, large, small, settings in FEATURES:
        if all(word in title for word in words):
            small = small | (settings or {})
            large = large | (settings or {})
            time_call(
                experiment.run, agent, env, out=next(output_directories), **small
            )  # Compiles.
            print_row(title, time_run(agent, env, small), time_run(agent, env, large))
            for directory in Path().glob("out-*"):
                shutil.rmtree(directory)
    if all(word in "sweep" for word in words):
        small_seconds = time_study(alpha_count=2, run_count=4)
        large_seconds = time_study(alpha_count=50, run_count=10)
        for title in small_seconds:
            print_row(title, small_seconds[title], large_seconds[title])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as working_directory, chdir(working_directory):
        main(sys.argv[1:])
