"""Plain gRPC servers in the test's process, and clients of them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np

from rlwire.glue.protocol.remote import RemoteAgentFactory, RemoteEnvironmentFactory
from rlwire.glue.transport.address import Address, ClientOptions

NO_PROXY = ("grpc.enable_http_proxy", 0)


@contextmanager
def serve_servicer(add_servicer, servicer, thread_count=32, **server_arguments):
    """Serve `servicer` on loopback, and yield its address. `add_servicer` is generated code."""
    server = grpc.server(ThreadPoolExecutor(thread_count), **server_arguments)
    add_servicer(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


def connect_agent(address, **client_options):
    return RemoteAgentFactory(Address.parse(address), ClientOptions(**client_options))


def connect_environment(address, **client_options):
    return RemoteEnvironmentFactory(Address.parse(address), ClientOptions(**client_options))


def reset_first_lane(session):
    return session.step(np.zeros(1, np.int32), np.ones(1, np.uint8), session.task.actions.zeros(1))
