"""A stream backend on grpcio's private layer, which batches a send with a receive.

The public API passes each message between threads, which doubles the cost of a round trip. No
other module uses the private layer, and `streams` probes this one on any untested grpcio version.
"""

import threading
from collections.abc import Iterator
from typing import Any, override

import grpc
from grpc._cython import cygrpc

from rlwire.glue.transport.channel import Parts, ServerStream, StreamHandler, join
from rlwire.glue.transport.grpc.status import Status, get_headers

_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}


class ClientCall:
    """The client end of a streaming call. Only `cancel` is thread-safe."""

    def __init__(self, channel: Any, method: str, metadata: Any) -> None:
        self._status_operation = cygrpc.ReceiveStatusOnClientOperation(0)
        operations = [
            cygrpc.SendInitialMetadataOperation(metadata, 0),
            cygrpc.ReceiveInitialMetadataOperation(0),
            self._status_operation,
        ]
        self._call = channel._channel.segregated_call(
            cygrpc.PropagationConstants.GRPC_PROPAGATE_DEFAULTS,
            method.encode(),
            None,  # host
            None,  # deadline
            metadata,
            None,  # credentials
            [((operation,), None) for operation in operations],
            None,  # context
            None,  # registered call handle
        )
        self._pending_event_count = len(operations)
        self._can_send = True

    def start(self, request: bytes | None, last: bool) -> None:
        """Send `request`, if any, and start a receive. If `last` is true, half-close the stream."""
        receive = cygrpc.ReceiveMessageOperation(0)
        batch: tuple[Any, ...] = (receive,)
        if request is not None:
            batch += (cygrpc.SendMessageOperation(request, 0),)
        if last and self._can_send:
            self._can_send = False
            batch += (cygrpc.SendCloseFromClientOperation(0),)
        self._receive_operation = receive if self._call.operate(batch, receive) else None
        self._pending_event_count += self._receive_operation is not None

    def wait_for_response(self) -> bytes | None:
        """Return the response for the last `start`, or None if the call has ended."""
        if (receive := self._receive_operation) is None:
            return None
        self._wait_for_event(receive)
        response: bytes | None = receive.message()
        return response

    def wait_for_status(self) -> Status:
        """Return the status of a call that has ended or was cancelled, once it is released."""
        self._wait_for_event(self)  # No event has this tag, so all pending events are drained.
        operation = self._status_operation
        code = _STATUS_CODES.get(operation.code(), grpc.StatusCode.UNKNOWN)
        return Status(code, operation.details(), operation.trailing_metadata())

    def cancel(self) -> None:
        """Cancel the call."""
        self._call.cancel(cygrpc.StatusCode.cancelled, "cancelled")

    def _wait_for_event(self, tag: object) -> None:
        while pending_count := self._pending_event_count:
            # If Ctrl-C interrupts the wait, gRPC frees the queue, which must not be read again.
            self._pending_event_count = 0
            event = self._call.next_event()
            self._pending_event_count = pending_count - 1
            if event.tag is tag:
                return


class _ServerStream(ServerStream):
    def __init__(self, context: Any) -> None:
        self._context = context
        self._call = context._rpc_event.call
        self._completion_lock = threading.Lock()  # Released when a batch completes.
        self._completion_lock.acquire()
        self._succeeded = True
        self.headers = get_headers(context)
        context.add_callback(self.mark_ended)
        context.send_initial_metadata(())

    @override
    def exchange(self, response: Parts | None = None) -> bytes | None:
        receive = cygrpc.ReceiveMessageOperation(0)
        sends = () if response is None else (cygrpc.SendMessageOperation(join(response), 0),)
        return receive.message() if self._run_batch((receive, *sends)) else None

    @override
    def send(self, response: Parts) -> bool:
        return self._run_batch((cygrpc.SendMessageOperation(join(response), 0),))

    @override
    def is_active(self) -> bool:
        return bool(self._context.is_active())

    @override
    def cancel(self) -> None:
        self._context.cancel()

    def _run_batch(self, batch: tuple[Any, ...]) -> bool:
        if self.ended:  # After the server has stopped, a batch would never complete.
            return False
        if self._call.start_server_batch(batch, self._on_completion) != cygrpc.CallError.ok:
            return False
        self._completion_lock.acquire()
        return self._succeeded

    def _on_completion(self, event: Any) -> tuple[None, tuple[()]]:
        self._succeeded = event.success
        self._completion_lock.release()
        return None, ()  # No RPC state and no callbacks for the server's polling thread.


def serve(handler: StreamHandler, requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
    """Run `handler`, which sends its responses directly, and return an empty iterator."""
    handler(_ServerStream(context))
    return iter(())
