"""Online IBP-V against NumPy. As a program, it checks the cost of a run of a million steps."""

import sys
import time
from collections.abc import Iterator
from functools import cache, partial
from statistics import median

import psutil
from timing import (
    DURATION_SECONDS,
    PEERS_DIRECTORY,
    Case,
    measure_rlwire_rate,
    measure_single_budget,
    run_command,
)

# Columns are added as a run proceeds, so rlwire and the peer must run equally many steps.
STEP_COUNT = 25_000 if DURATION_SECONDS >= 1 else 500
CHAIN_FLAGS = "--env", "random-chain", "-Efeatures=1000", "--runs", 100, "--checkpoints", 0
PAPER_FLAGS = "--agent", "ibp-v", "-Avariant=paper", "-Abasis=identity", *CHAIN_FLAGS


def generate_cases() -> Iterator[Case]:
    """Yield this group's cases."""
    peers = {
        "plain NumPy, a run at a time": partial(_measure_numpy_peer, "sequential"),
        "NumPy over all 100 runs at once": partial(_measure_numpy_peer, "batched"),
    }
    title = "online IBP-V, 1,000 features, 100 runs, one core"
    yield Case(title, _measure_online_ibp, peers, target=5)
    yield Case(
        "IBP-V control on acrobot, 100 runs",
        partial(measure_rlwire_rate, "--agent", "ibp-v", "--env", "acrobot", "--runs", 100),
        peers={},
    )


def _measure_online_ibp() -> float:
    steps, seconds = measure_single_budget([*PAPER_FLAGS, "--workers=1"], STEP_COUNT, one_core=True)
    return steps / seconds


@cache
def _measure_numpy_peer(mode: str) -> float:
    command = [sys.executable, PEERS_DIRECTORY / "numpy_ibp.py", mode, STEP_COUNT]
    return float(run_command(command, one_core=True))


def has_constant_cost(variant: str, run_count: int = 10, interval_steps: int = 100_000) -> bool:
    """Return whether CPU time per step and memory stay constant over ten intervals.

    The first interval is excluded, since the matrix W is still filling.
    """
    from rlwire.agents.builtin import BuiltinAgentFactory
    from rlwire.envs.builtin import BuiltinEnvironmentFactory
    from rlwire.glue.loop.events import Metrics
    from rlwire.glue.loop.execution import execute
    from rlwire.glue.loop.plan import Budget, Plan, PlannedRun

    plan = Plan(
        [PlannedRun.from_seed(0, index) for index in range(run_count)],
        {"variant": variant, "basis": "identity"},
        {"features": "1000"},
        Budget(steps=10 * interval_steps),
        checkpoints=10,
    )
    factories = BuiltinAgentFactory("ibp-v"), BuiltinEnvironmentFactory("random-chain")
    microseconds = []
    megabytes = []
    start_time = time.process_time()
    for event in execute(plan, *factories):
        if not (isinstance(event, Metrics) and event.name == "eta"):
            continue
        if event.steps[0] > interval_steps:
            elapsed_seconds = time.process_time() - start_time
            microseconds.append(elapsed_seconds / (run_count * interval_steps) * 1e6)
            megabytes.append(psutil.Process().memory_info().rss / 1e6)
            print(
                f"{variant}, step {event.steps[0]:,}: {microseconds[-1]:.2f} µs a step, "
                f"{megabytes[-1]:.1f} MB, {len(event.runs)} runs, η {median(event.values):.3f}"
            )
        start_time = time.process_time()
    is_time_constant = median(microseconds[-3:]) < 1.2 * median(microseconds[:3])
    return is_time_constant and megabytes[-1] < megabytes[0] + 2


if __name__ == "__main__":
    verdicts = [has_constant_cost(variant) for variant in ("stable", "paper")]
    print("constant" if all(verdicts) else "not constant")
    sys.exit(not all(verdicts))
