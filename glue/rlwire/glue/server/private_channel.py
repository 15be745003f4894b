"""The environment protocol over the connection to one of a runner's processes.

An empty request closes the session. An empty response ends it, and is followed by the error or
None.
"""

from collections.abc import Sequence
from contextlib import closing, suppress
from typing import override

from rlwire.glue.errors import PeerLostError
from rlwire.glue.interfaces import Environment, EnvironmentFactory
from rlwire.glue.options import OptionTexts
from rlwire.glue.process import signals
from rlwire.glue.process.context import ProcessContext, make_portable_error
from rlwire.glue.process.python_process import ProcessExitedError, PythonProcess
from rlwire.glue.protocol.handlers import EnvironmentHandler
from rlwire.glue.protocol.proxies import EnvironmentProxy
from rlwire.glue.transport.channel import Channel, Parts, Received, join
from rlwire.glue.user_code.global_rngs import randomize_generators
from rlwire.v1.environment_pb2 import EnvironmentOpenRequest


class _ProcessChannel(Channel):
    """The client's end. It owns `process`, whose component is called `name` in messages."""

    transport = "local"

    def __init__(self, process: PythonProcess, name: str) -> None:
        self._process = process
        self._name = name
        self._is_open = True
        self._is_awaiting_response = False

    @override
    def send(self, request: Parts) -> None:
        if not self._is_open:
            raise PeerLostError(f"the session of {self._name} has ended.")
        self._is_awaiting_response = True
        with suppress(OSError):  # `receive` reports how the process exited.
            self._process.connection.send_bytes(join(request))

    @override
    def receive(self) -> Received | None:
        try:
            response = self._process.receive_bytes()
            failure = None if response else self._process.receive()
        except ProcessExitedError as error:
            raise error.explain(self._name) from None
        self._is_awaiting_response = False
        if response:
            return response
        self._is_open = False
        self._process.shut_down()
        if failure:
            raise failure
        return None

    @override
    def close(self) -> None:
        with self._process:
            try:
                if self._is_open and not self._is_awaiting_response:
                    self.send([])
                    self.receive()
            finally:
                self._is_open = False


def open_environment_in(
    process: PythonProcess,
    name: str,
    options: OptionTexts,
    seeds: Sequence[int],
    dynamics_seeds: Sequence[int],
) -> Environment:
    """Open a session in `process`, which is running `serve_environment`, and return its proxy."""
    request = EnvironmentOpenRequest(
        options=options, seeds=seeds, dynamics_seeds=dynamics_seeds, reads_info_data=True
    )
    return EnvironmentProxy(_ProcessChannel(process, name), name, request)


def serve_environment(context: ProcessContext, factory: EnvironmentFactory) -> None:
    """Serve one session of `factory` to the parent of this process."""
    connection = context.connection
    randomize_generators()
    failure = None
    try:
        with closing(EnvironmentHandler(factory)) as handler:
            with suppress(EOFError):
                while request := connection.recv_bytes():
                    connection.send_bytes(join(handler.handle_request(request)))
            signals.defer_termination()  # The user's `close` must not be interrupted.
    except Exception as error:
        failure = make_portable_error(error)
    connection.send_bytes(b"")
    connection.send(failure)
