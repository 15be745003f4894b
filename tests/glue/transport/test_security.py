"""TLS, tokens, and access by other local users."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rlwire.experiment import load
from rlwire.glue.errors import OptionError
from rlwire.glue.protocol.services import ENVIRONMENT_SERVICE
from rlwire.glue.transport.address import Address, ClientOptions, ServerOptions
from rlwire.glue.transport.grpc.client import GrpcClient
from rlwire.glue.transport.grpc.server import GrpcServer
from rlwire.glue.transport.local.session import LocalChannel
from support import (
    RLWIRE,
    RunningServer,
    assert_same_rows,
    get_error_line,
    start_cli,
    wait_for_exit,
    wait_until,
)
from support.grpc_servers import NO_PROXY
from support.network import HOSTS, create_two_hosts, make_certificate
from support.other_user import OTHER_USER_ID, requires_root_on_linux
from support.storage import count_partial_episodes

TOKEN = "correct-horse-battery"
SHORT_RUNS = {"runs": 2, "episodes": 2, "max_steps": 50}
REFLECTION_METHOD = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
HEALTH_METHOD = "/grpc.health.v1.Health/Check"

# Prints the status of a call to each method. The other user may be unable to read the venv, so
# setuid follows the imports. The channel connects at its first call.
CLIENT_SCRIPT = """
import os, sys, grpc
user_id, target, token, *methods = sys.argv[1:]
with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
    os.setuid(int(user_id))
    for method in methods:
        metadata = [("authorization", f"Bearer {token}")]
        call = channel.stream_stream(method)(iter([b""]), 60, metadata)
        try:
            list(call)
        except grpc.RpcError:
            pass
        print(call.code().name)
"""


@pytest.fixture(scope="module")
def credentials(tmp_path_factory):
    directory = tmp_path_factory.mktemp("credentials")
    certificate, key = make_certificate(directory, "lab")
    token_file = directory / "token"
    token_file.write_text(TOKEN + "\r\n", "utf-8-sig")
    return SimpleNamespace(
        certificate=certificate,
        tls_flags=("--tls-cert", certificate, "--tls-key", key),
        token_flags=("--token-file", token_file),
        client_flags={"tls_ca": certificate, "token_file": token_file},
    )


@pytest.fixture(scope="module")
def secure_servers(credentials, tmp_path_factory):
    """An agent server and an environment server with TLS and a token."""
    directory = tmp_path_factory.mktemp("logs")
    flags = *credentials.tls_flags, *credentials.token_flags
    agent = RunningServer([*RLWIRE, "agent", "sarsa", *flags], directory / "agent.log")
    env = RunningServer([*RLWIRE, "env", "acrobot", *flags], directory / "env.log")
    yield SimpleNamespace(agent=agent, env=env, addresses=(agent.address, env.address))
    agent.stop()
    env.stop()


@pytest.fixture
def public_directory():
    """A directory that every user can enter."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


def open_tls_channel(server, credentials):
    root_certificates = grpc.ssl_channel_credentials(credentials.certificate.read_bytes())
    return grpc.secure_channel(server.address.removeprefix("tls:"), root_certificates, [NO_PROXY])


def call_server_as_user(user_id, address, **options):
    """Start a server, and return the statuses of a unary, streaming, reflection and health call."""
    server_options = ServerOptions(Address.parse(address), **options)
    unary_handlers = {"/Test/Unary": bytes}
    stream_handlers = {"/Test/Stream": lambda stream: stream.exchange()}
    methods = *unary_handlers, *stream_handlers, REFLECTION_METHOD, HEALTH_METHOD
    with GrpcServer(unary_handlers, stream_handlers, server_options) as server:
        arguments = str(user_id), server.address.target, TOKEN, *methods
        command = [sys.executable, "-c", CLIENT_SCRIPT, *arguments]
        return subprocess.check_output(command, text=True).split()


@requires_root_on_linux
@pytest.mark.parametrize("address", ["127.0.0.1:0", "localhost:0"])
def test_tokenless_server_rejects_other_user_except_for_health(address):
    assert call_server_as_user(OTHER_USER_ID, address) == ["PERMISSION_DENIED"] * 3 + ["OK"]


