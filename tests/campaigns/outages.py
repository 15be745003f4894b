"""Cuts a run's network for a minute, and then briefly twenty times, on each link to a server.

A repeatable run must give the rows of an unbroken one. A rig's agent must receive every step.

usage: PYTHONPATH=tests python tests/campaigns/outages.py [SECONDS]
"""

import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from rlwire.experiment import run
from support import RLWIRE, ROOT, RunningServer, assert_same_rows, wait_until
from support.tcp_proxy import TcpProxy

COMPONENTS = f"{ROOT}/tests/support/outages.py"
SHORT_OUTAGE_COUNT = 20
STEP_SECONDS = 0.02
STEPS = 3_500
CASES = [
    ("sarsa", "Corridor", "in-process"),
    ("sarsa", "Corridor", "hosted"),
    (f"{COMPONENTS}:UnpicklableCountingAgent", "Rig", "in-process"),
    ("sarsa", "Rig", "hosted"),
]


def cause_outages(proxy, long_seconds, is_done):
    """Return the number of outages that occurred before `is_done` was set."""
    durations = [long_seconds] + [0.2] * SHORT_OUTAGE_COUNT
    wait_until(lambda: proxy.request_count > 20)
    time.sleep(5)  # The preflight ends first.
    for count, seconds in enumerate(durations):
        if is_done.wait(2.5):
            return count
        proxy.is_refusing = True
        proxy.drop_connections()
        time.sleep(seconds)
        proxy.is_refusing = False
    return len(durations)


def check_case(agent, name, link, long_seconds, directory):
    spec = f"{COMPONENTS}:{name}"
    flags = {"runs": 1, "steps": STEPS, "save_agents": True, "picture": False, "progress": False}
    directory.mkdir()
    server = RunningServer([*RLWIRE, "env", spec, f"-Edelay={STEP_SECONDS}"], directory / "log")
    is_done = threading.Event()
    with closing(TcpProxy(server.address)) as proxy, ThreadPoolExecutor() as executor:
        outages = executor.submit(cause_outages, proxy, long_seconds, is_done)
        try:
            connection = {"link": link, "transport": "grpc", "wait": long_seconds + 30}
            results = run(agent, proxy.address, out=directory / "cut", **connection, **flags)
        finally:
            is_done.set()
            server.stop()
    assert outages.result() == SHORT_OUTAGE_COUNT + 1, outages.result()
    assert results.episodes["steps"].sum() == STEPS
    if name == "Corridor":
        expected = run(agent, spec, out=directory / "unbroken", **flags)
        assert_same_rows(results, expected)
        assert results.state(0) == expected.state(0)
    elif agent != "sarsa":
        assert int(results.state(0)) == STEPS
    print(f"ok: {name} on the {link} link", flush=True)


def main(long_seconds):
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(len(CASES)) as executor:
        futures = [
            executor.submit(check_case, *case, long_seconds, Path(directory, str(index)))
            for index, case in enumerate(CASES)
        ]
        for future in futures:
            future.result()


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 60)
