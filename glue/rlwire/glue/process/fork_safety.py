"""Decides whether forks of a process are independent of each other. Linux only."""

import atexit
import ctypes
import gc
import io
import os
import socket
import stat
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rlwire.glue.process.context import is_library_file
from rlwire.glue.waiting import wait_until

CAN_FORK = sys.platform == "linux" and hasattr(os, "fork") and hasattr(socket, "send_fds")

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_STATELESS_DEVICES = ("/dev/null", "/dev/random", "/dev/urandom", "/dev/zero")
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)  # PyArrow's allocator starts one as it is imported.
_PLAIN_STREAM_TYPES = (io.FileIO, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_LAST_STANDARD_DESCRIPTOR = 2
_IO_BASE = io.IOBase.__base__  # `issubclass` with the abstract class is much slower.
_THREAD_EXIT_SECONDS = 0.05

libc = ctypes.CDLL(None) if sys.platform == "linux" else None


class ForkSafetyMonitor:
    """Tracks the resources that a process acquires while it loads code.

    Attributes:
        is_safe: False once the process holds something that its forks would share or lose: a
            thread, a child process, a socket, a pipe, a device such as a GPU, a file that is open
            for update, or a user's exit handler, which may delete what later forks need.
        streams: The files that loading has opened for writing, which each fork must flush.
    """

    def __init__(self) -> None:
        self.is_safe = CAN_FORK
        self.streams: list[io.IOBase] = []
        self._read_descriptors: list[int] = []

    @contextmanager
    def monitor_loading(self) -> Iterator[None]:
        """Update `is_safe` with the resources that the block leaves behind."""
        if not self.is_safe:
            yield
            return
        known_descriptors = list_descriptors()
        known_threads = _list_threads()
        had_children = has_children()
        with self._monitor_exit_handlers():
            yield
        gc.collect()
        descriptors = list_descriptors() - known_descriptors
        self.is_safe = (
            self.is_safe
            and (had_children or not has_children())
            and all(map(self._accept_descriptor, descriptors))
            and (not any(map(is_writable_file, descriptors)) or self._accept_streams())
            and not _has_new_threads(known_threads)
        )

    def reopen_read_files(self) -> None:
        """In a fork, give each file that is open for reading an offset of its own."""
        for descriptor in self._read_descriptors:
            with suppress(OSError):
                reopened = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
                os.lseek(reopened, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(reopened, descriptor, os.get_inheritable(descriptor))
                os.close(reopened)

    @contextmanager
    def _monitor_exit_handlers(self) -> Iterator[None]:
        original_register = atexit.register

        def register_handler(handler: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not is_library_file(sys._getframe(1).f_code.co_filename):
                self.is_safe = False
            return original_register(handler, *args, **kwargs)

        vars(atexit)["register"] = register_handler
        try:
            yield
        finally:
            vars(atexit)["register"] = original_register

    def _accept_streams(self) -> bool:
        """Return whether forks can share the new output streams, and flush them if so."""
        streams = find_output_streams()
        if not all(isinstance(stream, _PLAIN_STREAM_TYPES) for stream in streams):
            return False  # A compressor has state that its forks cannot share.
        flush_output_streams(streams)
        self.streams += streams
        return True

    def _accept_descriptor(self, descriptor: int) -> bool:
        """Return whether forks can inherit `descriptor`, and record it if they must reopen it."""
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            return os.readlink(f"/proc/self/fd/{descriptor}") in _STATELESS_DEVICES
        access_mode = _get_access_mode(descriptor)
        if access_mode == os.O_RDONLY:
            self._read_descriptors.append(descriptor)
        return access_mode != os.O_RDWR


def list_descriptors() -> set[int]:
    """Return the open file descriptors of this process."""
    descriptors = set(map(int, os.listdir("/proc/self/fd")))
    # The listing includes its own descriptor, which was the lowest unused one.
    os.close(unused_descriptor := os.open("/", os.O_RDONLY))
    return descriptors - {unused_descriptor}


def is_writable_file(descriptor: int) -> bool:
    """Return whether `descriptor` is a regular file with a name, and is open for writing."""
    try:
        status = os.fstat(descriptor)
    except OSError:  # Another thread has closed it.
        return False
    is_named_file = stat.S_ISREG(status.st_mode) and status.st_nlink > 0
    return is_named_file and _get_access_mode(descriptor) != os.O_RDONLY


def has_children() -> bool:
    """Return whether this process has a child, running or not yet reaped."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def fork_process() -> int:
    """Flush buffered output and call `os.fork`, without its warning about threads."""
    flush_standard_streams()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return os.fork()


def flush_standard_streams() -> None:
    """Flush Python's standard streams, and on Linux all of the C library's streams."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream is not None:
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
    if libc:
        libc.fflush(None)


def find_output_streams() -> list[io.IOBase]:
    """Return the open output files, other than the standard ones, created since `gc.freeze`."""
    objects = gc.get_objects()
    stream_types = {cls for cls in set(map(type, objects)) if _IO_BASE in cls.__mro__}
    streams = []
    for stream in objects:
        if type(stream) in stream_types:
            with suppress(Exception):
                if stream.writable() and stream.fileno() > _LAST_STANDARD_DESCRIPTOR:
                    streams.append(stream)
    return streams


def flush_output_streams(streams: list[io.IOBase]) -> None:
    """Write out all data in `streams`. A compressed stream is closed, to write its trailer.

    Garbage collection may close a file before its buffer, which would lose the data.
    """
    for stream in streams:
        with suppress(OSError, ValueError):
            stream.flush()
    for stream in streams:
        if not isinstance(stream, _PLAIN_STREAM_TYPES):
            with suppress(OSError, ValueError):
                stream.close()


def adopt_orphans() -> None:
    """Become the parent of every orphaned descendant, so that none can escape termination."""
    if libc:
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def set_parent_death_signal(signal_number: int) -> None:
    """Have the kernel send this process `signal_number` when its parent exits."""
    if libc:
        libc.prctl(_PR_SET_PDEATHSIG, signal_number, 0, 0, 0)


def _get_access_mode(descriptor: int) -> int:
    import fcntl

    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE


def _list_threads() -> set[str]:
    thread_ids = set()
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            if (task / "comm").read_text().strip() not in _FORK_SAFE_THREADS:
                thread_ids.add(task.name)
    return thread_ids


def _has_new_threads(known_threads: set[str]) -> bool:
    if threading.active_count() > 1:
        return True
    if _list_threads() <= known_threads:
        return False
    # A fork-aware pool, such as that of OpenBLAS, stops its threads whenever the process forks.
    if (pid := fork_process()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    return not wait_until(
        lambda: _list_threads() <= known_threads, _THREAD_EXIT_SECONDS, interval=0.001
    )
