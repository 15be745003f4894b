"""A stream backend on grpcio's public API. It is the fallback for `raw_streams`."""

import queue
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, override

import grpc

from rlwire.glue.transport.channel import Parts, ServerStream, StreamHandler, join
from rlwire.glue.transport.grpc.status import Context, Status, get_headers
from rlwire.glue.waiting import wait_until

_POLL_SECONDS = 0.5


class ClientCall:
    """The client end of a streaming call. Only `cancel` is thread-safe."""

    def __init__(self, channel: Any, method: str, metadata: Any) -> None:
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        requests = iter(self._requests.get, None)
        self._call = channel.stream_stream(method)(requests, metadata=metadata)

    def start(self, request: bytes | None, last: bool) -> None:
        """Send `request`, if any. If `last` is true, also half-close the stream."""
        if request is not None:
            self._requests.put(request)
        if last:
            self._requests.put(None)

    def wait_for_response(self) -> bytes | None:
        """Return the next response, or None if the call has ended."""
        with suppress(grpc.RpcError):
            return next(self._call, None)
        return None

    def wait_for_status(self) -> Status:
        """Return the status of a call that has ended or was cancelled."""
        return Status.from_call(self._call)

    def cancel(self) -> None:
        """Cancel the call."""
        self._call.cancel()
        self._requests.put(None)


class _ServerStream(ServerStream):
    def __init__(self, requests: Iterator[bytes], context: Context) -> None:
        self._requests = requests
        self._context = context
        self.headers = get_headers(context)
        context.add_callback(self.mark_ended)
        # The responses, followed by None or by the handler's exception.
        self.output_queue: queue.Queue[bytes | Exception | None] = queue.Queue(1)

    @override
    def exchange(self, response: Parts | None = None) -> bytes | None:
        with suppress(grpc.RpcError):
            if response is None or self.send(response):
                return next(self._requests, None)
        return None

    @override
    def send(self, response: Parts) -> bool:
        return self.enqueue_output(join(response))

    @override
    def is_active(self) -> bool:
        return self._context.is_active()

    @override
    def cancel(self) -> None:
        self._context.cancel()

    def enqueue_output(self, output: bytes | Exception | None) -> bool:
        """Block until `output` is queued or the call ends. Return whether the call is active."""

        def try_enqueue() -> bool:
            with suppress(queue.Full):
                self.output_queue.put(output, timeout=_POLL_SECONDS)
                return True
            return False

        wait_until(lambda: not self.is_active() or try_enqueue(), interval=0)
        return self.is_active()


def serve(handler: StreamHandler, requests: Iterator[bytes], context: Context) -> Iterator[bytes]:
    """Run `handler` in a thread and yield its responses, as the public API needs an iterator."""
    stream = _ServerStream(requests, context)

    def run_handler() -> None:
        try:
            handler(stream)
        except Exception as error:
            stream.enqueue_output(error)
        else:
            stream.enqueue_output(None)

    thread = threading.Thread(target=run_handler, name="rlwire-handler", daemon=True)
    thread.start()
    while thread.is_alive() or not stream.output_queue.empty():
        try:
            output = stream.output_queue.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            continue
        if output is None:
            return
        if isinstance(output, Exception):
            raise output
        yield output
