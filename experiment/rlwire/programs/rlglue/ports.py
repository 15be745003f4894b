"""Sorts the RL-Glue programs that connect to a port by role. Roles in one process share a port."""

import threading
from contextlib import suppress

from rlwire.glue.errors import ProtocolError
from rlwire.glue.transport.address import ClientOptions
from rlwire.programs.listener import MAX_PENDING_CONNECTIONS, Listener
from rlwire.programs.rlglue.frame_socket import terminate_connection
from rlwire.programs.rlglue.frames import HEADER, Code, find_length_error
from rlwire.programs.stream import SocketStream, peek_socket

_ROLES = (Code.experiment, Code.agent, Code.environment)

_shared_ports: list[RolePort] = []
_registry_lock = threading.Lock()


def claim_port(number: int, role: Code, client_options: ClientOptions) -> RolePort:
    """Accept `role` on the port `number`, or on a free one if it is 0, until `release_role`."""
    with _registry_lock:
        for port in _shared_ports:
            if number in (port.requested_number, port.number) and role not in port.roles:
                port.roles.add(role)
                return port
        port = RolePort(number, role, client_options)
        _shared_ports.append(port)
        return port


class RolePort:
    """Holds the latest program to connect for each of `roles`. It is thread-safe."""

    def __init__(self, number: int, role: Code, client_options: ClientOptions) -> None:
        self._listener = Listener(number, client_options)
        self._notify = client_options.notify
        self._lock = threading.Lock()
        self._partial_headers: dict[SocketStream, bytearray] = {}  # The role is not yet known.
        self._streams: dict[Code, SocketStream] = {}
        self.requested_number = number
        self.number = self._listener.port
        self.address = self._listener.address
        self.roles = {role}

    def has_all_roles(self) -> bool:
        """Return whether a program has connected for each of `roles`, without blocking."""
        with self._lock:
            self._identify_programs()
            return self.roles <= self._streams.keys()

    def take_stream(self, role: Code) -> SocketStream | None:
        """Remove and return the program that has connected for `role`, without blocking."""
        with self._lock:
            self._identify_programs()
            return self._streams.pop(role, None)

    def stop_listening(self) -> None:
        """Close the port, and terminate the programs whose role is not known."""
        with self._lock:
            streams = [*self._partial_headers, *self._listener.accept_streams()]
            self._partial_headers.clear()
            self._listener.close()
            for stream in streams:
                terminate_connection(stream.socket)

    def release_role(self, role: Code) -> None:
        """Stop accepting `role`, and close the port if that was the last one."""
        with _registry_lock:
            self.roles.discard(role)
            is_last_role = not self.roles
            if is_last_role and self in _shared_ports:
                _shared_ports.remove(self)
        if is_last_role:
            self.stop_listening()
        with self._lock:
            if stream := self._streams.pop(role, None):
                terminate_connection(stream.socket)

    def _identify_programs(self) -> None:
        for stream in self._listener.accept_streams():
            self._partial_headers[stream] = bytearray()
        for stream, header in list(self._partial_headers.items()):
            is_connected = _read_available_header(stream, header)
            is_excess = len(self._partial_headers) > MAX_PENDING_CONNECTIONS
            if is_connected and len(header) < HEADER.size and not is_excess:
                continue
            del self._partial_headers[stream]
            if len(header) == HEADER.size:
                self._register_program(stream, header)
                continue
            terminate_connection(stream.socket)
            if header and not is_connected:  # With no header, it was only a port probe.
                raise self._create_error(f"disconnected {len(header)} bytes into its role")

    def _register_program(self, stream: SocketStream, header: bytearray) -> None:
        number, length = HEADER.unpack(header)
        if number not in _ROLES:
            terminate_connection(stream.socket)
            raise self._create_error(f"sent code {number} instead of its role")
        role = Code(number)
        if reason := find_length_error(role, length):
            terminate_connection(stream.socket)
            raise self._create_error(f"sent {length:,} bytes with its role, but {reason}")
        if role not in self.roles:
            notice = f"refused an RL-Glue {role.name} on port {self.number}: none is expected."
            if role == Code.experiment:
                notice += " Experiment programs connect to rlwire glue."
            self._notify(notice)
            terminate_connection(stream.socket)
            return
        previous_stream = self._streams.get(role)
        self._streams[role] = stream
        if previous_stream:
            self._notify(f"a second RL-Glue {role.name} has replaced the first.")
            terminate_connection(previous_stream.socket)

    def _create_error(self, predicate: str) -> ProtocolError:
        return ProtocolError(f"a program that connected to {self.address} {predicate}.")


def _read_available_header(stream: SocketStream, header: bytearray) -> bool:
    """Extend `header` without blocking or reading past it. Return False after a disconnect."""
    received = peek_socket(stream.socket, HEADER.size - len(header))
    if received:
        with suppress(OSError):
            header += stream.socket.recv(len(received))
    return received != b""
