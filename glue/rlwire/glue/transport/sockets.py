"""Plain sockets and pipes: loopback listeners, the owner of a peer, and low-latency reads."""

import ipaddress
import os
import re
import select
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from rlwire.glue.errors import OptionError

LOOPBACK = "127.0.0.1"

_MAX_PORT = 65_535
_BUSY_WAIT_SECONDS = 100e-6
_SKIPPED_WAITS_AFTER_MISS = 32

# Linux's socket diagnostics. See sock_diag(7).
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_NETLINK_HEADER = struct.Struct("=IHH8x")  # Length, type and flags.
# Family, protocol, states, two ports, two hosts, any interface, and no cookie.
_DIAG_REQUEST = struct.Struct("=BB2xi2s2s16s16s4xq")
_DIAG_RESPONSE = struct.Struct("=xB62xII")  # State, user ID and inode.
_TCP_LISTEN = 10


class _Endpoint(NamedTuple):
    host: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int


def parse_port(spec: str, prefix: str) -> int:
    """Return the port in a spec such as `lines:5000`, whose `prefix` is `lines:`."""
    port = spec.removeprefix(prefix)
    if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > _MAX_PORT:
        raise OptionError(
            f"invalid port in {spec!r:.80}. Write {prefix}PORT, with a port up to {_MAX_PORT}."
        )
    return int(port)


def listen_on_loopback(port: int) -> socket.socket:
    """Return a non-blocking socket that listens on `port`, or on a free port if it is 0."""
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise OptionError(
            f"cannot listen on {LOOPBACK}:{port}: {os.strerror(error.errno or 0)}. "
            "Port 0 selects a free port."
        ) from None
    listener.setblocking(False)
    return listener


def is_trusted_peer(local_address: tuple[str, int], peer_address: tuple[str, int]) -> bool:
    """Return whether this user or root owns the peer's end of a loopback TCP connection.

    Only Linux reports the owner, so every peer is trusted on other systems. On Linux, a peer
    that has closed its socket or is on another machine has no known owner, and is not trusted.

    Args:
        local_address: The host and port of this end, as from `getsockname`. A host is an IPv4,
            IPv6 or IPv4-mapped address, with or without brackets.
        peer_address: The host and port of the other end, as from `getpeername`.
    """
    if sys.platform != "linux":
        return True
    source = _parse_endpoint(peer_address)
    destination = _parse_endpoint(local_address)
    if source.host.version != destination.host.version:
        return False
    user_id = _query_socket_owner(source, destination)
    if user_id is None:  # Some kernels and sandboxes have no socket diagnostics.
        user_id = _find_socket_owner_in_proc(source, destination)
    return user_id in (0, os.geteuid())


def _parse_endpoint(address: tuple[str, int]) -> _Endpoint:
    host_text, port, *_ = address
    host = ipaddress.ip_address(host_text.strip("[]"))
    return _Endpoint(getattr(host, "ipv4_mapped", None) or host, port)


def _query_socket_owner(source: _Endpoint, destination: _Endpoint) -> int | None:
    """Ask the kernel for the user ID of the socket that connects `source` to `destination`."""
    request = _DIAG_REQUEST.pack(
        socket.AF_INET if source.host.version == 4 else socket.AF_INET6,
        socket.IPPROTO_TCP,
        -1,
        source.port.to_bytes(2),
        destination.port.to_bytes(2),
        source.host.packed,
        destination.host.packed,
        -1,
    )
    length = _NETLINK_HEADER.size + len(request)
    with (
        suppress(OSError),
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.send(_NETLINK_HEADER.pack(length, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + request)
        response = kernel.recv(8_192)
        _, message_type, _ = _NETLINK_HEADER.unpack_from(response)
        if message_type == _SOCK_DIAG_BY_FAMILY:
            state, user_id, inode = _DIAG_RESPONSE.unpack_from(response, _NETLINK_HEADER.size)
            # A closed socket has no inode, and may be reported as root's. If no connection
            # matches, the kernel reports a listener on the source port instead.
            if inode and state != _TCP_LISTEN:
                return int(user_id)
    return None


def _find_socket_owner_in_proc(source: _Endpoint, destination: _Endpoint) -> int | None:
    """Search the kernel's TCP tables, which is slower than `_query_socket_owner`."""
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(OSError):
            for row in Path(table).read_text().splitlines()[1:]:
                _, local, remote, _, _, _, _, user_id, _, inode, *_ = row.split()
                if (
                    inode != "0"
                    and _parse_proc_endpoint(local) == source
                    and _parse_proc_endpoint(remote) == destination
                ):
                    return int(user_id)
    return None


def _parse_proc_endpoint(text: str) -> _Endpoint:
    """Parse `HOST:PORT` in hexadecimal, where the host is 32-bit words in native byte order."""
    host_digits, port_digits = text.split(":")
    words = struct.iter_unpack(">I", bytes.fromhex(host_digits))
    host = ipaddress.ip_address(b"".join(struct.pack("=I", *word) for word in words))
    return _parse_endpoint((str(host), int(port_digits, 16)))


class BusyWait:
    """Polls briefly before a blocking read, since a wake-up costs more than a fast program's step.

    If no data arrives, the program is slow or needs this core, so the next reads block at once.
    On a system without `poll`, every read blocks at once.
    """

    def __init__(self, descriptor: int) -> None:
        self._waits_to_skip = 0.0 if hasattr(select, "poll") else float("inf")
        if not self._waits_to_skip:
            self._poller = select.poll()
            self._poller.register(descriptor, select.POLLIN)

    def wait(self) -> None:
        """Return once the descriptor is readable, or after `_BUSY_WAIT_SECONDS`."""
        if self._waits_to_skip:
            self._waits_to_skip -= 1
            return
        deadline = monotonic() + _BUSY_WAIT_SECONDS
        while not self._poller.poll(0):
            if monotonic() > deadline:
                self._waits_to_skip = _SKIPPED_WAITS_AFTER_MISS
                return
