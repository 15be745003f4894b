"""Kills, pauses and disconnects agents, environments and controllers during experiments.

Each fault must end in the rows of an uninterrupted experiment, or in a clear error after which
`resume` gives those rows. Nothing may hang, and no process may outlive its controller.

usage: PYTHONPATH=tests python tests/campaigns/faults.py [FAULTS [SEED]]
"""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from rlwire.experiment import load, resume, run
from support import (
    RLWIRE,
    RunningServer,
    assert_same_rows,
    count_rows,
    get_error_line,
    start_cli,
    wait_for_exit,
    wait_until,
)
from support.storage import count_partial_episodes
from support.tcp_proxy import TcpProxy

TIMEOUT_SECONDS = 3
RUN_COUNT = 8
SPECS = {"agent": "sarsa", "env": "acrobot"}
FLAGS = f"-A order=2 -E start=uniform --runs {RUN_COUNT} --lanes 2 --episodes 25 --max-steps 30"
FAULTS = ["kill and restart", "kill", "short pause", "long pause", "disconnect"]


class ProxiedServer:
    """A server behind a proxy, which listens on the same port again after a restart."""

    def __init__(self, role, log_directory):
        self._command = [*RLWIRE, role, SPECS[role]]
        self._log_path = log_directory / f"{role}.log"
        self.server = RunningServer(self._command, self._log_path)
        self.proxy = TcpProxy(self.server.address)

    def restart_if_exited(self):
        if self.server.process.poll() is not None:
            self.server.stop()
            command = [*self._command, "--listen", self.server.address]
            self.server = RunningServer(command, self._log_path)


class SpawnedServer:
    """A child of the controller, with the methods of `Popen` that `inject_fault` calls."""

    def __init__(self, controller, role):
        descendants = psutil.Process(controller.pid).children(recursive=True)
        self._process = next(process for process in descendants if role in process.cmdline())

    def send_signal(self, number):
        with suppress(psutil.NoSuchProcess):  # The controller may have stopped it already.
            self._process.send_signal(number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def wait(self):
        """Do nothing, since only the controller can wait for its child."""


def inject_fault(fault, target, servers, process):
    """Apply `fault` to the server of the role `target` if `servers` has one, or to `process`."""
    if target in servers:
        process = servers[target].server.process
    if fault == "disconnect":
        for server in [servers[target]] if target in servers else servers.values():
            server.proxy.drop_connections()
    elif fault.startswith("kill"):
        process.kill()
        process.wait()
        if fault == "kill and restart" and target in servers:
            servers[target].restart_if_exited()
    else:
        process.send_signal(signal.SIGSTOP)
        time.sleep(0.5 if fault == "short pause" else TIMEOUT_SECONDS + 1)
        process.send_signal(signal.SIGCONT)


def find_trial_processes(output_directory):
    """Return the running processes that the trial with `output_directory` started."""
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("CAMPAIGN_TRIAL") == str(output_directory):
                processes.append(process)
    return processes


def build_link_flags(link, target, fault, servers):
    specs = {role: server.proxy.address for role, server in servers.items()}
    flags = ["--wait", 15 if fault == "kill and restart" else 1]
    flags += "--timeout", 30 if link == "spawn" else TIMEOUT_SECONDS
    if link == "in-process":
        local_role = "agent" if target == "env" else "env"
        specs[local_role] = SPECS[local_role]
    elif link == "spawn":
        specs = SPECS
        flags.append("--spawn")
    else:
        flags += "--link", link
    return ["--agent", specs["agent"], "--env", specs["env"], *flags]


def resume_after_failure(completed, output_directory, expected):
    """Check the error and the stored rows of the command `completed`, and resume its results."""
    assert completed.returncode < 0 or "rlwire resume" in get_error_line(completed)
    stored = load(output_directory)
    is_stored = np.isin(expected.episodes["run"], stored.runs["run"])
    np.testing.assert_array_equal(stored.episodes, expected.episodes[is_stored])
    resume(output_directory, picture=False, spawn=False, workers=1)


def run_trial(rng, servers, output_directory, expected):
    """Return the fault and its outcome, or None if the experiment ended before the fault."""
    link = rng.choice(["in-process", "direct", "relay", "spawn"])
    target = rng.choice(["agent", "env", "controller"])
    fault = rng.choice(FAULTS)
    if link == "spawn" and fault == "disconnect":
        fault = "kill and restart"
    flags = [*FLAGS.split(), *build_link_flags(link, target, fault, servers)]
    flags += "--transport", rng.choice(["auto", "grpc"]), "--out", output_directory
    variables = {**os.environ, "CAMPAIGN_TRIAL": str(output_directory)}
    controller = start_cli("run", *flags, env=variables)

    episode_count = rng.randint(1, 150)
    wait_until(
        lambda: (
            controller.poll() is not None
            or count_partial_episodes(output_directory) >= episode_count
        )
    )
    time.sleep(rng.uniform(0, 0.05))
    is_running = controller.poll() is None and count_rows(output_directory / "runs.csv") < RUN_COUNT
    if is_running and link == "spawn" and target in servers:
        inject_fault(fault, target, {}, SpawnedServer(controller, target))
    elif is_running:
        inject_fault(fault, target, servers, controller)

    completed = wait_for_exit(controller, timeout=90)
    assert "Traceback" not in completed.stderr, completed.stderr
    _, surviving_processes = psutil.wait_procs(find_trial_processes(output_directory), timeout=10)
    assert not surviving_processes
    for server in servers.values():
        server.restart_if_exited()
    outcome = "exact rows"
    if completed.returncode:
        resume_after_failure(completed, output_directory, expected)
        outcome = "killed, then resumed" if completed.returncode < 0 else "error, then resumed"
    assert_same_rows(load(output_directory), expected)
    assert count_rows(output_directory / "episodes.csv") == len(expected.episodes)
    return (fault, outcome) if is_running else None


def main(fault_count=200, seed=0):
    rng = random.Random(seed)
    outcome_counts = Counter()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        options = {"agent_options": {"order": 2}, "env_options": {"start": "uniform"}}
        settings = {"runs": RUN_COUNT, "episodes": 25, "max_steps": 30, "picture": False}
        expected = run(*SPECS.values(), out=directory / "expected", **options, **settings)
        servers = {role: ProxiedServer(role, directory) for role in SPECS}
        try:
            while outcome_counts.total() < fault_count:
                output_directory = Path(tempfile.mkdtemp(dir=directory))
                if outcome := run_trial(rng, servers, output_directory, expected):
                    outcome_counts[outcome] += 1
        finally:
            for server in servers.values():
                server.server.stop()
    for (fault, outcome), count in sorted(outcome_counts.items()):
        print(f"{count:4}  {fault}: {outcome}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
