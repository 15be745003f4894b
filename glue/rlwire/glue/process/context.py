"""What a runner's process shares with its parent: a connection, memory, and errors."""

import importlib
import mmap
import os
import re
import socket
import sysconfig
import tempfile
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, ClassVar

from rlwire.glue.errors import RlwireError, format_error

LIBRARY_PATH = re.compile(r"(site|dist)-packages([/\\]|$)")

_STACK_BYTES = 2**20
_MAX_STACK_TEXT_BYTES = 100_000


class SharedFile:
    """An unnamed file that outlives a crash: stack dumps first, and then shared memory.

    Args:
        descriptor: An inherited descriptor, which this object then owns. None creates a file.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = create_unnamed_file() if descriptor is None else descriptor
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self.close.atexit = False

    def map_memory(self, size: int) -> mmap.mmap:
        """Map `size` bytes of shared memory, which is initially zero."""
        if os.fstat(self.descriptor).st_size < _STACK_BYTES + size:
            os.ftruncate(self.descriptor, _STACK_BYTES + size)
        return mmap.mmap(self.descriptor, size, offset=_STACK_BYTES)

    def read_stacks(self) -> str:
        """Return what `faulthandler` has written. Call this after the process has exited."""
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        data = os.read(self.descriptor, _MAX_STACK_TEXT_BYTES)
        return data.rstrip(b"\0").decode(errors="replace")


@dataclass(frozen=True)
class TemplateLink:
    """A fork's means of communication with its template.

    Attributes:
        fork_socket: The socket on which the template accepts fork requests.
        preload_log: The descriptor on which the fork reports what it has loaded.
        childless_flag: A shared byte that the fork sets if it exits without any child process.
        status_connection: The connection on which the fork's requester awaits its exit status.
    """

    fork_socket: socket.socket
    preload_log: int
    childless_flag: mmap.mmap
    status_connection: Connection[Any, Any]


@dataclass
class ProcessContext:
    """The state of a runner's process, which is passed to each function that it runs.

    Attributes:
        connection: The connection to the parent. It is private, so it may carry pickles.
        shared_file: The file that the parent reads after a crash.
        template: The link to the template, if this process is a fork.
        is_unused: Whether the process has only loaded code, and has run none.
        exit_stack: Closed when the process exits, before the exit handlers run.
        report_loads: Tells the template, if there is one, what to preload for its next forks.
        current: The context of this process, or None if no runner started it.
    """

    connection: Connection[Any, Any]
    shared_file: SharedFile
    template: TemplateLink | None = None
    is_unused: bool = True
    exit_stack: ExitStack = field(default_factory=ExitStack)
    report_loads: Callable[[], None] = lambda: None

    current: ClassVar[ProcessContext | None] = None


# A function for a runner's process to call. It must be picklable.
ProcessFunction = Callable[[ProcessContext], object]


class RemoteCall:
    """A `ProcessFunction` whose module only the process that calls it has to import.

    Args:
        function_name: The function, as `module:name`. Its first parameter is the context.
        **arguments: Its other arguments.
    """

    def __init__(self, function_name: str, **arguments: Any) -> None:
        self._function_name = function_name
        self._arguments = arguments

    def __call__(self, context: ProcessContext) -> Any:
        """Call the function, and return its result."""
        module_name, _, name = self._function_name.partition(":")
        return getattr(importlib.import_module(module_name), name)(context, **self._arguments)


def create_unnamed_file() -> int:
    """Return the descriptor of a new file that no kill can leave behind."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("rlwire")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def is_library_file(path: str) -> bool:
    """Return whether `path` belongs to the standard library or to an installed package."""
    return path.startswith(("<", sysconfig.get_path("stdlib"))) or bool(LIBRARY_PATH.search(path))


def make_portable_error(error: BaseException) -> RlwireError:
    """Convert `error` into one that any process can unpickle, with its traceback as text."""
    if not isinstance(error, RlwireError):
        portable = RlwireError(format_error(error))
        portable.traceback = "".join(traceback.format_exception(error))
        return portable
    base: type[RlwireError] = next(
        cls for cls in type(error).__mro__ if cls.__module__.startswith("rlwire.")
    )
    if base is type(error):
        return error
    portable = base(format_error(error))
    portable.traceback = error.traceback
    return portable
