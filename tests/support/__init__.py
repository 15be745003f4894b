"""Helpers for the tests: real processes, and small agents and environments."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

from rlwire.glue import waiting

ROOT = Path(__file__).resolve().parents[2]
RLWIRE = [sys.executable, "-P", "-m", "rlwire.cli"]
FAULTY_SERVER = ROOT / "tests/support/faulty_server.py"
USER_COMPONENTS = ROOT / "tests/support/user_components.py"

# The Fourier paper's settings.
PAPER = {"alpha": 0.001, "lambda": 0.9, "gamma": 1, "epsilon": 0, "traces": "accumulating"}


def get_case_spec(name):
    """Return the spec of a class in `cases.py`."""
    return f"{ROOT}/tests/support/cases.py:{name}"


def get_fault_case_spec(name, module="components"):
    """Return the spec of a class or function in `fault_cases/`."""
    return f"{ROOT}/tests/support/fault_cases/{module}.py:{name}"


def run_cli(*arguments, env=None, **popen):
    """Run the command line and wait for it to exit."""
    return subprocess.run(
        [*RLWIRE, *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        **popen,
    )


def start_cli(*arguments, **popen):
    """Start the command line, for `wait_for_exit` to wait for."""
    command = [*RLWIRE, *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen
    )


def wait_for_exit(process, timeout=120):
    try:
        output = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def count_rows(path):
    return max(path.read_bytes().count(b"\n") - 1, 0) if path.exists() else 0


def list_returns(results):
    return results.episodes["return"].tolist()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get_error_line(result):
    """Return the single error line of a failed command, which must print no traceback."""
    assert result.returncode != 0, result.stdout
    assert "Traceback" not in result.stderr, result.stderr
    errors = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert len(errors) == 1, result.stderr
    assert result.stderr.splitlines()[-1] == errors[0]
    return errors[0]


class RunningServer:
    """A program that has printed "listening on ADDRESS". Its standard error goes to `log`."""

    def __init__(self, command, log, env=None, cwd=None):
        self.log = log
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env={**os.environ, **(env or {})},
                cwd=cwd,
            )
        line = self.process.stdout.readline()
        assert line.startswith("listening on "), line + log.read_text()
        self.address = line.split()[2]

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


def wait_until(condition, timeout=60):
    value = waiting.wait_until(condition, timeout, interval=0.02)
    assert value, f"the condition was still false after {timeout} s"
    return value


def assert_same_rows(first, second):
    for table in ("episodes", "evaluation", "metrics", "players", "player_evaluation", "runs"):
        np.testing.assert_array_equal(getattr(first, table), getattr(second, table), table)