@requires_root_on_linux
def test_tokenless_unix_socket_rejects_other_user(public_directory):
    previous_umask = os.umask(0)
    try:
        statuses = call_server_as_user(OTHER_USER_ID, f"unix:{public_directory}/server.sock")
    finally:
        os.umask(previous_umask)
    assert statuses == ["UNAVAILABLE"] * 4


@requires_root_on_linux
@pytest.mark.parametrize("address", ["127.0.0.1:0", "unix:{}/server.sock"], ids=["tcp", "unix"])
@pytest.mark.parametrize("options", [{"token": TOKEN}, {"insecure": True}], ids=["token", "flag"])
def test_token_or_insecure_flag_admits_other_user(public_directory, address, options):
    statuses = call_server_as_user(OTHER_USER_ID, address.format(public_directory), **options)
    assert statuses == ["OK"] * 4


@pytest.mark.skipif(sys.platform == "win32", reason="needs os.setuid")
def test_tokenless_server_admits_same_user():
    assert call_server_as_user(os.geteuid(), "localhost:0") == ["OK"] * 4


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize("link", ["direct", pytest.param("relay", marks=pytest.mark.slow)])
def test_tls_and_token_work_on_every_link(run, secure_servers, credentials, link, transport):
    flags = credentials.client_flags | SHORT_RUNS
    results = run(*secure_servers.addresses, link=link, transport=transport, **flags)
    assert_same_rows(results, run("sarsa", "acrobot", **SHORT_RUNS))


def test_token_is_not_written_to_results_or_logs(run, secure_servers, credentials):
    run(*secure_servers.addresses, out="out", **credentials.client_flags, **SHORT_RUNS)
    result_files = [path for path in Path("out").rglob("*") if path.is_file()]
    for path in *result_files, secure_servers.agent.log, secure_servers.env.log:
        assert TOKEN.encode() not in path.read_bytes(), path


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"token_file": None}, "token is missing or wrong"),
        ({"token_file": "wrong"}, "token is missing or wrong"),
        ({"tls_ca": None}, "not trusted"),
        ({"tls_ca": "other.pem"}, "not trusted"),
    ],
    ids=str,
)
def test_invalid_credentials_are_reported(
    run, secure_servers, credentials, tmp_path, overrides, cause
):
    (tmp_path / "wrong").write_text("wrong")
    make_certificate(tmp_path, "other")
    with pytest.raises(OptionError, match=cause):
        run(*secure_servers.addresses, **credentials.client_flags | overrides)


@pytest.mark.parametrize("role", ["agent", "env"])
def test_health_check_needs_no_token(secure_servers, credentials, role):
    with open_tls_channel(getattr(secure_servers, role), credentials) as channel:
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert response.status == response.SERVING


@pytest.mark.parametrize("metadata", [(), (("authorization", "Bearer wrong"),)], ids=str)
@pytest.mark.parametrize(
    ("role", "service"), [("agent", "AgentService"), ("env", "EnvironmentService")]
)
def test_every_other_method_needs_token(secure_servers, credentials, role, service, metadata):
    with open_tls_channel(getattr(secure_servers, role), credentials) as channel:
        for method in (
            f"/rlwire.v1.{service}/Describe",
            f"/rlwire.v1.{service}/Session",
            "/rlwire.v1.RunService/Run",
            REFLECTION_METHOD,
        ):
            with pytest.raises(grpc.RpcError) as failure:
                list(channel.stream_stream(method)(iter([b""]), metadata=metadata))
            assert failure.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_local_channel_needs_token(secure_servers, credentials):
    options = ClientOptions(trusted_certificates=credentials.certificate.read_bytes())
    request = ENVIRONMENT_SERVICE.request(open={"seeds": [0], "dynamics_seeds": [0]})
    with (
        closing(GrpcClient(Address.parse(secure_servers.env.address), options, "it")) as client,
        LocalChannel(client, ENVIRONMENT_SERVICE.session_method, {}) as channel,
    ):
        channel.send([request.SerializeToString()])
        with pytest.raises(OptionError, match="token is missing"):
            channel.receive()


