"""The bytes to and from one program, over a socket or a pair of pipes."""

import os
import socket
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any, Self, override

from rlwire.glue.interfaces import Closeable

CHUNK_BYTES = 65_536


class Stream(Closeable, ABC):
    """A blocking byte stream. `close` frees only this process's copy of it.

    Attributes:
        read_descriptor: The descriptor to poll for the program's output.
        read_into: Fills the start of a buffer, and returns the byte count, or 0 at the end.
        write: Writes the start of its argument, and returns the byte count.
    """

    read_descriptor: int
    read_into: Callable[[memoryview], int]
    write: Callable[[bytes], int]

    @abstractmethod
    def close_input(self) -> None:
        """Signal the end of the program's input. A pipe ends once every copy has done so."""

    @abstractmethod
    def send_to(self, connection: Connection[Any, Any], pid: int) -> None:
        """Send a copy to the process `pid`, which calls `receive_from` on its `connection`."""

    @classmethod
    @abstractmethod
    def receive_from(cls, connection: Connection[Any, Any]) -> Self:
        """Return the copy that another process sent with `send_to`."""

    def shut_down(self) -> None:
        """End a connection in every process that has a copy, waking blocked reads and writes."""


class SocketStream(Stream):
    """A TCP connection that a program has made."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.read_descriptor = connection.fileno()
        self.read_into = connection.recv_into
        self.write = connection.send
        connection.setblocking(True)
        with suppress(OSError):  # If the program has disconnected, the first read reports that.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @override
    def close_input(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    @override
    def shut_down(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    @override
    def close(self) -> None:
        self.socket.close()

    @override
    def send_to(self, connection: Connection[Any, Any], pid: int) -> None:
        if sys.platform == "win32":
            connection.send_bytes(self.socket.share(pid))
        else:
            reduction.send_handle(connection, self.socket.fileno(), pid)

    @classmethod
    @override
    def receive_from(cls, connection: Connection[Any, Any]) -> Self:
        if sys.platform == "win32":
            return cls(socket.fromshare(connection.recv_bytes()))
        return cls(socket.socket(fileno=receive_descriptor(connection)))


class PipeStream(Stream):
    """The standard input and output of a program that rlwire has started."""

    def __init__(self, stdin: FileIO, stdout: FileIO) -> None:
        self._stdin = stdin
        self._stdout = stdout
        self.read_descriptor = stdout.fileno()
        self.read_into = stdout.readinto
        self.write = stdin.write

    @override
    def close_input(self) -> None:
        self._stdin.close()

    @override
    def close(self) -> None:
        self._stdin.close()
        self._stdout.close()

    @override
    def send_to(self, connection: Connection[Any, Any], pid: int) -> None:
        for pipe in (self._stdin, self._stdout):
            reduction.send_handle(connection, pipe.fileno(), pid)

    @classmethod
    @override
    def receive_from(cls, connection: Connection[Any, Any]) -> Self:
        stdin = FileIO(receive_descriptor(connection), "w")
        stdout = FileIO(receive_descriptor(connection), "r")
        return cls(stdin, stdout)


def receive_descriptor(connection: Connection[Any, Any]) -> int:
    """Receive a file descriptor that this process's children will not inherit."""
    descriptor = reduction.recv_handle(connection)
    os.set_inheritable(descriptor, False)
    return descriptor


def peek_socket(connection: socket.socket, size: int = 1) -> bytes | None:
    """Return up to `size` unread bytes, without consuming them or blocking.

    Returns:
        The bytes, which are empty if the peer has disconnected, or None if none have arrived.
    """
    timeout = connection.gettimeout()
    connection.setblocking(False)
    try:
        return connection.recv(size, socket.MSG_PEEK)
    except BlockingIOError:
        return None
    except OSError:
        return b""
    finally:
        connection.settimeout(timeout)
