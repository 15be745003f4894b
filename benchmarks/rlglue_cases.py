"""An RL-Glue agent in C, with an environment in the controller."""

import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path

from timing import PEERS_DIRECTORY, Case, measure_dm_env_rpc, measure_rlwire_rate, run_command


def generate_cases() -> Iterator[Case]:
    """Yield this group's cases."""
    peers = {"dm_env_rpc": measure_dm_env_rpc}
    yield Case("an RL-Glue agent in C on mountain car", _measure_c_agent, peers, target=5)


def _measure_c_agent() -> float:
    with tempfile.TemporaryDirectory() as build_directory:
        program = Path(build_directory, "agent")
        run_command(["cc", "-O2", "-o", program, PEERS_DIRECTORY / "rlglue_agent.c", "-lm"])
        agent = "rlglue:cmd:" + shlex.join([str(program), "{port}"])
        return measure_rlwire_rate("--agent", agent, "--env=mountain-car", "--runs=1")
