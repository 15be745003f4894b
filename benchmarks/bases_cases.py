"""Other bases against a Fourier basis of equal size, and sampled PVFs against SciPy."""

import sys
from collections.abc import Iterator
from functools import partial

from timing import DURATION_SECONDS, PEERS_DIRECTORY, Case, measure_rlwire_rate, run_command

SARSA_FLAGS = "--agent", "sarsa", "-Atraces=accumulating", "--runs", 100, "--workers", 1
# Small enough that no run diverges, which would leave part of the step budget unused.
STEP_SIZES = {"fourier": 0.0005, "rbf": 0.005, "polynomial": 0.0005, "pvf": 0.01}


def generate_cases() -> Iterator[Case]:
    """Yield this group's cases."""
    for env, order in (("mountain-car", 3), ("acrobot", 3), ("acrobot", 5)):
        peers = {"our Fourier basis": partial(_measure_basis, "fourier", env, order)}
        for basis in ("rbf", "polynomial"):
            title = f"{basis} order {order}, {env}, 100 runs, one core"
            yield Case(title, partial(_measure_basis, basis, env, order), peers, target=0.8)
    pvf_settings = ("mountain-car", 500, 5, 36), ("acrobot", 1_400, 3, 256)
    for env, node_count, order, feature_count in pvf_settings:
        measure_peer = partial(_measure_scipy_pvf, env, node_count, feature_count)
        yield Case(
            f"{feature_count} sampled PVFs on {node_count:,} nodes, {env}, 100 runs, one core",
            partial(_measure_basis, "pvf", env, order, f"-Anodes={node_count}"),
            {"NumPy, SciPy and Gymnasium": measure_peer},
            target=10,
        )


def _measure_basis(basis: str, env: str, order: int, *extra_flags: str) -> float:
    options = f"-Abasis={basis}", f"-Aorder={order}", f"-Aalpha={STEP_SIZES[basis]}"
    return measure_rlwire_rate(*SARSA_FLAGS, "--env", env, *options, *extra_flags, one_core=True)


def _measure_scipy_pvf(env: str, node_count: int, feature_count: int) -> float:
    arguments = env, node_count, feature_count, STEP_SIZES["pvf"], DURATION_SECONDS
    command = [sys.executable, PEERS_DIRECTORY / "numpy_pvf.py", *arguments]
    return float(run_command(command, one_core=True))
