"""Measures rates in environment steps per second, excluding start-up."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
PEERS_DIRECTORY = BENCHMARKS_DIRECTORY / "peers"
EXAMPLES_DIRECTORY = BENCHMARKS_DIRECTORY.parent / "examples"
TOOLS_DIRECTORY = BENCHMARKS_DIRECTORY.parent / ".tools"
RLWIRE = [sys.executable, "-P", "-m", "rlwire.cli"]
DURATION_SECONDS = float(os.environ.get("RLWIRE_BENCHMARK_SECONDS", 5))

type MeasureRate = Callable[[], float]


class Case(NamedTuple):
    """One row of the comparison table.

    Attributes:
        title: The row's heading.
        measure_rate: Measures rlwire.
        peers: Measures each alternative, by name.
        target: The lowest acceptable ratio of rlwire's rate to the first peer's.
        is_headline: Whether `compare.py headline` selects the case.
    """

    title: str
    measure_rate: MeasureRate
    peers: dict[str, MeasureRate]
    target: float | None = None
    is_headline: bool = False


class Measurement(NamedTuple):
    """The total steps of an experiment, and the seconds that they took."""

    steps: float
    seconds: float


def run_command(command: Sequence[object], one_core: bool = False) -> str:
    """Run `command`, pinned to one core if `one_core`, and return its standard output."""

    def pin_to_last_core() -> None:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    return subprocess.run(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        preexec_fn=pin_to_last_core if one_core else None,
    ).stdout


def measure_call_rate(run_batch: Callable[[], object], batch_size: int) -> float:
    """Return the operations per second of `run_batch`, which performs `batch_size` of them."""
    operation_count = 0
    start_time = time.perf_counter()
    while (elapsed_seconds := time.perf_counter() - start_time) < DURATION_SECONDS:
        run_batch()
        operation_count += batch_size
    return operation_count / elapsed_seconds


def measure_single_budget(
    arguments: Sequence[object], steps: int, one_core: bool = False
) -> Measurement:
    """Return the total steps of `rlwire run` with the budget `steps`, and the seconds they took."""
    with tempfile.TemporaryDirectory() as output_directory:
        command = [*RLWIRE, "run", *arguments, "--steps", steps, "--out", output_directory]
        run_command(command, one_core)
        manifest = json.loads(Path(output_directory, "experiment.json").read_text())
    total_steps = steps * manifest["settings"]["runs"]
    return Measurement(total_steps, total_steps / manifest["steps_per_second"])


@cache
def measure_rlwire_rate(*arguments: object, steps: int = 200, one_core: bool = False) -> float:
    """Run `rlwire run` with two step budgets, and divide the extra steps by the extra seconds.

    Both budgets are long enough for every worker to start, so start-up cancels out.

    Args:
        *arguments: The arguments of `rlwire run`, without `--steps` and `--out`.
        steps: The first budget to try.
        one_core: Whether to pin the processes to one core.
    """
    short = measure_single_budget(arguments, steps, one_core)
    while short.seconds < DURATION_SECONDS / 2:
        steps = int(steps * min(0.9 * DURATION_SECONDS / short.seconds, 1_000))
        short = measure_single_budget(arguments, steps, one_core)
    while True:
        steps = int(steps * (1 + 1.5 * DURATION_SECONDS / short.seconds))
        long = measure_single_budget(arguments, steps, one_core)
        if long.seconds - short.seconds >= DURATION_SECONDS:
            return (long.steps - short.steps) / (long.seconds - short.seconds)


def measure_peak_megabytes(command: Sequence[object]) -> float:
    """Run `command`, and return the peak resident memory of its largest process."""
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return usage.ru_maxrss * 1024 / 1e6


@contextmanager
def start_server(*command: object) -> Iterator[str]:
    """Start a server, and yield its address."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            yield server.stdout.readline().removeprefix("listening on ").split()[0]
        finally:
            server.terminate()


@cache
def install_peer_environment(*packages: str) -> Path:
    """Return the interpreter of a virtual environment that has `packages`."""
    directory = TOOLS_DIRECTORY / "-".join(("peer", *packages))
    interpreter = directory / "bin/python"
    if not (directory / "installed").exists():
        run_command([sys.executable, "-m", "venv", "--clear", directory])
        run_command([interpreter, "-m", "pip", "install", "--quiet", *packages])
        (directory / "installed").touch()
    return interpreter


@cache
def measure_dm_env_rpc(one_core: bool = False) -> float:
    """Return the rate at which dm_env_rpc steps an empty environment."""
    interpreter = install_peer_environment("dm-env-rpc")
    command = [interpreter, PEERS_DIRECTORY / "dm_env_rpc_step.py", DURATION_SECONDS]
    return float(run_command(command, one_core))


@cache
def measure_rlmesh() -> float:
    """Return the rate at which RLMesh steps CartPole, with no agent."""
    interpreter = install_peer_environment("rlmesh", "gymnasium", "numpy")
    return float(run_command([interpreter, PEERS_DIRECTORY / "rlmesh_step.py", DURATION_SECONDS]))
