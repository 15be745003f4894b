"""Measures costs other than stepping: start-up, memory, sweeps, validation and TLS.

usage: overheads.py [start-up|memory|sweep|checks|hosts]...
"""

import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, chdir
from pathlib import Path

from timing import (
    BENCHMARKS_DIRECTORY,
    DURATION_SECONDS,
    RLWIRE,
    measure_peak_megabytes,
    run_command,
    start_server,
)

ACROBOT_FLAGS = "--agent", "sarsa", "--env", "acrobot"

# The command line, which also prints the share of its time that was not spent stepping.
_TIMED_CLI_SCRIPT = """
import time
start_time = time.perf_counter()
from rlwire.cli import main
from rlwire.glue.loop.episodes import EpisodeLoop
stepping_seconds = 0.0
original_advance = EpisodeLoop.advance
def advance_and_time(loop, seconds):
    global stepping_seconds
    call_time = time.perf_counter()
    original_advance(loop, seconds)
    if seconds:  # A session's first step may load the kernels.
        stepping_seconds += time.perf_counter() - call_time
EpisodeLoop.advance = advance_and_time
try:
    main()
finally:
    total_seconds = time.perf_counter() - start_time
    print(f"{total_seconds:.1f} s, {1 - stepping_seconds / total_seconds:.0%} outside stepping")
"""
_UNVALIDATED_CLI_SCRIPT = """
from rlwire.cli import main
from rlwire.glue.validation import sessions
assert sessions.CheckedEnvironment
sessions.CheckedEnvironment = lambda inner, *arguments: inner
main()
"""


def measure_median_seconds(*arguments: object, sample_count: int = 5) -> float:
    """Return the median wall time of `rlwire` with `arguments`."""
    samples = []
    for _ in range(sample_count):
        start_time = time.perf_counter()
        run_command([*RLWIRE, *arguments])
        samples.append(time.perf_counter() - start_time)
    return statistics.median(samples)


def measure_start_up() -> None:
    """Print the time of `--help` and of one episode, with and without compiled kernels."""
    arguments = "run", *ACROBOT_FLAGS, "--episodes", 1
    print(f"--help: {measure_median_seconds('--help'):.2f} s")
    for run_count in (1, 10):
        seconds = measure_median_seconds(*arguments, "--runs", run_count)
        print(f"one episode, {run_count} runs: {seconds:.2f} s")
        seconds = measure_median_seconds(*arguments, "--runs", run_count, "--spawn")
        print(f"  with --spawn: {seconds:.2f} s")
    os.environ["NUMBA_CACHE_DIR"] = os.path.abspath("empty-cache")
    print(f"with nothing compiled: {measure_median_seconds(*arguments, sample_count=1):.1f} s")
    del os.environ["NUMBA_CACHE_DIR"]


def measure_memory() -> None:
    """Print the peak memory with a large basis, and with ten million episodes."""
    command = [*RLWIRE, "run", *ACROBOT_FLAGS, "-Aorder=7", "--runs=100", "--episodes=20"]
    print(f"acrobot 7, 100 runs: {measure_peak_megabytes(command):.0f} MB")
    print(f"  with --spawn: {measure_peak_megabytes([*command, '--spawn']):.0f} MB")
    budget = "--runs=1000", "--episodes=10000", "--max-steps=1"
    command = [*RLWIRE, "run", "--agent=random", "--env=acrobot", *budget]
    print(f"ten million episodes: {measure_peak_megabytes(command):.0f} MB")


def measure_sweep() -> None:
    """Print the time of 200 configurations of 20 episodes, including the plot and the summary."""
    alphas = [0.001 * index for index in range(1, 21)]
    lambdas = [0.5 + 0.05 * index for index in range(10)]
    Path("sweep.toml").write_text(
        "episodes = 20\n[environments.mountain-car]\n[agents.sarsa]\n"
        f"options = {{ order = 3 }}\ngrid = {{ alpha = {alphas}, lambda = {lambdas} }}\n"
    )
    for run_count in (10, 30):
        arguments = "run", "sweep.toml", "--workers=1", "--runs", run_count
        output = run_command([sys.executable, "-c", _TIMED_CLI_SCRIPT, *arguments])
        print(f"a sweep of 200, {run_count} runs each:", output.splitlines()[-1])


def measure_validation() -> None:
    """Print the cost of validation on the direct link, alternating with and without it."""
    from rlwire.experiment import run

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    for env, order, runs in [("mountain-car", 3, 1), ("mountain-car", 3, 500), ("acrobot", 5, 50)]:
        with ExitStack() as stack:
            address_pairs = [
                [
                    stack.enter_context(start_server("chrt", "--batch", 0, *cli, *role, "--quiet"))
                    for role in (("agent", "sarsa"), ("env", env))
                ]
                for cli in (RLWIRE, [sys.executable, "-c", _UNVALIDATED_CLI_SCRIPT])
            ]
            settings = {"agent_options": {"order": order}, "runs": runs, "steps": 500, "workers": 1}
            ratios = []
            for _ in range(15):
                validated_rate, unvalidated_rate = (
                    run(*addresses, picture=False, **settings).manifest.steps_per_second
                    for addresses in address_pairs
                )
                ratios.append(validated_rate / unvalidated_rate)
        print(f"{env} {order}, {runs} lanes: checks cost {1 - statistics.median(ratios):.1%}")
    os.sched_setaffinity(0, cores)


def measure_tls() -> None:
    """Print the rate over TLS between two network namespaces. Creating them requires root."""
    sys.path.append(str(BENCHMARKS_DIRECTORY.parent / "tests"))
    from support.network import HOSTS, create_two_hosts, make_certificate

    certificate, key = make_certificate(Path.cwd(), "lab")
    _, server_host = HOSTS
    os.environ["RLWIRE_TOKEN"] = os.urandom(16).hex()
    server_flags = "--tls-cert", certificate, "--tls-key", key, "--listen", f"{server_host}:0"
    with (
        create_two_hosts() as (client_prefix, server_prefix),
        start_server(
            *server_prefix, *RLWIRE, "env", "mountain-car", "--quiet", *server_flags
        ) as env,
    ):
        for run_count in (1, 100):
            budget = "--runs", run_count, "--steps", int(3_000 * DURATION_SECONDS)
            flags = "--agent=sarsa", "--env", env, "--tls-ca", certificate, *budget
            summary = run_command([*client_prefix, *RLWIRE, "run", *flags])
            rate_line = next(line for line in summary.splitlines() if "steps/s" in line)
            print(f"TLS, {run_count} runs:", rate_line)


MEASUREMENTS = {
    "start-up": measure_start_up,
    "memory": measure_memory,
    "sweep": measure_sweep,
    "checks": measure_validation,
    "hosts": measure_tls,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as working_directory, chdir(working_directory):
        for name in sys.argv[1:] or MEASUREMENTS:
            MEASUREMENTS[name]()
