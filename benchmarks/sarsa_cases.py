"""Fourier Sarsa(λ) with the peers' settings, on each link."""

import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

from timing import (
    DURATION_SECONDS,
    PEERS_DIRECTORY,
    RLWIRE,
    TOOLS_DIRECTORY,
    Case,
    MeasureRate,
    install_peer_environment,
    measure_dm_env_rpc,
    measure_rlmesh,
    measure_rlwire_rate,
    measure_single_budget,
    run_command,
    start_server,
)

from rlwire.glue.errors import format_count

MOUNTAIN_CAR = "mountain-car"
ACROBOT = "acrobot"
PEER_OPTIONS = "-Aalpha=0.001", "-Alambda=0.9", "-Agamma=1", "-Aepsilon=0", "-Atraces=accumulating"
_RPC_PEERS = "dm_env_rpc", "dm_env_rpc pinned", "RLMesh"


class Row(NamedTuple):
    """One case. `setup` is a key of SETUPS, and `target` is the ratio to the first of `peers`."""

    setup: str
    env: str
    order: int
    run_count: int
    peers: tuple[str, ...]
    target: float | None = None
    is_headline: bool = False


# C runs on one core. Its precision is single, as rlwire's is, unless its name says otherwise.
ROWS = [
    Row("one core", MOUNTAIN_CAR, 3, 1, ("C",), 0.5, is_headline=True),
    Row("in-process", MOUNTAIN_CAR, 3, 10, ("C",), 1, is_headline=True),
    Row("in-process", MOUNTAIN_CAR, 3, 100, ("C",), 1.5, is_headline=True),
    Row("one core", ACROBOT, 5, 1, ("C",), 2, is_headline=True),
    Row("one core", ACROBOT, 5, 100, ("C",), 2, is_headline=True),
    Row("three shells", MOUNTAIN_CAR, 3, 1, ("dm_env_rpc", "RLMesh"), 25, is_headline=True),
    Row("three shells", ACROBOT, 5, 100, ("in-process",), 0.7, is_headline=True),
    Row("one core", ACROBOT, 7, 100, ("C",)),
    Row("one core, double", ACROBOT, 5, 100, ("C in double precision",)),
    Row("in-process", MOUNTAIN_CAR, 3, 1, ("NumPy", "C"), 2),
    Row("in-process", ACROBOT, 5, 1, ("NumPy", "C"), 2),
    Row("in-process", MOUNTAIN_CAR, 3, 100, ("JAX",), 2),
    Row("in-process", ACROBOT, 3, 100, ("JAX", "C"), 2),
    Row("in-process", ACROBOT, 5, 100, ("JAX", "C"), 2),
    Row("in-process", ACROBOT, 7, 100, ("JAX", "C"), 2),
    Row("in-process", ACROBOT, 5, 100, ("one worker",), 1.7),
    Row("in-process", MOUNTAIN_CAR, 3, 3_000, ("100 runs",), 0.9),
    Row("in-process", ACROBOT, 5, 3_000, ("100 runs",), 0.9),
    Row("three shells", MOUNTAIN_CAR, 3, 1_000, ("in-process",), 0.6),
    Row("three shells, gRPC", MOUNTAIN_CAR, 3, 1, ("dm_env_rpc", "RLMesh")),
    Row("three shells, gRPC", ACROBOT, 5, 100, ("in-process",)),
    Row("three shells, gRPC", MOUNTAIN_CAR, 3, 1_000, ("in-process",)),
    Row("`--spawn`", ACROBOT, 5, 100, ("JAX", "C"), 3),
    Row("`--spawn`", MOUNTAIN_CAR, 3, 1_000, _RPC_PEERS, 1_200),
    Row("`--spawn`", MOUNTAIN_CAR, 3, 1, (*_RPC_PEERS, "a bare echo"), 2),
    Row("`--spawn`, gRPC", ACROBOT, 5, 100, ("JAX", "C")),
    Row("`--spawn`, gRPC", MOUNTAIN_CAR, 3, 1_000, _RPC_PEERS),
    Row("`--spawn`, gRPC", MOUNTAIN_CAR, 3, 1, (*_RPC_PEERS, "a bare echo")),
]


def measure_sarsa(
    env: str, order: int, run_count: int, *flags: str, agent: str = "sarsa", one_core: bool = False
) -> float:
    """Return the rate of Fourier Sarsa. `agent` and `env` are specs, and `flags` are added."""
    arguments = "--agent", agent, "--env", env, f"-Aorder={order}", "--runs", run_count
    return measure_rlwire_rate(*arguments, *PEER_OPTIONS, *flags, steps=1_000, one_core=one_core)


