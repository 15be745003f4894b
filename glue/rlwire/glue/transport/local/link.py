"""One end of a local link: a block of shared memory, and a pipe in each direction.

The two ends alternate. A sender writes its message at the start of the memory, and then writes the
length to its pipe. The pipe acts as a memory barrier on every architecture, wakes a blocked
receiver, and is closed by the kernel when the sender's process exits.
"""

import ctypes
import io
import mmap
import os
import select
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import ClassVar, override

from rlwire.glue import limits
from rlwire.glue.interfaces import Closeable
from rlwire.glue.transport.channel import Parts, join

# Waking a process costs more than a cheap step, so a receiver spins for up to this long before it
# blocks, provided that the previous message arrived within this time.
SPIN_SECONDS = 300e-6
# A spinning receiver calls sched_yield. If that takes this long, another process ran on its core.
SHARED_CORE_SECONDS = 5e-6
# If it takes this long, the other process does not yield, so each yield costs a whole time slice.
CONTENDED_CORE_SECONDS = 600e-6
# The receiver then stops spinning for a period that doubles under contention, up to this limit.
MAX_BACKOFF_SECONDS = 0.25
# A blocked receiver calls `should_wait` at this interval.
POLL_MILLISECONDS = 500

_SHARED_YIELDS_PER_MIGRATION = 40
_LENGTH_BYTES = 4
_CORE_ID_BYTES = 4
MEMORY_BYTES = limits.MAX_MESSAGE_BYTES + _CORE_ID_BYTES


class LocalLink(Closeable):
    """One end of a link. It duplicates the three file descriptors, so the caller closes them."""

    def __init__(self, memory_fd: int, read_fd: int, write_fd: int, is_server: bool) -> None:
        # Only the pages that a message has touched are resident.
        self._memory = mmap.mmap(memory_fd, limits.MAX_MESSAGE_BYTES)
        self._view = memoryview(self._memory)
        self._core_memory = mmap.mmap(memory_fd, _CORE_ID_BYTES, offset=limits.MAX_MESSAGE_BYTES)
        self._colocator = _CoreColocator(self._core_memory, is_server)
        for pipe_fd in (read_fd, write_fd):
            os.set_blocking(pipe_fd, False)
        self._read_pipe = io.FileIO(os.dup(read_fd), "r")
        self._write_pipe = io.FileIO(os.dup(write_fd), "w")
        self._poller = select.poll()
        self._poller.register(self._read_pipe, select.POLLIN)
        self._backoff_end_time = 0.0
        self._backoff_seconds = 0.0
        self._is_peer_fast = True

    def send(self, message: Parts) -> None:
        """Send `message`. If the peer has disconnected, the next `receive` returns None."""
        memory = self._memory
        memory.seek(0)
        try:
            for part in message:
                memory.write(part)
        except ValueError:  # The message is too large, or an array is not contiguous.
            data = join(message)
            limits.check_message(len(data), "a request or a response")
            memory.seek(0)
            memory.write(data)
        try:  # noqa: SIM105  `suppress` would cost as much as the write.
            self._write_pipe.write(memory.tell().to_bytes(_LENGTH_BYTES))
        except BrokenPipeError:
            pass

    def receive(self, should_wait: Callable[[], bool]) -> memoryview | None:
        """Return the next message, or None if the peer disconnects or `should_wait` is false."""
        read = self._read_pipe.read
        start_time = perf_counter()
        length: bytes | None = None
        if self._is_peer_fast and start_time >= self._backoff_end_time:
            now = start_time
            while (length := read(_LENGTH_BYTES)) is None and now - start_time < SPIN_SECONDS:
                yield_time = perf_counter()
                os.sched_yield()
                if (now := perf_counter()) - yield_time > SHARED_CORE_SECONDS:
                    if now - yield_time > CONTENDED_CORE_SECONDS:
                        self._start_backoff(yield_time, now)
                        break
                    self._colocator.record_shared_yield()
        while length is None:
            if not (self._poller.poll(POLL_MILLISECONDS) or should_wait()):
                return None
            length = read(_LENGTH_BYTES)
            self._is_peer_fast = perf_counter() - start_time < SPIN_SECONDS
        return self._view[: int.from_bytes(length)] if len(length) == _LENGTH_BYTES else None

    def disconnect(self) -> None:
        """Close the link and notify the peer, even if a forked process holds the pipe open."""
        with suppress(OSError):
            self._write_pipe.write(b"\0")  # Too short to be a length.
        self.close()

    @override
    def close(self) -> None:
        self._read_pipe.close()
        self._write_pipe.close()
        self._core_memory.close()
        self._view.release()
        with suppress(BufferError):  # A traceback references a message, and frees it later.
            self._memory.close()

    def _start_backoff(self, yield_time: float, resume_time: float) -> None:
        is_still_contended = yield_time - self._backoff_end_time < self._backoff_seconds
        previous_seconds = self._backoff_seconds if is_still_contended else 0.0
        doubled_seconds = 2 * max(resume_time - yield_time, previous_seconds)
        self._backoff_seconds = min(doubled_seconds, MAX_BACKOFF_SECONDS)
        self._backoff_end_time = resume_time + self._backoff_seconds


class _CoreColocator:
    """Migrates the server to the client's core when cores are scarce. Linux only.

    The two ends alternate, so a pair uses exactly one core. The scheduler does not know that, and
    may put the busier ends of two pairs on one core while another core is idle. The client writes
    its core id plus one to `memory`, and the server migrates there without staying pinned.
    """

    _last_instance_id: ClassVar[int] = 0  # The last instance in this process to record a yield.

    def __init__(self, memory: mmap.mmap, is_server: bool) -> None:
        self._memory = memory
        self._is_server = is_server
        self._yield_count = 0

    def record_shared_yield(self) -> None:
        """Count a yield during which another process ran, and migrate after enough of them."""
        # If a client alternates between links, their servers should stay on separate cores.
        is_same_link = _CoreColocator._last_instance_id == id(self)
        self._yield_count = self._yield_count + 1 if is_same_link else 1
        _CoreColocator._last_instance_id = id(self)
        if self._yield_count < _SHARED_YIELDS_PER_MIGRATION or not hasattr(os, "sched_setaffinity"):
            return
        self._yield_count = 0
        current_core = ctypes.CDLL(None).sched_getcpu()
        if not self._is_server:
            self._memory[:] = (current_core + 1).to_bytes(_CORE_ID_BYTES)
            return
        client_core = int.from_bytes(self._memory[:]) - 1
        self._memory[:] = bytes(_CORE_ID_BYTES)
        if client_core != current_core and client_core in (affinity := os.sched_getaffinity(0)):
            with suppress(OSError):
                os.sched_setaffinity(0, {client_core})
                os.sched_setaffinity(0, affinity)
