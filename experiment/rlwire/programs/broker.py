"""Serves pools to the other processes on this machine, so that programs outlive their runs.

A lease's holder gets a copy of the program's socket or pipes, so steps bypass the broker. The
holder's connection to the broker closes when it exits, and the pool then reclaims the program.
"""

import mmap
import os
import secrets
import socket
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError, reduction
from multiprocessing.connection import (
    Client,
    Connection,
    Listener,
    answer_challenge,
    deliver_challenge,
)
from typing import Any, NamedTuple, override

from rlwire.glue.errors import PeerLostError, RlwireError
from rlwire.glue.interfaces import Closeable
from rlwire.glue.transport.local.memory import create_memory
from rlwire.glue.waiting import wait_until
from rlwire.programs.lease import ExchangeState, ExitReport, Lease, LocalLease
from rlwire.programs.pool import POLL_SECONDS, PoolInfo, ProgramPool, ProgramSource
from rlwire.programs.spec import ProgramSpec
from rlwire.programs.stream import Stream, receive_descriptor

# What multiprocessing raises if the other end has closed. The last is from passing a descriptor.
_DISCONNECT_ERRORS = (OSError, EOFError, RuntimeError)


@dataclass(frozen=True)
class BrokerAddress:
    """What another process needs in order to lease programs. It can be pickled."""

    path: str
    key: bytes = field(repr=False)
    pools: Mapping[ProgramSpec, PoolInfo] = field(hash=False)


class _Request(NamedTuple):
    method: str
    arguments: tuple[Any, ...] = ()


class _Grant(NamedTuple):
    """The response to `acquire`. The stream follows it."""

    stream_type: type[Stream]
    is_new: bool


def can_share_program(spec: ProgramSpec) -> bool:
    """Return whether this system can pass the program's stream to another process."""
    if sys.platform == "win32":
        return spec.kind != "pipe"
    return hasattr(socket, "AF_UNIX")


class Broker(Closeable):
    """Leases the programs of `pools` to processes that have `address`. It closes no pool."""

    def __init__(self, pools: Mapping[ProgramSpec, ProgramPool]) -> None:
        self._pools = pools
        self.is_closed = False
        # An abstract socket has no file, so a broker that is killed leaves nothing behind.
        path = f"\0rlwire-broker-{secrets.token_hex(12)}" if sys.platform == "linux" else None
        self._listener = Listener(path, backlog=128)
        self.address = BrokerAddress(
            path or str(self._listener.address),
            secrets.token_bytes(32),
            {spec: pool.info for spec, pool in pools.items()},
        )
        threading.Thread(target=self._accept_clients, daemon=True).start()

    @override
    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        with suppress(OSError):
            Client(self.address.path).close()  # Wakes the thread that is blocked in accept.
        self._listener.close()

    def _accept_clients(self) -> None:
        while not self.is_closed:
            with suppress(OSError):
                connection = self._listener.accept()
                threading.Thread(target=self._serve_client, args=[connection], daemon=True).start()

    def _serve_client(self, connection: Connection[Any, Any]) -> None:
        with connection, suppress(*_DISCONNECT_ERRORS, AuthenticationError):
            # Authenticate before unpickling, but not in accept, where a silent client would
            # block the others.
            deliver_challenge(connection, self.address.key)
            answer_challenge(connection, self.address.key)
            spec, pid = connection.recv()
            _serve_requests(connection, self._pools[spec], pid)


def _serve_requests(connection: Connection[Any, Any], pool: ProgramPool, pid: int) -> None:
    """Serve the process `pid`, which holds at most one lease through `connection`."""
    state = ExchangeState(_share_memory(connection, pid))
    lease: LocalLease | None = None
    try:
        while True:
            request: _Request = connection.recv()
            if request.method == "acquire":
                state.reset()
                try:
                    # A waiting client sends nothing, so its connection is readable only if closed.
                    lease = pool.acquire(state, is_cancelled=connection.poll)
                except RlwireError as error:
                    connection.send(error)
                    continue
                connection.send(_Grant(type(lease.stream), lease.is_new))
                lease.stream.send_to(connection, pid)
                continue
            target = pool if request.method == "notify_once" else lease
            result = getattr(target, request.method)(*request.arguments)
            if request.method == "release":
                lease = None
            connection.send(result)
    except ValueError:  # The pool has closed the stream.
        return
    finally:
        if lease:
            pool.reclaim_program(lease)