def measure_served_sarsa(env: str, order: int, run_count: int, transport: str) -> float:
    """Return the rate with the agent and the environment in separate servers."""
    with (
        start_server(*RLWIRE, "agent", "sarsa", "--quiet") as agent_address,
        start_server(*RLWIRE, "env", env, "--quiet") as env_address,
    ):
        flag = f"--transport={transport}"
        return measure_sarsa(env_address, order, run_count, flag, agent=agent_address)


SETUPS: dict[str, Callable[[str, int, int], float]] = {
    "one core": partial(measure_sarsa, one_core=True),
    "one core, double": lambda *case: measure_sarsa(*case, "-Aprecision=double", one_core=True),
    "in-process": measure_sarsa,
    "three shells": partial(measure_served_sarsa, transport="auto"),
    "three shells, gRPC": partial(measure_served_sarsa, transport="grpc"),
    "`--spawn`": lambda *case: measure_sarsa(*case, "--spawn"),
    "`--spawn`, gRPC": lambda *case: measure_sarsa(*case, "--spawn", "--transport=grpc"),
}


def generate_cases() -> Iterator[Case]:
    """Yield this group's cases."""
    for row in ROWS:
        title = f"{row.setup}, {row.env} {row.order}, {format_count(row.run_count, 'run')}"
        measure_rate = partial(SETUPS[row.setup], row.env, row.order, row.run_count)
        peers = {name: _select_peer(name, row) for name in row.peers}
        yield Case(title, measure_rate, peers, row.target, row.is_headline)
    yield Case(
        "snapshots of `random` on mountain-car, 1,000 runs, episodes of 10,000 steps",
        _measure_random_agent,
        {"no snapshots": partial(_measure_random_agent, "--snapshot-seconds=0")},
        target=0.98,
        is_headline=True,
    )


def _select_peer(name: str, row: Row) -> MeasureRate:
    task = row.env, row.order
    peers: dict[str, MeasureRate] = {
        "C": partial(_measure_c_loop, *task, is_single=True),
        "C in double precision": partial(_measure_c_loop, *task, is_single=False),
        "JAX": partial(_measure_python_peer, "jax_gymnax.py", ("jax", "gymnax", "six"), *task),
        "NumPy": partial(_measure_python_peer, "numpy_gym.py", ("gymnasium",), *task),
        "a bare echo": _measure_grpc_echo,
        "dm_env_rpc": measure_dm_env_rpc,
        "dm_env_rpc pinned": partial(measure_dm_env_rpc, one_core=True),
        "RLMesh": measure_rlmesh,
        "in-process": partial(measure_sarsa, *task, row.run_count),
        "100 runs": partial(measure_sarsa, *task, 100),
        "one worker": partial(measure_sarsa, *task, row.run_count, "--workers=1"),
    }
    return peers[name]


def _measure_random_agent(*flags: str) -> float:
    """Time a whole experiment, since the difference of two would cancel the last snapshot."""
    pair = "--agent=random", "--env", MOUNTAIN_CAR
    size = "--runs=1000", "--lanes=1000", "--workers=1", "--max-steps=10000"
    steps, seconds = measure_single_budget([*pair, *size, *flags], int(150_000 * DURATION_SECONDS))
    return steps / seconds


@cache
def _measure_c_loop(env: str, order: int, is_single: bool) -> float:
    TOOLS_DIRECTORY.mkdir(exist_ok=True)
    program = TOOLS_DIRECTORY / "c_loop"
    flags = ["-O3", "-march=native", "-ffast-math"]
    if is_single:
        flags += ["-DSINGLE", "-fsingle-precision-constant"]
    run_command(["cc", *flags, PEERS_DIRECTORY / "c_loop.c", "-o", program, "-lm"])
    return float(run_command([program, env, order, DURATION_SECONDS], one_core=True))


@cache
def _measure_python_peer(script: str, packages: tuple[str, ...], env: str, order: int) -> float:
    interpreter = install_peer_environment(*packages)
    return float(run_command([interpreter, PEERS_DIRECTORY / script, env, order, DURATION_SECONDS]))


@cache
def _measure_grpc_echo() -> float:
    command = [sys.executable, PEERS_DIRECTORY / "grpc_echo.py", DURATION_SECONDS]
    return float(run_command(command, one_core=True))
