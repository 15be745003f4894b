"""gRPC specifics: statuses, limits, keepalive, socket paths and the stream backends."""

import sys
import threading
import time
from contextlib import closing

import grpc
import pytest

from rlwire.glue.errors import LimitError, OptionError, PeerLostError, RlwireError
from rlwire.glue.transport.address import Address, ClientOptions, ServerOptions
from rlwire.glue.transport.grpc import public_streams, raw_streams, status, streams
from rlwire.glue.transport.grpc.server import GrpcServer
from rlwire.glue.transport.timeouts import ResponseTimer, connect_with_retry
from rlwire.v1 import agent_pb2_grpc, environment_pb2, environment_pb2_grpc
from support import assert_same_rows, get_error_line, run_cli
from support import faulty_server as faulty_server_module
from support.grpc_servers import NO_PROXY, connect_environment, serve_servicer

ADD_ENVIRONMENT = environment_pb2_grpc.add_EnvironmentServiceServicer_to_server
ADD_AGENT = agent_pb2_grpc.add_AgentServiceServicer_to_server


@pytest.fixture
def uncached_backend():
    streams.select_backend.cache_clear()
    yield
    streams.select_backend.cache_clear()


class SingleSessionEnvironment(faulty_server_module.Environment):
    def Describe(self, request, context):
        return environment_pb2.EnvironmentServiceDescribeResponse(description={"name": "single"})


class UndescribedAgent(faulty_server_module.Agent, agent_pb2_grpc.AgentServiceServicer):
    Describe = agent_pb2_grpc.AgentServiceServicer.Describe


@pytest.mark.parametrize("code", ["UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED"])
def test_error_keeps_status_details(code):
    class AbortingEnvironment(faulty_server_module.Environment):
        def Session(self, requests, context):
            context.abort(grpc.StatusCode[code], "the license server is down")

    with (
        serve_servicer(ADD_ENVIRONMENT, AbortingEnvironment()) as address,
        connect_environment(address) as factory,
        pytest.raises(RlwireError, match=f"{code}: the license server is down"),
    ):
        factory.open({}, [0], [0])


def test_describe_during_session_works_on_single_threaded_server():
    with (
        serve_servicer(ADD_ENVIRONMENT, SingleSessionEnvironment(), thread_count=1) as address,
        connect_environment(address, timeout=10) as factory,
        factory.open({}, [0], [0]),
    ):
        assert factory.describe().name == "single"


def test_experiment_runs_on_single_threaded_servers(run):
    with (
        serve_servicer(ADD_AGENT, UndescribedAgent(), thread_count=1) as agent,
        serve_servicer(ADD_ENVIRONMENT, SingleSessionEnvironment(), thread_count=1) as env,
    ):
        results = run(agent, env, runs=2, episodes=2, timeout=10)
    assert results.episodes["return"].tolist() == [3] * 4


def test_size_error_reports_server_limit():
    with (
        serve_servicer(ADD_ENVIRONMENT, faulty_server_module.Environment()) as address,
        connect_environment(address) as factory,
        pytest.raises(LimitError, match=r"5,24\d,\d+ bytes, but that server's limit is 4 MiB"),
    ):
        factory.open({"padding": "x" * 5 * 2**20}, [0], [0])


def test_size_error_reports_rlwire_limit():
    details = "CLIENT: Received message larger than max (200000000 vs. 134217728)"
    error = status.to_error(status.Status(grpc.StatusCode.RESOURCE_EXHAUSTED, details, ()), "it")
    assert "200,000,000 bytes, but rlwire's limit is 128 MiB" in str(error)


@pytest.mark.slow
def test_client_with_frequent_keepalive_stays_connected():
    def send_late_response(stream):
        request = stream.exchange()
        time.sleep(5.5)  # By default, gRPC disconnects a client at its fourth early ping.
        stream.send([request])

    keepalive = ("grpc.keepalive_time_ms", 1_000), ("grpc.http2.max_pings_without_data", 0)
    options = ServerOptions(Address.parse("0"))
    with (
        GrpcServer({}, {"/Test/Echo": send_late_response}, options) as server,
        closing(grpc.insecure_channel(server.address.target, [NO_PROXY, *keepalive])) as channel,
    ):
        assert list(channel.stream_stream("/Test/Echo")(iter([b"step"]))) == [b"step"]


def test_timer_expires_when_notice_cannot_be_printed():
    def print_notice(elapsed_seconds):
        raise BrokenPipeError

    expired = threading.Event()
    ResponseTimer(0.2, 0, print_notice, expired.set).wait_counter += 1
    assert expired.wait(60)


def test_connect_retries_until_success():
    attempts = iter([None, None, "connection"])
    assert connect_with_retry(attempts.__next__, "it", ClientOptions(), str) == "connection"


def test_connect_timeout_notifies_once_and_gives_hint():
    notices = []
    options = ClientOptions(wait=1.5, notify=notices.append)
    with pytest.raises(PeerLostError, match=r"it does not respond, after 1.5 s. Start it\."):
        connect_with_retry(lambda: None, "it", options, lambda: "Start it.")
    assert notices == ["waiting for it, for up to 1.5 s"]


@pytest.mark.slow
def test_socket_path_may_contain_uri_delimiters(serve, tmp_path):
    address = serve("env", "acrobot", "--listen", "unix:a#b?c%41.sock").address
    assert (tmp_path / "a#b?c%41.sock").is_socket()
    with connect_environment(address) as factory:
        assert factory.describe().name == "acrobot"


@pytest.mark.slow
def test_socket_path_in_missing_directory_is_rejected():
    result = run_cli("env", "acrobot", "--listen", "unix:missing/env.sock")
    assert "missing does not exist" in get_error_line(result)


@pytest.mark.parametrize("change", ["none", "renamed", "removed"])
def test_untested_grpcio_version_is_probed(monkeypatch, uncached_backend, change):
    monkeypatch.setattr(grpc, "__version__", "99.0.0")
    if change == "renamed":
        monkeypatch.setattr(raw_streams, "cygrpc", object())
    elif change == "removed":
        monkeypatch.setitem(sys.modules, raw_streams.__name__, None)
    assert streams.select_backend() is (raw_streams if change == "none" else public_streams)


@pytest.mark.slow
def test_public_backend_gives_same_rows_and_errors(run, serve, monkeypatch, uncached_backend):
    monkeypatch.setenv(streams.API_VARIABLE, "public")
    servers = serve("agent", "sarsa").address, serve("env", "acrobot").address
    budget = {"runs": 2, "episodes": 2, "max_steps": 30}
    expected = run("sarsa", "acrobot", **budget)
    for link, transport in (("direct", "grpc"), ("relay", "grpc"), ("direct", "auto")):
        assert_same_rows(run(*servers, link=link, transport=transport, **budget), expected)
    with pytest.raises(OptionError, match="alhpa"):
        run(*servers, agent_options={"alhpa": 1})
