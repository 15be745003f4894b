"""The two timeouts of a client: for a connection, and for each response."""

import threading
from collections.abc import Callable
from contextlib import suppress

from rlwire.glue.errors import PeerUnreachableError
from rlwire.glue.transport.address import ClientOptions
from rlwire.glue.waiting import wait_until

_CONNECT_NOTICE_SECONDS = 0.5

_TICKS_PER_TIMEOUT = 20
_MIN_TICK_SECONDS = 0.05
_MAX_TICK_SECONDS = 0.5


def connect_with_retry[Connection](
    connect: Callable[[], Connection | None],
    peer_name: str,
    options: ClientOptions,
    format_hint: Callable[[], str],
) -> Connection:
    """Call `connect` until it succeeds, for up to `options.wait` seconds.

    Args:
        connect: Returns a true value, or None if the peer is not available yet. It raises
            an exception for a failure that a retry cannot fix.
        peer_name: Names the peer in messages, such as "the agent at 127.0.0.1:5001".
        options: Provides `wait`, and `notify`, which is called once if the peer is slow to start.
        format_hint: Returns advice to append to the timeout error.

    Raises:
        PeerUnreachableError: No attempt succeeded within `options.wait` seconds.
    """
    connection = wait_until(
        connect,
        options.wait,
        on_slow=lambda: options.notify(format_wait_notice(peer_name, options.wait)),
        slow_seconds=_CONNECT_NOTICE_SECONDS,
    )
    if not connection:
        raise PeerUnreachableError(
            f"{peer_name} does not respond, after {options.wait:g} s. {format_hint()}"
        )
    return connection


def format_wait_notice(peer_name: str, timeout: float) -> str:
    """Return the notice that tells the user which peer a client is blocked on."""
    return f"waiting for {peer_name}, for up to {timeout:g} s"


class ResponseTimer:
    """Enforces a response timeout from a background thread, so that a step reads no clock.

    Attributes:
        wait_counter: Incremented before and after each wait, so it is odd during a wait.
        timeout: The timeout for each response, in seconds.
        expired: Whether a wait has timed out.
        closed: The owner sets it to stop the thread.
    """

    def __init__(
        self,
        timeout: float,
        startup_timeout: float,
        on_wait: Callable[[float], object],
        on_timeout: Callable[[], object],
    ) -> None:
        """Start the thread.

        Args:
            timeout: The timeout for each response, in seconds.
            startup_timeout: The timeout for the first response, if it exceeds `timeout`.
            on_wait: Called periodically during a wait, with the elapsed seconds.
            on_timeout: Called at most once, when a wait times out.
        """
        self.wait_counter = 0
        self.timeout = timeout
        self.expired = False
        self.closed = threading.Event()
        self._startup_timeout = startup_timeout
        self._on_wait = on_wait
        self._on_timeout = on_timeout
        threading.Thread(target=self._watch_waits, name="rlwire-timeout", daemon=True).start()

    def get_effective_timeout(self) -> float:
        """Return the timeout of the current wait, in seconds."""
        return max(self.timeout, self._startup_timeout) if self.wait_counter == 1 else self.timeout

    def is_within_timeout(self) -> bool:
        """Return whether no wait has timed out."""
        return not self.expired

    def _watch_waits(self) -> None:
        """Count ticks, not clock time, so that suspending this process causes no timeout."""
        wait_counter = 0
        elapsed_seconds = 0.0
        while not self.closed.wait(tick_seconds := self._get_tick_seconds()):
            previous_counter = wait_counter
            timeout = self.get_effective_timeout()
            wait_counter = self.wait_counter
            if not wait_counter % 2 or wait_counter != previous_counter:
                elapsed_seconds = 0.0
                continue
            elapsed_seconds += tick_seconds
            if elapsed_seconds >= timeout:
                self.timeout = timeout
                self.expired = True
                self._on_timeout()
                return
            with suppress(OSError, ValueError):  # Printing fails if the terminal was closed.
                self._on_wait(elapsed_seconds)

    def _get_tick_seconds(self) -> float:
        return min(max(self.timeout / _TICKS_PER_TIMEOUT, _MIN_TICK_SECONDS), _MAX_TICK_SECONDS)
