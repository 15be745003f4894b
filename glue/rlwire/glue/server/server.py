"""The server that `rlwire agent` and `rlwire env` share."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import override

from rlwire.glue import __version__
from rlwire.glue.interfaces import Closeable, Description
from rlwire.glue.process.child import count_cores
from rlwire.glue.protocol import codec
from rlwire.glue.protocol.handlers import CLIENT
from rlwire.glue.protocol.services import RUN_METHOD, STATUS_METHOD, parse
from rlwire.glue.server import session_limits
from rlwire.glue.server.child_pool import ChildPool, ServerChild
from rlwire.glue.server.dispatch import ServerSpec, serve_call
from rlwire.glue.server.open_calls import OpenCalls
from rlwire.glue.server.run_service import count_run_sessions
from rlwire.glue.transport.channel import ServerStream, get_client_id, get_client_timeout
from rlwire.glue.transport.grpc.server import GrpcServer
from rlwire.glue.transport.local.handshake import OFFER_KEY
from rlwire.glue.user_code.payload import CodePayload
from rlwire.glue.waiting import wait_until
from rlwire.v1.run_pb2 import RunRequest

_MAX_CONCURRENT_VECTORS = 8  # Each vector environment is offered this fraction of the sessions.
_CHILD_START_TIMEOUT_SHARE = 0.25

_logger = logging.getLogger("rlwire.sessions")


class Server(Closeable):
    """Serves from its construction until it is closed.

    Args:
        spec: What to serve.
        payload: The users' code for child processes to run, or None to start no children.

    Attributes:
        address: The address that it listens on, with the actual port.
    """

    def __init__(self, spec: ServerSpec, payload: CodePayload | None) -> None:
        session_limits.retain_message_memory()
        with ExitStack() as stack:
            policy = spec.build_policy()
            stack.callback(policy.factory.close)
            self._policy = policy
            self._service = policy.handler_type.service
            self._core_count = count_cores()
            self._is_isolated = policy.describe().isolated
            self._pool = stack.enter_context(ChildPool(spec, payload, policy)) if payload else None
            self._limiter = session_limits.SessionLimiter(
                policy, spec.options.max_memory, self._pool.get_process_ids if self._pool else list
            )
            if payload and not (policy.builtin or self._is_isolated):  # It also runs here.
                stack.callback(self._limiter.wait_for_sessions)
            self._local_call_counts: Counter[str] = Counter()  # By client.
            self._child_call_count = 0
            self._assignment_lock = threading.Lock()
            self._is_closed = threading.Event()
            self._open_calls = OpenCalls()
            self._transport = GrpcServer(
                {
                    self._service.describe_method: self._encode_description,
                    STATUS_METHOD: self._encode_status,
                },
                {self._service.session_method: self._serve_call, RUN_METHOD: self._serve_run},
                spec.options,
            )
            self.address = stack.enter_context(self._transport).address
            if self._pool and self._is_isolated:
                self._pool.preload()
            self._exit_stack = stack.pop_all()
        threading.Thread(target=self._free_idle_resources, name="rlwire-idle", daemon=True).start()

    def drain(self, timeout: float) -> None:
        """Refuse new clients, and wait up to `timeout` seconds for the open sessions to close."""
        open_calls = self._open_calls
        open_calls.start_draining()
        self._transport.report_not_serving()
        _logger.info("draining for up to %g s; open sessions: %d", timeout, len(open_calls))
        if wait_until(lambda: not len(open_calls), timeout):
            self._transport.finish_calls()
            _logger.info("drained")
        else:
            _logger.info("the drain timed out; cancelled sessions: %d", len(open_calls))

    @override
    def close(self) -> None:
        self._is_closed.set()
        self._exit_stack.close()

    def _encode_status(self) -> bytes:
        description = self._policy.describe()
        status = self._open_calls.get_status()
        status.role = self._service.role
        status.name = description.name
        status.max_sessions = description.max_sessions
        return status.SerializeToString()

    def _encode_description(self) -> bytes:
        self._open_calls.check_serving()  # A client then waits for a restart, or uses a replica.
        message = codec.encode_description(self._policy.describe())
        if self._policy.create_agent_policy:
            message.hosting_version = __version__
        if self._pool and not self._policy.builtin:  # Built-in steps are too cheap to distribute.
            session_share = message.max_sessions // _MAX_CONCURRENT_VECTORS
            message.parallel_sessions = min(self._core_count, session_share)
        return bytes(self._service.describe_response(description=message).SerializeToString())

    def _serve_run(self, stream: ServerStream) -> None:
        run_request = parse(RunRequest, stream.exchange() or b"", CLIENT)
        if run_request.plan.runs:
            self._serve_call(stream, run_request)
        else:  # It only tests the connection to the peer, so it needs no slot and no child.
            serve_call(self._policy, stream, run_request, lambda *_: None)

    def _serve_call(self, stream: ServerStream, run_request: RunRequest | None = None) -> None:
        session_count = 1
        if run_request is not None and self._service.role == "environment":
            session_count = count_run_sessions(run_request, self._policy.describe())
        with (
            self._open_calls.track_call(stream, run_request is not None) as call,
            self._limiter.hold_slot(stream, session_count) as reserve_memory,
            self._assign_process(stream, run_request is not None) as child,
        ):

            def record_open(memory_bytes: int, description: Description) -> None:
                self._policy.update_description(description)
                reserve_memory(memory_bytes)
                call.declared_bytes = max(call.declared_bytes, memory_bytes)

            if child:
                call.process_id = child.process.pid
                child.serve_call(stream, run_request, record_open)
            elif not (self._pool and self._is_isolated):  # Otherwise the client has left.
                serve_call(self._policy, stream, run_request, record_open)

    @contextmanager
    def _assign_process(self, stream: ServerStream, is_run: bool) -> Iterator[ServerChild | None]:
        """Yield the child process that is to serve a call, or None for this process."""
        client = get_client_id(stream)
        bypasses_server = is_run or bool(stream.headers.get(OFFER_KEY))
        with self._assignment_lock:
            uses_child = self._should_use_child(client, bypasses_server)
            if uses_child:
                self._child_call_count += 1
            else:
                self._local_call_counts[client] += 1
        if uses_child:
            with self._acquire_child(stream) as child:
                if child:
                    yield child
                    return
            with self._assignment_lock:
                self._local_call_counts[client] += 1
        try:
            yield None
        finally:
            with self._assignment_lock:
                self._local_call_counts -= Counter([client])

    @contextmanager
    def _acquire_child(self, stream: ServerStream) -> Iterator[ServerChild | None]:
        assert self._pool
        deadline = time.monotonic() + _CHILD_START_TIMEOUT_SHARE * get_client_timeout(stream)

        def should_wait() -> bool:
            # A child that is slow to start must not make a shareable session time out.
            return stream.is_active() and (self._is_isolated or time.monotonic() < deadline)

        try:
            with self._pool.acquire_child(should_wait) as child:
                yield child
        finally:
            with self._assignment_lock:
                self._child_call_count -= 1

    def _should_use_child(self, client: str, bypasses_server: bool) -> bool:
        """Isolated code always runs in a child, and other code does if that uses another core.

        One client's calls alternate, so they can share a process. Forwarding a step from gRPC to
        a child costs more than a built-in component's step.
        """
        if not self._pool:
            return False
        if self._is_isolated:
            return True
        has_other_clients = bool(self._local_call_counts.keys() - {client})
        is_faster = has_other_clients and (bypasses_server or not self._policy.builtin)
        return is_faster and self._child_call_count < self._core_count

    def _free_idle_resources(self) -> None:
        previous_count = 0
        while not self._is_closed.wait(session_limits.IDLE_SECONDS):
            if self._pool:
                self._pool.retire_idle_children()
            if not self._limiter.open_count and previous_count != self._limiter.served_count:
                previous_count = self._limiter.served_count
                session_limits.release_free_memory()
