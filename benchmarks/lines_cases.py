"""The line protocol: one run with a program in C, and four replicas of a slow simulator."""

import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from timing import (
    DURATION_SECONDS,
    PEERS_DIRECTORY,
    RLWIRE,
    Case,
    measure_dm_env_rpc,
    measure_rlwire_rate,
    run_command,
    start_server,
)

SIMULATOR_COMMAND = [sys.executable, str(PEERS_DIRECTORY / "sleeping_simulator.py")]
SIMULATOR_SPEC = "pipe:" + shlex.join(SIMULATOR_COMMAND)
SIMULATOR_STEP_SECONDS = 0.005
RUN_COUNT = 8


def generate_cases() -> Iterator[Case]:
    """Yield this group's cases."""
    peers = {"dm_env_rpc": measure_dm_env_rpc}
    yield Case("sarsa on a C program over pipe:, 1 run", _measure_c_program, peers, target=10)
    for route in "pipe:", "lines:", "address":
        yield Case(
            f"four replicas of a simulator that sleeps 5 ms a step, by {route}",
            partial(_measure_replicas, route, 4),
            {"one replica": partial(_measure_replicas, route, 1)},
            target=3.5,
        )


def _measure_c_program() -> float:
    with tempfile.TemporaryDirectory() as build_directory:
        program = Path(build_directory, "mountain_car")
        run_command(["cc", "-O2", "-o", program, PEERS_DIRECTORY / "lines_env.c", "-lm"])
        env = f"pipe:{shlex.quote(str(program))}"
        return measure_rlwire_rate("--agent=sarsa", f"--env={env}", "--runs=1")


def _measure_replicas(route: str, replica_count: int) -> float:
    """Divide a longer budget's extra steps by its extra seconds, so that start-up cancels out."""
    steps = max(int(DURATION_SECONDS * replica_count / (SIMULATOR_STEP_SECONDS * RUN_COUNT)), 1)
    short_seconds = _time_experiment(route, replica_count, steps)
    long_seconds = _time_experiment(route, replica_count, 3 * steps)
    return 2 * steps * RUN_COUNT / (long_seconds - short_seconds)


def _time_experiment(route: str, replica_count: int, steps: int) -> float:
    """Return the seconds that `rlwire run` takes, once its servers are listening."""
    with ExitStack() as stack:
        output_directory = stack.enter_context(tempfile.TemporaryDirectory())
        flags = [f"--runs={RUN_COUNT}", f"--steps={steps}", f"--out={output_directory}"]
        if route == "pipe:":
            flags += f"--env={SIMULATOR_SPEC}", f"--workers={replica_count}"
        elif route == "lines:":
            flags.append("--env=lines:0")
        else:
            for _ in range(replica_count):
                server = start_server(*RLWIRE, "env", SIMULATOR_SPEC, "--max-sessions=1", "--quiet")
                flags.append(f"--env={stack.enter_context(server)}")
        start_time = time.perf_counter()
        controller = subprocess.Popen(
            [*RLWIRE, "run", "--agent=random", *flags],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        assert controller.stderr is not None
        if route == "lines:":
            port = re.findall(r":(\d+)", controller.stderr.readline())[-1]
            for _ in range(replica_count):
                stack.enter_context(subprocess.Popen([*SIMULATOR_COMMAND, port]))
        _, errors = controller.communicate()
        assert controller.returncode == 0, errors
        return time.perf_counter() - start_time
