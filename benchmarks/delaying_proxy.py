"""A TCP proxy on loopback that delays what clients send, and so adds to each round trip.

It has one thread, so that it takes little of the CPU time that is being measured.

usage: delaying_proxy.py HOST:PORT SECONDS
"""

import asyncio
import sys
from typing import Any, override


class Forwarder(asyncio.Protocol):
    """Passes what it receives to `destination`, after `delay` seconds."""

    destination: Any = None

    def __init__(self, delay: float) -> None:
        self._delay = delay

    @override
    def data_received(self, data: bytes) -> None:
        if self._delay:
            asyncio.get_running_loop().call_later(self._delay, self._write_data, data)
        else:
            self._write_data(data)

    @override
    def connection_lost(self, error: Exception | None) -> None:
        asyncio.get_running_loop().call_later(self._delay, self.destination.close)

    def _write_data(self, data: bytes) -> None:
        if not self.destination.is_closing():
            self.destination.write(data)


async def serve_clients(host: str, port: int, delay: float) -> None:
    """Forward each client to `host` and `port`, forever."""
    loop = asyncio.get_running_loop()

    async def connect_client(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client: Any = writer.transport
        client.pause_reading()
        server, responses = await loop.create_connection(lambda: Forwarder(0), host, port)
        responses.destination = client
        requests = Forwarder(delay)
        requests.destination = server
        client.set_protocol(requests)
        client.resume_reading()
        writers.append(writer)

    writers: list[asyncio.StreamWriter] = []  # A writer closes its transport if it is collected.
    listener = await asyncio.start_server(connect_client, "127.0.0.1", 0)
    print(f"listening on 127.0.0.1:{listener.sockets[0].getsockname()[1]}", flush=True)
    await listener.serve_forever()


if __name__ == "__main__":
    target_host, target_port = sys.argv[1].rsplit(":", 1)
    asyncio.run(serve_clients(target_host, int(target_port), float(sys.argv[2])))
