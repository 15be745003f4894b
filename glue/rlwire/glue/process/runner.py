"""The Python runner: starts processes in which code is already loaded.

Workers, servers and Dask tasks share it. On Linux its processes form a tree:

    root            has imported rlwire, and never runs a user's code
      template      a fork of the root, which has loaded one piece of code
        process     a fork of the template, which runs that code once

A controller's root is itself a fork: see `warm_interpreter`.

Each parent ends the descendants that its children leave behind. If a template cannot fork safely,
it runs the code itself, and the next one is loaded ahead of time. On other platforms there is no
root, and each template is a new interpreter.
"""

import math
import os
import pickle
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Self

from rlwire.glue.errors import PeerLostError, RlwireError
from rlwire.glue.process.context import ProcessContext
from rlwire.glue.process.fork_safety import CAN_FORK
from rlwire.glue.process.python_process import (
    ForkedProcess,
    ForkRequest,
    ProcessExitedError,
    PythonProcess,
    SpawnedProcess,
)
from rlwire.glue.process.runner_main import LoadRequest, LoadResponse

# Loads code in a new process, and returns whether each use of it needs another. It is pickled.
Loader = Callable[[ProcessContext], bool]

# If processes are requested more often than this, the next is forked while one is in use.
_SHORT_USE_SECONDS = 0.2

_early_processes: dict[tuple[str, str], SpawnedProcess] = {}


class _Load:
    """One process, which a background thread starts and loads.

    Attributes:
        future: Completes with the loaded process, or with the error.
        fork_socket: Set before `future` completes, if the process has become a template.
    """

    def __init__(self, create_process: Callable[[], PythonProcess], request: LoadRequest) -> None:
        self.future: futures.Future[PythonProcess] = futures.Future()
        self.fork_socket: socket.socket | None = None
        self._process: PythonProcess | None = None
        self._is_cancelled = False
        threading.Thread(target=self._run_load, args=(create_process, request), daemon=True).start()

    def has_failed(self) -> bool:
        """Return whether the load has raised an error, or its process has exited since."""
        if not self.future.done():
            return False
        return self.future.exception() is not None or not self.future.result().is_alive()

    def stop(self) -> None:
        """Begin to close without waiting."""
        self._is_cancelled = True
        if self._process and self.future.done():
            self._process.request_exit()
        elif self._process:
            self._process.stop()

    def close(self) -> None:
        self.stop()
        if self._process and self.future.done():
            self._process.shut_down()
        elif self._process:
            self._process.close()
        if self.fork_socket:
            self.fork_socket.close()

    def _run_load(self, create_process: Callable[[], PythonProcess], request: LoadRequest) -> None:
        try:
            self._process = create_process()
            if self._is_cancelled:
                raise RlwireError("the process was closed while it was starting.")
            self._load_code(self._process, request)
        except BaseException as error:
            if self._process:
                self._process.shut_down()
            self.future.set_exception(error)
        else:
            self.future.set_result(self._process)

    def _load_code(self, process: PythonProcess, request: LoadRequest) -> None:
        process.send(request)
        response: LoadResponse = process.receive()
        if response.error:
            raise response.error
        process.is_single_use = response.is_single_use
        if response.is_template:
            with socket.socket(fileno=os.dup(process.connection.fileno())) as connection:
                connection.setblocking(True)  # A default timeout makes a new socket non-blocking.
                _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
            if not descriptors:
                raise ProcessExitedError(process)
            self.fork_socket = socket.socket(fileno=descriptors[0])
            self.fork_socket.set_inheritable(False)


