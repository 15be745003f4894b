"""Operating a server: its status, draining it, and serving another server's command."""

import os
import shlex
import signal
import sys

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rlwire.cli.status import format_status, print_status
from rlwire.glue.errors import OptionError, PeerLostError, UnsupportedError
from rlwire.glue.protocol.services import STATUS_METHOD
from rlwire.v1.status_pb2 import GetStatusResponse, SessionStatus
from support import FAULTY_SERVER, assert_same_rows, find_free_port, wait_until
from support.grpc_servers import NO_PROXY, connect_environment, reset_first_lane
from support.network import make_certificate

COUNTER_ENV = """
import gymnasium

class Counter(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, False, False, {}
"""


def get_health(address):
    with grpc.insecure_channel(address, [NO_PROXY]) as channel:
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 30)
    return response.ServingStatus.Name(response.status)


def request_status(factory):
    return GetStatusResponse.FromString(factory.connection.call_unary(STATUS_METHOD, b""))


def step_all_lanes(session, lane_count, step_count):
    lanes = np.arange(lane_count, dtype=np.int32)
    for step in range(step_count):
        reset = np.full(lane_count, step == 0, np.uint8)
        session.step(lanes, reset, session.task.actions.zeros(lane_count))


def test_drain_serves_open_sessions_and_refuses_new_clients(serve):
    server = serve("env", "acrobot")
    with connect_environment(server.address) as first, connect_environment(server.address) as other:
        other.describe()
        with first.open({}, [0], [0]) as session:
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: get_health(server.address) == "NOT_SERVING")
            assert request_status(other).draining
            for call_server in other.describe, lambda: other.open({}, [0], [0]):
                with pytest.raises(PeerLostError, match="shutting down"):
                    call_server()
            first.open({}, [1], [1]).close()  # As for an evaluation.
            assert reset_first_lane(session).rewards.tolist() == [0]
            assert server.process.poll() is None
        assert server.process.wait(20) == 0  # The default timeout is 25 s.
    log = server.log.read_text()
    assert "received SIGTERM" in log
    assert "draining for up to 25 s; open sessions: 1" in log
    assert log.endswith("drained\n")


def test_drain_cancels_sessions_after_its_timeout(serve):
    server = serve("env", "acrobot", "--drain-seconds=0.2")
    with connect_environment(server.address) as factory, factory.open({}, [0], [0]) as session:
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(20) == 0
        with pytest.raises(PeerLostError):
            reset_first_lane(session)
    assert "the drain timed out; cancelled sessions: 1" in server.log.read_text()


@pytest.mark.slow
def test_status_counts_steps_of_sessions_in_child_processes(serve, tmp_path, capsys):
    (tmp_path / "counter.py").write_text(COUNTER_ENV)
    server = serve("env", "counter.py:Counter")
    with (
        connect_environment(server.address) as local,
        connect_environment(server.address, transport="grpc") as remote,
        local.open({}, [0, 1], [0, 1]) as first,
        remote.open({}, [0], [0]) as second,
    ):
        step_all_lanes(first, lane_count=2, step_count=7)
        step_all_lanes(second, lane_count=1, step_count=3)
        status = request_status(local)
        assert [(row.lanes, row.steps) for row in status.sessions] == [(2, 14), (1, 3)]
        descendants = psutil.Process(server.process.pid).children(recursive=True)
        assert {row.process_id for row in status.sessions} <= {child.pid for child in descendants}
        assert 2**20 < status.sessions[0].memory_bytes < status.memory_bytes
    print_status(server.address)
    assert "0 open of at most 128, 2 closed" in capsys.readouterr().out


def test_status_table_has_rates_since_earlier_status():
    def create_status(*sessions):
        return GetStatusResponse(
            role="agent",
            name="a\x1b[2J",
            max_sessions=8,
            uptime_seconds=3661,
            memory_bytes=2**27,
            sessions=[SessionStatus(client="c", lanes=2, **fields) for fields in sessions],
        )

    earlier = create_status({"id": 1, "open_seconds": 10, "steps": 100})
    later = create_status(
        {"id": 1, "open_seconds": 12, "steps": 5100, "memory_bytes": 2048},
        {"id": 2, "open_seconds": 0.5, "steps": 20, "runs_loop": True, "process_id": 77},
    )
    lines = [" ".join(line.split()) for line in format_status(later, earlier).splitlines()]
    assert lines[0] == r"agent 'a\x1b[2J': serving, up 1:01:01, 128 MiB"
    assert lines[-2:] == [
        "c session 0:00:12 2 5,100 2,500 2.0 KiB server",
        "c run 0:00:00 2 20 40 - 77",
    ]


def test_status_of_other_servers_is_a_clear_error(faulty_server):
    with pytest.raises(UnsupportedError, match="does not implement StatusService"):
        print_status(faulty_server)
    with pytest.raises(PeerLostError, match="Check that it is running"):
        print_status(f"127.0.0.1:{find_free_port()}")


@pytest.mark.slow
def test_served_command_gets_tls_and_token_and_is_restarted(serve, run, faulty_server, tmp_path):
    certificate, key = make_certificate(tmp_path, "lab")
    (token_file := tmp_path / "token").write_text("secret")
    command = [sys.executable, str(FAULTY_SERVER)]
    server = serve(
        *("env", f"cmd:{shlex.join(command)}", "--allow=length", "--token-file", token_file),
        *("--tls-cert", certificate, "--tls-key", key),
    )

    def find_program():
        children = psutil.Process(server.process.pid).children()
        (program,) = (child for child in children if child.cmdline() == command)
        return program

    with pytest.raises(OptionError, match="refused the call"):
        print_status(server.address, tls_ca=certificate)
    assert find_program().environ()["RLWIRE_TOKEN"] not in ("", "secret")
    os.kill((first_program := find_program()).pid, signal.SIGKILL)
    wait_until(lambda: first_program.status() == psutil.STATUS_ZOMBIE)
    flags = {"runs": 2, "episodes": 3, "env_options": {"length": 5}}
    results = run("random", server.address, tls_ca=certificate, token_file=token_file, **flags)
    assert_same_rows(results, run("random", faulty_server, **flags))
    program = find_program()
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(20) == 0
    assert not program.is_running()
