"""Served environments behind a proxy on loopback that adds a 20 ms round trip."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from timing import (
    BENCHMARKS_DIRECTORY,
    DURATION_SECONDS,
    EXAMPLES_DIRECTORY,
    RLWIRE,
    Case,
    measure_rlwire_rate,
    measure_single_budget,
    start_server,
)

ROUND_TRIP_SECONDS = 0.02
RUN_COUNT = 30
THERMOSTAT = f"{EXAMPLES_DIRECTORY}/python/thermostat.py:Thermostat"
CORRIDOR = f"{BENCHMARKS_DIRECTORY.parent}/tests/support/cases.py:Walk"
PYTHON_PAIRS = {
    "tabular": (f"{EXAMPLES_DIRECTORY}/python/q_learning.py:QLearning", CORRIDOR),
    "NumPy": (f"{EXAMPLES_DIRECTORY}/python/numpy_sarsa.py:SarsaLambda", THERMOSTAT),
}


def generate_cases() -> Iterator[Case]:
    """Yield this group's cases."""
    flags = "--agent", "sarsa", "--runs", 1
    for title, environment in (("acrobot", "acrobot"), ("Python environment", THERMOSTAT)):
        yield Case(
            f"20 ms, sarsa on a served {title}, 1 run",
            partial(_measure_hosted_rate, environment, *flags),
            {"no server": partial(measure_rlwire_rate, *flags, "--env", environment)},
            target=0.7,
        )
    for title, pair in PYTHON_PAIRS.items():
        yield Case(
            f"20 ms, a {title} Python agent on a served Python environment, {RUN_COUNT} runs",
            partial(_measure_overlapped_rate, *pair),
            {"one step for each round trip": lambda: RUN_COUNT / ROUND_TRIP_SECONDS},
            target=0.7,
        )


@contextmanager
def _serve_through_proxy(environment: str) -> Iterator[str]:
    proxy_path = BENCHMARKS_DIRECTORY / "delaying_proxy.py"
    with (
        start_server(*RLWIRE, "env", environment, "--quiet") as address,
        start_server(sys.executable, proxy_path, address, ROUND_TRIP_SECONDS) as proxy_address,
    ):
        yield proxy_address


def _measure_hosted_rate(environment: str, *flags: object) -> float:
    with _serve_through_proxy(environment) as address:
        return measure_rlwire_rate(*flags, "--env", address)


def _measure_overlapped_rate(agent: str, environment: str) -> float:
    """Return the rate from the first step to the last, which includes starting the processes."""
    steps = int(6 * DURATION_SECONDS / ROUND_TRIP_SECONDS)
    with _serve_through_proxy(environment) as address:
        # On one machine, the local channel would carry the steps around the proxy.
        flags = "--agent", agent, "--env", address, "--runs", RUN_COUNT, "--transport", "grpc"
        measurement = measure_single_budget(flags, steps)
    return measurement.steps / measurement.seconds
