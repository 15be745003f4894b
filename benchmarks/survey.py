"""A rough rate for every agent, basis and environment, in thousands of steps/s with one worker.

usage: survey.py [in-process|direct|relay]... [WORD that a row must contain]
"""

import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from typing import Any

import noise_task
from timing import DURATION_SECONDS, start_server

from rlwire.cli.flags import parse_option_flags
from rlwire.experiment import run

LINKS = "in-process", "direct", "relay"
RUN_COUNTS = 1, 30, 100, 3_000
INITIAL_STEPS = 100
ROWS = [
    ("random", "mountain-car"),
    ("sarsa", "mountain-car"),
    ("sarsa", "acrobot"),
    ("sarsa", "room"),
    ("sarsa basis=rbf", "acrobot"),
    ("sarsa basis=polynomial", "acrobot"),
    ("sarsa basis=tiles", "acrobot"),
    ("sarsa basis=pvf", "acrobot"),
    ("sarsa basis=pvf", "room"),
    ("sarsa basis=tabular", "random-chain states=5000 actions=18"),
    ("sarsa", "noise axes=6"),
    ("sarsa", "noise axes=12"),
    ("sarsa order=3 coupling=3", "noise axes=12"),
    ("sarsa", "noise axes=6 actions=18"),
    ("sarsa basis=identity", "noise image=true"),
    ("random", "noise image=true"),
    ("td", "random-chain states=5000"),
    ("ibp-v", "random-chain features=200"),
    ("ibp-v", "acrobot"),
    ("ibp-v", "noise axes=6 actions=18"),
]


def measure_rate(agent: str, env: str, run_count: int, **settings: Any) -> float:
    """Return steps per second, raising the budget until an experiment lasts long enough."""
    steps = INITIAL_STEPS
    min_seconds = DURATION_SECONDS / 25
    settings |= {"checkpoints": 0, "workers": 1, "picture": False, "progress": False}
    while True:
        with tempfile.TemporaryDirectory() as output_directory:
            results = run(agent, env, runs=run_count, steps=steps, out=output_directory, **settings)
        rate = results.manifest.steps_per_second
        if (steps > INITIAL_STEPS or run_count > 100) and run_count * steps / rate >= min_seconds:
            return rate
        steps = max(int(1.5 * min_seconds * rate / run_count), 2 * steps)


def main(words: list[str]) -> None:
    """Print the rows and links that `words` select."""
    with ExitStack() as servers:

        @cache
        def get_server_address(role: str, name: str) -> str:
            command = sys.executable, noise_task.__file__, role, name, "--quiet"
            return servers.enter_context(start_server(*command))

        headings = " | ".join(f"{run_count:,} runs" for run_count in RUN_COUNTS)
        print(f"| Agent | Task | Link | {headings} |")
        for row in ROWS:
            if not all(word in LINKS or word in " ".join(row) for word in words):
                continue
            (agent, *agent_flags), (env, *env_flags) = map(str.split, row)
            for link in [word for word in words if word in LINKS] or LINKS:
                specs = agent, env
                settings = {
                    "agent_options": parse_option_flags(agent_flags),
                    "env_options": parse_option_flags(env_flags),
                }
                if link != "in-process":
                    specs = get_server_address("agent", agent), get_server_address("env", env)
                    settings["link"] = link
                rates = [measure_rate(*specs, run_count, **settings) for run_count in RUN_COUNTS]
                cells = [*row, link, *(f"{float(f'{rate / 1e3:.3g}'):,g}" for rate in rates)]
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
