"""Negotiates a local link during the first exchange of a gRPC session, with no extra round trip.

The client binds a Unix datagram socket with a random name, and puts the name and a secret in the
call metadata. A server that can reach that socket is on the same machine. Before its first
response, it sends the secret and the link's file descriptors to the socket. The memory and the
pipes are anonymous, so no other process can open them, and they are freed when both ends exit.
"""

import hmac
import os
import re
import secrets
import select
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import override

from rlwire.glue.interfaces import Closeable
from rlwire.glue.transport.local.link import MEMORY_BYTES, LocalLink
from rlwire.glue.transport.local.memory import check_sealed, create_memory

OFFER_KEY = "rlwire-local"

_OFFER_PATTERN = re.compile(r"(?P<name>[0-9a-f]{24}) (?P<secret>[0-9a-f]{32})")
_DESCRIPTOR_COUNT = 3  # The memory, and the client's ends of the two pipes.
_MAX_DATAGRAM_BYTES = 64
_IS_LINUX = sys.platform == "linux"


class LinkOffer(Closeable):
    """The client end of the handshake.

    Attributes:
        text: The metadata value for `OFFER_KEY`. It is empty if local links are unavailable.
    """

    def __init__(self) -> None:
        socket_name = secrets.token_hex(12)
        self._secret = secrets.token_hex(16)
        self._resources = ExitStack()
        self.text = ""
        with suppress(OSError):
            if _is_platform_supported():
                self._socket = self._resources.enter_context(_create_datagram_socket())
                address = _get_socket_address(socket_name)
                self._socket.bind(address)
                if not _IS_LINUX:
                    self._resources.callback(os.unlink, address)
                self.text = f"{socket_name} {self._secret}"

    def receive_link(self) -> LocalLink | None:
        """Close the offer and return the server's link, if any. Call after the first response."""
        with self, suppress(OSError, ValueError):
            # Any process can send a datagram, so read until the empty socket raises OSError.
            while self.text:
                secret, descriptors, _, _ = socket.recv_fds(
                    self._socket, _MAX_DATAGRAM_BYTES, _DESCRIPTOR_COUNT
                )
                with _close_on_exit(*descriptors):
                    if hmac.compare_digest(secret, self._secret.encode()):
                        memory_fd, read_fd, write_fd = descriptors
                        check_sealed(memory_fd)
                        return LocalLink(memory_fd, read_fd, write_fd, is_server=False)
        return None

    @override
    def close(self) -> None:
        with suppress(OSError):
            self._resources.close()


def accept_offer(offer_text: str) -> LocalLink | None:
    """Send a new link to the client and return its server end, or None if the client is remote."""
    if not (_is_platform_supported() and (offer := _OFFER_PATTERN.fullmatch(offer_text))):
        return None
    with suppress(OSError), _create_datagram_socket() as sender:
        sender.connect(_get_socket_address(offer["name"]))
        with (
            _close_on_exit(create_memory(MEMORY_BYTES)) as (memory_fd,),
            _close_on_exit(*os.pipe()) as (request_read_fd, request_write_fd),
            _close_on_exit(*os.pipe()) as (response_read_fd, response_write_fd),
            ExitStack() as on_failure,
        ):
            link = LocalLink(memory_fd, request_read_fd, response_write_fd, is_server=True)
            on_failure.callback(link.close)
            secret = offer["secret"].encode()
            socket.send_fds(sender, [secret], [memory_fd, response_read_fd, request_write_fd])
            on_failure.pop_all()
            return link
    return None


@contextmanager
def _close_on_exit(*descriptors: int) -> Iterator[tuple[int, ...]]:
    try:
        yield descriptors
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _is_platform_supported() -> bool:
    required = (socket, "AF_UNIX"), (socket, "send_fds"), (select, "poll"), (os, "sched_yield")
    return all(hasattr(module, name) for module, name in required)


def _create_datagram_socket() -> socket.socket:
    datagram_socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    datagram_socket.setblocking(False)
    return datagram_socket


def _get_socket_address(socket_name: str) -> str:
    """Return an abstract address on Linux, and the path of a temporary file elsewhere."""
    if _IS_LINUX:
        return f"\0rlwire-{socket_name}"
    return os.path.join(tempfile.gettempdir(), f"rlwire-{socket_name}")
