"""`rlwire status`."""

import time
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rlwire.cli import flags
from rlwire.glue.errors import UnsupportedError
from rlwire.glue.limits import MIB

if TYPE_CHECKING:
    from rlwire.glue.transport.grpc.client import GrpcClient
    from rlwire.v1.status_pb2 import GetStatusResponse, SessionStatus

_SAMPLE_SECONDS = 1.0
_TIMEOUT_SECONDS = 20.0
_COLUMNS = ("client", "kind", "open for", "lanes", "steps", "steps/s", "memory", "process")


@flags.with_flags("token_file", "tls_ca", "insecure")
def print_status(
    address: Annotated[str, typer.Argument(metavar="ADDRESS", show_default=False)],
    **settings: Any,
) -> None:
    """List a server's sessions, with their rates over one second and their memory."""
    from rlwire.glue.transport.address import Address
    from rlwire.glue.transport.grpc.client import GrpcClient

    options = flags.read_client_options(
        "status", settings | {"timeout": _TIMEOUT_SECONDS, "wait": 0}
    )
    server_address = Address.parse(address)
    client = GrpcClient(server_address, options, f"the server at {server_address}")
    try:
        status = earlier_status = _request_status(client)
        if status.sessions:
            time.sleep(_SAMPLE_SECONDS)
            status = _request_status(client)
    finally:
        client.close()
    print(format_status(status, earlier_status))


def format_status(status: GetStatusResponse, earlier_status: GetStatusResponse) -> str:
    """Return a summary of `status` and a row for each session, with rates since the other."""
    from tabulate import tabulate

    summary = (
        f"{_escape(status.role)} {_escape(status.name)}: "
        f"{'draining' if status.draining else 'serving'}, "
        f"up {_format_duration(status.uptime_seconds)}, {_format_memory(status.memory_bytes)}\n"
        f"sessions: {len(status.sessions):,} open of at most {status.max_sessions:,}, "
        f"{status.closed_sessions:,} closed"
    )
    if not status.sessions:
        return summary
    earlier_sessions = {session.id: session for session in earlier_status.sessions}
    rows = [_format_row(session, earlier_sessions.get(session.id)) for session in status.sessions]
    alignments = ["left", "left"] + ["right"] * (len(_COLUMNS) - 2)
    table = tabulate(rows, _COLUMNS, "plain", colalign=alignments, disable_numparse=True)
    return f"{summary}\n\n{table}"


def _request_status(client: GrpcClient) -> GetStatusResponse:
    from rlwire.glue.protocol.services import STATUS_METHOD, parse
    from rlwire.v1.status_pb2 import GetStatusResponse

    try:
        data = client.call_with_retry(
            lambda: client.call_unary(STATUS_METHOD, b""), "Check that it is running."
        )
    except UnsupportedError:
        raise UnsupportedError(
            f"{client.name} does not implement StatusService. rlwire agent and rlwire env do, "
            "in versions after 0.2.0, and can serve another server's command as cmd:COMMAND."
        ) from None
    status: GetStatusResponse = parse(GetStatusResponse, data, client.name)
    return status


def _format_row(session: SessionStatus, earlier: SessionStatus | None) -> list[str]:
    step_count = session.steps - (earlier.steps if earlier else 0)
    seconds = session.open_seconds - (earlier.open_seconds if earlier else 0)
    return [
        _escape(session.client),
        "run" if session.runs_loop else "session",
        _format_duration(session.open_seconds),
        f"{session.lanes:,}",
        f"{session.steps:,}",
        f"{step_count / seconds:,.0f}" if seconds > 0 else "-",
        _format_memory(session.memory_bytes),
        str(session.process_id or "server"),
    ]


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _format_memory(byte_count: int) -> str:
    if byte_count >= MIB:
        return f"{byte_count / MIB:,.0f} MiB"
    return f"{byte_count / 1024:,.1f} KiB" if byte_count else "-"


def _escape(text: str) -> str:
    """Return `text` without control characters, which the terminal would interpret."""
    return text if text.isprintable() else repr(text)
