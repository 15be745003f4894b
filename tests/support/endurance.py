"""Workloads that a long-lived server must sustain."""

import threading
from functools import partial

import numpy as np

from rlwire.agents.builtin import BuiltinAgentFactory
from rlwire.envs.builtin import BuiltinEnvironmentFactory
from rlwire.glue.loop.events import Episodes, Opened
from rlwire.glue.loop.execution import execute
from rlwire.glue.loop.plan import Budget, Plan, PlannedRun
from rlwire.glue.protocol.remote import RemoteAgentFactory
from rlwire.glue.transport.address import Address, ClientOptions


def check_concurrent_sessions(threads, address, sessions):
    """Return whether `sessions` concurrent Sarsa sessions give the rows that each gives alone."""
    expected_rows = [_collect_rows(BuiltinAgentFactory("sarsa"), None, i) for i in range(sessions)]
    with RemoteAgentFactory(Address.parse(address), ClientOptions()) as agents:
        collect_rows = partial(_collect_rows, agents, threading.Barrier(sessions))
        return expected_rows == list(threads.map(collect_rows, range(sessions)))


def _collect_rows(agents, open_barrier, run_index):
    options = {"order": str(2 + run_index % 3)}
    plan = Plan(
        [PlannedRun.from_seed(0, run_index)], options, {"start": "uniform"}, Budget(8, 0, 8)
    )
    batches = []
    for event in execute(plan, agents, BuiltinEnvironmentFactory("acrobot")):
        if isinstance(event, Opened) and open_barrier:
            open_barrier.wait(120)
        elif isinstance(event, Episodes):
            batches.append(event.rows)
    return np.concatenate(batches).tolist()
