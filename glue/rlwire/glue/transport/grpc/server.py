"""A gRPC server for arbitrary handlers, with health checks, reflection and access control."""

import itertools
import logging
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, override
from urllib.parse import unquote

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rlwire.glue.errors import OptionError, RlwireError, format_error
from rlwire.glue.interfaces import Closeable
from rlwire.glue.limits import MAX_MESSAGE_BYTES
from rlwire.glue.transport.address import Address, ServerOptions
from rlwire.glue.transport.channel import StreamHandler
from rlwire.glue.transport.grpc import access, status, streams

_SPARE_THREAD_COUNT = 64  # For health checks, `Describe` and rejections at the session limit.
_STOP_TIMEOUT = 2.0
_RECEIVE_LIMIT_OPTION = "grpc.max_receive_message_length"

_logger = logging.getLogger("rlwire.sessions")


class GrpcServer(Closeable):
    """Serves from construction until `close`. `address` includes the port that was bound."""

    def __init__(
        self,
        unary_handlers: Mapping[str, Callable[[], bytes]],
        stream_handlers: Mapping[str, StreamHandler],
        options: ServerOptions,
        request_handlers: Mapping[str, Callable[[bytes], bytes]] | None = None,
        max_request_bytes: int = MAX_MESSAGE_BYTES,
    ) -> None:
        """Bind the address and start serving.

        Args:
            unary_handlers: For each "/SERVICE/METHOD" path, a function that returns the response.
            stream_handlers: For each "/SERVICE/METHOD" path, the handler of a streaming call.
            options: The address, the credentials and the limits.
            request_handlers: Like `unary_handlers`, but each function takes the request.
            max_request_bytes: The size above which gRPC refuses a message.
        """
        access.check_security_options(options)
        self._call_numbers = itertools.count(1)
        self._backend = streams.select_backend()
        interceptor = access.AccessInterceptor(options)
        thread_count = options.max_sessions + _SPARE_THREAD_COUNT
        self._server = grpc.server(
            ThreadPoolExecutor(thread_count),
            interceptors=[interceptor],
            maximum_concurrent_rpcs=thread_count,
            options=_build_grpc_options(options.client_timeout, max_request_bytes),
        )
        responders = {method: _ignore_request(get) for method, get in unary_handlers.items()}
        responders |= request_handlers or {}
        for method, get_response in responders.items():
            serve_unary = partial(_serve_unary, get_response)
            self._add_method(method, grpc.unary_unary_rpc_method_handler(serve_unary))
        for method, handler in stream_handlers.items():
            serve_stream = partial(self._serve_stream, method.rpartition("/")[2].lower(), handler)
            self._add_method(method, grpc.stream_stream_rpc_method_handler(serve_stream))
        services = {method.split("/")[1] for method in (*responders, *stream_handlers)}
        self._health_servicer = health.HealthServicer()
        self._add_health_and_reflection(sorted(services))
        self.address = self._bind_address(options)
        interceptor.address = self.address
        self._server.start()

    def report_not_serving(self) -> None:
        """Make the health service respond NOT_SERVING. Calls are still served."""
        self._health_servicer.enter_graceful_shutdown()

    def finish_calls(self, timeout: float = _STOP_TIMEOUT) -> None:
        """Stop listening, and wait up to `timeout` seconds for the last responses to be sent."""
        self._server.stop(grace=timeout).wait(timeout)

    @override
    def close(self) -> None:
        self._server.stop(grace=None).wait(_STOP_TIMEOUT)

    def _add_method(self, method: str, handler: Any) -> None:
        _, service, method_name = method.split("/")
        service_handler = grpc.method_handlers_generic_handler(service, {method_name: handler})
        self._server.add_generic_rpc_handlers([service_handler])

    def _serve_stream(
        self,
        method_name: str,
        handler: StreamHandler,
        requests: Iterator[bytes],
        context: status.Context,
    ) -> Iterator[bytes]:
        call_name = f"{method_name} {next(self._call_numbers)}"
        start_time = time.monotonic()
        reason = ""
        _logger.info("%s opened by %s", call_name, unquote(context.peer()))
        try:
            yield from self._backend.serve(handler, requests, context)
        except grpc.RpcError, GeneratorExit:
            reason = ": the client disconnected"
            raise
        except Exception as error:
            reason = f": {format_error(error)!r:.300}"
            status.abort_call(context, error)
        finally:
            elapsed_seconds = time.monotonic() - start_time
            _logger.info("%s closed after %.1f s%s", call_name, elapsed_seconds, reason)

    def _add_health_and_reflection(self, services: list[str]) -> None:
        for service in ("", *services):
            self._health_servicer.set(service, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health_servicer, self._server)
        all_services = [*services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(all_services, self._server)

    def _bind_address(self, options: ServerOptions) -> Address:
        address = options.address
        uses_tls = bool(options.certificate)
        if address.path:
            _check_socket_path(Path(address.path))
        try:
            if uses_tls:
                key_pair = (options.private_key, options.certificate)
                credentials = grpc.ssl_server_credentials([key_pair])
                port = self._server.add_secure_port(address.grpc_target, credentials)
            else:
                with access.set_socket_permissions(options):
                    port = self._server.add_insecure_port(address.grpc_target)
        except RuntimeError:
            causes = "it is in use, or not an address of this machine"
            if uses_tls:
                causes += ", or --tls-cert does not match --tls-key"
            raise OptionError(
                f"cannot listen on {address}: {causes}. Port 0 selects a free port."
            ) from None
        return address if address.path else replace(address, port=port, tls=uses_tls)


def _build_grpc_options(client_timeout: float, max_request_bytes: int) -> list[tuple[str, Any]]:
    # Half of the timeout passes before a ping is sent, and half before it must be acknowledged.
    ping_milliseconds = int(client_timeout * 500)
    return [
        *(dict(status.SIZE_LIMIT_OPTIONS) | {_RECEIVE_LIMIT_OPTION: max_request_bytes}).items(),
        ("grpc.so_reuseport", 0),
        ("grpc.keepalive_time_ms", ping_milliseconds),
        ("grpc.keepalive_timeout_ms", ping_milliseconds),
        ("grpc.http2.ping_timeout_ms", ping_milliseconds),
        ("grpc.http2.max_pings_without_data", 0),
        # By default, gRPC disconnects a client whose keepalive interval is under 5 minutes.
        ("grpc.http2.max_ping_strikes", 0),
    ]


def _ignore_request(get_response: Callable[[], bytes]) -> Callable[[bytes], bytes]:
    return lambda request: get_response()


def _serve_unary(
    get_response: Callable[[bytes], bytes], request: bytes, context: status.Context
) -> bytes:
    try:
        return get_response(request)
    except RlwireError as error:
        status.abort_call(context, error)


def _check_socket_path(path: Path) -> None:
    """Raise OptionError unless `path` is free. gRPC would unlink even a live server's socket."""
    if not path.parent.is_dir():
        raise OptionError(
            f"cannot listen on unix:{path}: the directory {path.parent} does not exist."
        )
    if not path.exists():
        return
    if not path.is_socket():
        raise OptionError(f"cannot listen on unix:{path}: the file exists, and is not a socket.")
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(str(path)) == 0:
            raise OptionError(f"cannot listen on unix:{path}: a server already listens there.")
