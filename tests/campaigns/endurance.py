"""Tests servers with a 2 GB memory limit: many sessions, then oversized and invalid requests.

usage: PYTHONPATH=tests python tests/campaigns/endurance.py [MALFORMED [SEED [SESSIONS]]]
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil

from rlwire.glue.loop.execution import execute
from rlwire.glue.loop.plan import Budget, Plan, PlannedRun
from rlwire.glue.protocol.remote import RemoteAgentFactory, RemoteEnvironmentFactory
from rlwire.glue.transport.address import Address, ClientOptions
from rlwire.v1.agent_pb2 import AgentServiceSessionRequest
from support import RLWIRE, RunningServer
from support.endurance import check_concurrent_sessions
from support.malformed import send_malformed_sessions

SPECS = {"agent": "sarsa", "env": "acrobot"}


def print_resource_usage(servers, session_count):
    for role, server in servers.items():
        process = psutil.Process(server.process.pid)
        print(
            f"{role} after {session_count} sessions: {process.memory_info().rss / 1e6:.1f} MB, "
            f"{process.num_threads()} threads, {process.num_fds()} files"
        )


def run_sessions(servers, session_count):
    """Run short sessions, alternating between the local channel and gRPC."""
    factory_pairs = [
        (
            RemoteAgentFactory(Address.parse(servers["agent"].address), options),
            RemoteEnvironmentFactory(Address.parse(servers["env"].address), options),
        )
        for options in (ClientOptions(), ClientOptions(transport="grpc"))
    ]
    for index in range(1, session_count + 1):
        plan = Plan([PlannedRun.from_seed(0, index)], budget=Budget(steps=2))
        list(execute(plan, *factory_pairs[index % 2]))
        if index in (session_count // 10, session_count // 2, session_count):
            print_resource_usage(servers, index)


def encode_open_request(seeds=(0,), options=None, shape=(4,)):
    box = {"shape": shape, "low": [0], "high": [1]}
    task = {"observations": {"box": box}, "actions": {"discrete": {"count": 3}}}
    request = AgentServiceSessionRequest(open={"seeds": seeds, "options": options, "task": task})
    return request.SerializeToString()


def assert_oversized_requests_are_rejected(address):
    requests = {
        "a message of 200 MiB": bytes(200 * 2**20),
        "a million lanes": encode_open_request(seeds=range(10**6)),
        "a space of 2^60 numbers": encode_open_request(shape=[2**30, 2**30]),
        "an image of 4 million numbers": encode_open_request(shape=[2_000, 2_000]),
        "order 1,000": encode_open_request(options={"order": "1000"}),
        "16,384 lanes at order 12": encode_open_request(range(16_384), {"order": "12"}),
        "an option of 10 MB": encode_open_request(options={"order": "[" * 10**7}),
    }
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        for name, request in requests.items():
            start_time = time.monotonic()
            try:
                list(channel.stream_stream("/rlwire.v1.AgentService/Session")(iter([request])))
                raise AssertionError(f"{name} was accepted")
            except grpc.RpcError as error:
                seconds = time.monotonic() - start_time
                print(f"{name}: rejected in {seconds:.2f} s: {error.details():.90}")


def assert_malformed_sessions_are_handled(role, server, count, seed):
    for is_local in (False, True):
        status_counts = send_malformed_sessions(role, server.address, count, seed, is_local)
        print(role, "local" if is_local else "grpc", dict(status_counts), flush=True)
    _, *failures = server.log.read_text().split("a session failed")
    assert not failures, {failure.partition(" closed after")[0] for failure in failures[:9]}


def main(malformed_count=100_000, seed=0, session_count=5_000):
    with tempfile.TemporaryDirectory() as log_directory:
        command = ["prlimit", f"--data={2 * 10**9}", *RLWIRE]
        servers = {
            role: RunningServer([*command, role, spec], Path(log_directory, role))
            for role, spec in SPECS.items()
        }
        try:
            run_sessions(servers, session_count)
            assert_oversized_requests_are_rejected(servers["agent"].address)
            for role, server in servers.items():
                assert_malformed_sessions_are_handled(role, server, malformed_count // 4, seed)
            with ThreadPoolExecutor(64) as threads:
                assert check_concurrent_sessions(threads, servers["agent"].address, 64)
            print("64 concurrent sessions then gave the same rows as each gives alone")
        finally:
            for server in servers.values():
                server.stop()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
