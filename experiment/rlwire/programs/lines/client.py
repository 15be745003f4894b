"""Exchanges lines with one program. Each error shows what was received and what was expected."""

from typing import Any, override

from pydantic_core import from_json, to_json

from rlwire.glue import limits
from rlwire.glue.errors import (
    LimitError,
    PeerLostError,
    PeerTimeoutError,
    ProtocolError,
    RlwireError,
    UserCodeError,
)
from rlwire.glue.interfaces import Closeable
from rlwire.glue.transport.address import ClientOptions
from rlwire.glue.transport.sockets import BusyWait
from rlwire.glue.transport.timeouts import ResponseTimer
from rlwire.programs.lease import Phase
from rlwire.programs.pool import NOTICE_SECONDS, ProgramSource
from rlwire.programs.stream import SocketStream

MAX_LINE_BYTES = 64 * limits.MIB
# With the byte order mark that .NET writes before its first line.
BLANK_BYTES = b" \t\r\n\xef\xbb\xbf"

_FLUSH_TIMEOUT = 1.0
_PREVIEW_BYTES = 200
_STDERR_PREVIEW_CHARACTERS = 300
_FLUSH_HINT = "Read one line at a time, end each response with a newline, and flush the output."
_PIPE_OUTPUT_HINT = "Write only responses to standard output, and the rest to standard error."
_SOCKET_OUTPUT_HINT = "Write only responses."

# Plain integers are faster to store than an enum's members.
_IDLE = Phase.IDLE.value
_SENDING = Phase.SENDING.value
_AWAITING = Phase.AWAITING.value
_RECEIVING = Phase.RECEIVING.value


def encode_json(value: Any) -> bytes:
    """Encode `value`, with arrays as lists, and null for each number that is not finite."""
    return to_json(value, fallback=_convert_to_builtin, inf_nan_mode="null")


def _convert_to_builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def format_line_preview(line: bytes | bytearray) -> str:
    """Return the start of `line` in backticks, with unprintable characters escaped."""
    text = line[:_PREVIEW_BYTES].decode(errors="replace").strip()
    escaped = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    ellipsis = "..." if len(line) > _PREVIEW_BYTES else ""
    return f"`{escaped}{ellipsis}`"


