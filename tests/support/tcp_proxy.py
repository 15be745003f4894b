"""Loopback sockets with which a test controls the timing of a fault."""

import contextlib
import itertools
import queue
import socket
import threading
import time


class StepGate:
    """Blocks each gated step of `faulty_server.py` until `callback(arrival_number)` returns.

    The first arrival has the number 1.
    """

    def __init__(self, callback):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._thread = threading.Thread(target=self._accept_steps, args=(callback,), daemon=True)
        self._thread.start()

    def close(self):
        _shutdown_socket(self._listener)
        self._thread.join()

    def _accept_steps(self, callback):
        with self._listener, contextlib.suppress(OSError):
            for arrival_number in itertools.count(1):
                with self._listener.accept()[0]:
                    callback(arrival_number)


class TcpProxy:
    """A TCP proxy to `target`, which adds `round_trip` seconds without limiting throughput.

    Attributes:
        is_forwarding: Clear it to pause all connections.
        is_refusing: While it is true, each new connection is closed at once.
        connections: The number of clients so far.
        request_count: The number of chunks that clients have sent, which bounds the round trips.
    """

    def __init__(self, target, round_trip=0.0):
        self._delay = round_trip / 2
        self.is_refusing = False
        self.request_count = 0
        self._muted_sockets = set()
        host, port = target.rsplit(":", 1)
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.connections = 0
        self.is_forwarding = threading.Event()
        self.is_forwarding.set()
        self._sockets = []
        threading.Thread(target=self._accept_clients, daemon=True).start()

    def drop_connections(self):
        """Drop the open connections. New connections are still accepted."""
        open_sockets = self._sockets
        self._sockets = []
        for open_socket in open_sockets:
            _shutdown_socket(open_socket)

    def half_open_connections(self, notifies_clients=True):
        """Stop forwarding on the open connections, so that the server never sees them end."""
        open_sockets = list(self._sockets)
        self._muted_sockets.update(open_sockets)
        for client in open_sockets[::2] if notifies_clients else ():
            _shutdown_socket(client)

    def close(self):
        _shutdown_socket(self._listener)
        self.drop_connections()
        self.is_forwarding.set()

    def _accept_clients(self):
        with self._listener, contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connections += 1
                if self.is_refusing:
                    client.close()
                    continue
                threading.Thread(target=self._serve_client, args=(client,), daemon=True).start()

    def _serve_client(self, client):
        with client, contextlib.suppress(OSError), socket.create_connection(self._target) as server:
            self._sockets += [client, server]
            thread = threading.Thread(target=self._forward_data, args=(server, client), daemon=True)
            thread.start()
            self._forward_data(client, server, counts_requests=True)
            thread.join()

    def _forward_data(self, source, destination, counts_requests=False):
        chunks = queue.SimpleQueue()
        thread = threading.Thread(target=self._send_chunks, args=(chunks, destination), daemon=True)
        thread.start()
        with contextlib.suppress(OSError):
            while data := source.recv(65_536):
                self.request_count += counts_requests
                chunks.put((time.monotonic() + self._delay, data))
        chunks.put(None)
        thread.join()
        self.is_forwarding.wait()
        if source not in self._muted_sockets:
            _shutdown_socket(source)
            _shutdown_socket(destination)

    def _send_chunks(self, chunks, destination):
        with contextlib.suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for due_time, data in iter(chunks.get, None):
                time.sleep(max(due_time - time.monotonic(), 0))
                self.is_forwarding.wait()
                if destination not in self._muted_sockets:
                    destination.sendall(data)


def _shutdown_socket(open_socket):
    with contextlib.suppress(OSError):
        open_socket.shutdown(socket.SHUT_RDWR)
