"""A gRPC connection to a server, and calls on it in which every wait has a timeout."""

import re
import secrets
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any, override

import grpc

from rlwire.glue.errors import (
    OptionError,
    PeerLostError,
    PeerSilentError,
    PeerTimeoutError,
    RlwireError,
    UserCodeError,
)
from rlwire.glue.transport.address import TOKEN_VARIABLE, Address, ClientOptions
from rlwire.glue.transport.channel import (
    CLIENT_KEY,
    LEASE_KEY,
    TIMEOUT_KEY,
    Channel,
    Parts,
    Received,
    join,
)
from rlwire.glue.transport.grpc import forks, status, streams
from rlwire.glue.transport.timeouts import ResponseTimer, connect_with_retry, format_wait_notice
from rlwire.glue.waiting import NOTICE_SECONDS

_HEALTH_METHOD = "/grpc.health.v1.Health/Check"
_PING_TIMEOUT = 5.0
_UNTRUSTED_CERTIFICATE_PATTERN = re.compile(
    r"CERTIFICATE_VERIFY_FAILED|[Pp]eer name|[Hh]ostname [Vv]erif"
)
_CONNECTION_CLOSED_PATTERN = re.compile("Socket closed|reset by peer|End of TCP")
_CHANNEL_OPTIONS = [
    *status.SIZE_LIMIT_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),  # A step must never be sent twice.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.service_config_disable_resolution", 1),
]


class GrpcClient:
    """A connection to one server.

    Attributes:
        name: Names the server in messages.
        calls: The streaming calls that are open.
        open_timeout: The timeout for a call's first response, if it exceeds `options.timeout`.
        close_timeout: The timeout for the server to end a session that the client has closed.
        lease: The value of `LEASE_KEY` for new calls, or "" for none.
    """

    def __init__(self, address: Address, options: ClientOptions, name: str) -> None:
        if options.trusted_certificates and not address.local:
            address = replace(address, tls=True)
        if options.token and not (address.local or address.tls or options.insecure):
            raise OptionError(
                f"the token would be sent to {address} unencrypted. Use tls:{address}, "
                f"unset {TOKEN_VARIABLE}, or pass --insecure."
            )
        self.address = address
        self.options = options
        self.name = name
        self.metadata = (("authorization", f"Bearer {options.token}"),) if options.token else ()
        self.client_id = secrets.token_hex(8)
        self.calls: set[GrpcChannel] = set()
        self.grpc_channel = self._create_grpc_channel()
        self.open_timeout = 0.0
        self.close_timeout = 2.0
        self.lease = ""
        self._last_failure_details = ""

    def call_unary(self, method: str, request: bytes) -> bytes:
        """Call `method`, a "/SERVICE/METHOD" path, and return its single response."""
        forks.acquire_grpc()
        try:
            response: bytes = self.grpc_channel.unary_unary(method)(
                request, self.options.timeout, self.metadata
            )
        except grpc.RpcError as failure:
            self._last_failure_details = failure.details() or ""
            raise status.to_error(status.Status.from_call(failure), self.name) from None
        return response

    def ping_server(self) -> bool:
        """Return whether the server responds to a health check, even by refusing it."""
        try:
            timeout = min(self.options.timeout, _PING_TIMEOUT)
            self.grpc_channel.unary_unary(_HEALTH_METHOD)(b"", timeout)
        except grpc.RpcError as failure:
            return failure.code() not in (status.Code.UNAVAILABLE, status.Code.DEADLINE_EXCEEDED)
        return True

    def stream(self, method: str, request: bytes) -> Generator[bytes]:
        """Call `method` and yield its responses. Its errors must name the failed component."""
        call = GrpcChannel(self, method, {}, relays_errors=True)
        try:
            response = call.finish(request)
            while response is not None:
                yield bytes(response)
                response = call.finish()
        finally:
            call.cancel()

    def call_with_retry[Result](self, make_call: Callable[[], Result], start_hint: str) -> Result:
        """Repeat `make_call` until the server is reachable. A failure closes all open calls.

        Args:
            make_call: Calls the server, and raises PeerLostError if it is not reachable.
            start_hint: Tells the user how to start the server, in the timeout error.
        """
        timeout_message = ""

        def try_call() -> Result | None:
            nonlocal timeout_message
            try:
                return make_call()
            except PeerLostError:
                timeout_message = ""
                self._check_tls_failure()
            except PeerTimeoutError as error:
                timeout_message = str(error)
            self.reconnect()
            return None

        def format_hint() -> str:
            if timeout_message:
                return f"In the last attempt, {timeout_message}"
            if self.address.tls or not _CONNECTION_CLOSED_PATTERN.search(
                self._last_failure_details
            ):
                return start_hint
            return f"The peer closes each connection. If it uses TLS, write tls:{self.address}."

        return connect_with_retry(try_call, self.name, self.options, format_hint)

    def reconnect(self) -> None:
        """Replace the connection. A failed one backs off, and a half-open one never recovers."""
        self.close()
        self.grpc_channel = self._create_grpc_channel()

    def close(self) -> None:
        """Close the connection, which cancels its open calls."""
        if not forks.is_grpc_inherited():
            for call in self.calls.copy():
                call.timer.closed.set()
            self.grpc_channel.close()

    def _create_grpc_channel(self) -> Any:
        forks.acquire_grpc()
        address = self.address
        target = address.grpc_target if address.path else f"dns:///{address.target}"
        if not address.tls:
            return grpc.insecure_channel(target, _CHANNEL_OPTIONS)
        credentials = grpc.ssl_channel_credentials(self.options.trusted_certificates or None)
        return grpc.secure_channel(target, credentials, _CHANNEL_OPTIONS)

    def _check_tls_failure(self) -> None:
        if _UNTRUSTED_CERTIFICATE_PATTERN.search(self._last_failure_details):
            raise OptionError(
                f"the certificate of {self.name} is not trusted, or is for another host name. "
                "Pass its CA certificate as --tls-ca, and use a host name that it lists."
            ) from None
        if "WRONG_VERSION_NUMBER" in self._last_failure_details:
            raise OptionError(f"{self.name} does not use TLS. Omit tls: and --tls-ca.") from None


