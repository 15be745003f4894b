"""The pools of `pipe:` and `lines:` programs."""

import os
from collections import deque
from collections.abc import Callable
from io import FileIO
from subprocess import PIPE
from typing import cast, override

from rlwire.glue.process.child import Child, OutputForwarder
from rlwire.glue.transport.address import ClientOptions
from rlwire.programs.lease import ExchangeState, Phase, Program
from rlwire.programs.lines.client import BLANK_BYTES, MAX_LINE_BYTES, format_line_preview
from rlwire.programs.listener import Listener
from rlwire.programs.pool import CommandPool, PoolInfo, PortPool
from rlwire.programs.spec import ProgramSpec
from rlwire.programs.stream import CHUNK_BYTES, PipeStream, SocketStream, Stream, peek_socket

# How long to wait for a response if a holder was killed while it was sending the request.
_UNCERTAIN_RESPONSE_TIMEOUT = 1.0


class PipePool(CommandPool):
    """`pipe:COMMAND`: programs that exchange lines on their standard input and output."""

    @override
    def _start_program(self, check_cancelled: Callable[[], None]) -> Program:
        variables = {**os.environ, "PYTHONUNBUFFERED": "1"}
        child = Child(
            self._spec.command, stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0, env=variables
        )
        process = child.process
        stream = PipeStream(cast(FileIO, process.stdin), cast(FileIO, process.stdout))
        return Program(stream, child, OutputForwarder(cast(FileIO, process.stderr)))

    @override
    def _recover_stream(self, stream: Stream, state: ExchangeState) -> bool:
        return state.phase[0] == Phase.IDLE  # A busy program is replaced, not awaited.


class LinePortPool(PortPool):
    """`lines:PORT`: any number of programs, which may connect and disconnect at any time."""

    def __init__(self, spec: ProgramSpec, client_options: ClientOptions) -> None:
        self._listener = Listener(spec.port, client_options)
        port = self._listener.port
        info = PoolInfo(f"the {spec.role} on port {port}", spec.compute_identity(), port)
        super().__init__(info, client_options)
        client_options.notify(
            f"waiting for {spec.role} programs to connect to {self._listener.address}."
        )

    @override
    def close(self) -> None:
        with self._changed:
            self._idle.extend(map(Program, self._listener.accept_streams()))
            self._listener.close()
        super().close()

    @override
    def _update_idle_programs(self) -> None:
        self._idle.extend(map(Program, self._listener.accept_streams()))
        self._idle = deque(filter(self._check_idle_program, self._idle))

    def _check_idle_program(self, program: Program) -> bool:
        """Return whether `program` is connected and silent. If it is not, disconnect it."""
        assert isinstance(program.stream, SocketStream)
        connection = program.stream.socket
        output = peek_socket(connection, CHUNK_BYTES)
        if output is None:
            return True
        if output:
            connection.recv(len(output))
            if not output.strip():
                return True
            self._client_options.notify(
                f"disconnected a program on port {self.info.port} that wrote "
                f"{format_line_preview(output)} without a request. rlwire writes first, and each "
                "request gets one response."
            )
        self._end_program(program, is_healthy=False)
        return False

    @override
    def _begin_wait(self) -> tuple[float, str]:
        timeout = self._client_options.timeout
        return timeout, (
            f"no program connected to {self._listener.address} within {timeout:g} s. "
            "Increase --timeout to wait longer."
        )

    @override
    def _report_slow_wait(self) -> None:
        self._client_options.notify(
            f"waiting for an idle program. More programs may connect to {self._listener.address}."
        )

    @override
    def _recover_stream(self, stream: Stream, state: ExchangeState) -> bool:
        """Discard the rest of an outstanding response, which the next holder must not read."""
        assert isinstance(stream, SocketStream)
        phase = state.phase[0]
        if phase == Phase.IDLE:
            return True
        timeout = self._client_options.timeout
        if phase == Phase.SENDING:
            timeout = min(timeout, _UNCERTAIN_RESPONSE_TIMEOUT)
        stream.socket.settimeout(timeout)
        chunk = state.read_buffer.tobytes().rstrip(b"\0")
        has_started = phase == Phase.RECEIVING and not chunk.lstrip(BLANK_BYTES)
        byte_count = 0
        while byte_count <= MAX_LINE_BYTES:
            if not has_started:
                chunk = chunk.lstrip(BLANK_BYTES)
                has_started = bool(chunk)
            if b"\n" in chunk:
                return True
            if not (chunk := stream.socket.recv(CHUNK_BYTES)):
                break
            byte_count += len(chunk)
        return False
