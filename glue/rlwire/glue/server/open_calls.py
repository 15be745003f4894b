"""The calls that a server has open: for `rlwire status`, and for draining."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import unquote

from rlwire.glue.errors import PeerLostError
from rlwire.glue.server.session_limits import measure_tree_memory
from rlwire.glue.transport.channel import (
    LANE_COUNTER,
    PEER_KEY,
    STEP_COUNTER,
    ServerStream,
    get_client_id,
)
from rlwire.v1.status_pb2 import GetStatusResponse, SessionStatus


@dataclass
class OpenCall:
    """A session or a hosted run. The fields are those of `SessionStatus` in `status.proto`."""

    stream: ServerStream
    runs_loop: bool
    start_time: float = field(default_factory=time.monotonic)
    process_id: int = 0
    declared_bytes: int = 0


class OpenCalls:
    """Tracks a server's calls, and refuses new clients while it drains."""

    def __init__(self) -> None:
        self._calls: dict[int, OpenCall] = {}  # By id.
        self._ids = itertools.count(1)
        self._closed_count = 0
        self._start_time = time.monotonic()
        self._is_draining = False
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._calls)

    def start_draining(self) -> None:
        """Refuse each later call, unless its client has another call open."""
        with self._lock:
            self._is_draining = True

    def check_serving(self) -> None:
        """Raise `PeerLostError` if the server is draining, so that the client retries."""
        if self._is_draining:
            raise PeerLostError("the server is shutting down, and accepts no new sessions.")

    @contextmanager
    def track_call(self, stream: ServerStream, runs_loop: bool) -> Iterator[OpenCall]:
        """Register the call on `stream` for the duration of the context."""
        call = OpenCall(stream, runs_loop)
        with self._lock:
            # A run in progress may need a second session, for its evaluation.
            clients = (get_client_id(other.stream) for other in self._calls.values())
            if self._is_draining and get_client_id(stream) not in clients:
                self.check_serving()
            call_id = next(self._ids)
            self._calls[call_id] = call
        try:
            yield call
        finally:
            with self._lock:
                del self._calls[call_id]
                self._closed_count += 1

    def get_status(self) -> GetStatusResponse:
        """Return the status, without the fields that come from the server's description."""
        with self._lock:
            calls = dict(self._calls)
        return GetStatusResponse(
            uptime_seconds=time.monotonic() - self._start_time,
            draining=self._is_draining,
            memory_bytes=measure_tree_memory(None),
            closed_sessions=self._closed_count,
            sessions=[_get_session_status(call_id, call) for call_id, call in calls.items()],
        )


def _get_session_status(call_id: int, call: OpenCall) -> SessionStatus:
    stream = call.stream
    process_id = call.process_id
    return SessionStatus(
        id=call_id,
        runs_loop=call.runs_loop,
        client=unquote(stream.headers[PEER_KEY]).removeprefix("ipv4:").removeprefix("ipv6:"),
        open_seconds=time.monotonic() - call.start_time,
        lanes=stream.counters[LANE_COUNTER],
        steps=stream.counters[STEP_COUNTER],
        process_id=process_id,
        memory_bytes=measure_tree_memory(process_id) if process_id else call.declared_bytes,
    )
