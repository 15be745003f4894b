"""A server's limits on sessions and memory, and its control of the memory allocator."""

import ctypes
import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

from rlwire.glue.errors import LimitError
from rlwire.glue.interfaces import SessionFactory
from rlwire.glue.limits import MIB, format_mib
from rlwire.glue.process.memory import get_machine_memory, get_private_bytes
from rlwire.glue.process.watchdog import SECONDS_TO_EXIT
from rlwire.glue.transport.channel import ServerStream, is_superseded

IDLE_SECONDS = 2.0  # A process that has had no session for this long releases its free memory.

_SLOT_TIMEOUT_SECONDS = 0.25  # A session that was just cancelled may still be closing.
_ABANDONED_SLOT_TIMEOUT_SECONDS = 10.0  # Long enough to terminate a hung child process.
_DEFAULT_MEMORY_SHARE = 0.8


class SessionLimiter:
    """Refuses a session that would exceed the factory's `max_sessions`, or `max_memory`.

    Args:
        factory: The served factory.
        max_memory: The limit in bytes for all sessions, or 0 for a share of the machine's memory.
        get_child_pids: Returns the ids of the server's child processes.

    Attributes:
        served_count: The number of sessions that have ended.
    """

    def __init__(
        self, factory: SessionFactory, max_memory: int, get_child_pids: Callable[[], list[int]]
    ) -> None:
        self._factory = factory
        self._get_child_pids = get_child_pids
        self._max_memory = max_memory or _DEFAULT_MEMORY_SHARE * get_machine_memory()
        self._reserved_bytes: dict[ServerStream, int] = {}  # For each open session.
        self._session_counts: dict[ServerStream, int] = {}
        self._condition = threading.Condition()
        self.served_count = 0

    @property
    def open_count(self) -> int:
        """The number of open sessions."""
        return len(self._reserved_bytes)

    @contextmanager
    def hold_slot(
        self, stream: ServerStream, session_count: int = 1
    ) -> Iterator[Callable[[int], None]]:
        """Hold slots for the call on `stream`, and yield a function that reserves its bytes.

        Args:
            stream: The call's stream.
            session_count: The sessions that the call opens, which may be several for a run.
        """
        self._end_stale_sessions(stream)
        self._acquire_slot(stream, session_count)

        def reserve_memory(byte_count: int) -> None:
            with self._condition:
                byte_count = max(byte_count, self._reserved_bytes[stream])
                other_bytes = sum(self._reserved_bytes.values()) - self._reserved_bytes[stream]
                self._check_memory(other_bytes + byte_count)
                self._reserved_bytes[stream] = byte_count

        try:
            if self.open_count > 1:  # Users' code reserves nothing, so actual use counts too.
                self._check_memory(_measure_resident_memory([os.getpid(), *self._get_child_pids()]))
            yield reserve_memory
        finally:
            with self._condition:
                del self._reserved_bytes[stream]
                del self._session_counts[stream]
                self.served_count += 1
                self._condition.notify_all()

    def wait_for_sessions(self) -> None:
        """Wait briefly for sessions whose calls were cancelled to close their users' code."""
        with self._condition:
            self._condition.wait_for(lambda: not self.open_count, SECONDS_TO_EXIT)

    def _end_stale_sessions(self, stream: ServerStream) -> None:
        """End the sessions that `stream` replaces, whose connections may be half-open."""
        with self._condition:
            stale_streams = {
                other
                for other in self._reserved_bytes
                if is_superseded(other, stream) and other.is_active()
            }
            for stale_stream in stale_streams:
                stale_stream.cancel()
            self._condition.wait_for(  # They may hold a device or a port.
                lambda: stale_streams.isdisjoint(self._reserved_bytes),
                _ABANDONED_SLOT_TIMEOUT_SECONDS,
            )

    def _acquire_slot(self, stream: ServerStream, session_count: int) -> None:
        max_sessions = self._factory.describe().max_sessions  # It changes as programs connect.

        def wait_for_slot(timeout: float) -> bool:
            return self._condition.wait_for(
                lambda: sum(self._session_counts.values()) + session_count <= max_sessions, timeout
            )

        with self._condition:
            if not wait_for_slot(_SLOT_TIMEOUT_SECONDS) and (
                all(other.is_active() for other in self._reserved_bytes)
                or not wait_for_slot(_ABANDONED_SLOT_TIMEOUT_SECONDS)
            ):
                raise LimitError(f"the server is full: it holds {max_sessions} sessions at a time.")
            self._reserved_bytes[stream] = 0
            self._session_counts[stream] = session_count

    def _check_memory(self, byte_count: int) -> None:
        if byte_count > self._max_memory:
            raise LimitError(
                f"the server is full: its sessions would take {format_mib(byte_count)}, but it may "
                f"use {format_mib(self._max_memory)}. "
                "Use fewer lanes or workers, or raise --max-memory."
            )


def retain_message_memory() -> None:
    """Stop glibc from unmapping a large message's pages, only to fault them in for the next.

    Once glibc has freed a block of some size, it retains up to twice that size for reuse.
    """
    bytes(4 * MIB)


def release_free_memory() -> None:
    """Collect garbage, and have glibc return its free pages to the operating system."""
    gc.collect()
    with suppress(AttributeError, OSError, TypeError):  # Other C libraries lack the function.
        ctypes.CDLL(None).malloc_trim(0)


def measure_tree_memory(pid: int | None) -> int:
    """Return the resident bytes of the process `pid`, or of this one, and of its descendants."""
    try:
        process = psutil.Process(pid)
        descendants = process.children(recursive=True)
    except psutil.Error:  # It has just exited.
        return 0
    return _measure_resident_memory([process.pid, *(child.pid for child in descendants)])


def _measure_resident_memory(pids: list[int]) -> int:
    """Return the resident bytes of the processes `pids`, excluding mapped files."""
    total_bytes = 0
    for pid in pids:
        with suppress(psutil.Error):
            total_bytes += get_private_bytes(psutil.Process(pid).memory_info())
    return total_bytes
