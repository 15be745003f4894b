"""A parent's handle on one of a runner's processes, which is either spawned or forked."""

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import connection as connections
from typing import Any, override

from rlwire.glue.errors import PeerLostError, RlwireError, UserCodeError
from rlwire.glue.process.child import (
    SIGKILL_STATUS,
    Child,
    SupervisedProcess,
    get_module_command,
)
from rlwire.glue.process.context import ProcessFunction, SharedFile
from rlwire.glue.process.watchdog import SECONDS_TO_EXIT
from rlwire.glue.waiting import wait_until

POLL_SECONDS = 0.5

_EXIT_HANDLER_SECONDS = 10.0  # Users' libraries may have files to flush.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class ProcessExitedError(Exception):
    """`process` exited while its parent was exchanging a message with it."""

    def __init__(self, process: PythonProcess) -> None:
        super().__init__()
        process.wait()  # Before anyone signals it, which could change its exit status.
        self.process = process

    def explain(self, name: str, runs_user_code: bool = True) -> RlwireError:
        """Return the error to report for the component `name`, with the process's last stack.

        It is a `PeerLostError`, which allows a retry, unless a user's code crashed the process.
        """
        message = f"the process of {name} {self.process.describe_exit_status()}."
        has_crashed = runs_user_code and not self.process.was_killed()
        error = UserCodeError(message) if has_crashed else PeerLostError(message)
        error.traceback = self.process.shared_file.read_stacks()
        return error


class PythonProcess(SupervisedProcess):
    """A process that calls the functions that it is sent, on its main thread.

    Attributes:
        connection: The other end of the `connection` in the process's context.
        shared_file: The file with the process's stack dumps and shared memory.
        is_single_use: Whether its code may run only once in each process.
    """

    connection: connections.Connection[Any, Any]
    shared_file: SharedFile
    is_single_use = False

    def call_function(self, function: ProcessFunction) -> None:
        """Have the process call `function` with its context. Does not wait for the call."""
        self.send(function)

    def send(self, message: object) -> None:
        """Send `message`, or raise `ProcessExitedError`."""
        try:
            self.connection.send(message)
        except OSError:
            raise ProcessExitedError(self) from None

    def receive(self, on_poll: Callable[[], object] | None = None) -> Any:
        """Wait for the next message and unpickle it. See `receive_bytes`."""
        return pickle.loads(self.receive_bytes(on_poll))

    def receive_bytes(self, on_poll: Callable[[], object] | None = None) -> bytes:
        """Wait for the next message, or raise `ProcessExitedError`.

        Args:
            on_poll: Called before each poll of the connection. It may raise to end the wait.
        """

        def has_message() -> bool:
            if on_poll:
                on_poll()
            if self.connection.poll(POLL_SECONDS):
                return True
            # A descendant may keep the connection open after the process has exited.
            if not (self.is_alive() or self.connection.poll()):
                raise EOFError
            return False

        try:
            wait_until(has_message, interval=0)
            return self.connection.recv_bytes()
        except EOFError, OSError:
            raise ProcessExitedError(self) from None

    def is_alive(self) -> bool:
        """Return whether the process is still running."""
        return self.wait(0) is None

    def request_exit(self) -> None:
        """Ask an idle process to exit, without waiting."""
        with suppress(OSError):
            self.connection.send(None)

    def shut_down(self) -> None:
        """Close an idle process, after it has had time to run its exit handlers."""
        with self:
            self.request_exit()
            self.wait(_EXIT_HANDLER_SECONDS)


class SpawnedProcess(Child, PythonProcess):
    """A new interpreter, which imports `module` and works in `directory`."""

    def __init__(self, module: str, directory: str) -> None:
        self.shared_file = SharedFile()
        self.connection, child_connection = connections.Pipe()
        with child_connection:
            handle = child_connection.fileno()
            popen_options: dict[str, Any] = {}
            if sys.platform == "win32":
                os.set_handle_inheritable(handle, True)
                attributes = {"handle_list": [handle]}
                popen_options["startupinfo"] = subprocess.STARTUPINFO(lpAttributeList=attributes)
            else:
                popen_options["pass_fds"] = [handle]
            super().__init__(
                [*get_module_command("rlwire.glue.process.runner_main"), module, str(handle)],
                stdin=self.shared_file.descriptor,
                cwd=directory,
                env=build_process_environment(),
                **popen_options,
            )


class ForkRequest:
    """Asks the template that listens on `fork_socket` for a fork, without waiting for it."""

    def __init__(self, fork_socket: socket.socket) -> None:
        self.shared_file = SharedFile()
        self.connection, child_connection = connections.Pipe()
        self.status_connection, template_connection = connections.Pipe()
        # If this fails, the status connection closes, and `ForkedProcess` raises the error.
        with child_connection, template_connection, suppress(OSError):
            descriptors = [
                child_connection.fileno(),
                self.shared_file.descriptor,
                template_connection.fileno(),
            ]
            socket.send_fds(fork_socket, [b"\0"], descriptors)


class ForkedProcess(PythonProcess):
    """The fork that results from `request`.

    Raises:
        ConnectionError: The template has exited, or has become unsafe to fork.
    """

    def __init__(self, request: ForkRequest) -> None:
        self.shared_file = request.shared_file
        self.connection = request.connection
        self._status_connection = request.status_connection
        self._status: int | None = None
        self._status_lock = threading.Lock()
        self._is_reaped = False
        try:
            super().__init__(self._status_connection.recv())
        except EOFError, OSError:
            raise ConnectionError("the template process did not fork") from None

    @override
    def wait(self, seconds: float = SECONDS_TO_EXIT) -> int | None:
        if self._status is None and self._status_connection.poll(seconds):
            with self._status_lock:
                if self._status is None:
                    self._status = self._receive_status()
        return self._status

    @override
    def stop(self) -> None:
        if not self._is_reaped:
            super().stop()

    @override
    def _release(self) -> None:
        if not self._is_reaped:  # Otherwise the template has ended the descendants.
            self.kill()
            self.wait(2 * SECONDS_TO_EXIT)

    def _receive_status(self) -> int:
        try:
            status: int = self._status_connection.recv()
        except EOFError, OSError:  # The template has exited, which terminates its forks.
            return SIGKILL_STATUS
        self._is_reaped = True
        return status


def build_process_environment() -> dict[str, str]:
    """Return the environment variables that make a run's results equal in every process.

    OpenMP, BLAS and PyTorch get one thread unless the user has set a thread count: their rounding
    depends on the count, and several threads are slow on a busy machine. String hashes are fixed,
    because agents index their tables by them.
    """
    environment = {**os.environ, "PYTHONHASHSEED": "0"}
    if not any(name in environment for name in _THREAD_VARIABLES):
        environment |= dict.fromkeys(_THREAD_VARIABLES, "1")
    return environment
