"""A server's child processes. Each serves one call at a time, on its main thread.

A child that has served isolated code exits. One that has served built-in or shareable code is
reused.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, override

from rlwire.glue.errors import RlwireError, UserCodeError
from rlwire.glue.interfaces import Closeable, SessionFactory
from rlwire.glue.process.python_process import POLL_SECONDS, ProcessExitedError, PythonProcess
from rlwire.glue.process.runner import Runner
from rlwire.glue.server import child_main
from rlwire.glue.server.dispatch import ServerSpec
from rlwire.glue.server.policy import OpenListener
from rlwire.glue.transport.channel import USER_CLOSE_TIMEOUT, ServerStream
from rlwire.glue.user_code.payload import CodePayload
from rlwire.glue.user_code.process_setup import get_search_path
from rlwire.glue.waiting import wait_until
from rlwire.v1.run_pb2 import RunRequest

_HANG_SECONDS = 3.0  # A child that is silent for this long after its client has left is hung.
_MAX_IDLE_SECONDS = 60.0


class ServerChild:
    """The server's end of one child process.

    Attributes:
        process: The child.
        is_idle: Whether it is waiting for a call.
        is_reusable: Whether it may serve another call.
        idle_since: The monotonic time at which it finished its last call.
    """

    def __init__(self, process: PythonProcess) -> None:
        self.process = process
        self.is_idle = True
        self.is_reusable = False
        self.idle_since = time.monotonic()
        self._buffer = child_main.MessageBuffer(process.shared_file)
        self._disconnect_time = 0.0
        self._grace_seconds = _HANG_SECONDS

    def serve_call(
        self, stream: ServerStream, run_request: RunRequest | None, on_open: OpenListener
    ) -> None:
        """Have the child run `dispatch.serve_call`, and raise the error that ends it, if any."""
        self.is_idle = False
        self.is_reusable = False
        self._disconnect_time = 0.0
        self._grace_seconds = _HANG_SECONDS
        self._buffer.counters[:] = stream.counters  # It clears those of the previous call.
        stream.counters = self._buffer.counters
        self.process.call_function(
            partial(
                child_main.serve_forwarded_call,
                headers=dict(stream.headers),
                run_request=None if run_request is None else run_request.SerializeToString(),
            )
        )
        while True:
            operation, argument = self._receive_operation(stream)
            if operation == "end":
                break
            self.process.send(self._perform_operation(stream, on_open, operation, argument))
        self.is_idle = True
        self.idle_since = time.monotonic()
        # After an exception, a user's code may have left the process in any state.
        self.is_reusable = not (self.process.is_single_use or isinstance(argument, UserCodeError))
        if argument:
            raise argument

    def _perform_operation(
        self,
        stream: ServerStream,
        on_open: OpenListener,
        operation: child_main.Operation,
        argument: Any,
    ) -> Any:
        """Return the result of the child's operation. None means that the client has left."""
        if operation == "opened":
            try:
                on_open(*argument)
            except RlwireError as refusal:
                return refusal
            return True
        if operation == "is_active":
            return stream.is_active() or None
        response = [] if argument is None else [self._buffer.read_message(argument)]
        if operation == "send":
            return stream.send(response) or None
        if (request := stream.exchange(response or None)) is None:
            self._grace_seconds = USER_CLOSE_TIMEOUT
            return None
        return self._buffer.write_message([request])

    def _receive_operation(self, stream: ServerStream) -> Any:
        def check_for_hang() -> None:
            if not stream.is_active():
                self._disconnect_time = self._disconnect_time or time.monotonic()
                if time.monotonic() - self._disconnect_time > self._grace_seconds:
                    raise self._stop_hung_process()

        return self.process.receive(check_for_hang)

    def _stop_hung_process(self) -> RlwireError:
        if child_main.STACK_DUMP_SIGNAL:
            with suppress(OSError):
                os.kill(self.process.pid, child_main.STACK_DUMP_SIGNAL)
        self.process.close()  # Before its slot is free, because it may hold a device or a port.
        error = UserCodeError("the client left while the session was busy, so it was stopped.")
        error.traceback = self.process.shared_file.read_stacks()
        return error


class ChildPool(Closeable):
    """Provides children that have built the policy of `spec` from the code in `payload`.

    Args:
        spec: What the children serve.
        payload: The users' code.
        factory: The server's own factory, for error messages.
    """

    def __init__(self, spec: ServerSpec, payload: CodePayload, factory: SessionFactory) -> None:
        self._factory = factory
        self._runner = Runner(child_main.__name__, os.getcwd())
        self._template = self._runner.create_template(
            partial(
                child_main.load_policy,
                payload=payload,
                search_path=get_search_path(),
                pickled_spec=payload.pickle_value(spec),
            )
        )
        self._children: set[ServerChild] = set()
        self._idle_children: list[ServerChild] = []
        self._lock = threading.Lock()

    def preload(self) -> None:
        """Begin to load the code for the first call, without waiting."""
        self._template.wait_until_loaded(0)

    def get_process_ids(self) -> list[int]:
        """Return the ids of the children."""
        with self._lock:
            return [child.process.pid for child in self._children]

    @contextmanager
    def acquire_child(self, should_wait: Callable[[], bool]) -> Iterator[ServerChild | None]:
        """Yield a child, or None if `should_wait` returns False before one has loaded."""
        child = None
        try:
            if not (child := self._take_idle_child()):
                child = self._start_child(should_wait)
            yield child
        except ProcessExitedError as error:
            raise error.explain(self._factory.name, not self._factory.builtin) from None
        finally:
            if child:
                self._release_child(child)

    def retire_idle_children(self) -> None:
        """End the children that have long been idle, except for the most recently used."""
        with self._lock:
            cutoff = time.monotonic() - _MAX_IDLE_SECONDS
            expired = [child for child in self._idle_children[:-1] if child.idle_since < cutoff]
            del self._idle_children[: len(expired)]
        for child in expired:
            self._discard_child(child)

    @override
    def close(self) -> None:
        with ExitStack() as stack:
            stack.push(self._runner)
            with self._lock:
                for child in self._children:
                    stack.push(child.process)
                    child.process.stop()

    def _take_idle_child(self) -> ServerChild | None:
        while True:
            with self._lock:
                child = self._idle_children.pop() if self._idle_children else None
            if child is None or child.process.is_alive():
                return child
            self._discard_child(child)

    def _start_child(self, should_wait: Callable[[], bool]) -> ServerChild | None:
        is_loaded = partial(self._template.wait_until_loaded, POLL_SECONDS / 10)
        wait_until(lambda: is_loaded() or not should_wait(), interval=0)
        if not self._template.wait_until_loaded(0) and not should_wait():
            return None
        child = ServerChild(self._template.start_process())
        with self._lock:
            self._children.add(child)
        return child

    def _release_child(self, child: ServerChild) -> None:
        if child.is_reusable:
            with self._lock:
                self._idle_children.append(child)
        else:  # It exits before its slot is free, because it may hold a device or a port.
            self._discard_child(child)

    def _discard_child(self, child: ServerChild) -> None:
        if child.is_idle:
            child.process.shut_down()
        else:
            child.process.close()
        with self._lock:
            self._children.discard(child)
