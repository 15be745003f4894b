"""A template's main loop: it forks on request, and supervises its forks. Linux only.

A request carries three descriptors: the fork's connection, its shared file, and a status
connection. On the last, the template sends the fork's id, and later its exit status. If the
requester closes the status connection first, the template terminates the fork.
"""

import gc
import mmap
import os
import select
import signal
import socket
import weakref
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import psutil

from rlwire.glue.process import fork_safety, signals
from rlwire.glue.process.context import ProcessContext, SharedFile, TemplateLink
from rlwire.glue.process.preloading import LoadState, PreloadLog
from rlwire.glue.process.watchdog import ProcessTree, end_process_trees

_REQUEST_DESCRIPTOR_COUNT = 3


@dataclass(frozen=True)
class _Fork:
    status_connection: Connection[Any, Any]
    childless_flag: mmap.mmap

    @property
    def is_exiting_alone(self) -> bool:
        return bool(self.childless_flag[0])


class ForkServer:
    """Turns this process into a template.

    Args:
        context: This process's context, which becomes the fork's context in each fork.
        monitor: The monitor under which the code was loaded.
        load_state: The state of this process before the code was loaded.
        preloads: Whether to load what forks report that they have loaded.

    Attributes:
        fork_socket: The socket on which other processes send requests.
        load_state: The state that forks inherit.
    """

    def __init__(
        self,
        context: ProcessContext,
        monitor: fork_safety.ForkSafetyMonitor,
        load_state: LoadState,
        preloads: bool,
    ) -> None:
        self._context = context
        self._monitor = monitor
        self._preloads = preloads
        self._log = PreloadLog()
        self._forks: dict[int, _Fork] = {}
        self._listener, self.fork_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._wakeup_reader, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.load_state = load_state
        self._freeze_state()

    def serve(self) -> None:
        """Serve requests. Returns only in a fork, and raises EOFError once the parent has left."""
        signal_handlers = {
            number: signal.getsignal(number) for number in (signal.SIGCHLD, signal.SIGTERM)
        }
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        try:
            while not self._handle_next_event():
                pass
        except BaseException:
            signals.defer_termination()
            self._end_children(excluded_pids=set())
            raise
        signal.set_wakeup_fd(-1)
        for number, handler in signal_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        os.close(self._wakeup_reader)
        os.close(self._wakeup_writer)

    def _handle_next_event(self) -> bool:
        """Wait for an event and handle it. Returns True in a new fork."""
        parent_descriptor = self._context.connection.fileno()
        pids = {
            fork.status_connection.fileno(): pid
            for pid, fork in self._forks.items()
            if not fork.is_exiting_alone
        }
        poller = select.poll()
        for descriptor in (parent_descriptor, self._wakeup_reader, self._listener.fileno(), *pids):
            poller.register(descriptor, select.POLLIN)
        ready = {descriptor for descriptor, _ in poller.poll()}
        if parent_descriptor in ready:
            raise EOFError
        closed_pids = [pids[descriptor] for descriptor in ready if descriptor in pids]
        if abandoned_pids := [pid for pid in closed_pids if not self._forks[pid].is_exiting_alone]:
            end_process_trees([ProcessTree(pid) for pid in abandoned_pids])
            for pid in abandoned_pids:
                self._forks.pop(pid).status_connection.close()
            self._end_children(excluded_pids=set(self._forks))
        if self._wakeup_reader in ready:
            os.read(self._wakeup_reader, 4096)
            self._reap_children()
        return self._listener.fileno() in ready and self._handle_request()

    def _handle_request(self) -> bool:
        """Fork, or refuse by closing the descriptors. Returns True in a new fork."""
        self._preload_reported_code()
        _, descriptors, _, _ = socket.recv_fds(self._listener, 1, _REQUEST_DESCRIPTOR_COUNT)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        connection_descriptor, file_descriptor, status_descriptor = descriptors
        connection: Connection[Any, Any] = Connection(connection_descriptor)
        shared_file = SharedFile(file_descriptor)
        fork = _Fork(Connection(status_descriptor), mmap.mmap(-1, 1))
        if not self._monitor.is_safe:
            fork.status_connection.close()
        elif pid := fork_safety.fork_process():
            self._forks[pid] = fork
            with suppress(OSError):
                os.setpgid(pid, pid)  # Both processes do this, so that it precedes any signal.
            with suppress(OSError):
                fork.status_connection.send(pid)
        else:
            self._initialize_fork(connection, shared_file, fork)
            return True
        connection.close()
        shared_file.close()
        return False

    def _initialize_fork(
        self, connection: Connection[Any, Any], shared_file: SharedFile, fork: _Fork
    ) -> None:
        os.setpgid(0, 0)
        fork_safety.set_parent_death_signal(signal.SIGTERM)
        fork_safety.adopt_orphans()
        self._monitor.reopen_read_files()
        for inherited_fork in self._forks.values():
            inherited_fork.status_connection.close()
        self._listener.close()
        self._log.close_reader()
        # The template's finalizers delete things, such as temporary directories, that others need.
        for finalizer in list(vars(weakref.finalize)["_registry"]):
            finalizer.atexit = False

        context = self._context
        context.connection.close()
        context.shared_file.close()
        if context.template:
            context.template.fork_socket.close()
            context.template.status_connection.close()
        context.connection = connection
        context.shared_file = shared_file
        context.template = TemplateLink(
            self.fork_socket,
            self._log.descriptor,
            fork.childless_flag,
            fork.status_connection,
        )

    def _preload_reported_code(self) -> None:
        if self._preloads and self._monitor.is_safe and self._log.has_new_records():
            with self._monitor.monitor_loading():
                self._log.preload_records()
            self._freeze_state()

    def _freeze_state(self) -> None:
        if self._context.template:
            self.load_state.report_changes(self._context.template.preload_log)
        self.load_state = LoadState.capture(self.load_state.user_code)
        gc.freeze()  # A collection in a fork then neither visits nor copies inherited objects.

    def _reap_children(self) -> None:
        """Report each fork that has exited, after ending the descendants that it left behind."""
        while fork_safety.has_children():
            pid, wait_status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            if fork := self._forks.pop(pid, None):
                if not fork.is_exiting_alone:
                    self._end_children(excluded_pids=set(self._forks))
                with suppress(OSError), fork.status_connection:
                    fork.status_connection.send(os.waitstatus_to_exitcode(wait_status))

    def _end_children(self, excluded_pids: set[int]) -> None:
        """End the children of this process, which include the orphans of its exited forks."""
        while fork_safety.has_children():
            pids = {child.pid for child in psutil.Process().children()} - excluded_pids
            if not (pids := {pid for pid in pids if _can_signal(pid)}):
                break
            end_process_trees([ProcessTree(pid) for pid in pids])
            for pid in pids:
                with suppress(ChildProcessError):
                    os.waitpid(pid, 0)


def _can_signal(pid: int) -> bool:
    """Return False for a process of another user, such as one that `sudo` started."""
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
