"""A loopback port that programs connect to, closed to the machine's other users."""

import hmac
import socket
from collections.abc import Iterator
from time import monotonic
from typing import NamedTuple, override

from rlwire.glue.interfaces import Closeable
from rlwire.glue.transport.address import ClientOptions
from rlwire.glue.transport.sockets import LOOPBACK, is_trusted_peer, listen_on_loopback
from rlwire.programs.stream import SocketStream, peek_socket

MAX_PENDING_CONNECTIONS = 64

_REQUIRED_TOKEN_TIMEOUT = 10.0
# A trusted program may send the token too, so that one program works for every user.
_OPTIONAL_TOKEN_TIMEOUT = 0.25


class _PendingConnection(NamedTuple):
    socket: socket.socket
    is_trusted: bool
    token_deadline: float


class Listener(Closeable):
    """Accepts programs on `port`, or on a free port if it is 0. It is not thread-safe.

    A program is accepted if this user or root owns it, if its first line is
    `client_options.token`, or if `client_options.insecure` is set. No thread accepts connections:
    they stay in the listen backlog until `accept_streams` is called.
    """

    def __init__(self, port: int, client_options: ClientOptions) -> None:
        self._socket = listen_on_loopback(port)
        self._client_options = client_options
        self._pending: list[_PendingConnection] = []
        self._has_reported_refusal = False
        self.port: int = self._socket.getsockname()[1]
        self.address = f"{LOOPBACK}:{self.port}"

    def accept_streams(self) -> list[SocketStream]:
        """Return the programs that have been accepted since the last call, without blocking."""
        candidates = [*self._pending, *self._drain_backlog()]
        self._pending = []
        streams = []
        for candidate in candidates:
            has_token = self._read_token(candidate)
            if has_token is None and len(self._pending) < MAX_PENDING_CONNECTIONS:
                self._pending.append(candidate)
            elif has_token or candidate.is_trusted:
                streams.append(SocketStream(candidate.socket))
            else:
                self._refuse_connection(candidate.socket)
        return streams

    @override
    def close(self) -> None:
        self._socket.close()
        while self._pending:
            self._pending.pop().socket.close()

    def _drain_backlog(self) -> Iterator[_PendingConnection]:
        while True:
            try:
                connection, peer_address = self._socket.accept()
            except OSError:  # The backlog is empty, or the listener is closed.
                return
            is_trusted = self._client_options.insecure or is_trusted_peer(
                (LOOPBACK, self.port), peer_address
            )
            timeout = _OPTIONAL_TOKEN_TIMEOUT if is_trusted else _REQUIRED_TOKEN_TIMEOUT
            yield _PendingConnection(connection, is_trusted, monotonic() + timeout)

    def _read_token(self, candidate: _PendingConnection) -> bool | None:
        """Consume the token's line. Return whether it was sent, or None if it may still arrive."""
        token = self._client_options.token.encode()
        if not token:
            return False
        received = peek_socket(candidate.socket, len(token) + len(b"\r\n"))
        line, newline, _ = (received or b"").partition(b"\n")
        if newline and hmac.compare_digest(line.removesuffix(b"\r"), token):
            candidate.socket.recv(len(line + newline))
            return True
        # A partial line is not compared, since that would reveal the token's prefixes.
        if received == b"" or newline or monotonic() > candidate.token_deadline:
            return False
        return None

    def _refuse_connection(self, connection: socket.socket) -> None:
        with connection:
            is_port_probe = peek_socket(connection) == b""
        if not (is_port_probe or self._has_reported_refusal):
            self._has_reported_refusal = True
            self._client_options.notify(
                f"refused a connection to {self.address}: its owner is not this user or root. "
                "To accept other users, set a token that their programs send as their first "
                "line, or pass --insecure."
            )
