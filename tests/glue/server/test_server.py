"""A server validates its clients, limits its sessions, and shuts down cleanly."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from rlwire.glue.errors import LimitError, OptionError, ProtocolError, RlwireError
from rlwire.glue.interfaces import Timestep
from support import get_error_line, run_cli, wait_until
from support.endurance import check_concurrent_sessions
from support.grpc_servers import NO_PROXY, connect_agent, connect_environment
from support.malformed import send_malformed_sessions
from support.tcp_proxy import TcpProxy

TRANSPORTS = pytest.mark.parametrize("transport", ["auto", "grpc"])


def is_healthy(address):
    with grpc.insecure_channel(address, [NO_PROXY]) as channel:
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 30)
    return response.status == response.SERVING


def test_health_service_reports_serving(shared):
    assert is_healthy(shared("agent", "sarsa"))


def test_reflection_lists_services(shared):
    address = shared("agent", "sarsa")
    with grpc.insecure_channel(address, [NO_PROXY]) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"rlwire.v1.AgentService", "rlwire.v1.RunService"} <= set(database.get_services())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["port", "path"])
def test_second_server_cannot_bind_same_address(serve, shared, kind):
    address = (
        shared("env", "acrobot")
        if kind == "port"
        else serve("env", "acrobot", "--listen=unix:env.sock").address
    )
    assert "cannot listen" in get_error_line(run_cli("env", "mountain-car", "--listen", address))
    with connect_environment(address) as factory:
        assert factory.describe().name == "acrobot"


@pytest.mark.slow
@TRANSPORTS
def test_full_server_frees_slot_of_unreachable_client(serve, transport):
    server = serve("env", "acrobot", "--max-sessions", 2, "--client-timeout", 2)
    proxy = TcpProxy(server.address)
    with (
        connect_environment(server.address, transport=transport) as direct,
        connect_environment(proxy.address, transport=transport) as proxied,
    ):
        sessions = [direct.open({}, [0], [0]), proxied.open({}, [0], [0])]
        with pytest.raises(LimitError, match="the server is full"):
            direct.open({}, [0], [0])
        assert is_healthy(server.address)

        proxy.is_forwarding.clear()
        wait_until(lambda: "session 2 closed" in server.log.read_text())
        direct.open({}, [0], [0]).close()
        # An idle client that is still connected keeps its session.
        assert sessions[0].frame(0).size
        for session in sessions:
            with suppress(RlwireError):
                session.close()
    proxy.close()


@pytest.mark.parametrize(
    "signal_number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_signal_shuts_server_down_cleanly(serve, tmp_path, signal_number):
    server = serve("env", "acrobot", "--listen", "unix:env.sock", "--drain-seconds=0")
    with connect_environment(server.address) as factory:
        factory.open({}, [0], [0]).close()
        open_session = factory.open({}, [0], [0])
        server.process.send_signal(signal_number)
        assert server.process.wait(30) == 0
        open_session.close()
    lines = [" ".join(line.split()[2:5]) for line in server.log.read_text().splitlines()]
    assert lines[:3] == ["session 1 opened", "session 1 closed", "session 2 opened"]
    assert "Traceback" not in server.log.read_text()
    assert not (tmp_path / "env.sock").exists()


@pytest.mark.parametrize(
    ("lanes", "reset", "actions", "message"),
    [
        ([0, 2], [1, 1], [0, 0], "named lane 2, but this session has lanes 0 to 1"),
        ([-1], [1], [0], "named lane -1"),
        ([0, 0], [1, 1], [0, 0], "expected distinct lanes in ascending order"),
        ([1], [0], [0], "stepped lane 1 out of order"),
        ([0], [0], [3], "choices 0 to 2"),
        ([0], [2], [0], "reset flag 2 in lane 0, expected 0 or 1"),
        ([0], [0, 0], [0], "(2 bytes of reset|10 bytes of arrays)"),
        ([], [], [], "named no lanes"),
    ],
)
@TRANSPORTS
def test_invalid_step_ends_only_its_session(shared, transport, lanes, reset, actions, message):
    def send_step(session, lanes, reset, actions):
        arrays = np.array(lanes, np.int32), np.array(reset, np.uint8)
        return session.step(*arrays, (np.array(actions, np.int32),))

    with (
        connect_environment(shared("env", "acrobot"), transport=transport) as factory,
        factory.open({}, [0, 1], [0, 1]) as valid_session,
        factory.open({}, [0, 1], [0, 1]) as invalid_session,
    ):
        for session in (valid_session, invalid_session):
            send_step(session, [0], [1], [0])
        with pytest.raises(ProtocolError, match=f"the client .*{message}"):
            send_step(invalid_session, lanes, reset, actions)
        assert send_step(valid_session, [0], [0], [0]).rewards == -1


@pytest.mark.parametrize(
    ("step_type", "reward", "observation", "message"),
    [(2, 0, 0, "out of order"), (1, np.inf, 0, "reward inf"), (1, 0, np.nan, "= nan")],
)
@TRANSPORTS
def test_agent_server_rejects_invalid_timestep(
    shared, transport, step_type, reward, observation, message
):
    with (
        connect_environment(shared("env", "acrobot")) as environments,
        connect_agent(shared("agent", "sarsa"), transport=transport) as agents,
        environments.open({}, [0], [0]) as environment,
    ):
        arrays = np.array([step_type], np.uint8), np.array([reward], float)
        timestep = Timestep(*arrays, (np.full((1, 4), observation, float),))
        with pytest.raises(ProtocolError, match=f"the client .*{message}"):
            agents.open({}, [0], environment.task).step(np.zeros(1, np.int32), timestep)


def test_session_option_cannot_name_code(run, shared, tmp_path):
    (tmp_path / "marker.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    with pytest.raises(OptionError, match="names code"):
        run(shared("agent", "sarsa"), "acrobot", agent_options={"basis": "marker.py:Basis"})
    assert not (tmp_path / "imported").exists()


@pytest.mark.slow
def test_served_basis_accepts_only_allowed_options(run, serve, tmp_path):
    (tmp_path / "basis.py").write_text(
        "class Scaled:\n"
        "    def __init__(self, scale=1, log_file=None): self.scale = scale\n"
        "    def __call__(self, observation): return self.scale * observation\n"
    )
    address = serve("agent", "sarsa", "-A", "basis=basis.py:Scaled", "--allow", "scale").address
    results = run(address, "acrobot", agent_options={"scale": 2, "alpha": 1e-4}, runs=1, steps=2)
    assert results.configs[0].agent.options["scale"] == 2
    with pytest.raises(OptionError, match="--allow log_file"):
        run(address, "acrobot", agent_options={"log_file": "anywhere"})


def test_concurrent_sessions_match_isolated_sessions(shared):
    with ThreadPoolExecutor(64) as threads:
        assert check_concurrent_sessions(threads, shared("agent", "sarsa"), sessions=64)


@pytest.mark.slow
@pytest.mark.parametrize(("role", "name"), [("agent", "sarsa"), ("env", "acrobot")])
def test_server_survives_malformed_requests(serve, role, name):
    server = serve(role, name)
    for seed, local in enumerate([False, True]):  # The endurance campaign sends many more.
        assert (
            send_malformed_sessions(role, server.address, 120, seed, local)["INVALID_ARGUMENT"] > 40
        )
    assert "a session failed" not in server.log.read_text()
    assert is_healthy(server.address)
