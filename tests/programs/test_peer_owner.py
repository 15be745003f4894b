"""The check of which user owns the other end of a loopback connection."""

import socket
import sys

import pytest

from rlwire.glue.transport import sockets
from rlwire.glue.transport.sockets import is_trusted_peer
from support.other_user import connect_as_other_user, requires_root_on_linux

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports the owner")

HOSTS = {
    "ipv4": ("127.0.0.1", "127.0.0.1"),
    "ipv6": ("::1", "::1"),
    "mapped-client": ("127.0.0.1", "::ffff:127.0.0.1"),
    "mapped-server": ("::ffff:127.0.0.1", "127.0.0.1"),
}


@pytest.fixture(autouse=True, params=["_query_socket_owner", "_find_socket_owner_in_proc"])
def _disable_one_lookup(request, monkeypatch):
    monkeypatch.setattr(sockets, request.param, lambda *_: None)


@pytest.fixture(params=HOSTS.values(), ids=HOSTS)
def listener_and_address(request):
    server_host, client_host = request.param
    family = socket.AF_INET6 if ":" in server_host else socket.AF_INET
    is_mapped = server_host.startswith("::ffff:")
    with socket.create_server(
        (server_host, 0), family=family, dualstack_ipv6=is_mapped
    ) as listener:
        yield listener, (client_host, listener.getsockname()[1])


def accept_and_check(listener):
    connection, peer_address = listener.accept()
    with connection:
        return is_trusted_peer(connection.getsockname(), peer_address)


def test_same_user_is_trusted(listener_and_address):
    listener, address = listener_and_address
    with socket.create_connection(address):
        assert accept_and_check(listener)


@requires_root_on_linux
def test_other_user_is_not_trusted(listener_and_address):
    listener, address = listener_and_address
    with connect_as_other_user(*address):
        assert not accept_and_check(listener)


def test_closed_peer_is_not_trusted(listener_and_address):
    listener, address = listener_and_address
    socket.create_connection(address).close()
    assert not accept_and_check(listener)


def test_listener_on_peer_port_is_not_mistaken_for_peer(listener_and_address):
    listener, (host, port) = listener_and_address
    assert not is_trusted_peer((host, port - 1), listener.getsockname())
