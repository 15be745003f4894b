"""The client and server interfaces that each transport implements. Messages are opaque bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from rlwire.glue.interfaces import Closeable
from rlwire.glue.transport.address import DEFAULT_TIMEOUT

# The keys of `ServerStream.headers`. An rlwire client sends the first three as call metadata.
CLIENT_KEY = "rlwire-client"  # A random id, shared by calls that never step concurrently.
TIMEOUT_KEY = "rlwire-timeout"  # The client's response timeout, in seconds.
# "WORKER ATTEMPT". A worker makes one attempt at a time, so calls of its other attempts are stale.
LEASE_KEY = "rlwire-lease"
PEER_KEY = "peer"  # The client's address, added by the server.

# The indices of `ServerStream.counters`, and its size.
STEP_COUNTER, LANE_COUNTER = range(2)
COUNTER_BYTES = 16

USER_CLOSE_TIMEOUT = 60.0  # The timeout for `close` in user code, such as a simulator.

# An outgoing message: the concatenation of these bytes objects and contiguous arrays.
Parts = Sequence[Any]
# An incoming message. A memoryview refers to shared memory that the peer can still modify, so
# copy each byte exactly once before using it, and before sending the next message.
Received = bytes | memoryview


class Channel(Closeable, ABC):
    """The client end of a session, on which each request gets one response.

    `send` and `receive` are separate so that a client can step several sessions concurrently.
    """

    transport = "grpc"  # The transport of the next request: "grpc" or "local".

    @abstractmethod
    def send(self, request: Parts) -> None:
        """Send `request` without waiting for its response."""

    @abstractmethod
    def receive(self) -> Received | None:
        """Return the response, or None if the server ended the session without an error.

        Raises the server's error, PeerLostError or PeerTimeoutError. A failure is permanent, so
        that a late response is never mistaken for the response to a later request.
        """


class ServerStream(ABC):
    """The server end of a streaming call. It is not thread-safe."""

    headers: Mapping[str, str]  # `PEER_KEY`, and the metadata whose keys start with "rlwire-".
    ended = False  # Set when the call has ended. It is much cheaper to read than `is_active`.

    @cached_property
    def counters(self) -> memoryview:
        """The call's step count and lane count, which a child process keeps in shared memory."""
        return memoryview(bytearray(COUNTER_BYTES)).cast("q")

    @abstractmethod
    def exchange(self, response: Parts | None = None) -> bytes | None:
        """Send `response`, if any. Return the next request, or None at the end of the stream."""

    @abstractmethod
    def send(self, response: Parts) -> bool:
        """Send `response` without waiting for a request. Return False if the call has ended."""

    @abstractmethod
    def is_active(self) -> bool:
        """Return whether the client is still connected."""

    def cancel(self) -> None:
        """End the call. Any thread of the process that accepted the call may do so."""
        raise NotImplementedError

    def mark_ended(self) -> None:
        """Set `ended`. The transport calls this when the call terminates."""
        self.ended = True


# Serves one streaming call until it ends. An exception that it raises is sent to the client.
StreamHandler = Callable[[ServerStream], None]


def get_client_id(stream: ServerStream) -> str:
    """Return the id that the client sent, or else its address."""
    return stream.headers.get(CLIENT_KEY) or stream.headers[PEER_KEY]


def is_superseded(stream: ServerStream, new_stream: ServerStream) -> bool:
    """Return whether `new_stream` is from the same worker as `stream`, in another attempt."""
    worker, _, attempt = stream.headers.get(LEASE_KEY, "").partition(" ")
    new_worker, _, new_attempt = new_stream.headers.get(LEASE_KEY, "").partition(" ")
    return bool(worker) and worker == new_worker and attempt != new_attempt


def get_client_timeout(stream: ServerStream) -> float:
    """Return the client's response timeout in seconds, capped at `DEFAULT_TIMEOUT`."""
    with suppress(KeyError, ValueError):
        if 0 < (seconds := float(stream.headers[TIMEOUT_KEY])) < DEFAULT_TIMEOUT:
            return seconds
    return DEFAULT_TIMEOUT


def join(parts: Parts) -> bytes:
    """Concatenate `parts` into one message."""
    try:
        return b"".join(parts)
    except TypeError:  # An array is not contiguous.
        return b"".join(memoryview(part).tobytes() for part in parts)