class Template:
    """A source of processes that have run `loader`. Its methods are thread-safe.

    Args:
        create_process: Starts the process that runs `loader`.
        loader: Loads the code.
        preloads: Whether to load the libraries that its forks have had to load.
    """

    def __init__(
        self, create_process: Callable[[], PythonProcess], loader: Loader, preloads: bool = True
    ) -> None:
        self._create_process = create_process
        self._request = LoadRequest(pickle.dumps(loader), preloads)
        self._load: _Load | None = None
        self._is_spare = False  # Whether `_load` began while another process was in use.
        self._retired_loads: list[_Load] = []  # Their forks may still be running.
        self._spare_fork: ForkRequest | None = None
        self._last_fork_time = -math.inf
        self._lock = threading.Lock()
        self._is_closed = False

    def wait_until_loaded(self, seconds: float) -> bool:
        """Start to load if necessary, and return whether that finishes within `seconds`."""
        return bool(futures.wait([self._get_load().future], seconds).done)

    def can_fork(self) -> bool:
        """Return whether the code is loaded, and further processes are forks."""
        load = self._load
        return bool(load and load.fork_socket)

    def start_process(self) -> PythonProcess:
        """Return a process with the code loaded. The caller must close it.

        Raises:
            RlwireError: The loader raised it.
            ProcessExitedError: The process exited while it was loading.
        """
        failure_count = 0
        while failure_count < 2:
            load = self._get_load()
            futures.wait([load.future])
            if load.fork_socket:
                with suppress(ConnectionError):
                    return self._fork_template(load.fork_socket)
                self._retire_template(load)
                failure_count += 1
            elif process := self._take_process(load):
                return process
        raise PeerLostError("a template process exited before it could start a process.")

    def stop(self) -> None:
        """Begin to close without waiting."""
        for load in self._refuse_new_loads():
            load.stop()

    def close(self) -> None:
        """End the template, and any of its forks that are still running."""
        with ExitStack() as stack:
            for load in self._refuse_new_loads():
                stack.callback(load.close)

    def _refuse_new_loads(self) -> list[_Load]:
        with self._lock:
            self._is_closed = True
            return [load for load in (*self._retired_loads, self._load) if load]

    def _get_load(self) -> _Load:
        with self._lock:
            if self._is_closed:
                raise RlwireError("cannot start a process: its runner is closed.")
            if self._load is None:
                self._load = _Load(self._create_process, self._request)
                self._is_spare = False
            return self._load

    def _fork_template(self, fork_socket: socket.socket) -> PythonProcess:
        with self._lock:
            spare_request = self._spare_fork
            self._spare_fork = None
        process = ForkedProcess(spare_request or ForkRequest(fork_socket))
        if spare_request and not process.is_alive():
            process.close()
            process = ForkedProcess(ForkRequest(fork_socket))
        process.is_single_use = True
        with self._lock:
            if time.monotonic() < self._last_fork_time + _SHORT_USE_SECONDS:
                self._spare_fork = self._spare_fork or ForkRequest(fork_socket)
            self._last_fork_time = time.monotonic()
        return process

    def _take_process(self, load: _Load) -> PythonProcess | None:
        """Hand over the process of `load`. Returns None if the caller must try another load."""
        with self._lock:
            if load is not self._load or self._is_closed:
                return None
            self._load = None
            # A spare may have failed only because the previous process held a port or a license.
            if not (self._is_spare and load.has_failed()):
                process = load.future.result()
                if process.is_single_use:
                    self._load = _Load(self._create_process, self._request)
                    self._is_spare = True
                return process
        load.close()
        return None

    def _retire_template(self, load: _Load) -> None:
        process = load.future.result()
        with self._lock:
            if load is self._load:
                self._load = None
                self._spare_fork = None
                self._retired_loads.append(load)
                if process.is_alive() or not process.was_killed():
                    # A preloaded library has crashed the template, or made it unsafe to fork.
                    self._request = self._request._replace(preloads=False)


class Runner:
    """Creates templates, and owns their root process. Its methods are thread-safe.

    Args:
        module: The module that each process imports before it loads any code.
        directory: The working directory of the processes.
        interpreter: A result of `create_interpreter_template` for the same module and directory.
            The root is then its fork, instead of a new interpreter.
    """

    def __init__(self, module: str, directory: str, interpreter: Template | None = None) -> None:
        self._spawn_process = partial(_spawn_process, module, directory)
        start_root = interpreter.start_process if interpreter else self._spawn_process
        self._root = Template(start_root, _load_root) if CAN_FORK else None
        self._templates: list[Template] = []  # With one entry for each of a template's users.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self) -> None:
        """Start the root process now, without waiting for its imports."""
        if self._root:
            self._root.wait_until_loaded(0)

    def create_template(self, loader: Loader) -> Template:
        """Return a template that runs `loader` on first use, and closes with this runner."""
        template = Template(self._root.start_process if self._root else self._spawn_process, loader)
        self._templates.append(template)
        return template

    def retain_template(self, template: Template) -> None:
        """Add a user of `template`, which must call `close_template` too."""
        self._templates.append(template)

    def close_template(self, template: Template) -> None:
        """Close `template` before the runner itself is closed, unless it has other users."""
        if self._templates.count(template) <= 1:
            template.close()
        with suppress(ValueError):
            self._templates.remove(template)

    def stop(self) -> None:
        """Let the templates begin to exit, without waiting."""
        for template in self._templates.copy():
            template.stop()

    def close(self) -> None:
        """End the templates and the root. Close the processes that they started first."""
        with ExitStack() as stack:  # It closes the others too, if Ctrl-C interrupts one.
            for template in (self._root, *self._templates):
                if template:
                    stack.callback(template.close)
            self.stop()


def create_interpreter_template(module: str, directory: str) -> Template:
    """Return a template that has imported `module`, and never loads anything else."""
    return Template(partial(_spawn_process, module, directory), _load_root, preloads=False)


def fork_sibling() -> PythonProcess | None:
    """Return another fork of the template of this process, or None if there is no template."""
    if (context := ProcessContext.current) and context.template:
        with suppress(ConnectionError):
            return ForkedProcess(ForkRequest(context.template.fork_socket))
    return None


@contextmanager
def spawn_process_early(module: str) -> Iterator[None]:
    """Spawn the next process for `module` now, so that its imports overlap with the caller's."""
    key = (module, os.getcwd())
    _early_processes[key] = SpawnedProcess(*key)
    try:
        yield
    finally:
        if process := _early_processes.pop(key, None):
            process.close()


def _spawn_process(module: str, directory: str) -> PythonProcess:
    return _early_processes.pop((module, directory), None) or SpawnedProcess(module, directory)


def _load_root(context: ProcessContext) -> bool:
    return True
