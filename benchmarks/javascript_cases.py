"""The example agent in JavaScript, over gRPC."""

import shlex
from collections.abc import Iterator

from timing import EXAMPLES_DIRECTORY, Case, measure_dm_env_rpc, measure_rlwire_rate, run_command

JAVASCRIPT_DIRECTORY = EXAMPLES_DIRECTORY / "javascript"


def generate_cases() -> Iterator[Case]:
    """Yield this group's cases."""
    yield Case(
        "The JavaScript agent on mountain car, 100 runs",
        _measure_javascript_agent,
        {"dm_env_rpc, empty loop": measure_dm_env_rpc},
        target=40,
    )


def _measure_javascript_agent() -> float:
    run_command(
        ["npm", "install", "--prefix", JAVASCRIPT_DIRECTORY, "--no-package-lock", "--silent"]
    )
    agent = "cmd:" + shlex.join(["node", str(JAVASCRIPT_DIRECTORY / "agent.js")])
    return measure_rlwire_rate("--agent", agent, "--env", "mountain-car", "--runs", 100)
