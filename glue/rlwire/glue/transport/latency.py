"""Measures the round trip to a gRPC server, including any proxy or tunnel on the way.

A gRPC call costs Python about as much as a short network does. This module instead times the
acknowledgement of an empty HTTP/2 SETTINGS frame, which every server sends from its transport.
"""

import math
import socket
import time
from contextlib import ExitStack
from typing import BinaryIO

from rlwire.glue.transport.address import Address

DISTANT_SECONDS = 1e-3  # A longer round trip dominates the cost of a step.

_CONNECTION_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_SETTINGS_FRAME = bytes.fromhex("000000 04 00 00000000")
_SETTINGS_ACKNOWLEDGEMENT = bytes.fromhex("000000 04 01 00000000")
_LENGTH_BYTES = 3
_TIMEOUT = 5.0
_MIN_SAMPLE_COUNT = 3
_MAX_SAMPLING_SECONDS = 0.1


def measure_round_trip(address: Address) -> float:
    """Return the seconds of the fastest of several round trips, or 0 if none succeeds.

    The fastest is the best estimate, because load only adds time.
    """
    try:
        with ExitStack() as stack:
            connection = _connect_socket(address, stack)
            reader = stack.enter_context(connection.makefile("rb"))
            connection.sendall(_CONNECTION_PREFACE)
            deadline = time.perf_counter() + _MAX_SAMPLING_SECONDS
            fastest_seconds = math.inf
            sample_count = 0
            while fastest_seconds > DISTANT_SECONDS and (
                sample_count < _MIN_SAMPLE_COUNT or time.perf_counter() < deadline
            ):
                fastest_seconds = min(fastest_seconds, _time_exchange(connection, reader))
                sample_count += 1
            return fastest_seconds
    except OSError:  # The calls that follow report the cause.
        return 0.0


def _connect_socket(address: Address, stack: ExitStack) -> socket.socket:
    if address.path:
        connection = stack.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(_TIMEOUT)
        connection.connect(address.path)
        return connection
    host = address.host.strip("[]")
    connection = stack.enter_context(socket.create_connection((host, address.port), _TIMEOUT))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not address.tls:
        return connection
    import ssl

    # This connection carries no data and no token. gRPC verifies the one that does.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    return stack.enter_context(context.wrap_socket(connection, server_hostname=host))


def _time_exchange(connection: socket.socket, reader: BinaryIO) -> float:
    start_time = time.perf_counter()
    connection.sendall(_SETTINGS_FRAME)
    while (header := reader.read(len(_SETTINGS_FRAME))) != _SETTINGS_ACKNOWLEDGEMENT:
        if not header or time.perf_counter() > start_time + _TIMEOUT:
            raise ConnectionError("the server did not acknowledge a SETTINGS frame")
        reader.read(int.from_bytes(header[:_LENGTH_BYTES]))
    return time.perf_counter() - start_time
