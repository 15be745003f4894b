"""The local channel gives the same results as gRPC, and leaks no resources."""

import os
import signal
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from rlwire.glue.errors import LimitError, PeerLostError, PeerTimeoutError
from rlwire.glue.transport.local import handshake, link, memory
from support import assert_same_rows, wait_until
from support.grpc_servers import connect_environment, reset_first_lane

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SHORT_RUNS = {"runs": 3, "episodes": 3, "max_steps": 40, "evaluate": 1, "record": True}
WRONG_SECRET = "0" * 32


def count_link_ends(pid):
    """Each end has two mappings of the shared memory: the messages, and the client's core id."""
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:rlwire") / 2


def assert_session_uses_grpc(address):
    with connect_environment(address) as factory, factory.open({}, [0], [0]) as session:
        assert session.transport == "grpc"
        assert reset_first_lane(session).step_types == 1


@pytest.fixture
def link_ends():
    offer = handshake.LinkOffer()
    with handshake.accept_offer(offer.text) as server, offer.receive_link() as client:
        yield SimpleNamespace(client=client, server=server)


@pytest.mark.parametrize("link_kind", ["direct", "relay"])
@pytest.mark.parametrize(
    "env", ["mountain-car", pytest.param("gym:FrozenLake-v1", marks=pytest.mark.slow)]
)
def test_rows_are_equal_on_both_transports(run, shared, env, link_kind):
    expected = run("sarsa", env, **SHORT_RUNS)
    servers = shared("agent", "sarsa"), shared("env", env)
    for transport, expected_transport in (("auto", "local"), ("grpc", "grpc")):
        actual = run(*servers, link=link_kind, transport=transport, **SHORT_RUNS)
        assert actual.configs[0].transport == expected_transport
        assert_same_rows(expected, actual)
        np.testing.assert_equal(expected.transitions(2), actual.transitions(2))


def test_third_party_server_uses_grpc(faulty_server):
    assert_session_uses_grpc(faulty_server)


def test_client_without_unix_sockets_uses_grpc(shared, monkeypatch):
    address = shared("env", "acrobot")
    monkeypatch.delattr("socket.AF_UNIX")
    assert_session_uses_grpc(address)


def test_client_that_cannot_map_memory_uses_grpc(shared, monkeypatch):
    def fail_to_map(*arguments):
        raise OSError("out of address space")

    address = shared("env", "acrobot")
    monkeypatch.setattr("mmap.mmap", fail_to_map)
    assert_session_uses_grpc(address)


def test_link_with_wrong_secret_is_ignored():
    offer = handshake.LinkOffer()
    socket_name, _ = offer.text.split()
    with (
        handshake.accept_offer(f"{socket_name} {WRONG_SECRET}") as other_server,
        handshake.accept_offer(offer.text) as server,
        offer.receive_link() as client,
    ):
        client.send([b"for the server"])
        assert server.receive(lambda: True) == b"for the server"
        assert other_server.receive(lambda: True) is None


def test_offer_cannot_name_arbitrary_socket():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as other_socket:
        other_socket.bind("other.sock")
        assert handshake.accept_offer(f"other.sock {WRONG_SECRET}") is None


def test_offer_of_unbound_socket_is_declined():
    assert handshake.accept_offer(f"{'0' * 24} {WRONG_SECRET}") is None


def test_link_works_without_linux_system_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_memfd_create", None)
    monkeypatch.setattr(handshake, "_IS_LINUX", False)
    monkeypatch.setattr("tempfile.tempdir", ".")
    offer = handshake.LinkOffer()
    with handshake.accept_offer(offer.text) as server, offer.receive_link() as client:
        assert not list(tmp_path.iterdir())
        client.send([b"a", np.arange(6, dtype=np.uint8)[::2]])
        assert server.receive(lambda: True) == b"a\0\2\4"


def test_link_uses_memfd_when_python_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    initial_count = count_link_ends(os.getpid())
    offer = handshake.LinkOffer()
    with handshake.accept_offer(offer.text), offer.receive_link():
        assert count_link_ends(os.getpid()) == initial_count + 2


def test_oversized_message_is_rejected(link_ends):
    with pytest.raises(LimitError, match="a message may take 128 MiB"):
        link_ends.client.send([b"a", np.zeros(2**27, np.uint8)])


def test_receiver_stops_spinning_under_core_contention(link_ends, monkeypatch):
    clock = SimpleNamespace(seconds=1.0)
    yield_times = []

    def yield_to_busy_process():
        yield_times.append(clock.seconds)
        clock.seconds += 1e-3
        link_ends.client.send([b"x"])

    def wait_for_message(milliseconds):
        clock.seconds += 1e-4
        link_ends.client.send([b"x"])
        return True

    monkeypatch.setattr(link, "perf_counter", lambda: clock.seconds)
    monkeypatch.setattr("os.sched_yield", yield_to_busy_process)
    link_ends.server._poller = SimpleNamespace(poll=wait_for_message)
    for _ in range(10_000):
        assert link_ends.server.receive(lambda: True) == b"x"
        link_ends.server._read_pipe.read(64)
    assert 5 <= len(yield_times) <= 12  # One for each doubling from 2 ms, then four each second.
    assert yield_times[-1] - yield_times[-2] == pytest.approx(link.MAX_BACKOFF_SECONDS, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_unresponsive_server_fails_sessions_and_frees_links(serve, transport):
    server = serve("env", "acrobot")
    initial_count = count_link_ends(os.getpid())
    with connect_environment(server.address, timeout=60, transport=transport) as factory:
        timed_out_session = factory.open({}, [0], [0])
        lost_session = factory.open({}, [0], [0])
        reset_first_lane(timed_out_session)
        server.process.send_signal(signal.SIGSTOP)
        os.waitpid(server.process.pid, os.WUNTRACED)
        timed_out_session._channel.timer.timeout = 0.5
        for _ in range(2):
            with pytest.raises(PeerTimeoutError, match="did not respond within"):
                reset_first_lane(timed_out_session)
        server.stop()
        with pytest.raises(PeerLostError, match="lost the connection"):
            reset_first_lane(lost_session)
    assert count_link_ends(os.getpid()) <= initial_count


@pytest.mark.slow
def test_idle_session_blocks_and_is_freed_after_kill(serve, start_program):
    server = serve("env", "acrobot")
    process = psutil.Process(server.process.pid)
    script = f"""if True:
        import time
        from rlwire.gym import RemoteEnv
        env = RemoteEnv({server.address!r})
        env.reset()
        print("listening on nothing", flush=True)
        time.sleep(600)
    """
    client = start_program(sys.executable, "-c", script)
    assert count_link_ends(process.pid) == 1
    task_directory = Path(f"/proc/{process.pid}/task")
    wait_until(lambda: not any(" R " in path.read_text() for path in task_directory.glob("*/stat")))
    client.stop()
    wait_until(lambda: "session 1 closed" in server.log.read_text())
    assert not count_link_ends(process.pid)
    assert not any("rlwire-" in connection.laddr for connection in process.net_connections("unix"))
