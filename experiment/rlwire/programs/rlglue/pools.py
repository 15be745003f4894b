"""The pools of `rlglue:` and `rlglue:cmd:` programs."""

import os
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from typing import override

from rlwire.glue.errors import PeerLostError, PeerTimeoutError, RlwireError, UserCodeError
from rlwire.glue.process.child import Child, OutputForwarder
from rlwire.glue.transport.address import ClientOptions
from rlwire.glue.transport.sockets import LOOPBACK
from rlwire.glue.transport.timeouts import connect_with_retry
from rlwire.programs.lease import ExchangeState, Phase, Program
from rlwire.programs.pool import CommandPool, PoolInfo, PortPool, ProgramPool
from rlwire.programs.rlglue.client import RESPONSE_EXPECTATIONS
from rlwire.programs.rlglue.frame_socket import FrameSocket, send_terminate, terminate_connection
from rlwire.programs.rlglue.frames import CLEANUP_CODES, Code
from rlwire.programs.rlglue.ports import RolePort, claim_port
from rlwire.programs.spec import ProgramIdentity, ProgramSpec
from rlwire.programs.stream import SocketStream, Stream


class _RlGluePool(ProgramPool):
    """How an RL-Glue program is recovered and ended."""

    _role: Code

    @override
    def _recover_stream(self, stream: Stream, state: ExchangeState) -> bool:
        """Send the cleanup that ends a killed holder's run."""
        assert isinstance(stream, SocketStream)
        if state.phase[0] != Phase.NEEDS_CLEANUP:
            return state.phase[0] == Phase.IDLE
        code = CLEANUP_CODES[self._role]
        timeout = self._client_options.timeout
        frames = FrameSocket(stream.socket, self.info.name, timeout, self._client_options.notify)
        try:
            frames.send_frame(code)
            frames.receive_frame(*RESPONSE_EXPECTATIONS[code], timeout)
        except RlwireError:
            return False
        return True

    @override
    def _request_exit(self, stream: Stream) -> None:
        assert isinstance(stream, SocketStream)
        send_terminate(stream.socket)

    @override
    def _end_program(self, program: Program, is_healthy: bool) -> None:
        """Let even a program that has failed exit by itself, since it may have files to write."""
        assert isinstance(program.stream, SocketStream)
        try:
            terminate_connection(program.stream.socket)
        finally:
            super()._end_program(program, is_healthy=True)


class RlGluePortPool(_RlGluePool, PortPool):
    """`rlglue:PORT`: one program at a time. If it fails, the next one to connect replaces it."""

    def __init__(self, spec: ProgramSpec, client_options: ClientOptions) -> None:
        self._role = Code[spec.role]
        self._port = claim_port(spec.port, self._role, client_options)
        number = self._port.number
        name = f"the RL-Glue {spec.role} on port {number}"
        super().__init__(PoolInfo(name, ProgramIdentity(spec.text), number), client_options)
        client_options.notify(
            f"waiting for an RL-Glue {spec.role} on {self._port.address}. "
            f"Start it with RLGLUE_PORT={number}."
        )

    @override
    def close(self) -> None:
        if self.is_closed:
            return
        try:
            super().close()
        finally:
            self._port.release_role(self._role)

    @override
    def _update_idle_programs(self) -> None:
        if not (self._idle or self._leases) and (stream := self._port.take_stream(self._role)):
            self._idle.append(Program(stream))

    @override
    def _begin_wait(self) -> tuple[float, str]:
        """Wait for `--timeout` at first, and for the shorter `--wait` after a failure."""
        if not self._last_failure:
            timeout = self._client_options.timeout
            return timeout, (
                f"no RL-Glue {self._role.name} connected to {self._port.address} within "
                f"{timeout:g} s. Start it with RLGLUE_PORT={self._port.number}."
            )
        timeout = self._client_options.wait
        self._client_options.notify(f"waiting {timeout:g} s for {self.info.name} to reconnect.")
        return timeout, (
            f"{self._last_failure} No other program connected within {timeout:g} s. "
            "Increase --wait to wait longer."
        )


class RlGlueCommandPool(_RlGluePool, CommandPool):
    """`rlglue:cmd:COMMAND`: each replica is started with a free port of its own to connect to."""

    def __init__(self, spec: ProgramSpec, client_options: ClientOptions) -> None:
        super().__init__(spec, client_options)
        self._role = Code[spec.role]

    @override
    def _start_program(self, check_cancelled: Callable[[], None]) -> Program:
        port = RolePort(0, self._role, self._client_options)
        with ExitStack() as on_failure:
            try:
                child = on_failure.enter_context(self._start_child(port.number))
                assert child.process.stdout is not None
                output = OutputForwarder(child.process.stdout)
                stream = self._wait_for_connection(port, child, output, check_cancelled)
            finally:
                port.release_role(self._role)
            on_failure.pop_all()
        return Program(stream, child, output)

    def _start_child(self, port_number: int) -> Child:
        command = [word.replace("{port}", str(port_number)) for word in self._spec.command]
        variables = {**os.environ, "RLGLUE_HOST": LOOPBACK, "RLGLUE_PORT": str(port_number)}
        return Child(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=variables)

    def _wait_for_connection(
        self,
        port: RolePort,
        child: Child,
        output: OutputForwarder,
        check_cancelled: Callable[[], None],
    ) -> SocketStream:
        name = self.info.name

        def take_stream() -> SocketStream | None:
            check_cancelled()
            stream = port.take_stream(self._role)
            if stream is None and child.process.poll() is not None and output.has_ended():
                raise UserCodeError(
                    f"{name} {child.describe_exit_status()} before it connected to rlwire."
                )
            return stream

        hint = (
            f"It must connect to {port.address}. If it ignores RLGLUE_PORT, write {{port}} in the "
            "command. If it is slow to start, increase --wait."
        )
        try:
            return connect_with_retry(take_stream, name, self._client_options, lambda: hint)
        except PeerLostError as error:  # Another replica would fail too, so prevent a retry.
            raise PeerTimeoutError(str(error)) from None
