"""The program of a runner's processes. `runner` is the other end of its connection."""

import atexit
import faulthandler
import gc
import importlib
import io
import os
import pickle
import signal
import socket
import sys
import threading
import weakref
from contextlib import suppress
from multiprocessing import connection as connections
from typing import NamedTuple, NoReturn

import psutil

from rlwire.glue.errors import RlwireError
from rlwire.glue.process import fork_safety, signals
from rlwire.glue.process.context import ProcessContext, SharedFile, make_portable_error
from rlwire.glue.process.fork_server import ForkServer
from rlwire.glue.process.preloading import LoadState
from rlwire.glue.process.watchdog import ProcessTree, end_process_trees

_THREAD_JOIN_SECONDS = 5.0


class LoadRequest(NamedTuple):
    """Asks a process to load code, and to become a template if its processes are single-use.

    Attributes:
        pickled_loader: A function of the `ProcessContext`. It loads the code, and returns whether
            each use of the code needs a new process.
        preloads: Whether the template should load what its forks have had to load.
    """

    pickled_loader: bytes
    preloads: bool


class LoadResponse(NamedTuple):
    """The result of a `LoadRequest`. From a template, the descriptor of its socket follows."""

    error: RlwireError | None = None
    is_single_use: bool = False
    is_template: bool = False


class _RequestLoop:
    """Calls the functions that the parent sends, until it sends None."""

    def __init__(self, context: ProcessContext) -> None:
        self._context = context
        context.report_loads = self._report_loads
        self._load_state: LoadState | None = None
        self._inherited_streams: list[io.IOBase] = []
        self._inherited_descriptors = (
            fork_safety.list_descriptors() if fork_safety.CAN_FORK else set()
        )

    def serve_requests(self) -> None:
        context = self._context
        faulthandler.enable(context.shared_file.descriptor)
        while request := context.connection.recv():
            if isinstance(request, LoadRequest):
                self._load_code(request)
            else:
                context.is_unused = False
                request(context)

    def exit_process(self, status: int) -> NoReturn:
        """Exit, and skip the interpreter's slow teardown unless an open file depends on it."""
        template = self._context.template
        may_tear_down = self._run_exit_handlers()
        fork_safety.flush_standard_streams()
        if not template:
            end_process_trees([ProcessTree(child.pid) for child in psutil.Process().children()])
        descriptors = fork_safety.list_descriptors() if fork_safety.CAN_FORK else None
        if may_tear_down and (
            descriptors is None
            or any(map(fork_safety.is_writable_file, descriptors - self._inherited_descriptors))
        ):
            gc.unfreeze()
            sys.exit(status)
        if template and not fork_safety.has_children():
            template.childless_flag[0] = 1
            is_clean_exit = status == 0 and threading.active_count() == 1
            if is_clean_exit and descriptors and descriptors <= self._inherited_descriptors:
                # Nothing remains but memory, so the next run need not wait until that is freed.
                with suppress(OSError):
                    template.status_connection.send(status)
        os._exit(status)

    def _run_exit_handlers(self) -> bool:
        """Run what precedes the interpreter's teardown, and return whether that may follow."""
        context = self._context
        if context.is_unused:
            # A user's exit handler might overwrite a run's files, so only finalizers are called.
            vars(weakref.finalize)["_exitfunc"].__func__(weakref.finalize)
            return False
        with suppress(RlwireError):
            context.exit_stack.close()
        has_joined_threads = _join_threads()
        atexit._run_exitfuncs()
        fork_safety.flush_output_streams(
            self._inherited_streams + fork_safety.find_output_streams()
        )
        gc.collect()
        self._report_loads()
        return has_joined_threads

    def _report_loads(self) -> None:
        if self._load_state and (template := self._context.template):
            self._load_state.report_changes(template.preload_log)

    def _load_code(self, request: LoadRequest) -> None:
        context = self._context
        self._load_state = LoadState.capture(request.pickled_loader)
        monitor = fork_safety.ForkSafetyMonitor()
        try:
            with monitor.monitor_loading():
                is_single_use = pickle.loads(request.pickled_loader)(context)
        except Exception as error:
            context.connection.send(LoadResponse(make_portable_error(error)))
            return
        if not (is_single_use and monitor.is_safe):
            context.connection.send(LoadResponse(is_single_use=is_single_use))
            return
        server = ForkServer(context, monitor, self._load_state, request.preloads)
        context.connection.send(LoadResponse(is_single_use=True, is_template=True))
        with socket.socket(fileno=os.dup(context.connection.fileno())) as parent_socket:
            parent_socket.setblocking(True)  # A default timeout makes a new socket non-blocking.
            socket.send_fds(parent_socket, [b"\0"], [server.fork_socket.fileno()])
        self._load_state = None  # Otherwise each fork would free it, and copy many pages to do so.
        server.serve()
        self._load_state = server.load_state
        self._inherited_streams += monitor.streams
        self._inherited_descriptors = fork_safety.list_descriptors()
        faulthandler.enable(context.shared_file.descriptor)


def _join_threads() -> bool:
    """Wait for non-daemon threads as Python does at exit. Returns False after a timeout."""
    if all(thread.daemon or thread is threading.main_thread() for thread in threading.enumerate()):
        return True
    if hasattr(signal, "setitimer"):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, _THREAD_JOIN_SECONDS)
    try:
        vars(threading)["_shutdown"]()
    except KeyboardInterrupt:
        return False
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_REAL, 0)
    return True


def _inherit_context(handle: int) -> ProcessContext:
    """Take the connection `handle`, and the shared file, which arrives as standard input."""
    shared_file = SharedFile(os.dup(0))
    with open(os.devnull) as empty_input:
        os.dup2(empty_input.fileno(), 0)
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, False)
        return ProcessContext(connections.PipeConnection(handle), shared_file)
    os.set_inheritable(handle, False)
    return ProcessContext(connections.Connection(handle), shared_file)


def main() -> NoReturn:
    """Run with the arguments `MODULE HANDLE`: a module to import, and the connection."""
    context = _inherit_context(int(sys.argv.pop()))
    ProcessContext.current = context
    fork_safety.adopt_orphans()
    gc.disable()  # Imports create many objects and no garbage.
    importlib.import_module(sys.argv.pop())
    gc.freeze()
    gc.enable()
    request_loop = _RequestLoop(context)
    sys.unraisablehook = signals.report_unraisable
    status = 0
    try:
        signals.unwind_on_terminate()
        with suppress(EOFError, OSError):  # The parent has exited.
            request_loop.serve_requests()
        signals.defer_termination()
    except KeyboardInterrupt:
        signals.defer_termination()
        status = signals.TERMINATED_STATUS
    request_loop.exit_process(status)


if __name__ == "__main__":
    # Requests are unpickled as classes of the imported module, and users' code gets `__main__`.
    importlib.import_module("rlwire.glue.process.runner_main").main()
