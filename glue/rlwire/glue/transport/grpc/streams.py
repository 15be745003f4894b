"""Selects the stream backend: grpcio's fast private layer, or its public API."""

import functools
import importlib
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

import grpc

from rlwire.glue.transport.channel import ServerStream
from rlwire.glue.transport.grpc import public_streams

API_VARIABLE = "RLWIRE_GRPC_API"  # The value "public" disables the private layer.

_NEWEST_TESTED_VERSION = (1, 86)
_PROBE_TIMEOUT = 5.0


@functools.cache
def select_backend() -> Any:
    """Return the module `raw_streams` or `public_streams`. Each has `ClientCall` and `serve`."""
    if os.environ.get(API_VARIABLE) != "public":
        with suppress(ImportError):
            raw_streams = importlib.import_module("rlwire.glue.transport.grpc.raw_streams")
            version = tuple(map(int, re.findall(r"\d+", grpc.__version__)[:2]))
            if version <= _NEWEST_TESTED_VERSION or _probe_backend(raw_streams):
                return raw_streams
    return public_streams


def _probe_backend(backend: Any) -> bool:
    """Return whether `backend` completes a loopback session. A broken one may raise or hang."""
    passed = threading.Event()

    def run_probe() -> None:
        with suppress(Exception):
            if _run_echo_session(backend) == [b"a", b"a", None, grpc.StatusCode.OK]:
                passed.set()

    thread = threading.Thread(target=run_probe, daemon=True)
    thread.start()
    thread.join(_PROBE_TIMEOUT)
    return passed.is_set()


def _run_echo_session(backend: Any) -> list[Any]:
    """Return the responses of a server that echoes one request twice, then the status code."""

    def send_request_twice(stream: ServerStream) -> None:
        if (request := stream.exchange()) and stream.send([request]):
            stream.exchange([request])

    method: Any = grpc.stream_stream_rpc_method_handler(
        functools.partial(backend.serve, send_request_twice)
    )
    service = grpc.method_handlers_generic_handler("Probe", {"Echo": method})
    server = grpc.server(ThreadPoolExecutor(1), [service])
    target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        with closing(grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)])) as channel:
            call = backend.ClientCall(channel, "/Probe/Echo", ())
            responses = []
            for request, last in ((b"a", False), (None, False), (None, True)):
                call.start(request, last)
                responses.append(call.wait_for_response())
            return [*responses, call.wait_for_status().code]
    finally:
        server.stop(grace=None)
