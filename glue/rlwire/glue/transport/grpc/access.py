"""Access control for a gRPC server: by a token, or else by the client's user account.

The health service is exempt, except on a Unix socket, where file permissions apply to every call.
"""

import hmac
import ipaddress
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, override
from urllib.parse import unquote

import grpc
from grpc_health.v1 import health

from rlwire.glue.errors import OptionError
from rlwire.glue.transport.address import TOKEN_VARIABLE, Address, ServerOptions
from rlwire.glue.transport.grpc.status import Context
from rlwire.glue.transport.sockets import LOOPBACK, is_trusted_peer

_HEALTH_METHOD_PREFIX = f"/{health.SERVICE_NAME}/"
_OWNER_ONLY_UMASK = 0o177
_ALL_USERS_MODE = 0o666

_logger = logging.getLogger("rlwire.sessions")


def check_security_options(options: ServerOptions) -> None:
    """Raise OptionError if the TLS flags are inconsistent, or the address needs protection."""
    address = options.address
    if bool(options.certificate) != bool(options.private_key) or (
        address.tls and not options.certificate
    ):
        raise OptionError("TLS needs both --tls-cert and --tls-key.")
    if address.path and options.certificate:
        raise OptionError(f"--tls-cert needs a TCP address, but --listen is {address}.")
    if not (address.local or options.insecure or (options.certificate and options.token)):
        raise OptionError(
            f"listening on {address.host} needs TLS (--tls-cert, --tls-key) and a token "
            f"({TOKEN_VARIABLE} or --token-file). On a trusted network, pass --insecure."
        )


@contextmanager
def set_socket_permissions(options: ServerOptions) -> Iterator[None]:
    """Set the mode of the Unix socket that is bound in this context, if the address is one."""
    if not options.address.path:
        yield
        return
    # gRPC listens as it binds, so a later chmod would let another user connect first.
    previous_umask = os.umask(_OWNER_ONLY_UMASK)
    try:
        yield
    finally:
        os.umask(previous_umask)
    if options.token or options.insecure:
        os.chmod(options.address.path, _ALL_USERS_MODE)


class AccessInterceptor(grpc.ServerInterceptor):
    """Rejects the calls of unauthorized clients.

    Attributes:
        address: The server's address. Update it once the port is known, before serving.
    """

    def __init__(self, options: ServerOptions) -> None:
        self.address: Address = options.address
        self._token = options.token
        self._checks_user = not (options.token or options.insecure or options.address.path)

    @override
    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        if details.method.startswith(_HEALTH_METHOD_PREFIX):
            return continuation(details)
        if self._token and not self._has_valid_token(details):
            return grpc.stream_stream_rpc_method_handler(_reject_token)
        handler = continuation(details)
        return self._add_user_check(handler) if handler and self._checks_user else handler

    def _has_valid_token(self, details: Any) -> bool:
        authorization = str(dict(details.invocation_metadata).get("authorization", ""))
        return hmac.compare_digest(authorization.encode(), f"Bearer {self._token}".encode())

    def _add_user_check(self, handler: Any) -> Any:
        """Wrap `handler`, since gRPC gives the peer's address to handlers but not interceptors."""
        create_handler: Any = grpc.unary_unary_rpc_method_handler
        if handler.stream_stream:
            create_handler = grpc.stream_stream_rpc_method_handler
        serve_call = handler.stream_stream or handler.unary_unary

        def serve_trusted_call(request: Any, context: Context) -> Any:
            if not self._is_trusted_client(context.peer()):
                _log_refusal(context, "it is from another user, and the server has no token")
                context.abort(
                    grpc.StatusCode.PERMISSION_DENIED,
                    "it has no token, so it accepts only the user who started it, and root. "
                    f"Start it with a token ({TOKEN_VARIABLE} or --token-file), or --insecure.",
                )
            return serve_call(request, context)

        return create_handler(
            serve_trusted_call, handler.request_deserializer, handler.response_serializer
        )

    def _is_trusted_client(self, peer_uri: str) -> bool:
        """Check the owner of the socket at `peer_uri`, such as "ipv4:127.0.0.1:40000"."""
        scheme, _, target = unquote(peer_uri).partition(":")
        peer_host, _, peer_port = target.rpartition(":")
        server_host = self.address.host.strip("[]")
        try:
            ipaddress.ip_address(server_host)
        except ValueError:  # On localhost, gRPC binds the loopback address of each family.
            server_host = LOOPBACK if scheme == "ipv4" else "::1"
        return is_trusted_peer((server_host, self.address.port), (peer_host, int(peer_port)))


def _log_refusal(context: Context, reason: str) -> None:
    _logger.info("refused a call from %s: %s", unquote(context.peer()), reason)


def _reject_token(requests: Any, context: Context) -> Any:
    _log_refusal(context, "its token is missing or wrong")
    context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        f"the token is missing or wrong. Set {TOKEN_VARIABLE}, or pass --token-file.",
    )
