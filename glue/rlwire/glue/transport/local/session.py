"""Both ends of a session that opens over gRPC, and switches to a local link if possible.

The gRPC call stays open for the whole session. It authenticates the client and carries the final
status: on an error, the server closes the link, and the client then reads the call's status.
"""

from collections.abc import Callable
from typing import override

from rlwire.glue.transport.channel import Parts, Received, ServerStream
from rlwire.glue.transport.grpc.client import GrpcChannel, GrpcClient
from rlwire.glue.transport.local.handshake import OFFER_KEY, LinkOffer, accept_offer
from rlwire.glue.transport.local.link import LocalLink


class LocalChannel(GrpcChannel):
    """Offers a link with its first request, and uses it if the server accepts the offer."""

    _link: LocalLink | None = None

    def __init__(self, client: GrpcClient, method: str, headers: dict[str, str]) -> None:
        offer = LinkOffer()
        self._offer: LinkOffer | None = offer
        try:
            super().__init__(client, method, headers | {OFFER_KEY: offer.text})
        except BaseException:
            offer.close()
            raise

    @override
    def send(self, request: Parts) -> None:
        if self._link is None or self.timer.wait_counter % 2:
            return super().send(request)
        self.timer.wait_counter += 1
        self._link.send(request)

    @override
    def receive(self) -> Received | None:
        if self._link is not None:
            try:
                message = self._link.receive(self.timer.is_within_timeout)
            except BaseException as error:
                self._mark_failed(error)
                raise
            if message is not None and not self.timer.expired:
                self.timer.wait_counter += 1
                return message
            self._close_link()  # The call's status gives the cause of the disconnect.
            self.timer.wait_counter += 1
            self._start_exchange(None, last=True)
        response = super().receive()
        if self._offer:
            self._link = self._offer.receive_link()
            self._offer = None
            self.transport = "local" if self._link else "grpc"
        return response

    @override
    def finish(self, request: bytes | None = None) -> Received | None:
        self._close_link()
        return super().finish(request)

    @override
    def cancel(self) -> None:
        self._close_link()
        super().cancel()

    def _close_link(self) -> None:
        for resource in (self._link, self._offer):
            if resource:
                resource.close()
        self._link = None
        self._offer = None


def serve_requests(stream: ServerStream, handle_request: Callable[[Received], Parts]) -> None:
    """Respond to each request with `handle_request`, until the client closes or disconnects."""
    if (request := stream.exchange()) is None:
        return
    first_response = handle_request(request)
    response: Parts | None = first_response
    if link := accept_offer(stream.headers.get(OFFER_KEY, "")):
        try:
            stream.send(first_response)
            while (message := link.receive(stream.is_active)) is not None and not stream.ended:
                link.send(handle_request(message))
        finally:
            link.disconnect()
        response = None  # A client that could not map the link continues over gRPC.
    while (request := stream.exchange(response)) is not None:
        response = handle_request(request)
