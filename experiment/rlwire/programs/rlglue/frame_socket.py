"""Sends and receives one RL-Glue program's frames, with a timeout on every read."""

import math
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from time import monotonic

from rlwire.glue.errors import PeerLostError, PeerTimeoutError, ProtocolError
from rlwire.glue.transport.sockets import BusyWait
from rlwire.glue.waiting import NOTICE_SECONDS, wait_until
from rlwire.programs.rlglue.frames import HEADER, Code, find_length_error, find_payload_error
from rlwire.programs.stream import CHUNK_BYTES, peek_socket

_TERMINATE_TIMEOUT = 0.25


class DisconnectedError(PeerLostError):
    """The program closed its socket between two frames."""


class FrameSocket:
    """Frames on `connection`. `name` is the program's name in messages.

    After `NOTICE_SECONDS` without data, it calls `notify`, or fails if a frame is incomplete.
    """

    def __init__(
        self, connection: socket.socket, name: str, timeout: float, notify: Callable[[str], None]
    ) -> None:
        self.name = name
        self._socket = connection
        self._notify = notify
        self._buffer = bytearray()
        self._busy_wait = BusyWait(connection.fileno()).wait
        # It divides the timeout, so that a read returns just as the timeout expires.
        self._read_timeout = timeout / math.ceil(timeout / NOTICE_SECONDS)
        connection.settimeout(self._read_timeout)

    @property
    def buffered_byte_count(self) -> int:
        """How many bytes have been read beyond the last frame."""
        return len(self._buffer)

    def send_frame(self, code: Code, payload: bytes = b"") -> None:
        """Send one frame."""
        try:
            self._socket.sendall(HEADER.pack(code, len(payload)) + payload)
        except TimeoutError:
            raise PeerTimeoutError(f"{self.name} stopped reading during {code.name}.") from None
        except OSError:
            raise PeerLostError(f"{self.name} disconnected before {code.name}.") from None

    def receive_frame(
        self, expected_codes: Mapping[int, Code], label: str, timeout: float
    ) -> tuple[Code, bytes]:
        """Return the next frame's code and payload.

        Args:
            expected_codes: The codes that the frame may have, by number.
            label: Names the frame in errors, such as "a request".
            timeout: The seconds to wait for the whole frame.
        """
        buffer = self._buffer
        start_time = monotonic()
        while len(buffer) < HEADER.size:
            self._read_chunk(label, start_time, timeout)
        number, length = HEADER.unpack_from(buffer)
        if (code := expected_codes.get(number)) is None:
            expected = f" (code {min(expected_codes)})" if len(expected_codes) == 1 else ""
            raise ProtocolError(f"{self.name} sent code {number} instead of {label}{expected}.")
        if not (reason := find_length_error(code, length)):
            end = HEADER.size + length
            while len(buffer) < end:  # Memory grows with the data, not with the declared length.
                self._read_chunk(label, start_time, timeout)
            payload = bytes(buffer[HEADER.size : end])
            del buffer[:end]
            if not (reason := find_payload_error(code, payload)):
                return code, payload
        raise ProtocolError(
            f"{self.name} sent {length:,} bytes with code {number} ({code.name}), but {reason}."
        )

    def is_disconnected(self) -> bool:
        """Return whether the program has closed its end and left no data, without blocking."""
        return not self._buffer and peek_socket(self._socket) == b""

    def close(self) -> None:
        """Close the socket without sending the terminate frame."""
        self._socket.close()

    def _read_chunk(self, label: str, start_time: float, timeout: float) -> None:
        buffer = self._buffer
        if buffer and monotonic() - start_time > timeout:
            raise self._create_timeout_error(label, timeout)
        self._busy_wait()
        try:
            chunk = self._socket.recv(CHUNK_BYTES)
        except TimeoutError:
            self._handle_read_timeout(label, monotonic() - start_time, timeout)
            return
        except OSError:
            chunk = b""
        if chunk:
            buffer += chunk
        elif buffer:
            raise PeerLostError(f"{self.name} disconnected {len(buffer):,} bytes into {label}.")
        else:
            raise DisconnectedError(f"{self.name} disconnected before {label}.")

    def _handle_read_timeout(self, label: str, waited_seconds: float, timeout: float) -> None:
        if self._buffer:
            raise PeerTimeoutError(
                f"{self.name} stopped in mid-frame, {len(self._buffer):,} bytes into {label}."
            )
        if waited_seconds >= timeout:
            raise self._create_timeout_error(label, timeout)
        is_first_timeout = waited_seconds < 2 * self._read_timeout
        if is_first_timeout and timeout < math.inf:
            self._notify(f"waiting for {self.name} to send {label}.")

    def _create_timeout_error(self, label: str, timeout: float) -> PeerTimeoutError:
        return PeerTimeoutError(
            f"{self.name} did not send {label} within {timeout:g} s. "
            "Increase --timeout to wait longer."
        )


def send_terminate(connection: socket.socket) -> None:
    """Send the terminate frame once. Without it, programs crash or spin when the socket closes."""
    with suppress(OSError):  # Raised if it has been sent already.
        connection.settimeout(_TERMINATE_TIMEOUT)
        connection.sendall(HEADER.pack(Code.terminate, 0))
        connection.shutdown(socket.SHUT_WR)


def terminate_connection(connection: socket.socket) -> None:
    """Send the terminate frame, wait briefly for the program to disconnect, and close."""
    send_terminate(connection)
    with connection, suppress(OSError):
        # Every program responds, and writing to a closed socket would kill a C program.
        wait_until(lambda: not connection.recv(CHUNK_BYTES), _TERMINATE_TIMEOUT, interval=0)
