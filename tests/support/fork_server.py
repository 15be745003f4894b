"""The program behind `warm_start.py`: imports rlwire, and forks for each request on standard input.

Each fork's parent exits at once, so that the requester adopts the fork as its own child.
"""

import fcntl
import gc
import importlib
import io
import os
import pickle
import runpy
import socket
import sys
import warnings

import numpy as np
from warm_start import COMMAND_MODULE, ForkClient

PRELOADED_MODULES = (
    "rlwire.agents.serve",
    "rlwire.agents.user_code.factory",
    "rlwire.analysis.plots.curves",
    "rlwire.analysis.summary",
    "rlwire.cli",
    "rlwire.envs.gymnasium.factory",
    "rlwire.envs.serve",
    "rlwire.experiment.api",
    "rlwire.experiment.scheduling.worker_main",
    "rlwire.glue.server.child_main",
    "rlwire.glue.server.server",
    "rlwire.programs.factories",
)
MAX_REQUEST_BYTES = 2**17
MAX_DESCRIPTOR_COUNT = 16


def preload_modules():
    from rlwire.agents.registry import AGENTS, BASES
    from rlwire.envs.registry import ENVIRONMENTS

    for module in PRELOADED_MODULES:
        importlib.import_module(module)
    for registry in AGENTS, BASES, ENVIRONMENTS:
        for name in registry:
            registry.load(name)


def serve_requests(connection):
    """Return a request and its descriptors in each fork. Exit when the connection closes."""
    while True:
        message, descriptors, _, _ = socket.recv_fds(
            connection, MAX_REQUEST_BYTES, MAX_DESCRIPTOR_COUNT
        )
        if not message:
            os._exit(0)
        request = pickle.loads(message)
        pid_reader, pid_writer = os.pipe()
        if not (parent_pid := os.fork()):
            if pid := os.fork():
                if request["process_group"] == 0:
                    os.setpgid(pid, pid)
                os.write(pid_writer, b"%d" % pid)
                os._exit(0)
            os.close(pid_writer)
            os.close(pid_reader)
            connection.close()
            return request, descriptors
        os.waitpid(parent_pid, 0)
        connection.send(os.read(pid_reader, 32))
        for descriptor in pid_reader, pid_writer, *descriptors:
            os.close(descriptor)


def fork_own_server(request, descriptors):
    """Give this fork a fork server, since only an ancestor can adopt a process.

    Returns:
        None in this process, and a request with its descriptors in each fork of the new server.
    """
    client_socket, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork():
        server_socket.close()
        ForkClient(lambda: client_socket, request["startup_variables"]).patch_popen()
        return None
    client_socket.close()
    for descriptor in descriptors:
        os.close(descriptor)
    return serve_requests(server_socket)


def install_descriptors(descriptors, numbers):
    """Move each of `descriptors` to its number, which another of them may have at first."""
    copies = [fcntl.fcntl(source, fcntl.F_DUPFD, max(numbers) + 1) for source in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for copy, number in zip(copies, numbers, strict=True):
        os.dup2(copy, number)
        os.close(copy)


def reopen_standard_streams():
    """Give the streams the buffering that Python would choose for their new descriptors."""
    is_unbuffered = bool(os.environ.get("PYTHONUNBUFFERED"))
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        stream = io.TextIOWrapper(
            open(descriptor, "wb", 0 if is_unbuffered else -1, closefd=False),  # noqa: SIM115
            errors=getattr(sys, name).errors,
            line_buffering=name == "stderr" or os.isatty(descriptor),
            write_through=is_unbuffered,
        )
        vars(sys).update({name: stream, f"__{name}__": stream})


def main():
    del sys.path[0]  # As with `python -P`.
    initial_variables = dict(os.environ)
    gc.disable()
    preload_modules()
    gc.freeze()
    gc.enable()
    import_time_variables = dict(os.environ.items() - initial_variables.items())
    connection = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as empty_input:
        os.dup2(empty_input.fileno(), 0)
    connection.send(b"ready")
    request, descriptors = serve_requests(connection)
    while request["arguments"][0] == COMMAND_MODULE and (
        nested_fork := fork_own_server(request, descriptors)
    ):
        request, descriptors = nested_fork

    install_descriptors(descriptors, request["descriptor_numbers"])
    os.chdir(request["directory"])
    os.environ.clear()
    os.environ.update(import_time_variables | request["environment"])
    reopen_standard_streams()
    np.random.seed()  # Otherwise a process that rlwire fails to seed would look repeatable.
    sys.argv = request["arguments"]
    # `runner_main` is among the preloaded modules.
    warnings.filterwarnings("ignore", ".* found in sys.modules", RuntimeWarning, "runpy")
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
