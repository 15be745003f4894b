"""Makes calls on an RL-Glue agent or environment program."""

from rlwire.glue.errors import PeerLostError, format_error
from rlwire.glue.transport.address import ClientOptions
from rlwire.programs.lease import Lease, Phase
from rlwire.programs.pool import ProgramSource
from rlwire.programs.rlglue.frame_socket import FrameSocket, send_terminate
from rlwire.programs.rlglue.frames import Code
from rlwire.programs.stream import SocketStream

# For each call, the `expected_codes` and the `label` of its response.
RESPONSE_EXPECTATIONS = {code: ({int(code): code}, f"its response to {code.name}") for code in Code}

# Plain integers are faster to store than an enum's members.
_IDLE = Phase.IDLE.value
_NEEDS_CLEANUP = Phase.NEEDS_CLEANUP.value
_SENDING = Phase.SENDING.value


class RlGlueClient:
    """Leases a program from `pool` between `connect` and `disconnect`. It may connect again.

    Attributes:
        session: The session that must send a cleanup to the program, if any.
        is_pinned: Whether the lease continues after a session closes.
    """

    def __init__(self, pool: ProgramSource, client_options: ClientOptions) -> None:
        self.name = pool.info.name
        self.pool = pool
        self.notify = client_options.notify
        self.session: object = None
        self.is_pinned = False
        self._timeout = client_options.timeout
        self._lease: Lease | None = None
        self._frames: FrameSocket | None = None
        self._failure = ""

    def connect(self) -> None:
        """Lease a program, unless one is leased already."""
        if self._lease:
            return
        lease = self.pool.acquire()
        assert isinstance(lease.stream, SocketStream)
        self._socket = lease.stream.socket
        self._phase = lease.state.phase
        self._frames = FrameSocket(self._socket, self.name, self._timeout, self.notify)
        self._lease = lease

    def call(self, code: Code, payload: bytes = b"") -> bytes:
        """Send a frame, and return the payload of the response. A failure ends the program."""
        if (frames := self._frames) is None:
            raise PeerLostError(self._failure or f"{self.name} is disconnected.")
        self._phase[0] = _SENDING
        try:
            frames.send_frame(code, payload)
            _, response = frames.receive_frame(*RESPONSE_EXPECTATIONS[code], self._timeout)
        except BaseException as error:  # A later call might read this one's response.
            self._failure = format_error(error)
            self.disconnect(self._failure)
            raise
        self._phase[0] = _IDLE if self.session is None else _NEEDS_CLEANUP
        return response

    def send_terminate(self) -> None:
        """Tell the program to exit without waiting, so that several can exit in parallel."""
        if self._lease:
            send_terminate(self._socket)

    def disconnect(self, failure: str = "") -> None:
        """Return the program to the pool, or end it if `failure` says why it is unusable."""
        lease = self._lease
        if not failure and self._frames and (byte_count := self._frames.buffered_byte_count):
            failure = f"{self.name} sent {byte_count:,} bytes after its last response."
            self.notify(failure)
        self.session = None
        self._lease = None
        self._frames = None
        if lease:
            lease.release(failure)