class GrpcChannel(Channel):
    """One streaming call."""

    def __init__(
        self, client: GrpcClient, method: str, headers: dict[str, str], relays_errors: bool = False
    ) -> None:
        """Start the call.

        Args:
            client: The connection to use.
            method: The "/SERVICE/METHOD" path.
            headers: Additional call metadata.
            relays_errors: Whether the server's errors already name the component that failed.
        """
        forks.acquire_grpc()
        self._client = client
        self._relays_errors = relays_errors
        self._name = client.name
        default_headers = {
            CLIENT_KEY: client.client_id,
            TIMEOUT_KEY: f"{client.options.timeout:.3f}",
        }
        self._lease = client.lease
        if client.lease:
            default_headers[LEASE_KEY] = client.lease
        metadata = (*client.metadata, *(default_headers | headers).items())
        try:
            self._call = streams.select_backend().ClientCall(client.grpc_channel, method, metadata)
        except ValueError:
            raise PeerLostError(f"the connection to {self._name} is closed.") from None
        self._has_notified = False
        self.timer = ResponseTimer(
            client.options.timeout, client.open_timeout, self._on_wait, self._call.cancel
        )
        self._failure: RlwireError | None = None
        client.calls.add(self)
        forks.cancel_after_fork(self)

    @override
    def send(self, request: Parts) -> None:
        self._start_exchange(join(request), last=False)

    @override
    def receive(self) -> Received | None:
        if self._failure:
            raise self._failure
        timer = self.timer
        try:
            response: bytes | None = self._call.wait_for_response()
            final_status = self._call.wait_for_status() if response is None else None
            timer.wait_counter += 1
            if timer.expired:
                raise self._create_timeout_error()
            if final_status and final_status.code != grpc.StatusCode.OK:
                raise status.to_error(final_status, self._name, self._relays_errors)
        except BaseException as error:
            self._mark_failed(error)
            raise
        return response

    def finish(self, request: bytes | None = None) -> Received | None:
        """Send `request`, if any, half-close the stream, and return the next response."""
        self._start_exchange(request, last=True)
        return self.receive()

    @override
    def close(self) -> None:
        """Wait for the server to end the session, so that it has capacity for the next one.

        Raises:
            UserCodeError: The served code's `close` raised an exception.
        """
        try:
            if not (self._failure or self.timer.wait_counter % 2):
                self.timer.timeout = min(self.timer.timeout, self._client.close_timeout)
                self.finish()
        except RlwireError as error:
            if isinstance(error, UserCodeError):
                raise
        finally:
            self.cancel()

    def cancel(self) -> None:
        """End the call without waiting for the server."""
        self._failure = self._failure or PeerLostError(f"the session with {self._name} has ended.")
        if not forks.is_grpc_inherited():
            self.timer.closed.set()
            self._call.cancel()
            self._call.wait_for_status()
        self._client.calls.discard(self)

    def _start_exchange(self, request: bytes | None, last: bool) -> None:
        if self.timer.wait_counter % 2:  # The caller was interrupted during the last exchange.
            self.cancel()
        if self._failure:
            forks.acquire_grpc()
            raise self._failure
        self.timer.wait_counter += 1
        self._call.start(request, last)

    def _create_timeout_error(self) -> PeerTimeoutError:
        """Distinguish a slow component, which fails its run, from a network that is down."""
        problem = f"{self._name} did not respond within {self.timer.timeout:g} s"
        if self.transport == "local" or self._client.ping_server():
            return PeerTimeoutError(f"{problem}. If it is only slow, raise --timeout.")
        self._client.reconnect()
        return PeerSilentError(
            f"{problem}, nor to a health check. If it is only slow, raise --timeout."
        )

    def _on_wait(self, elapsed_seconds: float) -> None:
        if elapsed_seconds >= NOTICE_SECONDS and not self._has_notified:
            self._has_notified = True
            notice = format_wait_notice(self._name, self.timer.get_effective_timeout())
            self._client.options.notify(notice)

    def _mark_failed(self, error: BaseException) -> None:
        """Cancel the call, also after Ctrl-C, so that no later request gets a stale response."""
        self._failure = error if isinstance(error, RlwireError) else None
        if isinstance(error, PeerLostError) and self._lease and self._lease == self._client.lease:
            # A run may reconnect within its attempt, and must then replace this session too.
            worker_id, _, _ = self._lease.partition(" ")
            self._client.lease = f"{worker_id} {secrets.token_hex(8)}"
        self.cancel()