class LineClient(Closeable):
    """Leases a program from `pool` until `close`, and sends it requests.

    Reads and writes block, as a pipe on Windows must, and a timer's thread interrupts them.

    Attributes:
        name: The program's name in messages.
        is_new: Whether the program was started for this client.
    """

    def __init__(self, pool: ProgramSource, client_options: ClientOptions) -> None:
        self._pool = pool
        self._lease = pool.acquire()
        self.name = pool.info.name
        self.is_new = self._lease.is_new
        stream = self._lease.stream
        if isinstance(stream, SocketStream):
            stream.socket.setblocking(True)
            self._output_hint = _SOCKET_OUTPUT_HINT
        else:
            self._output_hint = _PIPE_OUTPUT_HINT
        self._read_into = stream.read_into
        self._write = stream.write
        self._busy_wait = BusyWait(stream.read_descriptor).wait
        self._phase = self._lease.state.phase
        self._read_buffer = self._lease.state.read_buffer
        self._is_synchronized = True  # Every request so far got exactly one response.
        self._request = b""
        self._response = bytearray()
        self._response_at_timeout: bytes | None = None
        self._has_reported_wait = False
        self._has_seen_exit = False
        startup_timeout = client_options.wait if self.is_new else 0.0
        self._timer = ResponseTimer(
            client_options.timeout, startup_timeout, self._handle_wait, self._handle_timeout
        )

    def send_request(
        self, request: dict[str, Any], error_type: type[RlwireError] = UserCodeError
    ) -> dict[str, Any]:
        """Return the response to `request`. A response of {"error": text} raises `error_type`."""
        if not self._is_synchronized:
            raise PeerLostError(f"{self.name} is disconnected.")
        self._is_synchronized = False
        line, _, extra_output = self._exchange_line(encode_json(request) + b"\n").partition(b"\n")
        try:
            response = from_json(line)
        except ValueError as error:
            reason = str(error).replace(" line 1", "")
            raise self.create_error(f"that is not JSON ({reason}). {self._output_hint}") from None
        if type(response) is not dict:
            if response != []:  # R and Lua write an empty object as [].
                raise self.create_error(f"a response must be a JSON object. {self._output_hint}")
            response = {}
        if extra_output.strip():
            raise self.create_error(f"each request gets one line. {self._output_hint}")
        self._is_synchronized = True
        if "error" in response:
            reason = response["error"]
            if isinstance(reason, list):
                reason = " ".join(map(str, reason))
            raise error_type(f"{self.name} reported an error: {reason!s:.1000}")
        return response

    def create_error(self, reason: object) -> ProtocolError:
        """Return the error for an invalid last response. `reason` is a clause to follow "but"."""
        clause = str(reason).rstrip(".")
        punctuation = "" if clause.endswith("?") else "."
        return ProtocolError(
            f"{self.name} responded to {format_line_preview(self._request)} with "
            f"{format_line_preview(self._response)}, but {clause}{punctuation}"
        )

    @override
    def close(self) -> None:
        failure = "" if self._is_synchronized else f"a request to {self.name} failed."
        self._is_synchronized = False
        self._timer.closed.set()
        self._lease.release(failure)

    def _exchange_line(self, request: bytes) -> bytearray:
        """Write `request` and read through a newline, recording each phase for the pool."""
        response = bytearray()
        self._request = request
        self._response = response
        phase = self._phase
        read_buffer = self._read_buffer
        is_complete = False
        self._timer.wait_counter += 1
        try:
            phase[0] = _SENDING
            while request:
                request = request[self._write(request) :]
            phase[0] = _AWAITING
            while not is_complete:
                self._busy_wait()
                if not (size := self._read_into(read_buffer)):
                    break
                chunk = read_buffer[:size].tobytes()
                if not response:
                    chunk = chunk.lstrip(BLANK_BYTES)
                response += chunk
                is_complete = b"\n" in chunk
                if response:
                    phase[0] = _IDLE if is_complete else _RECEIVING
                read_buffer[:size] = bytes(size)
                if len(response) > MAX_LINE_BYTES:
                    raise self._create_limit_error()
        except OSError, ValueError:  # The program or the timer has closed the stream.
            pass
        finally:
            self._timer.wait_counter += 1
        if self._response_at_timeout is not None:
            raise self._create_timeout_error(self._response_at_timeout)
        if not is_complete:
            raise self._create_disconnect_error()
        return response

    def _handle_wait(self, waited_seconds: float) -> None:
        # The output of a program that has exited stays open if a child process inherited it.
        if self._has_seen_exit:
            self._lease.interrupt()
        self._has_seen_exit = self._lease.has_exited()
        if waited_seconds >= NOTICE_SECONDS and not self._has_reported_wait:
            self._has_reported_wait = True
            self._pool.notify_once(
                "slow response",
                f"waiting for {self.name} to respond to {format_line_preview(self._request)}. "
                f"If it is not just slow: {_FLUSH_HINT}",
            )

    def _handle_timeout(self) -> None:
        self._response_at_timeout = bytes(self._response)
        self._lease.close_input()  # A program that exits at this point flushes its output.
        self._timer.closed.wait(_FLUSH_TIMEOUT)
        self._lease.interrupt()

    def _create_limit_error(self) -> LimitError:
        return LimitError(
            f"{self.name} responded to {format_line_preview(self._request)} with a line that is "
            f"longer than the limit of {limits.format_mib(MAX_LINE_BYTES)}: "
            f"{format_line_preview(self._response)}."
        )

    def _create_timeout_error(self, response_at_timeout: bytes) -> PeerTimeoutError:
        if response_at_timeout:
            preview = format_line_preview(response_at_timeout)
            cause = f"It wrote {preview} with no newline. {_FLUSH_HINT}"
        elif self._response:
            preview = format_line_preview(self._response)
            cause = f"{preview} arrived only after its input was closed. {_FLUSH_HINT}"
        else:
            cause = f"{_FLUSH_HINT} If it is just slow, increase --timeout."
        return PeerTimeoutError(
            f"{self.name} did not respond to {format_line_preview(self._request)} "
            f"within {self._timer.timeout:g} s. {cause}"
        )

    def _create_disconnect_error(self) -> PeerLostError:
        context = f"before it responded to {format_line_preview(self._request)}"
        if self._response:
            context += f", after writing {format_line_preview(self._response)} with no newline"
        report = self._lease.collect_exit_report()
        if report is None:
            return PeerLostError(f"{self.name} disconnected {context}.")
        message = f"{self.name} {report.description} {context}."
        if report.status > 0 and report.stderr:
            preview = " ".join(report.stderr.split())[-_STDERR_PREVIEW_CHARACTERS:]
            message += f" Its standard error ends: {preview}"
        elif report.status >= 0:
            message += " It must respond to every line until its input ends."
        error = PeerLostError(message)
        error.traceback = report.stderr
        return error
