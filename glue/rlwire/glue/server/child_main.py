"""The functions that a server calls in its children. `child_pool` is the other end.

The gRPC call stays in the server. A child sends it an operation and an argument, and receives the
result. Steps on the local channel go directly from the client to the child.
"""

import faulthandler
import os
import signal
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal, override

from rlwire.glue.interfaces import Description
from rlwire.glue.limits import MIB
from rlwire.glue.process import signals
from rlwire.glue.process.context import ProcessContext, SharedFile, make_portable_error
from rlwire.glue.process.fork_safety import flush_standard_streams
from rlwire.glue.server.dispatch import serve_call
from rlwire.glue.server.policy import ServerPolicy
from rlwire.glue.server.session_limits import IDLE_SECONDS, release_free_memory
from rlwire.glue.transport.channel import COUNTER_BYTES, STEP_COUNTER, Parts, ServerStream, join
from rlwire.glue.user_code.global_rngs import randomize_generators
from rlwire.glue.user_code.payload import CodePayload
from rlwire.glue.user_code.process_setup import prepare_process
from rlwire.v1.run_pb2 import RunRequest

Operation = Literal["exchange", "send", "is_active", "opened", "end"]

STACK_DUMP_SIGNAL = getattr(signal, "SIGUSR1", None)  # Windows lacks it.

_BUFFER_BYTES = 32 * MIB  # Only the pages that a message has touched use memory.

_policy: ServerPolicy[Any]


class MessageBuffer:
    """Shared memory for one gRPC message, because pickling images would cost more than a step.

    Attributes:
        counters: The value of `ServerStream.counters`, which precedes the message.
    """

    def __init__(self, shared_file: SharedFile) -> None:
        self._memory: Any = None
        with suppress(OSError):  # Windows would allocate the whole file.
            size = COUNTER_BYTES if os.name == "nt" else _BUFFER_BYTES
            self._memory = shared_file.map_memory(size)
        counter_memory = self._memory or bytearray(COUNTER_BYTES)
        self.counters = memoryview(counter_memory)[:COUNTER_BYTES].cast("q")

    def write_message(self, message: Parts) -> int | bytes:
        """Return the argument for `read_message`: the length written, or else the message."""
        if self._memory is not None:
            with suppress(ValueError):  # The message is too large, or an array is not contiguous.
                self._memory.seek(COUNTER_BYTES)
                return sum(map(self._memory.write, message))
        return join(message)

    def read_message(self, reference: int | bytes) -> bytes:
        """Return the message for which the other process's `write_message` gave `reference`."""
        if isinstance(reference, bytes):
            return reference
        message: bytes = self._memory[COUNTER_BYTES : COUNTER_BYTES + reference]
        return message


class _ParentStream(ServerStream):
    """A proxy for the stream of a call that the server holds."""

    def __init__(self, context: ProcessContext, headers: Mapping[str, str]) -> None:
        self.headers = headers
        self._connection = context.connection
        self._report_loads: Callable[[], None] | None = context.report_loads
        self._buffer = MessageBuffer(context.shared_file)
        self.counters = self._buffer.counters
        self._lock = threading.Lock()  # A hosted run sends heartbeats from a second thread.

    @override
    def exchange(self, response: Parts | None = None) -> bytes | None:
        with self._lock:
            reference = None if response is None else self._buffer.write_message(response)
            request = self._call_parent("exchange", reference)
            return None if request is None else self._buffer.read_message(request)

    @override
    def send(self, response: Parts) -> bool:
        with self._lock:
            return self._call_parent("send", self._buffer.write_message(response)) is not None

    @override
    def is_active(self) -> bool:
        with self._lock:
            return self._call_parent("is_active") is not None

    def report_open(self, memory_bytes: int, description: Description) -> None:
        """The call's `OpenListener`, which raises the server's refusal, if any."""
        with self._lock:
            result = self._call_parent("opened", (memory_bytes, description))
        if isinstance(result, Exception):
            raise result

    def _call_parent(self, operation: Operation, argument: object = None) -> Any:
        """Return the server's result, or None if the client or the server has disconnected."""
        if self._report_loads and self.counters[STEP_COUNTER]:
            self._report_loads()  # Sessions that overlap with this one then start quickly.
            self._report_loads = None
        try:
            self._connection.send((operation, argument))
            result = self._connection.recv()
        except EOFError, OSError:
            result = None
        if result is None:  # The user's `close` runs next, and must not be interrupted.
            signals.defer_termination()
        return result


def load_policy(
    context: ProcessContext, payload: CodePayload, search_path: list[str], pickled_spec: bytes
) -> bool:
    """Build the policy of a pickled `ServerSpec`, and return whether its code is isolated."""
    global _policy
    prepare_process(payload, search_path)
    for spec in payload.registrations:
        payload.register_environment(spec)
    _policy = payload.unpickle_value(pickled_spec).build_policy()
    return bool(_policy.describe().isolated)


def serve_forwarded_call(
    context: ProcessContext, headers: Mapping[str, str], run_request: bytes | None
) -> None:
    """Serve a call with these `headers`: a hosted run, or a session if `run_request` is None."""
    if STACK_DUMP_SIGNAL:
        faulthandler.register(STACK_DUMP_SIGNAL, context.shared_file.descriptor)
    randomize_generators()
    stream = _ParentStream(context, headers)
    failure = None
    try:
        request = None if run_request is None else RunRequest.FromString(run_request)
        serve_call(_policy, stream, request, stream.report_open)
    except Exception as error:
        failure = make_portable_error(error)
        if error.__cause__ and not failure.traceback:
            failure.traceback = "".join(traceback.format_exception(error.__cause__))
    flush_standard_streams()
    context.connection.send(("end", failure))
    signals.allow_termination()
    if not context.connection.poll(IDLE_SECONDS):
        release_free_memory()
