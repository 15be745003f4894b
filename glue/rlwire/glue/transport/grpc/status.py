"""Call metadata, and the conversion between rlwire errors and gRPC statuses."""

import logging
import re
from typing import Any, NamedTuple, NoReturn

import grpc

from rlwire.glue import errors, limits
from rlwire.glue.transport.channel import CLIENT_KEY, PEER_KEY

Context = grpc.ServicerContext
Code = grpc.StatusCode

# The error's class name. It distinguishes an rlwire server's status from one that gRPC generated.
_ERROR_TYPE_KEY = "rlwire-error"
_TRACEBACK_KEY = "rlwire-traceback-bin"
_MAX_DETAILS_BYTES = 2_000  # A client may drop metadata that exceeds 8 KB after escaping.
_MAX_TRACEBACK_BYTES = 16_000  # Only rlwire clients get a traceback, and they accept more metadata.

_STATUS_CODES: dict[type[errors.RlwireError], grpc.StatusCode] = {
    errors.OptionError: Code.INVALID_ARGUMENT,
    errors.ProtocolError: Code.INVALID_ARGUMENT,
    errors.LimitError: Code.RESOURCE_EXHAUSTED,
    errors.UnsupportedError: Code.UNIMPLEMENTED,
    errors.UserCodeError: Code.INTERNAL,
    errors.RepeatedLossError: Code.UNAVAILABLE,
    errors.PeerLostError: Code.UNAVAILABLE,
    errors.PeerTimeoutError: Code.DEADLINE_EXCEEDED,
    errors.RlwireError: Code.INTERNAL,
}
# How gRPC core, grpc-go and grpc-js report an oversized message. Any other wording is shown as is.
_OVERSIZED_MESSAGE_PATTERN = re.compile(
    r"larger than max \((?P<size>\d{1,20}) vs\.? (?P<limit>\d{1,20})\)"
)

SIZE_LIMIT_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", limits.MAX_MESSAGE_BYTES),
    ("grpc.max_metadata_size", 4 * _MAX_TRACEBACK_BYTES),
]


class Status(NamedTuple):
    """The final status of a call, with its trailing metadata."""

    code: grpc.StatusCode
    details: str | None
    metadata: Any

    @classmethod
    def from_call(cls, call: Any) -> Status:
        """Return the status of a `grpc.Call`, blocking until the call has ended."""
        return cls(call.code(), call.details(), call.trailing_metadata())


def get_headers(context: Context) -> dict[str, str]:
    """Return the value of `ServerStream.headers` for a call."""
    metadata = dict(context.invocation_metadata())
    headers = {key: str(value) for key, value in metadata.items() if key.startswith("rlwire-")}
    return headers | {PEER_KEY: context.peer()}


def abort_call(context: Context, error: Exception) -> NoReturn:
    """End the call with the status for `error`, and log the traceback of an unexpected error."""
    logger = logging.getLogger("rlwire")
    traceback = getattr(error, "traceback", "")
    if traceback:
        logger.error("a session failed\n%s", traceback.rstrip())
    elif not isinstance(error, errors.RlwireError) or error.__cause__:
        logger.error("a session failed", exc_info=error.__cause__ or error)
    matching_types = (error_type for error_type in _STATUS_CODES if isinstance(error, error_type))
    error_type = next(matching_types, errors.RlwireError)
    metadata: list[tuple[str, str | bytes]] = [(_ERROR_TYPE_KEY, error_type.__name__)]
    if traceback and CLIENT_KEY in get_headers(context):
        traceback_tail = traceback.encode(errors="replace")[-_MAX_TRACEBACK_BYTES:]
        metadata.append((_TRACEBACK_KEY, traceback_tail))
    context.set_trailing_metadata(tuple(metadata))
    details = errors.format_error(error).encode(errors="replace")[:_MAX_DETAILS_BYTES]
    context.abort(_STATUS_CODES[error_type], details.decode(errors="ignore"))


def to_error(status: Status, server_name: str, is_relayed: bool = False) -> errors.RlwireError:
    """Convert the status of a failed call to an error.

    Args:
        status: A status whose code is not OK.
        server_name: Names the server in the error message.
        is_relayed: Whether an rlwire server's message already names the component that failed.
    """
    code = status.code
    details = status.details or "the status has no details"
    metadata = dict(status.metadata or ())
    for error_type in _STATUS_CODES:
        if error_type.__name__ == metadata.get(_ERROR_TYPE_KEY):
            error = error_type(details if is_relayed else f"{server_name}: {details}")
            error.traceback = metadata.get(_TRACEBACK_KEY, b"").decode(errors="replace")
            return error
    # gRPC generates these three codes, but a server may also set them, so keep the details.
    if code in (Code.UNAVAILABLE, Code.CANCELLED):
        return errors.PeerLostError(
            f"lost the connection to {server_name} ({code.name}: {details})."
        )
    if code == Code.DEADLINE_EXCEEDED:
        return errors.PeerTimeoutError(
            f"{server_name} did not respond in time ({code.name}: {details})."
        )
    if code in (Code.UNAUTHENTICATED, Code.PERMISSION_DENIED):
        return errors.OptionError(f"{server_name} refused the call: {details}")
    if code == Code.RESOURCE_EXHAUSTED and (match := _OVERSIZED_MESSAGE_PATTERN.search(details)):
        return _create_size_error(int(match["size"]), int(match["limit"]), server_name)
    matching_types = (
        error_type for error_type, error_code in _STATUS_CODES.items() if error_code == code
    )
    return next(matching_types, errors.RlwireError)(f"{server_name}: {details}")


def _create_size_error(size: int, limit: int, server_name: str) -> errors.LimitError:
    problem = f"a message to or from {server_name} has {size:,} bytes"
    limit_text = f"{limit / limits.MIB:.4g} MiB ({limit:,} bytes)"
    if limit == limits.MAX_MESSAGE_BYTES:
        return errors.LimitError(f"{problem}, but rlwire's limit is {limit_text}. Use fewer lanes.")
    return errors.LimitError(
        f"{problem}, but that server's limit is {limit_text}. Raise its maximum gRPC message "
        "size, or use fewer lanes."
    )