class _BrokerConnection(Closeable):
    """A client's connection, with the memory that it shares with the broker."""

    def __init__(self, address: BrokerAddress, spec: ProgramSpec) -> None:
        self.connection = Client(address.path, authkey=address.key)
        with ExitStack() as on_failure:
            on_failure.enter_context(self.connection)
            self.connection.send((spec, os.getpid()))
            self.state = ExchangeState(_receive_memory(self.connection))
            on_failure.pop_all()

    def call_method(self, method: str, *arguments: Any) -> Any:
        """Return the result of `method`, or None if the broker has closed."""
        try:
            self.connection.send(_Request(method, arguments))
            return self.connection.recv()
        except _DISCONNECT_ERRORS:
            return None

    @override
    def close(self) -> None:
        self.connection.close()


class RemotePool(ProgramSource):
    """The pool for `spec` in the broker at `address`. Closing it ends no program."""

    def __init__(self, address: BrokerAddress, spec: ProgramSpec) -> None:
        self.info = address.pools[spec]
        self._address = address
        self._spec = spec
        self._lock = threading.Lock()
        self._idle_connections: list[_BrokerConnection] = []
        self.is_closed = False

    @override
    def acquire(self) -> Lease:
        with suppress(*_DISCONNECT_ERRORS), ExitStack() as on_failure:
            broker = on_failure.enter_context(self._take_connection())
            connection = broker.connection
            connection.send(_Request("acquire"))
            wait_until(lambda: self.is_closed or connection.poll(POLL_SECONDS), interval=0)
            if self.is_closed:
                raise EOFError
            if isinstance(grant := connection.recv(), RlwireError):
                raise grant
            stream = grant.stream_type.receive_from(connection)
            on_failure.pop_all()
            return _RemoteLease(self, broker, stream, grant.is_new)
        raise PeerLostError(f"the connection to {self.info.name} has been closed.")

    @override
    def notify_once(self, key: str, notice: str) -> None:
        with suppress(*_DISCONNECT_ERRORS):
            broker = self._take_connection()
            broker.call_method("notify_once", key, notice)
            self.return_connection(broker)

    def return_connection(self, broker: _BrokerConnection) -> None:
        """Keep a connection that holds no lease, so that the next lease needs no handshake."""
        with self._lock:
            if self.is_closed:
                broker.close()
            else:
                self._idle_connections.append(broker)

    @override
    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            while self._idle_connections:
                self._idle_connections.pop().close()

    def _take_connection(self) -> _BrokerConnection:
        with self._lock:
            if self._idle_connections:
                return self._idle_connections.pop()
        return _BrokerConnection(self._address, self._spec)


class _RemoteLease(Lease):
    """Forwards its methods to a `LocalLease` in the broker's process."""

    def __init__(
        self, pool: RemotePool, broker: _BrokerConnection, stream: Stream, is_new: bool
    ) -> None:
        self._pool = pool
        self._broker: _BrokerConnection | None = broker
        self._lock = threading.Lock()
        self.stream = stream
        self.state = broker.state
        self.is_new = is_new

    @override
    def release(self, failure: str = "") -> None:
        with self._lock, ExitStack() as on_failure:
            if (broker := self._broker) is None:
                return
            self._broker = None
            on_failure.enter_context(broker)
            self.stream.close()
            broker.call_method("release", failure)
            on_failure.pop_all()
        self._pool.return_connection(broker)

    @override
    def close_input(self) -> None:
        self.stream.close_input()
        self._call_method("close_input")

    @override
    def interrupt(self) -> None:
        self.stream.shut_down()
        self._call_method("interrupt")

    @override
    def has_exited(self) -> bool:
        return bool(self._call_method("has_exited"))

    @override
    def collect_exit_report(self) -> ExitReport | None:
        report: ExitReport | None = self._call_method("collect_exit_report")
        return report

    def _call_method(self, method: str) -> Any:
        with self._lock:
            return self._broker.call_method(method) if self._broker else None


def _share_memory(connection: Connection[Any, Any], pid: int) -> mmap.mmap:
    if sys.platform == "win32":
        tag = secrets.token_hex(16)
        memory = mmap.mmap(-1, ExchangeState.SIZE, tag)
        connection.send(tag)
        return memory
    with open(create_memory(ExchangeState.SIZE), "r+b") as file:
        reduction.send_handle(connection, file.fileno(), pid)
        return mmap.mmap(file.fileno(), ExchangeState.SIZE)


def _receive_memory(connection: Connection[Any, Any]) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, ExchangeState.SIZE, connection.recv())
    with open(receive_descriptor(connection), "r+b") as file:
        return mmap.mmap(file.fileno(), ExchangeState.SIZE)