@pytest.mark.slow
def test_server_with_token_hosts_direct_link(run, serve, shared, credentials):
    env = serve("env", "acrobot", env={"RLWIRE_TOKEN": TOKEN}).address
    token_file = credentials.client_flags["token_file"]
    results = run(shared("agent", "random"), env, token_file=token_file, **SHORT_RUNS)
    assert results.configs[0].link == "direct"


def test_tls_to_plaintext_server_is_reported(run, shared):
    with pytest.raises(OptionError, match="does not use TLS"):
        run("random", "tls:" + shared("env", "acrobot"))


@pytest.mark.slow
@pytest.mark.cold_start
def test_spawned_server_token_is_not_in_arguments(tmp_path):
    flags = "--agent", "random", "--env", "acrobot", "--max-steps", 10, "--steps", 10**9
    controller = start_cli("run", *flags, "--spawn", "--workers=1", "--out=out", "--no-picture")
    try:
        wait_until(lambda: count_partial_episodes(tmp_path / "out"))
        children = psutil.Process(controller.pid).children()
        (token,) = {child.environ().get("RLWIRE_TOKEN") for child in children} - {None}
        assert not any(token in " ".join(child.cmdline()) for child in children)
    finally:
        controller.terminate()
        wait_for_exit(controller)


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="needs root and iproute2")
class TestTwoHosts:
    @pytest.fixture
    def hosts(self):
        with create_two_hosts() as (local_prefix, remote_prefix):
            yield SimpleNamespace(local=[*local_prefix, *RLWIRE], remote=[*remote_prefix, *RLWIRE])

    @pytest.fixture
    def server_flags(self, credentials):
        return *credentials.tls_flags, *credentials.token_flags

    @pytest.fixture
    def remote_env(self, hosts, start_program, server_flags):
        command = *hosts.remote, "env", "acrobot", "--listen", f"{HOSTS[1]}:0", *server_flags
        return start_program(*command).address

    @pytest.fixture
    def run_locally(self, hosts, credentials):
        budget = "--runs", 2, "--episodes", 2, "--max-steps", 50, "--no-picture"
        command = *hosts.local, "run", *budget, *credentials.token_flags
        return lambda *flags: self.run_command(*command, *flags)

    @staticmethod
    def run_command(*command):
        return subprocess.run(list(map(str, command)), capture_output=True, text=True)

    def test_remote_address_needs_tls_and_token(self, hosts, credentials):
        command = *hosts.remote, "env", "acrobot", "--listen", f"{HOSTS[1]}:0"
        for flags in credentials.tls_flags, credentials.token_flags:
            assert "needs TLS" in get_error_line(self.run_command(*command, *flags))

    def test_direct_link_needs_allow_dial_flag(
        self, hosts, start_program, server_flags, credentials, remote_env, run_locally
    ):
        agent = start_program(*hosts.local, "agent", "sarsa", *server_flags).address
        flags = "--tls-ca", credentials.certificate, "--env", remote_env, "--agent", agent
        assert "--allow-dial" in get_error_line(run_locally(*flags, "--link", "direct"))

    @pytest.mark.parametrize(
        ("agent_flags", "link", "expected_link"),
        [((), "auto", "relay"), (("--allow-dial",), "direct", "direct")],
    )
    def test_rows_equal_in_process_rows(
        self,
        run,
        hosts,
        start_program,
        server_flags,
        credentials,
        remote_env,
        run_locally,
        agent_flags,
        link,
        expected_link,
    ):
        agent = start_program(*hosts.local, "agent", "sarsa", *server_flags, *agent_flags).address
        flags = "--tls-ca", credentials.certificate, "--env", remote_env, "--agent", agent
        result = run_locally(*flags, "--link", link, "--out", "out")
        assert result.returncode == 0, result.stderr
        assert load("out").configs[0].link == expected_link
        assert_same_rows(load("out"), run("sarsa", "acrobot", **SHORT_RUNS))

    def test_token_is_not_sent_unencrypted(self, run_locally):
        result = run_locally("--agent", "sarsa", "--env", f"{HOSTS[1]}:5001")
        assert "unencrypted" in get_error_line(result)
