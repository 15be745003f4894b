"""Starts rlwire's own programs as forks of an interpreter that has already imported rlwire.

Imports are most of the cost of a process. A fork is still a real child of its requester, with the
arguments, descriptors, directory and environment variables that `Popen` was given. It differs from
a new interpreter in these ways, and a test that depends on one must be marked `cold_start`:

- It has imported the modules that `fork_server.py` lists.
- Its hash seed and its BLAS thread count are those of a worker.
- `psutil` reports the fork server's `cmdline` and `environ` for it.
- A command has one more child, the idle fork server for the processes that it starts in turn.
"""

import ctypes
import inspect
import os
import pickle
import re
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from pathlib import Path

import rlwire.glue.transport.grpc  # noqa: F401  It sets startup variables.
from rlwire.glue.process.python_process import build_process_environment

EXECUTE_CHILD = subprocess.Popen._execute_child
COMMAND_MODULE = "rlwire.cli"

_RUNNER_MODULE = "rlwire.glue.process.runner_main"
_FORK_SERVER = Path(__file__).with_name("fork_server.py")
_MODULE_COMMAND = [sys.executable, "-P", "-m"]
# Python and the libraries read these only as they start, so a fork cannot change them.
_STARTUP_VARIABLE = re.compile(r"PYTHON(?!UNBUFFERED)|NUMBA_|GRPC_|MPL|LANG|LC_|TMPDIR|.*_THREADS")
_UNSUPPORTED_OPTIONS = ("executable", "preexec_fn", "shell", "start_new_session", "uid", "gid")
_PIPE_NAMES = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
_PR_SET_CHILD_SUBREAPER = 36


class ForkClient:
    """Turns this process's calls of `Popen` into requests to a fork server.

    Args:
        connect: Returns the socket of a fork server, which must descend from this process.
        startup_variables: For each module that may be forked, the variables that it must be given.
    """

    def __init__(self, connect, startup_variables):
        self._connect = connect
        self._startup_variables = startup_variables
        self._socket = None
        self._pid = os.getpid()
        self._lock = threading.Lock()

    def patch_popen(self):
        subprocess.Popen._execute_child = partialmethod(_execute_child, self)

    def can_fork(self, options):
        """Return whether a fork can stand in for the process that `Popen`'s `options` describe."""
        if os.getpid() != self._pid or any(map(options.get, _UNSUPPORTED_OPTIONS)):
            return False
        variables = _get_startup_variables(options["env"] or os.environ)
        return isinstance(options["args"], list) and any(
            options["args"][:4] == [*_MODULE_COMMAND, module] and variables == expected_variables
            for module, expected_variables in self._startup_variables.items()
        )

    def fork_process(self, options):
        """Return the id of a new child of this process."""
        streams = options["p2cread"], options["c2pwrite"], options["errwrite"]
        descriptors = {
            number: number if stream == -1 else stream for number, stream in enumerate(streams)
        }
        descriptors |= {descriptor: descriptor for descriptor in options["pass_fds"]}
        request = {
            "arguments": list(map(os.fspath, options["args"][len(_MODULE_COMMAND) :])),
            "directory": os.path.abspath(options["cwd"] or "."),
            "environment": dict(options["env"] or os.environ),
            "descriptor_numbers": list(descriptors),
            "process_group": options["process_group"],
            "startup_variables": self._startup_variables,
        }
        with self._lock:
            self._socket = self._socket or self._connect()
            with _adopt_orphans():
                socket.send_fds(self._socket, [pickle.dumps(request)], list(descriptors.values()))
                return int(self._socket.recv(32))


@contextmanager
def start_processes_warm():
    """Patch `Popen` for the block. The fork server starts when it is first needed."""
    runner_environment = build_process_environment()
    startup_variables = {
        COMMAND_MODULE: _get_startup_variables(os.environ),
        _RUNNER_MODULE: _get_startup_variables(runner_environment),
    }
    with ExitStack() as resources:
        connect = partial(_start_fork_server, runner_environment, resources)
        resources.callback(setattr, subprocess.Popen, "_execute_child", EXECUTE_CHILD)
        ForkClient(connect, startup_variables).patch_popen()
        yield


def _start_fork_server(environment, resources):
    client_socket, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with server_socket:
        command = [sys.executable, _FORK_SERVER]
        server = subprocess.Popen(command, stdin=server_socket, env=environment, cwd="/")
    resources.enter_context(server)
    resources.enter_context(client_socket)
    assert client_socket.recv(32), f"{_FORK_SERVER} exited with status {server.wait()}"
    return client_socket


def _execute_child(popen, client, *arguments):
    options = inspect.signature(EXECUTE_CHILD).bind(popen, *arguments).arguments
    if client.can_fork(options):
        popen.pid = client.fork_process(options)
        popen._child_created = True
        popen._close_pipe_fds(*map(options.get, _PIPE_NAMES))
    else:
        EXECUTE_CHILD(popen, *arguments)


def _get_startup_variables(environment):
    return {name: value for name, value in environment.items() if _STARTUP_VARIABLE.match(name)}


@contextmanager
def _adopt_orphans():
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
